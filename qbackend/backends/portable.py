"""The kernel of last resort: dequantize, then a dense matmul, in plain torch. It runs every weight on every device.

Its time goes in passes over the weight, so it makes few: one to find the codes' values, and one to scale them.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qbackend.plugin import (
    WEIGHT_FEATURES,
    DequantizingKernel,
    Kernel,
    Packed,
    QuantizedWeight,
    WeightSpec,
    ceil_div,
    code_values,
    hookimpl,
    unpack_codes,
)

qbackend_api = 1

FP8_AS_HALF = 2.0**8  # an E4M3 number over the float16 that has its sign, exponent bits and mantissa bits
FP8_BITS_OF_HALF = ~0x4000  # all but the exponent's highest bit


class _Blocks(NamedTuple):
    """Each block's numbers, in the spec's `scale_shape`. The floats are float32."""

    scales: Tensor
    zeros: Tensor | None
    offsets: Tensor | None


class PortableKernel(DequantizingKernel):
    """It keeps a weight at its stored size, and dequantizes a slice of rows at a time."""

    name = "portable"
    priority = 0
    features = WEIGHT_FEATURES

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> None:
        return None

    def prepare(self, weight: QuantizedWeight) -> Packed:
        return _with_signs_flipped(weight).tensors()

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return _with_signs_flipped(super().restore(packed, spec))

    def look_up(self, indices: Tensor, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        rows = super().restore(packed, spec).take_rows(indices)
        return self.dequantize(rows.tensors(), rows.spec, torch.float32).to(dtype)

    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        blocks = self._blocks(packed, spec)
        return _scaled(_values(packed["codes"], spec, dtype), blocks, spec, slice(0, spec.rows))

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        # Most CPUs are very slow in 16 bits, and their BLAS is quickest with the tokens side by side.
        inputs = x.T.float().contiguous().T if x.device.type == "cpu" else x
        blocks = self._blocks(packed, spec)
        # A row's one scale can wait for its few outputs, unless the unscaled sums could overflow.
        scales_outputs = _has_row_scales(spec) and inputs.dtype != torch.float16
        output = inputs.new_empty((len(x), spec.rows))
        for rows in spec.row_runs(x.device):
            values = _values(packed["codes"][rows], spec, inputs.dtype)
            weight = values if scales_outputs else _scaled(values, blocks, spec, rows)
            output[:, rows] = (weight @ inputs.T).T if x.device.type == "cpu" else inputs @ weight.T
        if scales_outputs:
            output = output * _per_group(blocks.scales, spec, slice(0, spec.rows)).flatten()
        return (output if bias is None else output + bias).to(x.dtype)

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        if x.device.type == "cpu":  # it has no host to wait for, so it can pass over the groups that are empty
            return Kernel.multiply_groups(self, x, stacked, spec, groups)
        return super().multiply_groups(x, stacked, spec, groups)

    def _blocks(self, packed: Packed, spec: WeightSpec) -> _Blocks:
        weight = super().restore(packed, spec)
        scales = weight.block_scales()
        if _reads_fp8_as_half(spec, scales.device):
            scales = scales * FP8_AS_HALF
        return _Blocks(scales, weight.zeros, weight.block_offsets())


def _is_int8(spec: WeightSpec) -> bool:
    return spec.bits == 8 and spec.values == "int"


def _with_signs_flipped(weight: QuantizedWeight) -> QuantizedWeight:
    """Turn 8-bit integer codes into the bytes of the int8 values that they stand for, or back."""
    return replace(weight, codes=weight.codes ^ 0x80) if _is_int8(weight.spec) else weight


def _has_row_scales(spec: WeightSpec) -> bool:
    """Whether each row is its codes' values times one number."""
    return spec.block[1] >= spec.columns and not (spec.wraps or spec.has_zeros or spec.offsets)


def _scaled(values: Tensor, blocks: _Blocks, spec: WeightSpec, rows: slice) -> Tensor:
    """Some rows of the weight, from their codes' values, which it may overwrite."""
    dtype = values.dtype
    scales = _per_group(blocks.scales, spec, rows)
    groups = values.unflatten(-1, (scales.shape[-2], -1))
    if blocks.zeros is not None:
        groups -= _per_group(blocks.zeros, spec, rows).to(dtype)
    if blocks.offsets is None:
        return groups.mul_(scales).flatten(-2)
    # In float32, since an offset cancels much of what it is added to.
    return groups.float().mul_(scales).add_(_per_group(blocks.offsets, spec, rows)).flatten(-2).to(dtype)


def _per_group(per_block: Tensor, spec: WeightSpec, rows: slice) -> Tensor:
    """The blocks' numbers as `[..., rows, groups, 1]`, for the widest equal groups that never span two blocks."""
    height, width = spec.block
    if not spec.wraps:
        width = min(width, spec.columns)
    group_size = math.gcd(width, spec.columns)
    num_groups = spec.columns // group_size
    if spec.wraps:
        flat = _repeated(per_block, width // group_size, rows.start * num_groups, rows.stop * num_groups)
        return flat.unflatten(-1, (-1, num_groups, 1))
    if height == 1:
        per_row = per_block[..., rows, :]
    else:
        per_row = _repeated(per_block.mT, min(height, spec.rows), rows.start, rows.stop).mT
    return _repeated(per_row, width // group_size, 0, num_groups)[..., None]


def _repeated(tensor: Tensor, times: int, start: int, stop: int) -> Tensor:
    """From `start` up to `stop` of a last axis in which each element comes so many times."""
    if times == 1:
        return tensor[..., start:stop]
    needed = tensor[..., start // times : ceil_div(stop, times), None]
    skipped = start % times
    return needed.expand(*needed.shape[:-1], times).flatten(-2)[..., skipped : skipped + stop - start]


def _reads_fp8_as_half(spec: WeightSpec, device: torch.device) -> bool:
    """A CPU's lookups and FP8 casts are scalar. Another device may lack float16, or flush its subnormal numbers."""
    return spec.values == "e4m3" and device.type == "cpu"


def _values(codes: Tensor, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """The value of each code, in a new tensor."""
    if _reads_fp8_as_half(spec, codes.device):
        bits = codes.view(torch.int8).short().mul_(2**7).bitwise_and_(FP8_BITS_OF_HALF)
        return bits.view(torch.float16).to(dtype, copy=True)
    if _is_int8(spec):
        return codes.view(torch.int8).to(dtype)
    if spec.bits > 4 and spec.values in ("int", "uint"):
        values = unpack_codes(codes, spec.bits, spec.columns).to(dtype)
        return values if spec.values == "uint" else values.sub_(2 ** (spec.bits - 1))
    table = _byte_table(spec.values, spec.bits, dtype, codes.device)
    values = table.index_select(0, codes.int().flatten()).view(dtype)
    return values.view(*codes.shape[:-1], -1)[..., : spec.columns]


@cache
def _byte_table(values: str | tuple[float, ...], bits: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A row for each byte, with the values of its codes. It is cached, since a graph cannot upload it."""
    numbers = code_values(values, bits)
    rows = [(number,) for number in numbers] if bits == 8 else [(high, low) for high in numbers for low in numbers]
    table = torch.tensor(rows, dtype=dtype, device=device)
    if device.type == "cpu" and table[0].nbytes == 8:  # one element is quicker than a row, where 64-bit ones exist
        return table.view(torch.int64).flatten()
    return table


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    return [PortableKernel()]
