"""How the CUDA kernels lay a weight out: `[strip, window, row, byte]`.

A strip is the 16 output rows of one tensor-core tile, and a window is 64 columns, so a warp reads one
contiguous piece for each. A 4-bit byte holds a window's column `j` low and column `j + 32` high. Scales
and zero points are `[strip, group, row]`, except that scales of blocks that wrap stay flat.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.plugin import Packed, QuantizedWeight, WeightSpec, pack_codes, unpack_codes

STRIP, WINDOW = 16, 64


def _in_strips(matrix: Tensor, width: int) -> Tensor:
    padded = F.pad(matrix, (0, 0, 0, -len(matrix) % STRIP))
    return padded.reshape(-1, STRIP, matrix.shape[1] // width, width).transpose(1, 2).contiguous()


def _in_rows(strips: Tensor, rows: int) -> Tensor:
    return strips.transpose(1, 2).flatten(2).flatten(0, 1)[:rows]


def pack(weight: QuantizedWeight) -> Packed:
    spec = weight.spec
    codes = F.pad(unpack_codes(weight.codes, spec.bits, spec.columns), (0, -spec.columns % WINDOW))
    if spec.bits == 4:
        low, high = codes.unflatten(1, (-1, 2, WINDOW // 2)).unbind(2)
        codes = (low + high * 16).flatten(1)
    packed = {"codes": _in_strips(codes, WINDOW * spec.bits // 8)}
    if spec.wraps:
        return packed | {"scales": weight.scales.clone()}
    block_rows = torch.arange(spec.rows, device=codes.device) // spec.block[0]
    per_block = {"scales": weight.scales, "zeros": weight.zeros}
    return packed | {name: _in_strips(part[block_rows], 1) for name, part in per_block.items() if part is not None}


def unpack(packed: Packed, spec: WeightSpec) -> QuantizedWeight:
    codes = packed["codes"]
    if spec.bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    codes = pack_codes(_in_rows(codes, spec.rows)[:, : spec.columns], spec.bits).contiguous()
    if spec.wraps:
        return QuantizedWeight(spec, codes, packed["scales"])
    names = ["scales", "zeros"][: 1 + spec.has_zeros]
    scales, *zeros = (_in_rows(packed[name], spec.rows)[:: spec.block[0]].contiguous() for name in names)
    return QuantizedWeight(spec, codes, scales, next(iter(zeros), None))
