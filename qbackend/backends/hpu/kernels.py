"""Gaudi's kernels. All repacking is done on the host; the card only decodes and multiplies."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.backends.hpu import bridge
from qbackend.plugin import (
    NF4_VALUES,
    Kernel,
    Packed,
    QuantizedWeight,
    WeightSpec,
    centred,
    input_scales,
    pack_codes,
    pack_fields,
    uncentred,
    unpack_codes,
    unpack_fields,
)

GAUDI_2_LARGEST_CODE = 0x77  # 240; the exponent above it means infinity or NaN there


class _DecodingKernel(Kernel):
    device_type = "hpu"

    @abstractmethod
    def decode(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor: ...

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.decode(packed, spec, x.dtype), bias)


class NF4Kernel(_DecodingKernel):
    name = "hpu-nf4"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != NF4_VALUES:
            return "is for NF4"
        if spec.block != (1, 64) or spec.columns % (2 if spec.wraps else 64):
            return "is known to work only for blocks of 64 and even widths"
        return (
            "is not known to work in lazy mode"
            if bridge.is_lazy()
            else bridge.operation_refusal("dequantize_nf4", dtype)
        )

    def decode(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        codes, scales = packed["codes"].flatten(), packed["scales"].flatten().to(dtype)
        # Five arguments, since not every bridge has the sixth.
        return torch.ops.hpu.dequantize_nf4(codes, scales, 64, (spec.rows * spec.columns,), dtype).view(spec.rows, -1)


class Int4Kernel(_DecodingKernel):
    name = "hpu-int4"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if (spec.values, spec.bits) != ("int", 4):
            return "is for 4-bit integers"
        if spec.rows % 8 or spec.block[0] != 1 or spec.columns % spec.block[1]:
            return "needs equal groups, and a multiple of 8 outputs"
        return bridge.operation_refusal("convert_from_uint4", dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        zeros = torch.zeros_like(weight.scales, dtype=torch.int8) if weight.zeros is None else weight.zeros
        return {
            "codes": pack_fields(unpack_codes(weight.codes, 4, weight.spec.columns).T, 4),
            "scales": weight.scales.T.contiguous(),
            "zeros": pack_fields(uncentred(zeros.T, 4), 4),
        }

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        codes, zeros = (unpack_fields(packed[name], 4, spec.rows).T.contiguous() for name in ("codes", "zeros"))
        scales = packed["scales"].T.contiguous()
        return QuantizedWeight(spec, pack_codes(codes, 4), scales, centred(zeros, 4) if spec.has_zeros else None)

    def decode(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        return torch.ops.hpu.convert_from_uint4(packed["codes"], packed["scales"].to(dtype), packed["zeros"], dtype).T


def _spread(per_block: Tensor, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """As `WeightSpec.spread`, without integer arithmetic, which the card would hand to the host."""
    height, width = min(spec.block[0], spec.rows), min(spec.block[1], spec.columns)
    repeated = per_block.to(dtype)[:, None, :, None].expand(-1, height, -1, width)
    return repeated.reshape(len(per_block) * height, -1)[: spec.rows, : spec.columns]


class Int8Kernel(_DecodingKernel):
    """The bridge has no operation for 8-bit integers, so this one uses plain casts and products."""

    name = "hpu-int8"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if (spec.values, spec.bits, spec.wraps) != ("int", 8, False):
            return "is for 8-bit integers"
        return "needs bfloat16 or float32" if dtype == torch.float16 else None

    def prepare(self, weight: QuantizedWeight) -> Packed:
        return weight.tensors() | {"codes": centred(weight.codes, 8)}

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return super().restore({**packed, "codes": uncentred(packed["codes"], 8)}, spec)

    def decode(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        values = packed["codes"].to(dtype)
        if spec.has_zeros:
            values = values - _spread(packed["zeros"], spec, dtype)
        return values * _spread(packed["scales"], spec, dtype)


class FP8Kernel(_DecodingKernel):
    """On Gaudi 2, a weight with values above 240 is held halved.

    Halving rounds the odd codes under 2^-5. Those few are kept aside, so that decoding and saving stay exact.
    """

    name = "hpu-fp8"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        return "is for FP8" if spec.values != "e4m3" or spec.wraps else bridge.operation_refusal("cast_from_fp8", dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        values = weight.codes.view(torch.float8_e4m3fn)
        if bridge.generation() != "GAUDI2" or (weight.codes & 0x7F).max() <= GAUDI_2_LARGEST_CODE:
            return {"codes": values, "scales": weight.scales}
        exact = values.float() / 2
        halved = exact.to(torch.float8_e4m3fn)
        places = (halved.float() != exact).flatten().nonzero()[:, 0]
        # Padded with the first weight to a power of two, so that layers share compiled graphs.
        places = F.pad(places, (0, (1 << len(places).bit_length()) - len(places)))
        return {"codes": halved, "scales": weight.scales * 2, "places": places.int(), "exact": exact.flatten()[places]}

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        if "places" not in packed:
            return QuantizedWeight(spec, packed["codes"].view(torch.uint8), packed["scales"])
        values = self._made_exact(packed["codes"].float(), packed) * 2
        return QuantizedWeight(spec, values.to(torch.float8_e4m3fn).view(torch.uint8), packed["scales"] / 2)

    def _made_exact(self, values: Tensor, packed: Packed) -> Tensor:
        if "places" in packed:
            values.view(-1).index_put_((packed["places"],), packed["exact"].to(values.dtype))
        return values

    def decode(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        values = torch.ops.hpu.cast_from_fp8(packed["codes"], None, dtype)
        return self._made_exact(values, packed) * _spread(packed["scales"], spec, dtype)


class FP8ProductKernel(FP8Kernel):
    """Multiplies in FP8, for weights that ask for FP8 activations."""

    name = "hpu-fp8-gemm"
    priority = 60
    rounds_inputs = True

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if not spec.fp8_inputs:
            return "is for FP8 activations"
        return (
            "takes no block scales" if spec.block[1] < spec.columns else bridge.operation_refusal("fp8_gemm_v2", dtype)
        )

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        scales = input_scales(x)
        inputs, _ = torch.ops.hpu.cast_to_fp8_v2(x.float(), scales.reciprocal(), False, False, torch.float8_e4m3fn)
        # As a row, since a column of scales would scale the inputs' rows.
        weight_scales = packed["scales"].expand(-1, min(spec.block[0], spec.rows)).reshape(1, -1)[:, : spec.rows]
        return torch.ops.hpu.fp8_gemm_v2(
            inputs, False, packed["codes"], True, None, x.dtype, scales, weight_scales, bias
        )
