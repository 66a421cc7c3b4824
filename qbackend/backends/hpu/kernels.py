"""Gaudi's kernels. All repacking is done on the host; the card only dequantizes and multiplies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.backends.hpu import bridge
from qbackend.plugin import (
    NF4_VALUES,
    DequantizingKernel,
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

NF4_BLOCK_SIZE = 64
GAUDI_2_LARGEST_CODE = 0x77  # 240; the exponent above it means infinity or NaN there
MIDDLE_ZERO_POINTS = 0x88888888 - 2**32  # an int32 in which each 4-bit field is 8
FP8_MAGNITUDE = 0x7F
FP8_HALVING_MASK = 0xF7  # clears the exponent's lowest bit, which halves a code that has it
RESIDUAL_TENSORS = ("residual_rows", "residual_columns", "residuals")


class _ScalingKernel(DequantizingKernel):
    """It keeps scales as they are stored, and decodes them for each call."""

    device_type = "hpu"
    features = frozenset({"16-bit scales", "8-bit scales", "flat super-blocks"})

    def block_scales(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        return Kernel.restore(self, packed, spec).block_scales().to(dtype)


class NF4Kernel(_ScalingKernel):
    """NF4 through the bridge's `dequantize_nf4`, which reads the codes as they are stored."""

    name = "hpu-nf4"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != NF4_VALUES:
            return "is for NF4"
        width_multiple = 2 if spec.wraps else NF4_BLOCK_SIZE
        if spec.block != (1, NF4_BLOCK_SIZE) or spec.columns % width_multiple:
            return f"is known to work only for blocks of {NF4_BLOCK_SIZE} and even widths"
        if bridge.is_lazy():
            return "is not known to work in lazy mode"
        return bridge.operation_refusal("dequantize_nf4", dtype)

    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        codes = packed["codes"].flatten(-2)
        size = spec.rows * spec.columns
        if size % NF4_BLOCK_SIZE:  # so that the next weight of a stack starts a block
            codes = F.pad(codes, (0, -size % NF4_BLOCK_SIZE // 2))
        scales = self.block_scales(packed, spec, dtype).flatten()
        # Five arguments, since not every bridge has the sixth.
        values = torch.ops.hpu.dequantize_nf4(codes.flatten(), scales, NF4_BLOCK_SIZE, (2 * codes.numel(),), dtype)
        return values.view(*codes.shape[:-1], -1)[..., :size].unflatten(-1, (spec.rows, -1))


class Int4Kernel(_ScalingKernel):
    """4-bit integers through the bridge's `convert_from_uint4`.

    That takes everything transposed, with the codes or zero points of eight outputs in each int32.
    """

    name = "hpu-int4"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != "int" or spec.bits != 4:
            return "is for 4-bit integers"
        if spec.wraps or spec.rows % 8 or spec.block[0] != 1 or spec.columns % spec.block[1]:
            return "needs equal groups, and a multiple of 8 outputs"
        return bridge.operation_refusal("convert_from_uint4", dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        codes = unpack_codes(weight.codes, 4, weight.spec.columns)
        packed = weight.tensors() | {"codes": pack_fields(codes.T, 4)}
        if weight.zeros is not None:
            packed["zeros"] = pack_fields(uncentred(weight.zeros.T, 4), 4)
        return packed

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        codes = unpack_fields(packed["codes"], 4, spec.rows).T.contiguous()
        tensors = {**packed, "codes": pack_codes(codes, 4)}
        if spec.has_zeros:
            tensors["zeros"] = centred(unpack_fields(packed["zeros"], 4, spec.rows).T, 4)
        return super().restore(tensors, spec)

    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        # To the operation, a stack is one weight with the inputs and the groups of them all.
        codes = packed["codes"].flatten(0, -2)
        scales = self.block_scales(packed, spec, dtype).mT.contiguous().flatten(0, -2)
        if spec.has_zeros:
            zeros = packed["zeros"].flatten(0, -2)
        else:
            zeros = codes.new_full((len(scales), codes.shape[1]), MIDDLE_ZERO_POINTS)
        transposed = torch.ops.hpu.convert_from_uint4(codes, scales, zeros, dtype)
        return transposed.view(*packed["codes"].shape[:-1], spec.rows).mT


def _spread(per_block: Tensor, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """Repeat scales or zero points to one for each weight.

    Unlike `WeightSpec.spread`, this uses no integer arithmetic, which the card would hand to the host.
    """
    block_height = min(spec.block[0], spec.rows)
    block_width = min(spec.block[1], spec.columns)
    blocks = per_block.to(dtype)[..., None, :, None]
    repeated = blocks.expand(*per_block.shape[:-1], block_height, -1, block_width)
    return repeated.flatten(-2).flatten(-3, -2)[..., : spec.rows, : spec.columns]


class Int8Kernel(_ScalingKernel):
    """8-bit integers by plain casts and multiplications, since the bridge has no operation for them."""

    name = "hpu-int8"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != "int" or spec.bits != 8 or spec.wraps:
            return "is for 8-bit integers"
        if dtype == torch.float16:
            return "needs bfloat16 or float32"
        return None

    def prepare(self, weight: QuantizedWeight) -> Packed:
        return weight.tensors() | {"codes": centred(weight.codes, 8)}

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return super().restore({**packed, "codes": uncentred(packed["codes"], 8)}, spec)

    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        values = packed["codes"].to(dtype)
        if spec.has_zeros:
            values = values - _spread(packed["zeros"], spec, dtype)
        return values * _spread(self.block_scales(packed, spec, dtype), spec, dtype)


class FP8Kernel(DequantizingKernel):
    """FP8 weights through the bridge's `cast_from_fp8`.

    Gaudi 2's FP8 ends at 240 and not 448. There the codes go by another name, and the larger ones are halved for
    the cast and doubled after it, which is exact.
    """

    name = "hpu-fp8"
    device_type = "hpu"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != "e4m3" or spec.wraps:
            return "is for FP8"
        return bridge.operation_refusal("cast_from_fp8", dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        name = "full_range_codes" if bridge.generation() == "GAUDI2" else "codes"
        return {name: weight.codes, "scales": weight.scales}

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return QuantizedWeight(spec, packed["codes" if "codes" in packed else "full_range_codes"], packed["scales"])

    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        scales = _spread(packed["scales"], spec, dtype)
        if "codes" in packed:
            return _cast_codes(packed["codes"], dtype) * scales
        codes = packed["full_range_codes"]
        is_large = (codes & FP8_MAGNITUDE) > GAUDI_2_LARGEST_CODE
        values = _cast_codes(torch.where(is_large, codes & FP8_HALVING_MASK, codes), dtype)
        return torch.where(is_large, 2 * values, values) * scales


def _cast_codes(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.hpu.cast_from_fp8(codes.view(torch.float8_e4m3fn), None, dtype)


class FP8MatmulKernel(Kernel):
    """Multiplies in FP8 through the bridge's `fp8_gemm_v2`, for weights that ask for FP8 activations.

    On Gaudi 2, a weight with values over 240 is held halved, with its scales doubled. Halving rounds the odd codes
    under 2^-5. So that matmuls and saving stay exact, those few are listed with what they lost.
    """

    name = "hpu-fp8-gemm"
    device_type = "hpu"
    priority = 60
    rounds_inputs = True
    takes_experts = False  # the operation has no grouped form

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if not spec.fp8_inputs or spec.values != "e4m3" or spec.wraps:
            return "is for FP8 activations"
        if spec.block[1] < spec.columns:
            return "takes no block scales"
        return bridge.operation_refusal("fp8_gemm_v2", dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        values = weight.codes.view(torch.float8_e4m3fn)
        if bridge.generation() != "GAUDI2" or (weight.codes & FP8_MAGNITUDE).max() <= GAUDI_2_LARGEST_CODE:
            return {"codes": values, "scales": weight.scales}
        exact_halves = values.float() / 2
        rounded_halves = exact_halves.to(torch.float8_e4m3fn)
        residuals = exact_halves - rounded_halves.float()
        rows, columns = residuals.nonzero().unbind(1)
        # Padded with zeros to a power of two, so that layers reuse each other's compiled graphs.
        padding = (0, (1 << len(rows).bit_length()) - len(rows))
        return {
            "codes": rounded_halves,
            "scales": weight.scales * 2,
            "residual_rows": F.pad(rows.int(), padding),
            "residual_columns": F.pad(columns.int(), padding),
            "residuals": F.pad(residuals[rows, columns], padding),
        }

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        if "residuals" not in packed:
            return QuantizedWeight(spec, packed["codes"].view(torch.uint8), packed["scales"])
        halves = packed["codes"].float()
        is_listed = packed["residuals"] != 0  # adding the padding would lose the sign of a zero
        rows, columns, residuals = (packed[name][is_listed] for name in RESIDUAL_TENSORS)
        halves[rows, columns] += residuals
        codes = (halves * 2).to(torch.float8_e4m3fn).view(torch.uint8)
        return QuantizedWeight(spec, codes, packed["scales"] / 2)

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        x_scales = input_scales(x)
        # The two flags turn off stochastic rounding and the returned maximum.
        x_fp8, _ = torch.ops.hpu.cast_to_fp8_v2(x.float(), x_scales.reciprocal(), False, False, torch.float8_e4m3fn)
        # One for each output, as a row: a column would scale the tokens.
        block_height = min(spec.block[0], spec.rows)
        weight_scales = packed["scales"].expand(-1, block_height).reshape(1, -1)[:, : spec.rows]
        # Each matrix is followed by whether to transpose it. None is the tensor to accumulate into.
        y = torch.ops.hpu.fp8_gemm_v2(x_fp8, False, packed["codes"], True, None, x.dtype, x_scales, weight_scales, bias)
        if "residuals" not in packed:
            return y
        rounded_x = torch.ops.hpu.cast_from_fp8(x_fp8, None, torch.float32) * x_scales
        residuals = packed["residuals"] * weight_scales.index_select(1, packed["residual_rows"])
        corrections = rounded_x.index_select(1, packed["residual_columns"]) * residuals
        return y.index_add(1, packed["residual_rows"], corrections.to(y.dtype))
