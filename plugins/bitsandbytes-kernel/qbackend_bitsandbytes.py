"""NF4 through bitsandbytes, for cards that the Triton kernels do not serve, and as a second opinion where one fails."""

import torch
from torch import Tensor

from qbackend.plugin import NF4_VALUES, Kernel, Packed, WeightSpec, hookimpl

qbackend_api = 1


class BitsAndBytesKernel(Kernel):
    name = "bitsandbytes"
    priority = 25  # after a backend's own kernels, and before the portable one

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != NF4_VALUES:
            return "is for NF4"
        if spec.block not in [(1, 2**power) for power in range(6, 13)] or spec.columns % spec.block[1]:
            return "needs blocks of 64 to 4096 that divide the width"
        return None if device.type in ("cpu", "cuda", "xpu") else f"does not serve {device.type}"

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        import bitsandbytes as bnb

        # The canonical layout is bitsandbytes' own, so there is nothing to prepare.
        codes, shape = packed["codes"].view(-1, 1), torch.Size([spec.rows, spec.columns])
        state = bnb.functional.QuantState(packed["scales"].flatten(), shape, None, spec.block[1], "nf4", x.dtype)
        if x.device.type == "cpu":  # its CPU product needs weights repacked, with scales rounded to bfloat16
            return torch.nn.functional.linear(x, bnb.functional.dequantize_4bit(codes, state).view(shape), bias)
        return bnb.matmul_4bit(x.clone() if x.data_ptr() % 16 else x, codes.t(), state, bias=bias)

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        return 1, 4, 8, 16, 32, 64  # it picks among several kernels by row count


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    return [BitsAndBytesKernel()]
