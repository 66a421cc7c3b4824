"""Symmetric integer weights, rounded by GPTQ."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from qbackend.plugin import Hessian, OptionError, QuantizedWeight, Quantizer, WeightSpec, block_absmax, round_weight

GROUP_SIZES = (128, 64, 32)  # the ones that vLLM supports
SMALLEST_FLOAT16 = 2.0**-24


@dataclass(frozen=True)
class Int8GPTQ(Quantizer):
    """8-bit integers with a scale for each group of `group_size` inputs, rounded by GPTQ on calibration data.

    Where `group_size` does not divide every layer's width, the next smaller size that does is used. A layer
    that no size divides gets one scale for each output, which is also what `group_size=-1` asks for.

    `damping` is added to the Hessian's diagonal, as a fraction of that diagonal's mean. `activation_order` rounds
    the columns with the largest inputs first.
    """

    group_size: int = 128
    damping: float = 0.1
    activation_order: bool = True

    name = "int8-gptq"
    aliases = ("int8",)
    needs_calibration = True
    bits: ClassVar[int] = 8

    def __post_init__(self) -> None:
        if not isinstance(self.group_size, int) or self.group_size not in (*GROUP_SIZES, -1):
            raise OptionError(f"GPTQ's group_size must be 32, 64, 128 or -1, not {self.group_size!r}.")
        is_number = isinstance(self.damping, int | float) and not isinstance(self.damping, bool)
        if not (is_number and 0 < self.damping < math.inf):
            raise OptionError(f"GPTQ's damping must be a positive number, not {self.damping!r}.")
        if not isinstance(self.activation_order, bool):
            raise OptionError(f"GPTQ's activation_order must be True or False, not {self.activation_order!r}.")

    def for_widths(self, widths: set[int]) -> Quantizer:
        # One size for the whole model, since transformers cannot read a file that mixes them.
        sizes = {self.spec(1, width).block[1] for width in widths} & set(GROUP_SIZES)
        if not sizes or self.group_size == -1:
            return self
        return replace(self, group_size=min(sizes))

    def is_blockwise(self) -> bool:
        return True

    def spec(self, rows: int, columns: int) -> WeightSpec:
        usable_sizes = [size for size in GROUP_SIZES if size <= self.group_size and columns % size == 0]
        group_size = max(usable_sizes, default=columns)
        return WeightSpec(rows, columns, bits=self.bits, values="int", block=(1, group_size))

    def quantize(self, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
        spec = self.spec(*weight.shape)
        exact_scales = block_absmax(weight, spec) * (2 / (2**self.bits - 1))
        scales = _round_to_float16(exact_scales)  # as GPTQ files hold them
        return round_weight(weight, spec, scales, hessian, damping=self.damping, activation_order=self.activation_order)


def _round_to_float16(scales: Tensor) -> Tensor:
    """Round float32 scales to float16's precision. Subnormal ones go up, since rounding down would clip their group."""
    is_subnormal = scales < torch.finfo(torch.float16).tiny
    return torch.where(is_subnormal, scales + SMALLEST_FLOAT16, scales).half().float()
