"""The kernel of last resort: decode, then multiply. It serves every weight on every device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.plugin import Kernel, Packed, WeightSpec, hookimpl

qbackend_api = 1


class PortableKernel(Kernel):
    name = "portable"
    priority = 0

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> None:
        return None

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        weight = self.restore(packed, spec)
        parts = [
            F.linear(x, weight.decode(run).to(x.dtype), None if bias is None else bias[run])
            for run in spec.row_runs(x.device)
        ]
        return torch.cat(parts, dim=1)


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    return [PortableKernel()]
