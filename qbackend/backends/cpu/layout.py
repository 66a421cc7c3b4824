"""How the CPU kernel lays a weight out. One layout serves every instruction set.

A tile is 64 output rows, which lie across vector lanes, so that no sum ever crosses lanes. Its columns
go in windows: runs that share a scale. 8-bit codes are stored `[tile, column, row]`. 4-bit codes are
`[tile, column / 8, row]` 32-bit words, with the even columns in the low half and the odd in the high.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.plugin import Packed, QuantizedWeight, WeightSpec, ceil_div

TILE = 64
STEP = 8  # columns are padded to a multiple of this
PANEL = 128  # the widest window, and the columns decoded at once for a large batch
ROW_BLOCK = 192  # input rows that share one decoding of a tile
SWEEP_ROWS = 6  # input rows whose sums fit in registers
DIRECT_ROWS = 4  # up to here, weights are decoded in registers and not into a panel


def padded_columns(spec: WeightSpec) -> int:
    return ceil_div(spec.columns, STEP) * STEP


def group_columns(spec: WeightSpec) -> int:
    """Columns that share a scale, counting a whole row as a multiple of every window."""
    whole_row = spec.block[1] >= spec.columns and not spec.wraps
    return ceil_div(spec.columns, PANEL) * PANEL if whole_row else spec.block[1]


def window_columns(spec: WeightSpec) -> int:
    return math.gcd(group_columns(spec), PANEL)


def _tiled(matrix: Tensor) -> Tensor:
    short = -len(matrix) % TILE
    padded = F.pad(matrix, (0, 0, 0, short)) if short else matrix
    return padded.reshape(-1, TILE, matrix.shape[1]).transpose(1, 2).contiguous()


def _untiled(tiles: Tensor, rows: int) -> Tensor:
    return tiles.transpose(1, 2).reshape(-1, tiles.shape[1])[:rows].contiguous()


def _wrapped_blocks(spec: WeightSpec) -> tuple[Tensor, Tensor]:
    """The two blocks that each window of each row can touch, and the column in it where the second starts."""
    starts = torch.arange(0, spec.columns, window_columns(spec), device="cpu")
    flat = torch.arange(spec.rows, device="cpu")[:, None] * spec.columns + starts
    first = flat // spec.block[1]
    blocks = torch.stack([first, first + 1], dim=-1).flatten(1).clamp(max=spec.scale_shape[0] - 1)
    return blocks, ((first + 1) * spec.block[1] - flat).clamp(max=PANEL).to(torch.uint8)


# Column c of eight sits in nibble NIBBLES[c] of its word.
NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_STORED_NIBBLES = (1, 0, 3, 2, 5, 4, 7, 6)


def _move_nibbles(words: Tensor, spec: WeightSpec, sources: tuple[int, ...], targets: tuple[int, ...]) -> Tensor:
    moved = torch.zeros_like(words)
    for run in spec.row_runs(words.device):
        given, found = words[run], moved[run]
        for source, target in zip(sources, targets, strict=True):
            found |= (given >> 4 * source).bitwise_and_(15).bitwise_left_shift_(4 * target)
    return moved


def pack(weight: QuantizedWeight) -> Packed:
    spec, codes = weight.spec, weight.codes
    codes = F.pad(codes, (0, padded_columns(spec) * spec.bits // 8 - codes.shape[1])).contiguous()
    if spec.bits == 4:
        codes = _move_nibbles(codes.view(torch.int32), spec, _STORED_NIBBLES, NIBBLES)
    packed = {"codes": _tiled(codes)}
    if spec.wraps:
        blocks, splits = _wrapped_blocks(spec)
        return packed | {"scales": _tiled(weight.scales[blocks]), "splits": _tiled(splits)}
    block_rows = torch.arange(spec.rows, device="cpu") // spec.block[0]
    per_block = {"scales": weight.scales, "zeros": weight.zeros}
    return packed | {name: _tiled(part[block_rows]) for name, part in per_block.items() if part is not None}


def unpack(packed: Packed, spec: WeightSpec) -> QuantizedWeight:
    codes, scales = _untiled(packed["codes"], spec.rows), _untiled(packed["scales"], spec.rows)
    if spec.bits == 4:
        codes = _move_nibbles(codes, spec, NIBBLES, _STORED_NIBBLES).flatten().view(torch.uint8).view(spec.rows, -1)
    codes = codes[:, : spec.code_shape[1]].contiguous()
    if spec.wraps:
        flat = scales.new_empty(spec.scale_shape)
        flat[_wrapped_blocks(spec)[0]] = scales
        return QuantizedWeight(spec, codes, flat)
    zeros = _untiled(packed["zeros"], spec.rows)[:: spec.block[0]].contiguous() if spec.has_zeros else None
    return QuantizedWeight(spec, codes, scales[:: spec.block[0]].contiguous(), zeros)
