"""How attention is divided among programs. `programs.splits` describes the splits and the plan."""

from typing import NamedTuple

from qbackend.backends.cuda.cards import AMD, Card
from qbackend.backends.cuda.launch import next_power_of_2
from qbackend.plugin import Attention, KVCache, TokenBatch, ceil_div

MIN_BLOCK = 16  # `tl.dot` takes no fewer rows or columns
MAX_RING_KEYS = 128  # divides the capacity of any cache that wraps

FIXED_SPLITS = 16  # for batch invariance
MAX_SPLITS = 32
MIN_SPLIT_BLOCKS = 4  # unless a few tokens have the GPU to themselves
MAX_UNPLANNED_SEQUENCES = 16


class BlockLimits(NamedTuple):
    """The most elements in a block of queries, and in one of keys, with which attention fits in shared memory."""

    queries: int
    keys: int


LIMITS = BlockLimits(64 * 256, 64 * 128)  # for the 99 KB that the smallest of NVIDIA's GPUs allow, from Ampere on
AMD_LIMITS = BlockLimits(64 * 128, 32 * 128)  # for 64 KB, and for the registers
FLOAT32_LIMITS = BlockLimits(32 * 128, 32 * 128)  # for 64 KB and no tensor cores, where all blocks are float32


class AttentionTiling(NamedTuple):
    """The blocks of `attend`, and how it is launched."""

    queries: int  # room for some tokens' heads that share a KV head
    keys: int
    features: int
    stages: int  # of each program's pipeline
    warps: int
    programs_at_once: int  # that it takes to keep the GPU busy


class Splitting(NamedTuple):
    """How the keys are shared among programs. The counts are bounds, which hold whatever the lengths are."""

    grid: tuple[int, ...]
    entries: int  # of partial outputs
    min_blocks: int
    max_splits: int
    budget: int | None  # for `plan_splits`, or None if there is no plan


def block_features(attention: Attention) -> int:
    """Room for a head, of which FP8 values are multiplied half at a time."""
    return max(2 * MIN_BLOCK, next_power_of_2(attention.head_size))


def _limits(gpu: Card) -> BlockLimits:
    if not gpu.has_tensor_cores:
        return FLOAT32_LIMITS
    return AMD_LIMITS if gpu.capability == AMD else LIMITS


def max_group(attention: Attention, gpu: Card) -> int:
    """The most query heads that can share a KV head, or 0 if the heads are too large for the least block."""
    limits = LIMITS if gpu.has_tensor_cores else FLOAT32_LIMITS
    most = limits.queries // block_features(attention)
    return most if most >= MIN_BLOCK else 0


def tokens_per_share(attention: Attention) -> int:
    """How many tokens' partial outputs are cheap beside one block of keys."""
    return max(1, MIN_BLOCK * attention.kv_heads // attention.heads)


def tile(attention: Attention, cache: KVCache, batch: TokenBatch, batch_invariant: bool, gpu: Card) -> AttentionTiling:
    """Choose the blocks. They decide the order of the sums, so for batch invariance only the stages may vary."""
    group = attention.heads // attention.kv_heads
    features = block_features(attention)
    accumulators = 2 if batch_invariant else 1
    limits = _limits(gpu)
    queries = min(64, limits.queries // (accumulators * features))
    if not batch_invariant:
        queries = min(queries, next_power_of_2(batch.longest * group))
    queries = max(queries, MIN_BLOCK, next_power_of_2(group))
    keys = max(MIN_BLOCK, min(64, limits.keys // features))
    warps = 4 if features <= 256 and gpu.has_tensor_cores else 8
    programs_at_once = 2 * gpu.multiprocessors
    if limits != LIMITS:  # which leave no room to fetch ahead
        return AttentionTiling(queries, keys, features, stages=1, warps=warps, programs_at_once=programs_at_once)

    is_decoding = batch.longest * group <= 32
    has_few_programs = batch.num_sequences * attention.kv_heads * FIXED_SPLITS <= gpu.multiprocessors
    has_large_shared_memory = gpu.shared_memory > 200 * 1024
    if is_decoding and not batch_invariant:
        if cache.scales is not None:  # as many bytes
            keys *= 2
        # With a multiprocessor to itself, a program takes twice as much at a time. Small heads lose by that.
        if has_few_programs and has_large_shared_memory and queries == MIN_BLOCK and features >= 128:
            keys *= 2
            warps = 8
            programs_at_once = gpu.multiprocessors
    if attention.sliding_window is not None:
        keys = min(keys, MAX_RING_KEYS)

    # A third stage hides the wait for keys where no other program can, or where it leaves room for as many programs.
    if is_decoding:
        has_third_stage = has_few_programs and (has_large_shared_memory or queries * features <= limits.keys // 2)
    else:
        has_third_stage = has_large_shared_memory and features <= 128
    stages = 3 if has_third_stage else 2
    if cache.block_table is not None:  # looking up a page takes as many stages as reading it
        stages = 2 * stages - 1
    return AttentionTiling(queries, keys, features, stages, warps, programs_at_once)


def split(
    attention: Attention, cache: KVCache, batch: TokenBatch, tiling: AttentionTiling, batch_invariant: bool, gpu: Card
) -> Splitting:
    """Split the keys, as far as that helps to fill the GPU."""
    num_tokens = len(batch.tokens)
    tile_tokens = min(tiling.queries // (attention.heads // attention.kv_heads), batch.longest)
    max_splits = FIXED_SPLITS if batch_invariant else MAX_SPLITS
    tiles_per_sequence = ceil_div(batch.longest, tile_tokens)
    even_tiles = batch.num_sequences * tiles_per_sequence
    ragged_tiles = min(even_tiles, num_tokens // tile_tokens + batch.num_sequences)
    budget = ceil_div(8 * gpu.multiprocessors, attention.kv_heads)

    if batch.num_sequences > MAX_UNPLANNED_SEQUENCES or even_tiles > 2 * ragged_tiles:
        split_programs = budget
        if batch_invariant:  # two shares of the work are enough for a tile to get every split
            budget = ceil_div(budget, 2)
            split_programs = budget // 2 * FIXED_SPLITS
        entries = min(split_programs * min(tile_tokens, tokens_per_share(attention)), num_tokens * max_splits)
        programs = (ragged_tiles + split_programs) * attention.kv_heads
        return Splitting((programs,), entries, MIN_SPLIT_BLOCKS, max_splits, budget)

    min_blocks = 1
    if tile_tokens > tokens_per_share(attention):  # partial outputs then cost as much as several blocks of keys
        min_blocks = MIN_SPLIT_BLOCKS
        budget //= 4
    if not batch_invariant:
        # More splits than are merged at once pay only while the GPU has room.
        worthwhile = max(FIXED_SPLITS, tiling.programs_at_once // (even_tiles * attention.kv_heads))
        max_splits = max(1, min(budget // even_tiles, worthwhile, max_splits))
    elif 2 * even_tiles > budget:
        max_splits = 1
    if attention.sliding_window is None:  # no sequence could get more
        most_blocks = ceil_div(cache.capacity, tiling.keys)
        max_splits = min(max_splits, most_blocks) if most_blocks >= 2 * min_blocks else 1
    entries = num_tokens * max_splits if max_splits > 1 else 0
    grid = (tiles_per_sequence * attention.kv_heads, batch.num_sequences, max_splits)
    return Splitting(grid, entries, min_blocks, max_splits, budget=None)
