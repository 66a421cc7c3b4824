"""How the CPU kernel lays a quantized weight out in memory. One layout suits every instruction set.

As in `nn.Linear`, a weight's rows are output features (N) and its columns are input features (K).

                 K, padded to a multiple of K_STEP
              +------------+------------+------+
    n_tile 0  |  k_tile 0  |  k_tile 1  | ...  |  64 rows
              +------------+------------+------+
    n_tile 1  |            |            |      |  64 rows; the last n_tile is padded
              +------------+------------+------+

A k_tile is a run of 8 to 128 columns in which each row has one scale. Each n_tile is stored transposed,
with its 64 rows innermost. One vector load then gives one column of many rows, each lane accumulates an
output of its own, and no sum ever crosses lanes.

    codes, 8-bit   uint8    [n_tiles, K, 64]
    codes, 4-bit   int32    [n_tiles, K / 8, 64]
    scales         float32  [n_tiles, groups, 64]    repeated for each row, if a block spans several
    zeros          int8     [n_tiles, groups, 64]    if the weight has zero points

A 4-bit word holds eight columns of one row. The even ones are in its low half and the odd ones in its
high half, so that one 16-bit shift brings two neighbouring columns to the bottom of the two halves:

    bit      31           16 15            0
    column  | 7 | 5 | 3 | 1 | 6 | 4 | 2 | 0 |

With `spec.wraps`, blocks run over the flattened weight, so each row changes scale at different columns.
A k_tile is no wider than a block, so each of its rows touches at most two blocks. Both scales are kept,
with the column at which the second takes over:

    scales         float32  [n_tiles, 2 * k_tiles, 64]
    splits         uint8    [n_tiles, k_tiles, 64]
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.plugin import Packed, QuantizedWeight, WeightSpec, ceil_div, code_values

N_TILE = 64
K_STEP = 8  # columns in one pass of an unrolled inner loop
MAX_K_TILE = 128
N_TILE_BYTES = N_TILE * 4  # a float32 for each row of an n_tile

# How the matmul divides its tokens. `tasks/quantized.py` explains these.
TOKEN_BLOCK = 192  # the most tokens that reuse one dequantized k_tile
REGISTER_TOKENS = 6  # the most tokens whose sums are kept in registers at once
DIRECT_TOKENS = 4  # up to so many, weights are dequantized in registers and not into a panel

# Column `c` of eight is in nibble `NIBBLES[c]` of its word.
NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_STANDARD_NIBBLES = (1, 0, 3, 2, 5, 4, 7, 6)  # the same for `QuantizedWeight.codes`


class WeightConstants(NamedTuple):
    """What is compiled into the tasks that read a weight. Its shape is not, so layers reuse one task."""

    bits: int
    values: str | tuple[float, ...]  # "int" or "e4m3" for 8 bits, and always a table for 4
    k_tile_width: int
    has_zeros: bool
    wraps: bool


@cache
def weight_constants(spec: WeightSpec, table_dtype: torch.dtype) -> WeightConstants:
    """The constants of such a weight, with a 4-bit table rounded to `table_dtype`."""
    values = spec.values
    if spec.bits == 4:
        table = torch.tensor(code_values(spec.values, 4), dtype=table_dtype, device="cpu")
        values = tuple(table.tolist())
    return WeightConstants(
        bits=spec.bits, values=values, k_tile_width=k_tile_width(spec), has_zeros=spec.has_zeros, wraps=spec.wraps
    )


def padded_in_features(spec: WeightSpec) -> int:
    """K, rounded up to a multiple of `K_STEP`."""
    return ceil_div(spec.columns, K_STEP) * K_STEP


def group_size(spec: WeightSpec) -> int:
    """The columns that have one scale. A whole row is rounded up, so that it gets the widest k_tile."""
    if spec.block[1] >= spec.columns and not spec.wraps:
        return ceil_div(spec.columns, MAX_K_TILE) * MAX_K_TILE
    return spec.block[1]


def k_tile_width(spec: WeightSpec) -> int:
    """The largest power of two, up to `MAX_K_TILE`, that divides the group size."""
    return math.gcd(group_size(spec), MAX_K_TILE)


def pack(weight: QuantizedWeight) -> Packed:
    """Rearrange a weight into this layout."""
    spec = weight.spec
    padded_row_bytes = padded_in_features(spec) * spec.bits // 8
    codes = F.pad(weight.codes, (0, padded_row_bytes - weight.codes.shape[1])).contiguous()
    if spec.bits == 4:
        codes = _move_nibbles(codes.view(torch.int32), spec, sources=_STANDARD_NIBBLES, targets=NIBBLES)
    packed = {"codes": _to_tiles(codes)}

    if spec.wraps:
        blocks, splits = _wrapped_blocks(spec)
        packed["scales"] = _to_tiles(weight.scales[blocks])
        packed["splits"] = _to_tiles(splits)
        return packed

    block_of_row = torch.arange(spec.rows, device="cpu") // spec.block[0]
    packed["scales"] = _to_tiles(weight.scales[block_of_row])
    if weight.zeros is not None:
        packed["zeros"] = _to_tiles(weight.zeros[block_of_row])
    return packed


def unpack(packed: Packed, spec: WeightSpec) -> QuantizedWeight:
    """The exact inverse of `pack`."""
    codes = _from_tiles(packed["codes"], spec.rows)
    if spec.bits == 4:
        words = _move_nibbles(codes, spec, sources=NIBBLES, targets=_STANDARD_NIBBLES)
        codes = words.flatten().view(torch.uint8).view(spec.rows, -1)
    codes = codes[:, : spec.code_shape[1]].contiguous()
    row_scales = _from_tiles(packed["scales"], spec.rows)

    if spec.wraps:
        blocks, _ = _wrapped_blocks(spec)
        scales = row_scales.new_empty(spec.scale_shape)
        scales[blocks] = row_scales
        return QuantizedWeight(spec, codes, scales)

    block_height = spec.block[0]
    scales = row_scales[::block_height].contiguous()
    zeros = None
    if spec.has_zeros:
        zeros = _from_tiles(packed["zeros"], spec.rows)[::block_height].contiguous()
    return QuantizedWeight(spec, codes, scales, zeros)


def _to_tiles(matrix: Tensor) -> Tensor:
    """`[N, width]` to `[n_tiles, width, N_TILE]`."""
    missing_rows = -len(matrix) % N_TILE
    if missing_rows:
        matrix = F.pad(matrix, (0, 0, 0, missing_rows))
    return matrix.reshape(-1, N_TILE, matrix.shape[1]).transpose(1, 2).contiguous()


def _from_tiles(tiles: Tensor, out_features: int) -> Tensor:
    """`[n_tiles, width, N_TILE]` to `[N, width]`."""
    return tiles.transpose(1, 2).reshape(-1, tiles.shape[1])[:out_features].contiguous()


def _wrapped_blocks(spec: WeightSpec) -> tuple[Tensor, Tensor]:
    """For each row and k_tile, the two blocks that it can touch, and its column at which the second starts."""
    block_size = spec.block[1]
    row_starts = torch.arange(spec.rows, device="cpu")[:, None] * spec.columns
    k_tile_starts = row_starts + torch.arange(0, spec.columns, k_tile_width(spec), device="cpu")
    first_block = k_tile_starts // block_size
    second_block = first_block + 1
    blocks = torch.stack([first_block, second_block], dim=-1).flatten(1).clamp(max=spec.scale_shape[0] - 1)
    splits = (second_block * block_size - k_tile_starts).clamp(max=MAX_K_TILE)
    return blocks, splits.to(torch.uint8)


def _move_nibbles(words: Tensor, spec: WeightSpec, sources: tuple[int, ...], targets: tuple[int, ...]) -> Tensor:
    """Move nibble `sources[i]` of every int32 to nibble `targets[i]`, in runs of rows that fit in cache."""
    moved = torch.zeros_like(words)
    for rows in spec.row_runs(words.device):
        old_words = words[rows]
        new_words = moved[rows]
        for source, target in zip(sources, targets, strict=True):
            nibbles = (old_words >> 4 * source).bitwise_and_(15)
            new_words |= nibbles.bitwise_left_shift_(4 * target)
    return moved
