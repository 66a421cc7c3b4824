"""A layer's tensors and encoding, as the programs take them."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qbackend.backends.cuda import ptx
from qbackend.backends.cuda.layout import WINDOW
from qbackend.plugin import Packed, WeightSpec, code_values


class Encoding(NamedTuple):
    """What a program is compiled for. Layers that have the same one can share a launch."""

    bits: int  # 16 for a dense weight
    values: Any
    group: int  # columns to a scale, or 0 for one a row
    wraps: bool
    has_zeros: bool


class Operand(NamedTuple):
    encoding: Encoding
    width: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    bias: Tensor | None

    def halves(self) -> list["Operand"]:
        """The two halves of the outputs, if a strip ends between them."""
        width = self.width // 2
        parts = (tensor.chunk(2) for tensor in (self.codes, self.scales, self.zeros))
        biases = (None, None) if self.bias is None else self.bias.chunk(2)
        return [Operand(self.encoding, width, *half) for half in zip(*parts, biases, strict=True)]


def operand(packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Operand:
    group = 0 if spec.block[1] >= spec.columns and not spec.wraps else spec.block[1]
    encoding, codes = Encoding(spec.bits, spec.values, group, spec.wraps, spec.has_zeros), packed["codes"]
    return Operand(encoding, spec.rows, codes, packed["scales"], packed.get("zeros", codes), bias)


def dense_operand(weight: Tensor, bias: Tensor | None) -> Operand:
    return Operand(Encoding(16, None, 0, False, False), len(weight), weight, weight, weight, bias)


@cache
def decoder(encoding: Encoding, dtype: torch.dtype, device: torch.device) -> tuple[Tensor | None, str | None]:
    """The value of each code, and the PTX that gives the same without reading memory."""
    if encoding.bits == 16:
        return None, None
    values = code_values(encoding.values, encoding.bits)
    with torch.inference_mode(False):
        table = torch.tensor(values, dtype=torch.float32, device=device)
    if dtype == torch.float32:
        return table, None
    return table, ptx.decode_nibbles(values, dtype) if encoding.bits == 4 else ptx.decode_bytes(encoding.values, dtype)


def suits_fragments(layer: Operand, columns: int, dtype: torch.dtype) -> bool:
    """Whether the programs that are written from one thread's view can take it."""
    whole_windows = columns % WINDOW == 0 and layer.encoding.group % WINDOW == 0 and not layer.encoding.wraps
    return whole_windows and dtype != torch.float32 and layer.codes.data_ptr() % 16 == 0
