"""NF4 through bitsandbytes, for cards that the Triton kernels do not support, and as a fallback where one fails."""

import torch
from torch import Tensor

from qbackend.plugin import NF4_VALUES, Kernel, Packed, WeightSpec, hookimpl

qbackend_api = 1
BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)


class BitsAndBytesKernel(Kernel):
    """Multiplies by NF4 weights with bitsandbytes' own kernels."""

    name = "bitsandbytes"
    priority = 25  # after a backend's own kernels, and before the portable one

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != NF4_VALUES:
            return "is for NF4"
        block_rows, block_size = spec.block
        if block_rows != 1 or block_size not in BLOCK_SIZES or spec.columns % block_size:
            return "needs blocks of 64 to 4096 that divide the width"
        if device.type not in ("cpu", "cuda", "xpu"):
            return f"does not run on {device.type}"
        return None

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        import bitsandbytes as bnb

        # The canonical layout is bitsandbytes' own, so there is nothing to prepare.
        codes = packed["codes"].view(-1, 1)
        shape = torch.Size([spec.rows, spec.columns])
        state = bnb.functional.QuantState(
            absmax=packed["scales"].flatten(), shape=shape, blocksize=spec.block[1], quant_type="nf4", dtype=x.dtype
        )
        if x.device.type == "cpu":  # its CPU matmul needs weights repacked, with scales rounded to bfloat16
            weight = bnb.functional.dequantize_4bit(codes, state).view(shape)
            return torch.nn.functional.linear(x, weight, bias)
        if x.data_ptr() % 16:
            x = x.clone()  # its kernels need inputs aligned to 16 bytes
        return bnb.matmul_4bit(x, codes.t(), state, bias=bias)

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        return 1, 4, 8, 16, 32, 64  # it picks among several kernels by the number of tokens


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    """Offer the kernel."""
    return [BitsAndBytesKernel()]
