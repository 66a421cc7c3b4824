"""NF4, with the codes and scales that bitsandbytes gives, or better ones from calibration."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from qbackend.plugin import (
    NF4_VALUES,
    BitsAndBytesScales,
    Hessian,
    OptionError,
    QuantizedWeight,
    Quantizer,
    WeightSpec,
    block_absmax,
    refit_scales,
    round_weight,
    search_scales,
)

DAMPING = 0.3  # errors this large must not be pushed into directions that the calibration text barely saw


@dataclass(frozen=True)
class NF4(Quantizer):
    """4-bit NormalFloat, with a scale for each `block_size` weights.

    `double_quant=True` rounds the scales to 8 bits as well, which makes the saved file smaller, and with a kernel
    that reads such scales, the model in memory.
    """

    block_size: int = 64
    double_quant: bool = False

    name = "nf4"
    values = NF4_VALUES

    def __post_init__(self) -> None:
        sizes = BitsAndBytesScales.BLOCK_SIZES
        if not isinstance(self.block_size, int) or self.block_size not in sizes:
            raise OptionError(f"NF4's block_size must be one of {sizes}, not {self.block_size!r}.")
        if not isinstance(self.double_quant, bool):
            raise OptionError(f"NF4's double_quant must be True or False, not {self.double_quant!r}.")

    def is_blockwise(self) -> bool:
        return not self.double_quant

    def spec(self, rows: int, columns: int) -> WeightSpec:
        wraps = columns % self.block_size != 0  # bitsandbytes cuts the flattened weight into blocks
        spec = WeightSpec(rows, columns, bits=4, values=self.values, block=(1, self.block_size), wraps=wraps)
        if self.double_quant:
            return replace(spec, scales=BitsAndBytesScales.double_quantized(_scale_values(), self.block_size))
        return spec

    def quantize(self, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
        spec = self.spec(*weight.shape).with_float32_scales()
        scales = block_absmax(weight, spec)
        if hessian is None:
            quantized = round_weight(weight, spec, scales)
        else:
            scales = search_scales(weight, spec, scales, hessian)
            quantized = round_weight(weight, spec, scales, hessian, damping=DAMPING)
            quantized = refit_scales(weight, quantized, hessian)
        return _double_quantize(quantized, self.spec(*weight.shape)) if self.double_quant else quantized


class FP4(NF4):
    """bitsandbytes' default 4-bit type, for code that asks for it. NF4 loses less at the same size."""

    name = "fp4"
    values = BitsAndBytesScales.FP4_VALUES


@cache
def _scale_values() -> tuple[float, ...]:
    """bitsandbytes' 8-bit table: seven decades, each cut twice as finely as the one below."""
    magnitudes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        midpoints = (edges[:-1] + edges[1:]) / 2
        magnitudes += (10 ** (decade - 6) * midpoints).tolist()
    return tuple(sorted([0.0, 1.0, *magnitudes, *(-magnitude for magnitude in magnitudes)]))


def _double_quantize(weight: QuantizedWeight, spec: WeightSpec) -> QuantizedWeight:
    """Round a weight's scales to 8 bits, as `spec` describes them."""
    scales = weight.scales.cpu().view(1, -1)
    mean = scales.double().mean().float()  # in float64, so that the order of the sum cannot show
    centred_scales = scales - mean
    block = (1, BitsAndBytesScales.NESTED_BLOCK_SIZE)
    scale_spec = WeightSpec(rows=1, columns=scales.numel(), bits=8, values=_scale_values(), block=block)
    rounded = round_weight(centred_scales, scale_spec, block_absmax(centred_scales, scale_spec))
    return QuantizedWeight(
        spec,
        codes=weight.codes,
        scales=rounded.codes.view(spec.scale_shape),
        super_scales=rounded.scales.flatten(),
        scale_constant=mean.reshape(1),
    ).to(weight.codes.device)
