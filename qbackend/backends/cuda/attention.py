"""Launches attention's kernels: `programs.rotary`, and then `programs.attention` with `programs.splits`."""

import torch
from torch import Tensor

from qbackend.backends.cuda import attention_tiling
from qbackend.backends.cuda.cards import AMD, Card, card
from qbackend.backends.cuda.launch import launch, next_power_of_2
from qbackend.backends.cuda.norms import rms_arguments
from qbackend.backends.cuda.programs import attention as kernels
from qbackend.backends.cuda.programs import rotary as rotary_kernels
from qbackend.backends.cuda.programs import splits
from qbackend.plugin import Attention, KVCache, Projections, TokenBatch, ceil_div

MAX_HEAD_SIZE = 512
COMBINED_SPLITS = 16  # that are loaded together


def refusal(attention: Attention, gpu: Card) -> str | None:
    """Why the kernels cannot take attention of these sizes, or None if they can."""
    if attention.head_size > MAX_HEAD_SIZE or attention.head_size % 2:
        return f"the fused step on CUDA supports attention heads of an even size, up to {MAX_HEAD_SIZE}"
    most = attention_tiling.max_group(attention, gpu)
    if most == 0:
        return f"attention heads of {attention.head_size} features do not fit in this GPU's shared memory"
    if attention.heads // attention.kv_heads > most:
        return f"the fused step on CUDA supports up to {most} query heads of this size for each KV head"
    return None


def _strided(heads: Tensor | None) -> tuple[Tensor | None, int, int]:
    """A `[tokens, heads, features]` view, with its strides between tokens and between heads."""
    return (None, 0, 0) if heads is None else (heads, heads.stride(0), heads.stride(1))


def _cache_arguments(cache: KVCache) -> tuple[Tensor | int | None, ...]:
    """The kernels' arguments from `keys` to `head_stride`."""
    tensors: tuple[Tensor | None, ...] = (cache.keys, cache.values, None, None)
    if cache.scales is not None:
        tensors = (cache.keys.view(torch.uint8), cache.values.view(torch.uint8), *cache.scales)
    return *tensors, cache.block_table, cache.capacity, cache.keys.stride(0), cache.keys.stride(1)


def _cache_constants(attention: Attention, cache: KVCache) -> dict[str, int | None]:
    return {
        "KV_HEADS": attention.kv_heads,
        "GROUP": attention.heads // attention.kv_heads,
        "PAGE_SIZE": None if cache.block_table is None else cache.page_size,
        "PLACE_STRIDE": cache.keys.stride(2),
    }


def rope_and_cache(
    inputs: Projections, attention: Attention, cache: KVCache, table: Tensor | None, batch: TokenBatch, *, overlap: bool
) -> Tensor:
    """Put the keys and values in the cache, and return the contiguous queries, all normalized and rotated."""
    queries = inputs.query.new_empty(inputs.query.shape)
    rotary = attention.rotary
    group = attention.heads // attention.kv_heads
    clip = None if attention.clip is None else float(attention.clip)
    launch(
        rotary_kernels.rope_and_cache, (len(queries), attention.kv_heads),
        *_strided(inputs.query), *rms_arguments(attention.query_norm),
        *_strided(inputs.key), *rms_arguments(attention.key_norm),
        *_strided(inputs.value), *rms_arguments(attention.value_norm),
        queries, *_cache_arguments(cache), table, batch.positions, batch.slots, batch.sequences, clip,
        **_cache_constants(attention, cache), HEAD_DIM=attention.head_size,
        ROTARY_DIM=0 if rotary is None else rotary.size,
        INTERLEAVED=rotary is not None and rotary.interleaved,
        HAS_TEMPERATURE=rotary is not None and rotary.query_temperature is not None,
        NORM_AFTER_ROTARY=attention.norm_after_rotary,
        BLOCK_GROUP=next_power_of_2(group), BLOCK_PAIRS=next_power_of_2(attention.head_size // 2),
        OVERLAP=overlap, num_warps=2 if attention.head_size <= 128 else 4,
    )  # fmt: skip
    return queries


def attend(
    queries: Tensor,
    gate: Tensor | None,
    attention: Attention,
    cache: KVCache,
    batch: TokenBatch,
    *,
    rotary_queries: Tensor | None = None,
    batch_invariant: bool,
    overlap: bool,
) -> Tensor:
    """Attend with what `rope_and_cache` gave. The result is `[tokens, heads * head_size]`."""
    gpu = card(queries.device)
    tiling = attention_tiling.tile(attention, cache, batch, batch_invariant, gpu)
    splitting = attention_tiling.split(attention, cache, batch, tiling, batch_invariant, gpu)
    split_constants = {
        "MIN_BLOCKS": splitting.min_blocks,
        "BLOCK_KEYS": tiling.keys,
        "SLIDING_WINDOW": attention.sliding_window,
        "FIXED_SPLITS": attention_tiling.FIXED_SPLITS if batch_invariant else None,
        "OVERLAP": overlap,
    }
    limits = (batch.num_sequences, len(queries), splitting.max_splits)
    plan = block_sequences = None
    if splitting.budget is not None:
        plan = queries.new_empty((3, batch.num_sequences), dtype=torch.int32)
        block_sequences = max(256, next_power_of_2(batch.num_sequences))
        launch(
            splits.plan_splits, (1,),
            batch.starts, batch.context_lens, plan, *limits, splitting.budget,
            TILE_TOKENS=tiling.queries // (attention.heads // attention.kv_heads),
            TOKENS_PER_SHARE=attention_tiling.tokens_per_share(attention),
            BLOCK_SEQUENCES=block_sequences, **split_constants,
        )  # fmt: skip

    out = queries.new_empty((len(queries), attention.heads * attention.head_size))
    partial_outputs = softmax_stats = None
    if splitting.entries:
        entries = (splitting.entries, attention.heads)
        partial_outputs = queries.new_empty((*entries, attention.head_size), dtype=torch.float32)
        softmax_stats = queries.new_empty((*entries, 2), dtype=torch.float32)
    gate, gate_stride, gate_head_stride = _strided(gate)
    shared = (
        batch.starts, batch.context_lens, plan, *limits,
        partial_outputs, softmax_stats, out, attention.sinks, gate, gate_stride,
    )  # fmt: skip
    constants = {
        "HEAD_DIM": attention.head_size,
        "BLOCK_DIM": tiling.features,
        "GATE_HEAD_STRIDE": gate_head_stride,
        "GATE_FEATURE_STRIDE": int(attention.gate == "per_feature"),
        **split_constants,
    }
    rotary_size = 0 if rotary_queries is None else rotary_queries.shape[2]
    softcap = None if attention.softcap is None else float(attention.softcap)
    launch(
        kernels.attend, splitting.grid,
        queries, rotary_queries, *_cache_arguments(cache), float(attention.scale), softcap, *shared,
        **_cache_constants(attention, cache), **constants, BLOCK_QUERIES=tiling.queries,
        ROTARY_DIM=rotary_size, BLOCK_ROTARY=max(attention_tiling.MIN_BLOCK, next_power_of_2(rotary_size)),
        BLOCK_SEQUENCES=block_sequences, HAS_FP8=gpu.generation >= 9, PAIRS_SCALES=gpu.capability != AMD,
        WIDEN=not gpu.has_tensor_cores, num_stages=tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    if splitting.entries:
        # Most of a large step's tokens have no splits, and then programs only cost time.
        head_programs = min(attention.heads, ceil_div(8 * gpu.multiprocessors, len(queries)))
        launch(
            splits.combine_splits, (len(queries), head_programs), batch.sequences, *shared,
            HEADS=attention.heads, BLOCK_SPLITS=COMBINED_SPLITS, **constants, num_warps=ceil_div(tiling.features, 32),
        )  # fmt: skip
    return out
