"""The CUDA kernel: what it accepts, and on which cards."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from qbackend.backends.cuda import layout
from qbackend.plugin import Kernel, Packed, QuantizedWeight, WeightSpec

OLDEST_TRITON = (3, 6)


@cache
def triton_refusal(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "needs an NVIDIA card from Ampere on"
    if find_spec("triton") is None:
        return "needs Triton, which is not installed"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return f"needs Triton {'.'.join(map(str, OLDEST_TRITON))} or later, not {triton.__version__}"
    return None


class TritonKernel(Kernel):
    name = "cuda-triton"
    device_type = "cuda"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.bits == 8 and isinstance(spec.values, tuple):
            return "has no lookup for 8-bit tables"
        return triton_refusal(device)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        return layout.pack(weight)

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return layout.unpack(packed, spec)

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        from qbackend.backends.cuda.products import multiply, operand

        return multiply(x, [operand(packed, spec, bias)])

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        from qbackend.backends.cuda.products import ROW_THRESHOLDS

        return ROW_THRESHOLDS
