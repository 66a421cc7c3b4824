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
    codes, 4-bit   int32    [n_tiles, K / 8, 64]     also the low four bits of 5-bit and 6-bit codes
    high_bits      int32    [n_tiles, K / 32, 64]    the rest of those; K / 16 for 6 bits
    scales                  [n_tiles, groups, 64]    repeated for each row, if a block spans several

Scales keep their dtype. Zero points, offsets and super-scales are tiled in the same way, except that flat
super-scales are only padded, to cover the last n_tile.

A 4-bit word holds eight columns of one row. The even ones are in its low half and the odd ones in its
high half, so that one 16-bit shift brings two neighbouring columns to the bottom of the two halves:

    bit      31           16 15            0
    column  | 7 | 5 | 3 | 1 | 6 | 4 | 2 | 0 |

A byte of `high_bits` belongs with the same byte of four such words, or of two for 6 bits. From its lowest bits up,
it completes the first word's low nibble, then its high nibble, then those of the next word.

With `spec.wraps`, blocks run over the flattened weight, so each row changes scale at different columns.
A k_tile is no wider than a block, so each of its rows touches at most two blocks. Both scales are kept,
with the column at which the second takes over:

    scales         float32  [n_tiles, 2 * k_tiles, 64]
    splits         uint8    [n_tiles, k_tiles, 64]
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.plugin import Packed, QuantizedWeight, ScaleSpec, WeightSpec, ceil_div, code_values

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
RUN = 32  # `QuantizedWeight.codes` holds the low bits of so many 5-bit or 6-bit codes, and then their high bits
WHOLE_ROW = 2**40  # stands for any super-block that is as wide as its weight

# The tensors that a task may be given, in the order of its arguments.
TENSORS = (
    "codes", "high_bits", "zeros", "splits", "scales", "super_scales", "scale_constant", "offsets", "super_offsets",
)  # fmt: skip


class WeightConstants(NamedTuple):
    """What is compiled into the tasks that read a weight. Its shape is not, so layers reuse one task."""

    bits: int
    values: str | tuple[float, ...]  # as in `WeightSpec`, but for 4 bits the float tasks always get a table
    k_tile_width: int
    has_zeros: bool
    wraps: bool
    scales: ScaleSpec = ScaleSpec()
    offsets: ScaleSpec | None = None
    in_integers: bool = False  # whether the matmul is that of `tasks/integer_products.py`


@cache
def weight_constants(spec: WeightSpec, table_dtype: torch.dtype) -> WeightConstants:
    """The constants of such a weight, with a 4-bit table rounded to `table_dtype`."""
    values = spec.values
    if spec.bits == 4:
        table = torch.tensor(code_values(spec.values, 4), dtype=table_dtype, device="cpu")
        values = tuple(table.tolist())
    return WeightConstants(
        bits=spec.bits,
        values=values,
        k_tile_width=k_tile_width(spec),
        has_zeros=spec.has_zeros,
        wraps=spec.wraps,
        scales=_for_any_width(spec.scales, spec.columns),
        offsets=spec.offsets and _for_any_width(spec.offsets, spec.columns),
    )


def _for_any_width(encoding: ScaleSpec, columns: int) -> ScaleSpec:
    is_whole_row = (encoding.super_block or 0) >= columns and not encoding.flat
    return replace(encoding, super_block=WHOLE_ROW) if is_whole_row else encoding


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
    packed = {name: _to_tiles(codes) for name, codes in _arrange_codes(weight.codes, spec).items()}
    if spec.wraps:
        blocks, splits = _wrapped_blocks(spec)
        packed["scales"] = _to_tiles(weight.scales[blocks])
        packed["splits"] = _to_tiles(splits)
        return packed

    tensors = weight.tensors()
    block_of_row = torch.arange(spec.rows, device="cpu") // spec.block[0]
    for name in _names_by_row(spec):
        packed[name] = _to_tiles(tensors[name].index_select(0, block_of_row))
    if spec.scales.flat:
        assert spec.scales.super_block
        length = ceil_div(len(packed["codes"]) * N_TILE * spec.columns, spec.scales.super_block)
        packed["super_scales"] = F.pad(tensors["super_scales"], (0, length - len(tensors["super_scales"])))
        packed["scale_constant"] = tensors["scale_constant"].clone()
    return packed


def unpack(packed: Packed, spec: WeightSpec) -> QuantizedWeight:
    """The exact inverse of `pack`."""
    codes = _restore_codes(packed, spec)
    if spec.wraps:
        blocks, _ = _wrapped_blocks(spec)
        scales = packed["scales"].new_empty(spec.scale_shape)
        scales[blocks] = _from_tiles(packed["scales"], spec.rows)
        return QuantizedWeight(spec, codes, scales)

    block_height = spec.block[0]
    tensors = {name: _from_tiles(packed[name], spec.rows)[::block_height].contiguous() for name in _names_by_row(spec)}
    if spec.scales.flat:
        _, (length,) = spec.layouts()["super_scales"]
        tensors["super_scales"] = packed["super_scales"][:length].clone()
        tensors["scale_constant"] = packed["scale_constant"].clone()
    return QuantizedWeight(spec, codes, extras={}, **tensors)


def _names_by_row(spec: WeightSpec) -> list[str]:
    """The tensors besides the codes whose first axis is over rows of blocks."""
    return [name for name, (_, shape) in spec.layouts().items() if name != "codes" and len(shape) == 2]


def _arrange_codes(codes: Tensor, spec: WeightSpec) -> dict[str, Tensor]:
    """The codes of each row in this layout's order, and their high bits if those are kept apart."""
    arranged = {}
    if spec.bits in (5, 6):
        runs = codes.unflatten(1, (-1, RUN * spec.bits // 8))
        arranged["high_bits"] = _move_fields(_as_words(runs[..., RUN // 2 :]), spec, spec.bits - 4)
        codes = runs[..., : RUN // 2].flatten(1)
    bits = 8 if spec.bits == 8 else 4
    codes = F.pad(codes, (0, padded_in_features(spec) * bits // 8 - codes.shape[1]))  # or cuts a run's padding off
    arranged["codes"] = codes if bits == 8 else _move_fields(_as_words(codes), spec, 4)
    return arranged


def _restore_codes(packed: Packed, spec: WeightSpec) -> Tensor:
    def standard_bytes(name: str, bits: int) -> Tensor:
        words = _move_fields(_from_tiles(packed[name], spec.rows), spec, bits, undo=True)
        return words.flatten().view(torch.uint8).view(spec.rows, -1)

    codes = _from_tiles(packed["codes"], spec.rows) if spec.bits == 8 else standard_bytes("codes", 4)
    if spec.bits in (5, 6):
        low_bits = F.pad(codes, (0, -codes.shape[1] % (RUN // 2))).unflatten(1, (-1, RUN // 2))
        high_bits = standard_bytes("high_bits", spec.bits - 4).unflatten(1, (low_bits.shape[1], -1))
        codes = torch.cat([low_bits, high_bits], dim=2).flatten(1)
    return codes[:, : spec.code_shape[1]].contiguous()


def _as_words(rows: Tensor) -> Tensor:
    """Each row's bytes as int32. They are copied, since a file's need not be aligned."""
    return rows.clone(memory_format=torch.contiguous_format).flatten().view(torch.int32).view(len(rows), -1)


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


def _field_moves(bits: int) -> list[tuple[int, int]]:
    """For each column of a word of such fields, its place in `QuantizedWeight.codes` and its place here."""
    per_byte = 8 // bits
    moves = []
    for column in range(4 * per_byte):
        standard_byte, from_top = divmod(column, per_byte)
        step, column_in_step = divmod(column, K_STEP)
        byte, nibble = divmod(NIBBLES[column_in_step], 2)
        moves.append(((standard_byte + 1) * per_byte - 1 - from_top, byte * per_byte + 2 * step + nibble))
    return moves


def _move_fields(words: Tensor, spec: WeightSpec, bits: int, undo: bool = False) -> Tensor:
    """Reorder the fields of every int32 for this layout, in runs of rows that fit in cache."""
    moves = [(ours, standard) if undo else (standard, ours) for standard, ours in _field_moves(bits)]
    moved = torch.zeros_like(words)
    for rows in spec.row_runs(words.device):
        old_words = words[rows]
        new_words = moved[rows]
        for source, target in moves:
            fields = (old_words >> bits * source).bitwise_and_(2**bits - 1)
            new_words |= fields.bitwise_left_shift_(bits * target)
    return moved
