"""How attention is divided among programs. `programs.splits` describes the splits and the plan."""

from typing import NamedTuple

from triton import next_power_of_2

from qbackend.backends.cuda.launch import Card
from qbackend.plugin import Attention, KVCache, TokenBatch, ceil_div

# The most elements in attention's blocks. Its shared memory then fits in the 99 KB that the smallest GPUs allow.
MAX_KEY_BLOCK = 64 * 128
MAX_QUERY_BLOCK = 64 * 256
MIN_BLOCK = 16  # `tl.dot` takes no fewer rows or columns
MAX_SPLITS = 32
FIXED_SPLITS = 16
MAX_UNPLANNED_SEQUENCES = 16


class AttentionTiling(NamedTuple):
    """The blocks of `attend`, and how it is launched."""

    queries: int  # room for some tokens' heads that share a KV head
    keys: int
    features: int
    stages: int  # of each program's pipeline
    warps: int
    prefetch_blocks: int


class Splitting(NamedTuple):
    """How the keys are shared among programs. The counts are bounds, which hold whatever the lengths are."""

    programs: int  # for each KV head
    entries: int  # of partial outputs
    min_blocks: int
    max_splits: int
    budget: int | None  # for `plan_splits`, or None if there is no plan


def block_features(attention: Attention) -> int:
    """Room for a head, of which FP8 values are multiplied half at a time."""
    return max(2 * MIN_BLOCK, next_power_of_2(attention.head_size))


def tile(attention: Attention, cache: KVCache, batch: TokenBatch, batch_invariant: bool, gpu: Card) -> AttentionTiling:
    """Choose the blocks. They decide the order of the sums, so for batch invariance only the stages may vary."""
    group = attention.heads // attention.kv_heads
    features = block_features(attention)
    fewest_queries = max(MIN_BLOCK, next_power_of_2(group))
    accumulators = 2 if batch_invariant else 1
    queries = max(min(64, MAX_QUERY_BLOCK // (accumulators * features)), fewest_queries)
    keys = min(64, MAX_KEY_BLOCK // features)
    is_decoding = batch.longest * group <= fewest_queries
    if is_decoding and not batch_invariant:
        queries = fewest_queries
        if cache.scales is not None:
            keys *= 2
    # Stages hide the wait for keys where no other program can. Elsewhere their shared memory costs more than that.
    has_few_programs = is_decoding and batch.num_sequences * attention.kv_heads * FIXED_SPLITS <= gpu.multiprocessors
    stages = 3 if has_few_programs and gpu.shared_memory > 128 * 1024 else 2
    if cache.block_table is not None:  # looking up a page takes as many stages as reading it
        stages = 2 * stages - 1
    return AttentionTiling(queries, keys, features, stages, warps=4 if features <= 256 else 8, prefetch_blocks=1)


def split(
    attention: Attention, cache: KVCache, batch: TokenBatch, tiling: AttentionTiling, batch_invariant: bool, gpu: Card
) -> Splitting:
    """Split the keys, as far as that helps to fill the GPU."""
    num_tokens = len(batch.tokens)
    tile_tokens = min(tiling.queries // (attention.heads // attention.kv_heads), batch.longest)
    is_decoding = batch.longest == 1 or tiling.queries == MIN_BLOCK
    budget = ceil_div((8 if is_decoding else 2) * gpu.multiprocessors, attention.kv_heads)
    min_blocks = 1 if is_decoding else 2  # many tokens' partial outputs cost as much as a block of keys
    max_splits = FIXED_SPLITS if batch_invariant else MAX_SPLITS
    even_tiles = batch.num_sequences * ceil_div(batch.longest, tile_tokens)
    ragged_tiles = min(even_tiles, num_tokens // tile_tokens + batch.num_sequences)

    if batch.num_sequences > MAX_UNPLANNED_SEQUENCES or even_tiles > 2 * ragged_tiles:
        split_programs = budget
        if batch_invariant:  # two shares of the work are enough for a tile to get every split
            budget = ceil_div(budget, 2)
            split_programs = budget // 2 * FIXED_SPLITS
        entries = min(split_programs * tile_tokens, num_tokens * max_splits)
        return Splitting(ragged_tiles + split_programs, entries, min_blocks, max_splits, budget)

    if not batch_invariant:
        max_splits = max(1, min(budget // even_tiles, max_splits))
    elif 2 * even_tiles > budget:
        max_splits = 1
    if attention.sliding_window is None:  # no sequence could get more
        max_splits = min(max_splits, ceil_div(cache.capacity, tiling.keys))
    entries = num_tokens * max_splits if max_splits > 1 else 0
    return Splitting(even_tiles * max_splits, entries, min_blocks, max_splits, budget=None)
