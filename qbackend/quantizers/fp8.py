"""FP8 weights in the e4m3 encoding."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from qbackend.plugin import (
    E4M3_MAX,
    Hessian,
    OptionError,
    QuantizedWeight,
    Quantizer,
    WeightSpec,
    block_absmax,
    round_weight,
)

BLOCK = (128, 128)


@dataclass(frozen=True)
class FP8(Quantizer):
    """FP8 with one scale for each output `"channel"`, for the whole `"tensor"`, or for each 128 x 128 `"block"`.

    `activations=True` rounds each layer's input to FP8 as well, with a scale for each token.
    """

    scales: Literal["channel", "tensor", "block"] = "channel"
    activations: bool = False

    name = "fp8"

    def __post_init__(self) -> None:
        if self.scales not in ("channel", "tensor", "block"):
            raise OptionError(f"FP8's scales must be 'channel', 'tensor' or 'block', not {self.scales!r}.")
        if not isinstance(self.activations, bool):
            raise OptionError(f"FP8's activations must be True or False, not {self.activations!r}.")

    def is_blockwise(self) -> bool:
        return True

    def spec(self, rows: int, columns: int) -> WeightSpec:
        blocks = {"channel": (1, columns), "tensor": (rows, columns), "block": BLOCK}
        return WeightSpec(rows, columns, bits=8, values="e4m3", block=blocks[self.scales], fp8_inputs=self.activations)

    def quantize(self, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
        spec = self.spec(*weight.shape)
        # CUDA divides by a constant through its reciprocal, so multiply everywhere to get the same bits.
        scales = block_absmax(weight, spec) * (1 / E4M3_MAX)
        # Other tools load scales in the model's dtype. Rounded up to bfloat16, they survive that and clip nothing.
        return round_weight(weight, spec, _round_up_to_bfloat16(scales), hessian)


def _round_up_to_bfloat16(scales: Tensor) -> Tensor:
    """Round non-negative float32 numbers up until their low 16 bits, which bfloat16 lacks, are zero."""
    low_bits = 0xFFFF
    rounded = (scales.view(torch.int32) + low_bits) & ~low_bits
    return rounded.view(torch.float32)
