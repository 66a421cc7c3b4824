"""Launches attention's kernels: `programs.rotary`, and then `programs.attention` in tiles or in splits."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from qbackend.backends.cuda import tilings
from qbackend.backends.cuda.launch import card, launch
from qbackend.backends.cuda.norms import rms_arguments
from qbackend.backends.cuda.programs import attention as kernels
from qbackend.backends.cuda.programs import rotary as rotary_kernels
from qbackend.plugin import Attention, Projections, TokenBatch, ceil_div

MAX_HEAD_SIZE = 512
MAX_SPLIT_TOKENS = 256  # attended in splits by one launch, which bounds the memory for their partial outputs


def refusal(attention: Attention) -> str | None:
    """Why the kernels cannot take attention of these sizes, or None if they can."""
    if attention.head_size > MAX_HEAD_SIZE or attention.head_size % 2:
        return f"the fused step on CUDA supports attention heads of an even size, up to {MAX_HEAD_SIZE}"
    tiling = tilings.attention_in_tiles(attention)
    if tiling.queries * tiling.features > tilings.MAX_QUERY_BLOCK:
        most = tilings.MAX_QUERY_BLOCK // tiling.features
        return f"the fused step on CUDA supports up to {most} query heads of this size for each KV head"
    return None


def _strided(heads: Tensor | None) -> tuple[Tensor | None, int, int]:
    """A `[tokens, heads, features]` view, with its strides between tokens and between heads."""
    return (None, 0, 0) if heads is None else (heads, heads.stride(0), heads.stride(1))


def rope_and_cache(
    inputs: Projections, attention: Attention, cache: Tensor, table: Tensor | None, batch: TokenBatch, *, overlap: bool
) -> Tensor:
    """Put the keys and values in the cache, and return the contiguous queries, all normalized and rotated."""
    keys, values = cache
    queries = inputs.query.new_empty(inputs.query.shape)
    rotary = attention.rotary
    group = attention.heads // attention.kv_heads
    clip = None if attention.clip is None else float(attention.clip)
    launch(
        rotary_kernels.rope_and_cache, (len(queries), attention.kv_heads),
        *_strided(inputs.query), *rms_arguments(attention.query_norm),
        *_strided(inputs.key), *rms_arguments(attention.key_norm),
        *_strided(inputs.value), *rms_arguments(attention.value_norm),
        queries, keys, values, table, batch.positions, batch.slots, clip, batch.slots.shape[1], keys.shape[2],
        KV_HEADS=attention.kv_heads, GROUP=group, HEAD_DIM=attention.head_size,
        ROTARY_DIM=0 if rotary is None else rotary.size,
        INTERLEAVED=rotary is not None and rotary.interleaved,
        HAS_TEMPERATURE=rotary is not None and rotary.query_temperature is not None,
        NORM_AFTER_ROTARY=attention.norm_after_rotary,
        BLOCK_GROUP=next_power_of_2(group), BLOCK_PAIRS=next_power_of_2(attention.head_size // 2),
        OVERLAP=overlap, num_warps=2 if attention.head_size <= 128 else 4,
    )  # fmt: skip
    return queries


class _Epilogue(NamedTuple):
    """What the kernel that writes attention's output needs for the sinks and the gate."""

    sinks: Tensor | None = None
    gate: Tensor | None = None
    gate_stride: int = 0
    gate_head_stride: int = 0
    gate_feature_stride: int = 0  # which stays 0 for a per-head gate

    @property
    def arguments(self) -> tuple[Tensor | None, Tensor | None, int]:
        return self.sinks, self.gate, self.gate_stride

    @property
    def constants(self) -> dict[str, int]:
        return {"GATE_HEAD_STRIDE": self.gate_head_stride, "GATE_FEATURE_STRIDE": self.gate_feature_stride}


def attend(
    queries: Tensor,
    gate: Tensor | None,
    attention: Attention,
    cache: Tensor,
    batch: TokenBatch,
    *,
    batch_invariant: bool,
    overlap: bool,
) -> Tensor:
    """Attend with what `rope_and_cache` gave. The result is `[tokens, heads * head_size]`."""
    keys, values = cache
    num_sequences, new_tokens = batch.slots.shape
    out = queries.new_empty((len(queries), attention.heads * attention.head_size))
    epilogue = _Epilogue(attention.sinks, *_strided(gate), gate_feature_stride=int(attention.gate == "per_feature"))
    softcap = None if attention.softcap is None else float(attention.softcap)

    def launch_attend(
        tiling: tilings.AttentionTiling, tiles: range, target: Tensor, softmax_stats: Tensor | None, finish: _Epilogue
    ) -> None:
        launch(
            kernels.attend, (len(tiles), attention.kv_heads, tiling.splits),
            queries, keys, values, batch.context_lens, target, softmax_stats, *finish.arguments,
            float(attention.scale), softcap, tiles.start, new_tokens, keys.shape[2],
            KV_HEADS=attention.kv_heads, GROUP=attention.heads // attention.kv_heads, HEAD_DIM=attention.head_size,
            TILE_TOKENS=tiling.tokens, BLOCK_QUERIES=tiling.queries, BLOCK_KEYS=tiling.keys, BLOCK_DIM=tiling.features,
            SLIDING_WINDOW=attention.sliding_window, **finish.constants, OVERLAP=overlap,
            num_stages=tiling.stages, num_warps=tiling.warps,
        )  # fmt: skip

    if new_tokens > 1 and not batch_invariant:
        tiling = tilings.attention_in_tiles(attention)
        launch_attend(tiling, range(num_sequences * ceil_div(new_tokens, tiling.tokens)), out, None, epilogue)
        return out

    tiling = tilings.attention_in_splits(attention, len(queries), batch_invariant, card(queries.device))
    for start in range(0, len(queries), MAX_SPLIT_TOKENS):
        tokens = range(start, min(start + MAX_SPLIT_TOKENS, len(queries)))
        entries = (len(tokens), attention.heads, tiling.splits)
        partial_outputs = queries.new_empty((*entries, attention.head_size), dtype=torch.float32)
        softmax_stats = queries.new_empty((*entries, 2), dtype=torch.float32)
        launch_attend(tiling, tokens, partial_outputs, softmax_stats, _Epilogue())
        launch(
            kernels.combine_splits, (len(tokens), attention.heads),
            partial_outputs, softmax_stats, batch.context_lens, out, *epilogue.arguments, start, tiling.splits,
            HEADS=attention.heads, HEAD_DIM=attention.head_size, BLOCK_KEYS=tiling.keys, BLOCK_DIM=tiling.features,
            MAX_SPLITS=tilings.MAX_ATTENTION_SPLITS, SLIDING_WINDOW=attention.sliding_window, **epilogue.constants,
            OVERLAP=overlap, num_warps=ceil_div(tiling.features, 32),
        )  # fmt: skip
    return out
