"""Gaudi's kernels. All repacking is done on the host; the card only dequantizes and multiplies."""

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

NF4_BLOCK_SIZE = 64
GAUDI_2_LARGEST_CODE = 0x77  # 240; the exponent above it means infinity or NaN there


class _DequantizingKernel(Kernel):
    """Dequantizes the whole weight on every call, and then does a dense matmul."""

    device_type = "hpu"

    @abstractmethod
    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        """The `[out_features, in_features]` weight, computed on the card."""

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.dequantize(packed, spec, x.dtype), bias)


class NF4Kernel(_DequantizingKernel):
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
        codes = packed["codes"].flatten()
        scales = packed["scales"].flatten().to(dtype)
        flat_shape = (spec.rows * spec.columns,)
        # Five arguments, since not every bridge has the sixth.
        weight = torch.ops.hpu.dequantize_nf4(codes, scales, NF4_BLOCK_SIZE, flat_shape, dtype)
        return weight.view(spec.rows, -1)


class Int4Kernel(_DequantizingKernel):
    """4-bit integers through the bridge's `convert_from_uint4`.

    That takes everything transposed, with the codes or zero points of eight outputs in each int32.
    """

    name = "hpu-int4"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != "int" or spec.bits != 4:
            return "is for 4-bit integers"
        if spec.rows % 8 or spec.block[0] != 1 or spec.columns % spec.block[1]:
            return "needs equal groups, and a multiple of 8 outputs"
        return bridge.operation_refusal("convert_from_uint4", dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        codes = unpack_codes(weight.codes, 4, weight.spec.columns)
        zeros = torch.zeros_like(weight.scales, dtype=torch.int8) if weight.zeros is None else weight.zeros
        return {
            "codes": pack_fields(codes.T, 4),
            "scales": weight.scales.T.contiguous(),
            "zeros": pack_fields(uncentred(zeros.T, 4), 4),
        }

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        codes = unpack_fields(packed["codes"], 4, spec.rows).T.contiguous()
        scales = packed["scales"].T.contiguous()
        zeros = None
        if spec.has_zeros:
            zeros = centred(unpack_fields(packed["zeros"], 4, spec.rows).T.contiguous(), 4)
        return QuantizedWeight(spec, pack_codes(codes, 4), scales, zeros)

    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        scales = packed["scales"].to(dtype)
        return torch.ops.hpu.convert_from_uint4(packed["codes"], scales, packed["zeros"], dtype).T


def _spread(per_block: Tensor, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """Repeat scales or zero points to one for each weight.

    Unlike `WeightSpec.spread`, this uses no integer arithmetic, which the card would hand to the host.
    """
    block_height = min(spec.block[0], spec.rows)
    block_width = min(spec.block[1], spec.columns)
    repeated = per_block.to(dtype)[:, None, :, None].expand(-1, block_height, -1, block_width)
    return repeated.reshape(len(per_block) * block_height, -1)[: spec.rows, : spec.columns]


class Int8Kernel(_DequantizingKernel):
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
        return values * _spread(packed["scales"], spec, dtype)


class FP8Kernel(_DequantizingKernel):
    """FP8 weights through the bridge's `cast_from_fp8`.

    Gaudi 2's FP8 ends at 240 and not 448, so there a weight with larger values is held halved, with its
    scales doubled. Halving rounds the odd codes under 2^-5. So that dequantizing and saving stay exact, those
    few are kept aside: `packed["places"]` has their flat indices, and `packed["exact"]` their true halves.
    """

    name = "hpu-fp8"

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.values != "e4m3" or spec.wraps:
            return "is for FP8"
        return bridge.operation_refusal("cast_from_fp8", dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        values = weight.codes.view(torch.float8_e4m3fn)
        if bridge.generation() != "GAUDI2" or (weight.codes & 0x7F).max() <= GAUDI_2_LARGEST_CODE:
            return {"codes": values, "scales": weight.scales}
        exact_halves = values.float() / 2
        rounded_halves = exact_halves.to(torch.float8_e4m3fn)
        inexact = (rounded_halves.float() != exact_halves).flatten().nonzero()[:, 0]
        # Padded with index 0 to a power of two, so that layers reuse each other's compiled graphs.
        padded_length = 1 << len(inexact).bit_length()
        inexact = F.pad(inexact, (0, padded_length - len(inexact)))
        return {
            "codes": rounded_halves,
            "scales": weight.scales * 2,
            "places": inexact.int(),
            "exact": exact_halves.flatten()[inexact],
        }

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        if "places" not in packed:
            return QuantizedWeight(spec, packed["codes"].view(torch.uint8), packed["scales"])
        halves = packed["codes"].float()
        _undo_rounding(halves, packed)
        codes = (halves * 2).to(torch.float8_e4m3fn).view(torch.uint8)
        return QuantizedWeight(spec, codes, packed["scales"] / 2)

    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        values = torch.ops.hpu.cast_from_fp8(packed["codes"], None, dtype)
        if "places" in packed:
            _undo_rounding(values, packed)
        return values * _spread(packed["scales"], spec, dtype)


def _undo_rounding(halves: Tensor, packed: Packed) -> None:
    """Put back, in place, the values that halving rounded."""
    halves.view(-1).index_put_((packed["places"],), packed["exact"].to(halves.dtype))


class FP8MatmulKernel(FP8Kernel):
    """Multiplies in FP8 through the bridge's `fp8_gemm_v2`, for weights that ask for FP8 activations."""

    name = "hpu-fp8-gemm"
    priority = 60
    rounds_inputs = True

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if not spec.fp8_inputs:
            return "is for FP8 activations"
        if spec.block[1] < spec.columns:
            return "takes no block scales"
        return bridge.operation_refusal("fp8_gemm_v2", dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        """Also lists what halving rounded away from each weight, which `multiply` adds back."""
        packed = super().prepare(weight)
        if "places" not in packed:
            return packed
        places = packed["places"].long()
        residuals = packed["exact"] - packed["codes"].float().flatten()[places]
        residuals[1:][places[1:] == 0] = 0  # the padding repeats place 0, which must count only once
        rows = places // weight.spec.columns
        return {
            **packed,
            "residual_rows": rows.int(),
            "residual_columns": (places % weight.spec.columns).int(),
            "residuals": residuals * packed["scales"][rows // weight.spec.block[0], 0],
        }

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
        corrections = rounded_x.index_select(1, packed["residual_columns"]) * packed["residuals"]
        return y.index_add(1, packed["residual_rows"], corrections.to(y.dtype))
