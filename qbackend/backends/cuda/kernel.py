"""The CUDA kernels: what they accept, and on which cards."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from qbackend.backends.cuda import layout
from qbackend.backends.cuda.launch import launch
from qbackend.backends.cuda.operands import operand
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

    def to_dense(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        from qbackend.backends.cuda.products import to_dense

        return to_dense(operand(packed, spec, None), spec.columns, dtype, exact=True)

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        from qbackend.backends.cuda.products import multiply_one

        return multiply_one(x, operand(packed, spec, bias))

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        from qbackend.backends.cuda.products import group_rows, multiply

        stack = operand(stacked, spec, None)
        return multiply(x, [stack], grouping=group_rows(groups, [(stack, spec.columns)], x.dtype, False, False))

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        from qbackend.backends.cuda.products import ROW_THRESHOLDS

        return ROW_THRESHOLDS


class FP8ProductKernel(Kernel):
    """Multiplies in FP8, for weights that ask for FP8 activations."""

    name = "cuda-fp8-gemm"
    device_type = "cuda"
    priority = 60
    rounds_inputs = True

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if not spec.fp8_inputs or spec.values != "e4m3":
            return "is for FP8 activations"
        if spec.block[1] < spec.columns or spec.wraps or spec.rows % 16 or spec.columns % 16:
            return "needs at most one scale a row, and widths that 16 divides"
        if dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) < (8, 9):
            return "needs bfloat16, and a card from Ada on"
        return triton_refusal(device)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        rows = torch.arange(weight.spec.rows, device=weight.codes.device)
        return {"codes": weight.codes.contiguous(), "scales": weight.scales[rows // weight.spec.block[0]]}

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return QuantizedWeight(spec, packed["codes"], packed["scales"][:: spec.block[0]].contiguous())

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        from qbackend.backends.cuda.programs.rowwise import to_fp8

        codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty((len(x), 1), dtype=torch.float32)
        block = 1 << (spec.columns - 1).bit_length()
        launch(
            to_fp8, (len(x),), x, codes, scales, WIDTH=spec.columns, BLOCK=block, num_warps=4 if block <= 4096 else 16
        )
        weight = packed["codes"].view(torch.float8_e4m3fn).T
        return torch._scaled_mm(codes, weight, scales, packed["scales"].view(1, -1), bias, out_dtype=x.dtype)
