"""The kernel of last resort: dequantize, then `F.linear`. It runs every weight on every device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.plugin import WEIGHT_FEATURES, Kernel, Packed, WeightSpec, hookimpl

qbackend_api = 1


class PortableKernel(Kernel):
    """Dequantizes a slice of rows at a time, so that a large weight is never dense all at once."""

    name = "portable"
    priority = 0
    features = WEIGHT_FEATURES

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> None:
        return None

    def look_up(self, indices: Tensor, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        return self.restore(packed, spec).decode(indices).to(dtype)

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        weight = self.restore(packed, spec)
        outputs = []
        for rows in spec.row_runs(x.device):
            rows_bias = None if bias is None else bias[rows]
            outputs.append(F.linear(x, weight.decode(rows).to(x.dtype), rows_bias))
        return torch.cat(outputs, dim=1)


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    return [PortableKernel()]
