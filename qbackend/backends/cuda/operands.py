"""A layer's tensors and encoding, as the kernels take them."""

from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qbackend.backends.cuda import ptx
from qbackend.backends.cuda.cards import card
from qbackend.backends.cuda.layout import K_TILE
from qbackend.plugin import Packed, ScaleSpec, WeightSpec, ceil_div, code_values

RUN = 16  # the columns that the gemv kernel takes to have one scale


class Encoding(NamedTuple):
    """What a kernel is compiled for. Layers that have the same encoding can share a launch."""

    bits: int  # 16 for a dense weight, whatever its dtype
    values: Literal["int", "uint", "e4m3"] | tuple[float, ...] | None  # as in `WeightSpec`, or None for a dense weight
    group_size: int  # input features to a scale, or 0 for one float32 scale a row
    wraps: bool
    has_zeros: bool
    row_major: bool  # the codes lie as cuBLAS takes them, and not in strips
    scales: ScaleSpec = ScaleSpec()  # and the offsets, which "uint" codes have
    is_compact: bool = False  # it has some of `WEIGHT_FEATURES`, which only the gemv and tiled kernels know

    @property
    def is_dense(self) -> bool:
        return self.bits == 16

    @property
    def suits_fragments(self) -> bool:
        return self.group_size % K_TILE == 0 and not self.wraps and not self.is_compact


DENSE = Encoding(bits=16, values=None, group_size=0, wraps=False, has_zeros=False, row_major=True)


class Operand(NamedTuple):
    """The weight side of a matmul."""

    encoding: Encoding
    out_features: int
    weight_tensors: tuple[Tensor, ...]  # as `programs.blocks` lists them. The codes stand in for those that it lacks
    bias: Tensor | None

    @property
    def codes(self) -> Tensor:
        return self.weight_tensors[0]

    @property
    def scales(self) -> Tensor:
        return self.weight_tensors[1]

    def halves(self) -> list["Operand"]:
        """Split a fused gate and up projection in two. Each half must be a whole number of strips."""
        tensors = zip(*(tensor.chunk(2) for tensor in self.weight_tensors), strict=True)
        biases = (None, None) if self.bias is None else self.bias.chunk(2)
        return [Operand(self.encoding, self.out_features // 2, *half) for half in zip(tensors, biases, strict=True)]


@cache
def encoding_of(spec: WeightSpec, row_major: bool = False) -> Encoding:
    """The encoding of what `operand` gives."""
    is_compact = bool(spec.features)
    group_size = spec.block[1]
    if group_size >= spec.columns and not spec.wraps:
        group_size = ceil_div(spec.columns, K_TILE) * K_TILE if is_compact else 0
    return Encoding(spec.bits, spec.values, group_size, spec.wraps, spec.has_zeros, row_major, spec.scales, is_compact)


def operand(packed: Packed, spec: WeightSpec, bias: Tensor | None, row_major: bool = False) -> Operand:
    """The operand for what `layout.pack` made of a weight, or for several experts' weights stacked.

    With `row_major`, it is for what `FP8MatmulKernel` keeps: the plain codes, and a scale for each row.
    """
    encoding = encoding_of(spec, row_major)
    codes = packed["codes"]
    shifts = packed.get("zeros" if spec.has_zeros else "offsets", codes)
    tensors: tuple[Tensor, ...] = (codes, packed["scales"], shifts)
    if encoding.is_compact:
        super_shifts = "scale_constant" if spec.scales.flat else "super_offsets"
        tensors += tuple(packed.get(name, codes) for name in ("super_scales", super_shifts, "high_bits"))
    return Operand(encoding, spec.rows, tensors, bias)


def dense_operand(weight: Tensor, bias: Tensor | None) -> Operand:
    """The operand for an unquantized, row-major weight."""
    return Operand(DENSE, len(weight), (weight, weight, weight), bias)


class Dequantizer(NamedTuple):
    """Two ways for a kernel to turn codes into values. A dense weight has neither."""

    code_values: Tensor | None  # the float32 value of each code, and then of each 8-bit scale
    ptx: str | None  # gives the same values without reading memory, where the dtype and the GPU allow


@cache
def dequantizer(encoding: Encoding, dtype: torch.dtype, device: torch.device) -> Dequantizer:
    """How to dequantize an encoding to `dtype`."""
    if encoding.values is None:
        return Dequantizer(code_values=None, ptx=None)
    values = code_values(encoding.values, encoding.bits)
    scale_values = encoding.scales.table().tolist() if encoding.scales.is_8_bit else []
    with torch.inference_mode(False):  # the table outlives this call
        table = torch.tensor([*values, *scale_values], dtype=torch.float32, device=device)
    if dtype == torch.float32 or card(device).is_plain:
        return Dequantizer(table, ptx=None)
    if encoding.bits == 4:
        return Dequantizer(table, ptx.dequantize_4bit(values, dtype))
    if encoding.bits == 8 and encoding.values != "uint":
        return Dequantizer(table, ptx.dequantize_8bit(encoding.values, dtype))
    return Dequantizer(table, ptx=None)


def _has_whole_k_tiles(layer: Operand, in_features: int) -> bool:
    return in_features % K_TILE == 0 and layer.codes.data_ptr() % 16 == 0


def has_fragment_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels built on `programs.fragments` (skinny and warpgroup) run on this GPU, in this dtype."""
    return dtype != torch.float32 and not card(device).is_plain


def suits_fragments(layer: Operand, in_features: int, dtype: torch.dtype) -> bool:
    """Whether those kernels can take this layer."""
    has_kernels = has_fragment_kernels(layer.codes.device, dtype)
    return has_kernels and layer.encoding.suits_fragments and _has_whole_k_tiles(layer, in_features)


def suits_gemv(layer: Operand, in_features: int, dtype: torch.dtype) -> bool:
    """Whether the gemv kernel can take this layer. It has float32 only on the GPUs that run plain Triton."""
    encoding = layer.encoding
    is_regular = encoding.group_size % RUN == 0 and not encoding.wraps and encoding.row_major == encoding.is_dense
    has_kernel = dtype != torch.float32 or card(layer.codes.device).is_plain
    return has_kernel and is_regular and _has_whole_k_tiles(layer, in_features)


def gathers(layer: Operand, dtype: torch.dtype) -> bool:
    """Whether the tiled kernel may load a value or a scale for each weight, which leaves room only for small tiles."""
    encoding = layer.encoding
    looks_up = not has_fragment_kernels(layer.codes.device, dtype) or (encoding.bits, encoding.values) == (8, "uint")
    return looks_up or encoding.wraps or encoding.group_size % RUN != 0
