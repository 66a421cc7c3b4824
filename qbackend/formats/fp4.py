"""MXFP4 and NVFP4, which several formats store in the same way, under different names.

Both have 4-bit floats, two to a byte with the first in the low half, as uint8 `[out_features, in_features / 2]`.

    MXFP4   scales   uint8           [out_features, in_features / 32]   each `2**(scale - 127)`
    NVFP4   scales   float8_e4m3fn   [out_features, in_features / 16]   under one float32 for the whole tensor
"""

from typing import Literal

import torch
from torch import Tensor

from qbackend.plugin import E2M1_VALUES, LayerTensors, QuantizedWeight, ScaleSpec, StoredWeight, WeightSpec

MXFP4_BLOCK = 32
NVFP4_BLOCK = 16
UINT8 = (torch.uint8,)
FEATURES = frozenset({"8-bit scales"})


def mxfp4_spec(rows: int, columns: int) -> WeightSpec:
    return WeightSpec(rows, columns, 4, E2M1_VALUES, (1, MXFP4_BLOCK), scales=ScaleSpec("e8m0"))


def nvfp4_spec(rows: int, columns: int, divides: bool) -> WeightSpec:
    scales = ScaleSpec("e4m3", super_block=columns, divides=divides)
    return WeightSpec(rows, columns, 4, E2M1_VALUES, (1, NVFP4_BLOCK), scales=scales)


def swap_halves(packed: Tensor) -> Tensor:
    """Convert bytes of two codes between the files' order and that of `pack_codes`."""
    return (packed << 4) | (packed >> 4)


def read_mxfp4(tensors: LayerTensors, codes_name: str, scales_name: str) -> StoredWeight:
    codes = _take_codes(tensors, codes_name, MXFP4_BLOCK)
    spec = mxfp4_spec(len(codes), 2 * codes.shape[1])
    scales = tensors.take(scales_name, (torch.uint8, torch.float8_e8m0fnu), spec.scale_shape)
    return StoredWeight(spec, lambda: QuantizedWeight(spec, swap_halves(codes), scales.view(torch.uint8)))


def read_nvfp4(tensors: LayerTensors, codes_name: str, tensor_scale_name: str, divides: bool) -> StoredWeight:
    """`divides` is whether the blocks' scales are divided by the tensor's, and not multiplied."""
    codes = _take_codes(tensors, codes_name, NVFP4_BLOCK)
    spec = nvfp4_spec(len(codes), 2 * codes.shape[1], divides)
    scales = tensors.take("weight_scale", (torch.float8_e4m3fn,), spec.scale_shape)
    tensor_scale = tensors.take(tensor_scale_name, (torch.float32,))
    if tensor_scale.numel() != 1:
        raise tensors.fault(tensor_scale_name, f"has shape {list(tensor_scale.shape)}, and must be one number")

    def read() -> QuantizedWeight:
        if not tensor_scale.isfinite().all() or (divides and not tensor_scale.all()):
            raise tensors.fault(tensor_scale_name, f"is {tensor_scale.item()}, which is no scale")
        for_each_row = tensor_scale.reshape(1, 1).repeat(spec.rows, 1)
        return QuantizedWeight(spec, swap_halves(codes), scales.view(torch.uint8), super_scales=for_each_row)

    return StoredWeight(spec, read)


def _take_codes(tensors: LayerTensors, name: str, block_size: int) -> Tensor:
    codes = tensors.take(name, UINT8, (None, None))
    if 2 * codes.shape[1] % block_size:
        raise tensors.fault(name, f"has {2 * codes.shape[1]} columns, which make no whole blocks of {block_size}")
    return codes


def kind_of(weight: QuantizedWeight) -> Literal["mxfp4", "nvfp4", None]:
    """Which of the two a weight can be written as, if either."""
    spec = weight.spec
    if weight.order is not None or spec.columns % spec.block[1]:
        return None
    if spec == mxfp4_spec(spec.rows, spec.columns):
        return "mxfp4"
    if spec != nvfp4_spec(spec.rows, spec.columns, spec.scales.divides):
        return None
    assert weight.super_scales is not None
    return "nvfp4" if (weight.super_scales == weight.super_scales[0]).all() else None


def tensor_scale(weight: QuantizedWeight) -> Tensor:
    """An NVFP4 weight's one float32, with the shape `[1]`."""
    assert weight.super_scales is not None
    return weight.super_scales[0].clone()
