"""How the CUDA kernels lay a weight out in memory.

An `[out_features, in_features]` weight is padded, and cut into strips of 16 rows (the height of a tensor-core tile)
and k-tiles of 64 columns:

                  k-tile 0    k-tile 1    k-tile 2
                +-----------+-----------+-----------+
    strip 0     |     0     |     1     |     2     |   16 rows       The numbers give the order in memory.
                +-----------+-----------+-----------+                 Each cell is row-major, and is what a
    strip 1     |     3     |     4     |     5     |                 warp reads at a time.
                +-----------+-----------+-----------+
                 64 columns

So the codes are `[strip, k_tile, row, byte]`. A row of a k-tile has 64 bytes of 8-bit codes, or 32 bytes of 4-bit
ones, where byte `j` has column `j` in its low nibble and column `j + 32` in its high one.

Scales and zero points are `[strip, group, row, 1]`, and are repeated for each row where a block spans several. The
exception is blocks that wrap from one row to the next, whose scales stay flat.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.plugin import Packed, QuantizedWeight, WeightSpec, pack_codes, unpack_codes

# The Triton kernels are written for these sizes, and spell them as numbers.
STRIP = 16
K_TILE = 64


def _to_strips(matrix: Tensor, tile_width: int) -> Tensor:
    """`[rows, columns]` to `[strip, columns / tile_width, row, tile_width]`, with the last strip padded."""
    padded = F.pad(matrix, (0, 0, 0, -len(matrix) % STRIP))
    tiles = padded.reshape(-1, STRIP, matrix.shape[1] // tile_width, tile_width)
    return tiles.transpose(1, 2).contiguous()


def _from_strips(strips: Tensor, rows: int) -> Tensor:
    return strips.transpose(1, 2).flatten(2).flatten(0, 1)[:rows]


def pack(weight: QuantizedWeight) -> Packed:
    """Rearrange a weight into the kernels' layout."""
    spec = weight.spec
    codes = unpack_codes(weight.codes, spec.bits, spec.columns)
    codes = F.pad(codes, (0, -spec.columns % K_TILE))
    if spec.bits == 4:
        low, high = codes.unflatten(1, (-1, 2, K_TILE // 2)).unbind(2)
        codes = (low + high * 16).flatten(1)
    packed = {"codes": _to_strips(codes, K_TILE * spec.bits // 8)}
    if spec.wraps:
        packed["scales"] = weight.scales.clone()
        return packed
    block_of_row = torch.arange(spec.rows, device=codes.device) // spec.block[0]
    packed["scales"] = _to_strips(weight.scales[block_of_row], 1)
    if weight.zeros is not None:
        packed["zeros"] = _to_strips(weight.zeros[block_of_row], 1)
    return packed


def unpack(packed: Packed, spec: WeightSpec) -> QuantizedWeight:
    """The inverse of `pack`."""
    codes = packed["codes"]
    if spec.bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    codes = _from_strips(codes, spec.rows)[:, : spec.columns]
    codes = pack_codes(codes, spec.bits).contiguous()
    if spec.wraps:
        return QuantizedWeight(spec, codes, packed["scales"])

    def per_block(strips: Tensor) -> Tensor:
        return _from_strips(strips, spec.rows)[:: spec.block[0]].contiguous()

    scales = per_block(packed["scales"])
    zeros = per_block(packed["zeros"]) if spec.has_zeros else None
    return QuantizedWeight(spec, codes, scales, zeros)
