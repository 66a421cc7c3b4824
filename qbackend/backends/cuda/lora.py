"""Launches the LoRA kernels, which `programs.lora` describes. They read each adapter's own tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qbackend.backends.cuda.cards import card
from qbackend.backends.cuda.launch import launch, next_power_of_2
from qbackend.backends.cuda.programs import lora
from qbackend.plugin import Linear, ceil_div

MAX_EPILOGUE_RANK = 128  # a thread of the skinny matmul sums over the whole rank by itself
MAX_ROW_FEATURES = 2**15  # `shrink_rows` holds a row in registers
# Those of `shrink_tiles` and `expand_tiles`. They decide the order of the sums, so must not depend on the tokens.
TILE_TOKENS = 32
TILE_FEATURES = 128
FLOAT32_SHRINK_FEATURES = 32  # without TF32, a thread holds whole rows of both operands in its registers
SPLIT = 1024  # input features to a program


class Adapters(NamedTuple):
    """The adapters of layers whose outputs are concatenated, with one entry for each in every field."""

    downs: tuple[Tensor, ...]
    ups: tuple[Tensor, ...]
    scales: tuple[float, ...]
    ranks: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]  # the first and end columns of the outputs to which it adds


class LowRank(NamedTuple):
    """What the skinny matmul takes to add the adapters' outputs to its own."""

    values: Tensor  # float32 `[tokens, adapters, rank]`
    ups: tuple[Tensor, ...]
    spans: tuple[tuple[int, int], ...]


def adapters_of(layers: Sequence[Linear]) -> Adapters | None:
    """The layers' adapters, or None if they have none."""
    entries = []
    first = 0
    for layer in layers:
        end = first + layer.out_features
        entries += [(one.down, one.up, float(one.scale), len(one.down), (first, end)) for one in layer.adapters]
        first = end
    return Adapters(*zip(*entries, strict=True)) if entries else None


def suits_epilogue(adapters: Adapters) -> bool:
    """Whether the adapters are alike, one to a layer, and have rows of `up` that can be read 16 bytes at a time."""
    rank, in_features = adapters.downs[0].shape
    dtype = adapters.ups[0].dtype
    are_alike = all(up.shape[1] == rank and up.dtype == dtype for up in adapters.ups)
    are_apart = len(set(adapters.spans)) == len(adapters.spans)
    are_aligned = rank * dtype.itemsize % 16 == 0 and all(up.data_ptr() % 16 == 0 for up in adapters.ups)
    return are_alike and are_apart and are_aligned and rank <= MAX_EPILOGUE_RANK and in_features <= MAX_ROW_FEATURES


def shrink(x: Tensor, adapters: Adapters, *, overlap: bool) -> LowRank:
    """The first half of adapters that `suits_epilogue`, for a few tokens."""
    num_tokens, in_features = x.shape
    rank = adapters.ranks[0]
    values = x.new_empty((num_tokens, len(adapters.downs), rank), dtype=torch.float32)
    block = next_power_of_2(in_features)
    launch(
        lora.shrink_rows, (len(adapters.downs) * rank, num_tokens),
        x, adapters.downs, adapters.scales, values,
        IN_FEATURES=in_features, RANK=rank, BLOCK=block, OVERLAP=overlap,
        num_warps=max(1, min(16, block // 1024)),
    )  # fmt: skip
    return LowRank(values, adapters.ups, adapters.spans)


def add_outputs(x: Tensor, adapters: Adapters, out: Tensor, *, overlap: bool) -> None:
    """Add the outputs of any adapters to the contiguous outputs of their layers, in place."""
    num_tokens, in_features = x.shape
    out_features = out.shape[1]
    rank_tiles = sum(ceil_div(rank, lora.RANK_TILE.value) for rank in adapters.ranks)
    width = rank_tiles * lora.RANK_TILE.value
    token_tiles = ceil_div(num_tokens, TILE_TOKENS)
    splits = ceil_div(in_features, SPLIT)
    shrink_features = TILE_FEATURES if card(x.device).has_tf32 else FLOAT32_SHRINK_FEATURES
    low_rank = x.new_empty((splits, num_tokens, width), dtype=torch.float32)
    launch(
        lora.shrink_tiles, (token_tiles, rank_tiles, splits),
        x, adapters.downs, adapters.scales, adapters.ranks, low_rank, num_tokens,
        IN_FEATURES=in_features, WIDTH=width, SPLIT=SPLIT, TILE_TOKENS=TILE_TOKENS, TILE_FEATURES=shrink_features,
        OVERLAP=overlap, num_warps=4,
    )  # fmt: skip
    launch(
        lora.expand_tiles, (token_tiles, ceil_div(out_features, TILE_FEATURES)),
        low_rank, adapters.ups, adapters.ranks, adapters.spans, out, num_tokens, out_features,
        WIDTH=width, SPLITS=splits, TILE_TOKENS=TILE_TOKENS, TILE_FEATURES=TILE_FEATURES,
        OVERLAP=overlap, num_stages=1,
    )  # fmt: skip
