"""NF4, with the codes and scales that bitsandbytes gives, or better ones from calibration."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from qbackend.plugin import (
    NF4_VALUES,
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

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
NESTED_BLOCK = 256
DAMPING = 0.3  # errors this large must not be pushed into directions that the calibration text barely saw


@dataclass(frozen=True)
class NF4(Quantizer):
    """4-bit NormalFloat. `double_quant` rounds the scales to 8 bits as well."""

    block_size: int = 64
    double_quant: bool = False

    name = "nf4"

    def __post_init__(self) -> None:
        if not isinstance(self.block_size, int) or self.block_size not in BLOCK_SIZES:
            raise OptionError(f"NF4's block_size must be one of {BLOCK_SIZES}, not {self.block_size!r}.")
        if not isinstance(self.double_quant, bool):
            raise OptionError(f"NF4's double_quant must be True or False, not {self.double_quant!r}.")

    def spec(self, rows: int, columns: int) -> WeightSpec:
        return WeightSpec(rows, columns, 4, NF4_VALUES, (1, self.block_size), wraps=columns % self.block_size != 0)

    def quantize(self, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
        spec = self.spec(*weight.shape)
        scales = block_absmax(weight, spec)
        if hessian is None:
            quantized = round_weight(weight, spec, scales)
        else:
            quantized = round_weight(
                weight, spec, search_scales(weight, spec, scales, hessian), hessian, damping=DAMPING
            )
            quantized = refit_scales(weight, quantized, hessian)
        if not self.double_quant:
            return quantized
        rounded, nested = _round_scales(quantized.scales)
        return replace(quantized, scales=rounded, extras=nested)


@cache
def _scale_values() -> tuple[float, ...]:
    """bitsandbytes' 8-bit table: seven decades, each cut twice as finely as the one below."""
    magnitudes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        magnitudes += (10 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2)).tolist()
    return tuple(sorted([0.0, 1.0, *magnitudes, *(-magnitude for magnitude in magnitudes)]))


def _round_scales(scales: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    flat = scales.cpu().view(1, -1)
    offset = flat.double().mean().float()  # in float64, so that the order of the sum cannot show
    spec = WeightSpec(1, flat.numel(), 8, _scale_values(), (1, NESTED_BLOCK))
    nested = round_weight(flat - offset, spec, block_absmax(flat - offset, spec))
    extras = {
        "absmax": nested.codes.flatten(),
        "nested_absmax": nested.scales.flatten(),
        "nested_quant_map": spec.table(),
        "nested_offset": offset,
    }
    return (nested.decode() + offset).view_as(scales).to(scales.device), extras
