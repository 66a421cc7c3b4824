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

5-bit and 6-bit codes have their low four bits there. The rest are in `high_bits`, which is `[strip, k_tile, row, byte]`
too, with the first column in a row's lowest bits.

Scales, zero points, offsets and super-scales keep their dtypes. They are `[strip, group, row, 1]`, and are repeated for
each row where a block spans several. The exception is what runs over the flattened weight, which stays flat.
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


def _bit_positions(bits: int, device: torch.device) -> Tensor:
    """Where each of the codes that share a byte of `high_bits` has its own."""
    return torch.arange(0, 8, bits - 4, dtype=torch.uint8, device=device)


def pack(weight: QuantizedWeight) -> Packed:
    """Rearrange a weight into the kernels' layout."""
    spec = weight.spec
    codes = unpack_codes(weight.codes, spec.bits, spec.columns)
    codes = F.pad(codes, (0, -spec.columns % K_TILE))
    packed = {}
    if spec.bits == 8:
        packed["codes"] = _to_strips(codes, K_TILE)
    else:
        low, high = codes.unflatten(1, (-1, 2, K_TILE // 2)).unbind(2)
        packed["codes"] = _to_strips(((low & 15) | (high << 4)).flatten(1), K_TILE // 2)
    if spec.bits in (5, 6):
        positions = _bit_positions(spec.bits, codes.device)
        high_bits = ((codes >> 4).unflatten(1, (-1, len(positions))) << positions).sum(2, dtype=torch.uint8)
        packed["high_bits"] = _to_strips(high_bits, K_TILE // len(positions))

    block_of_row = torch.arange(spec.rows, device=codes.device) // spec.block[0]
    for name in _names_for_blocks(spec):
        tensor = getattr(weight, name)
        packed[name] = tensor.clone() if tensor.ndim == 1 else _to_strips(tensor[block_of_row], 1)
    return packed


def unpack(packed: Packed, spec: WeightSpec) -> QuantizedWeight:
    """The inverse of `pack`."""
    codes = packed["codes"]
    if spec.bits != 8:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    if spec.bits in (5, 6):
        high_bits = packed["high_bits"][..., None] >> _bit_positions(spec.bits, codes.device)
        codes |= (high_bits.flatten(-2) & (2 ** (spec.bits - 4) - 1)) << 4
    codes = _from_strips(codes, spec.rows)[:, : spec.columns]
    codes = pack_codes(codes, spec.bits).contiguous()

    def per_block(tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == 1 else _from_strips(tensor, spec.rows)[:: spec.block[0]].contiguous()

    return QuantizedWeight(
        spec, codes, extras={}, **{name: per_block(packed[name]) for name in _names_for_blocks(spec)}
    )


def _names_for_blocks(spec: WeightSpec) -> list[str]:
    return [name for name in spec.layouts() if name != "codes"]
