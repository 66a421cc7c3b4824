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

    `activations` rounds each layer's input to FP8 as well, with a scale for each token.
    """

    scales: Literal["channel", "tensor", "block"] = "channel"
    activations: bool = False

    name = "fp8"

    def __post_init__(self) -> None:
        if self.scales not in ("channel", "tensor", "block"):
            raise OptionError(f"FP8's scales must be 'channel', 'tensor' or 'block', not {self.scales!r}.")
        if not isinstance(self.activations, bool):
            raise OptionError(f"FP8's activations must be True or False, not {self.activations!r}.")

    def spec(self, rows: int, columns: int) -> WeightSpec:
        block = {"channel": (1, columns), "tensor": (rows, columns), "block": BLOCK}[self.scales]
        return WeightSpec(rows, columns, 8, "e4m3", block, fp8_inputs=self.activations)

    def quantize(self, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
        spec = self.spec(*weight.shape)
        # CUDA divides by a constant through its reciprocal, so multiply everywhere to get the same bits.
        exact = block_absmax(weight, spec) * (1 / E4M3_MAX)
        # Other tools load scales in the model's dtype. Rounded up to bfloat16, they survive that and clip nothing.
        scales = ((exact.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
        return round_weight(weight, spec, scales, hessian)
