"""A layer's tensors and encoding, as the kernels take them."""

from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qbackend.backends.cuda import ptx
from qbackend.backends.cuda.layout import K_TILE
from qbackend.plugin import Packed, WeightSpec, code_values


class Encoding(NamedTuple):
    """What a kernel is compiled for. Layers that have the same encoding can share a launch."""

    bits: int  # 16 for a dense weight
    values: Literal["int", "e4m3"] | tuple[float, ...] | None  # as in `WeightSpec`, or None for a dense weight
    group_size: int  # input features to a scale, or 0 for one scale a row
    wraps: bool
    has_zeros: bool
    row_major: bool  # the codes lie as cuBLAS takes them, and not in strips

    @property
    def is_dense(self) -> bool:
        return self.bits == 16


DENSE = Encoding(bits=16, values=None, group_size=0, wraps=False, has_zeros=False, row_major=True)


class Operand(NamedTuple):
    """The weight side of a matmul. Where there are no scales or zero points, `codes` is their placeholder."""

    encoding: Encoding
    out_features: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    bias: Tensor | None

    @property
    def weight_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scales, self.zeros

    def halves(self) -> list["Operand"]:
        """Split a fused gate and up projection in two. Each half must be a whole number of strips."""
        codes = self.codes.chunk(2)
        scales = self.scales.chunk(2)
        zeros = self.zeros.chunk(2)
        biases = (None, None) if self.bias is None else self.bias.chunk(2)
        return [
            Operand(self.encoding, self.out_features // 2, codes[half], scales[half], zeros[half], biases[half])
            for half in range(2)
        ]


def operand(packed: Packed, spec: WeightSpec, bias: Tensor | None, row_major: bool = False) -> Operand:
    """The operand for what `layout.pack` made of a weight, or for several experts' weights stacked.

    With `row_major`, it is for what `FP8MatmulKernel` keeps: the plain codes, and a scale for each row.
    """
    one_scale_a_row = spec.block[1] >= spec.columns and not spec.wraps
    group_size = 0 if one_scale_a_row else spec.block[1]
    encoding = Encoding(spec.bits, spec.values, group_size, spec.wraps, spec.has_zeros, row_major)
    codes = packed["codes"]
    return Operand(encoding, spec.rows, codes, packed["scales"], packed.get("zeros", codes), bias)


def dense_operand(weight: Tensor, bias: Tensor | None) -> Operand:
    """The operand for an unquantized, row-major weight."""
    return Operand(DENSE, out_features=len(weight), codes=weight, scales=weight, zeros=weight, bias=bias)


class Dequantizer(NamedTuple):
    """Two ways for a kernel to turn codes into values. A dense weight has neither."""

    code_values: Tensor | None  # the float32 value of each code
    ptx: str | None  # gives the same values without reading memory, in 16-bit dtypes only


@cache
def dequantizer(encoding: Encoding, dtype: torch.dtype, device: torch.device) -> Dequantizer:
    """How to dequantize an encoding to `dtype`."""
    if encoding.values is None:
        return Dequantizer(code_values=None, ptx=None)
    values = code_values(encoding.values, encoding.bits)
    with torch.inference_mode(False):  # the table outlives this call
        table = torch.tensor(values, dtype=torch.float32, device=device)
    if dtype == torch.float32:
        return Dequantizer(table, ptx=None)
    if encoding.bits == 4:
        return Dequantizer(table, ptx.dequantize_4bit(values, dtype))
    return Dequantizer(table, ptx.dequantize_8bit(encoding.values, dtype))


def suits_fragments(layer: Operand, in_features: int, dtype: torch.dtype) -> bool:
    """Whether the kernels built on `programs.fragments` (skinny and warpgroup) can take this layer."""
    encoding = layer.encoding
    whole_k_tiles = in_features % K_TILE == 0 and encoding.group_size % K_TILE == 0 and not encoding.wraps
    return whole_k_tiles and dtype != torch.float32 and layer.codes.data_ptr() % 16 == 0
