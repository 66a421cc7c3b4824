"""The CUDA kernels: what they accept, and on which GPUs."""

import torch
from torch import Tensor

from qbackend.backends.cuda import layout
from qbackend.backends.cuda.cards import card, triton_refusal
from qbackend.backends.cuda.operands import encoding_of, has_fragment_kernels, operand
from qbackend.plugin import WEIGHT_FEATURES, Kernel, Packed, QuantizedWeight, WeightSpec


def _float32_scales_are_faster(spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether only its scales keep a weight from the fastest kernels."""
    widened = spec.with_float32_scales()
    return widened != spec and has_fragment_kernels(device, dtype) and encoding_of(widened).suits_fragments


class TritonKernel(Kernel):
    """Weight-only quantized matmuls. `matmul` needs Triton, so each method imports it when called."""

    name = "cuda-triton"
    device_type = "cuda"
    features = WEIGHT_FEATURES

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.bits == 8 and isinstance(spec.values, tuple):
            return "has no lookup for 8-bit tables"
        if spec.offsets not in (None, spec.scales) or (spec.scales.super_block and spec.has_zeros):
            return "needs offsets that are stored like the scales, and no zero points under super-blocks"
        if spec.scales.flat and spec.offsets:
            return "has no offsets under flat super-blocks"
        if _float32_scales_are_faster(spec, device, dtype):
            return "is faster with float32 scales"
        return triton_refusal(device)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        return layout.pack(weight)

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return layout.unpack(packed, spec)

    def to_dense(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        from qbackend.backends.cuda.matmul_launches import dequantize_cached

        return dequantize_cached(operand(packed, spec, None), spec.columns, dtype, exact=True)

    def look_up(self, indices: Tensor, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        from qbackend.backends.cuda.matmul_launches import dequantize

        return dequantize(operand(packed, spec, None), spec.columns, dtype, exact=True, indices=indices.contiguous())

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        from qbackend.backends.cuda.matmul import multiply_cached

        return multiply_cached(x, operand(packed, spec, bias))

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        from qbackend.backends.cuda.grouping import group_by_expert
        from qbackend.backends.cuda.matmul import multiply

        stack = operand(stacked, spec, None)
        grouping = group_by_expert(groups, [(stack, spec.columns)], x.dtype)
        return multiply(x, [stack], grouping=grouping)

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        from qbackend.backends.cuda.matmul import ROW_THRESHOLDS

        return ROW_THRESHOLDS


class FP8MatmulKernel(Kernel):
    """Quantizes each token to FP8 and calls torch's FP8 matmul, for weights that ask for FP8 activations."""

    name = "cuda-fp8-gemm"
    device_type = "cuda"
    priority = 60
    rounds_inputs = True

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if not spec.fp8_inputs or spec.values != "e4m3":
            return "is for FP8 activations"
        if spec.block[1] < spec.columns or spec.wraps or spec.rows % 16 or spec.columns % 16:
            return "needs at most one scale a row, and in_features and out_features that are multiples of 16"
        if dtype != torch.bfloat16 or card(device).capability < 89:
            return "needs bfloat16, and an NVIDIA GPU of compute capability 8.9 (Ada) or later"
        return triton_refusal(device)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        rows = torch.arange(weight.spec.rows, device=weight.codes.device)
        row_scales = weight.scales[rows // weight.spec.block[0]]
        return {"codes": weight.codes.contiguous(), "scales": row_scales}

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return QuantizedWeight(spec, packed["codes"], packed["scales"][:: spec.block[0]].contiguous())

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        from qbackend.backends.cuda import fp8

        return fp8.multiply(x, [operand(packed, spec, bias, row_major=True)])
