"""ggml's quantized types as `QuantizedWeight`s, which hold exactly the same values.

A row of a tensor is a list of blocks. Each function here takes `[blocks, bytes]`, and returns the fields of a
`QuantizedWeight` with a row for each block. Its codes are not yet packed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from torch import Tensor

from qbackend.core.packing import pack_codes
from qbackend.core.stacks import concatenate_runs
from qbackend.core.weights import E2M1_VALUES, QuantizedWeight, ScaleSpec, ValueMap, WeightSpec

Fields = dict[str, Tensor]

HALF = ScaleSpec("float16")
TWO_LEVEL = ScaleSpec("int8", 256, "float16")
IQ4_VALUES = tuple(map(float, gguf.quants.IQ4_NL.kvalues))


@dataclass(frozen=True)
class BlockType:
    """How one type is held, and the function that unpacks its blocks."""

    unpack: Callable[[Tensor], Fields]
    bits: int
    values: ValueMap
    group: int  # the columns that share a scale
    scales: ScaleSpec
    is_widened: bool = False  # whether the file has fewer than `bits` for each code

    def spec(self, rows: int, columns: int) -> WeightSpec:
        offsets = self.scales if self.values == "uint" else None
        return WeightSpec(rows, columns, self.bits, self.values, (1, self.group), scales=self.scales, offsets=offsets)


def read_weight(type_name: str, data: Tensor) -> QuantizedWeight:
    """Copy a matrix out of its file. `data` is `[rows, bytes]`."""
    block_type = BLOCK_TYPES[type_name]
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    spec = block_type.spec(len(data), data.shape[1] // block_bytes * block_columns)

    def read_rows(rows: Tensor) -> Fields:
        by_block = block_type.unpack(rows.reshape(-1, block_bytes))
        by_row = {name: tensor.reshape(len(rows), -1) for name, tensor in by_block.items()}
        return by_row | {"codes": pack_codes(by_row["codes"], spec.bits)}

    runs = (read_rows(data[run]) for run in spec.row_runs(data.device))
    return QuantizedWeight(spec, extras={}, **concatenate_runs(runs, spec.rows))


def _half(pairs: Tensor) -> Tensor:
    return pairs.contiguous().view(torch.float16)


def _signed(values: Tensor, bias: int = 0) -> Tensor:
    return values.view(torch.int8) - bias


def _split_bytes(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack numbers of 1, 2 or 4 bits. In each `run` of bytes, the lowest bits of all come first, then the next."""
    runs = packed.unflatten(1, (-1, run))
    mask = 2**bits - 1
    return torch.stack([(runs >> shift) & mask for shift in range(0, 8, bits)], dim=2).flatten(1)


# Blocks of 32 columns


def _q4_0(blocks: Tensor) -> Fields:
    scale, codes = blocks.split([2, 16], dim=1)
    return {"codes": _split_bytes(codes, 4, 16), "scales": _half(scale)}


def _q4_1(blocks: Tensor) -> Fields:
    scale, offset, codes = blocks.split([2, 2, 16], dim=1)
    return {"codes": _split_bytes(codes, 4, 16), "scales": _half(scale), "offsets": _half(offset)}


def _five_bit_codes(packed: Tensor) -> Tensor:
    high, low = packed.split([4, 16], dim=1)
    return _split_bytes(high, 1, 1) * 16 + _split_bytes(low, 4, 16)


def _q5_0(blocks: Tensor) -> Fields:
    scale, codes = blocks.split([2, 20], dim=1)
    return {"codes": _five_bit_codes(codes), "scales": _half(scale)}


def _q5_1(blocks: Tensor) -> Fields:
    scale, offset, codes = blocks.split([2, 2, 20], dim=1)
    return {"codes": _five_bit_codes(codes), "scales": _half(scale), "offsets": _half(offset)}


def _q8_0(blocks: Tensor) -> Fields:
    scale, signed_codes = blocks.split([2, 32], dim=1)
    return {"codes": signed_codes ^ 128, "scales": _half(scale)}


def _mxfp4(blocks: Tensor) -> Fields:
    exponent, codes = blocks.split([1, 16], dim=1)
    return {"codes": _split_bytes(codes, 4, 16), "scales": exponent}


# Super-blocks of 256 columns


def _two_levels(scales: Tensor, minimums: Tensor, super_scale: Tensor, super_minimum: Tensor) -> Fields:
    """The fields of a type that subtracts a minimum, where a `QuantizedWeight` adds an offset."""
    return {
        "scales": _signed(scales),
        "offsets": _signed(minimums),
        "super_scales": _half(super_scale),
        "super_offsets": -_half(super_minimum),
    }


def _q2_k(blocks: Tensor) -> Fields:
    pairs, codes, super_scale, super_minimum = blocks.split([16, 64, 2, 2], dim=1)
    return {"codes": _split_bytes(codes, 2, 32), **_two_levels(pairs & 15, pairs >> 4, super_scale, super_minimum)}


def _q3_k(blocks: Tensor) -> Fields:
    high, low, low_scales, high_scales, super_scale = blocks.split([32, 64, 8, 4, 2], dim=1)
    codes = _split_bytes(high, 1, 32) * 4 + _split_bytes(low, 2, 32)
    scales = _split_bytes(high_scales, 2, 4) * 16 + _split_bytes(low_scales, 4, 8)
    # Three bits have their zero at 4, and four bits at 8.
    return {"codes": codes + 4, "scales": _signed(scales, 32), "super_scales": _half(super_scale)}


def _six_bit_scales(header: Tensor) -> Fields:
    """Of Q4_K and Q5_K. The last four scales and minimums have their top two bits in the bytes of the first four."""
    super_scale, super_minimum, first_scales, first_minimums, last = header.split([2, 2, 4, 4, 4], dim=1)
    scales = torch.cat([first_scales & 63, (first_scales >> 6) * 16 + (last & 15)], dim=1)
    minimums = torch.cat([first_minimums & 63, (first_minimums >> 6) * 16 + (last >> 4)], dim=1)
    return _two_levels(scales, minimums, super_scale, super_minimum)


def _q4_k(blocks: Tensor) -> Fields:
    header, codes = blocks.split([16, 128], dim=1)
    return {"codes": _split_bytes(codes, 4, 32), **_six_bit_scales(header)}


def _q5_k(blocks: Tensor) -> Fields:
    header, high, low = blocks.split([16, 32, 128], dim=1)
    return {"codes": _split_bytes(high, 1, 32) * 16 + _split_bytes(low, 4, 32), **_six_bit_scales(header)}


def _q6_k(blocks: Tensor) -> Fields:
    low, high, scales, super_scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = _split_bytes(high, 2, 32) * 16 + _split_bytes(low, 4, 64)
    return {"codes": codes, "scales": _signed(scales), "super_scales": _half(super_scale)}


def _iq4_xs(blocks: Tensor) -> Fields:
    super_scale, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], dim=1)
    scales = _split_bytes(high_scales, 2, 1) * 16 + _split_bytes(low_scales, 4, 1)
    return {"codes": _split_bytes(codes, 4, 16), "scales": _signed(scales, 32), "super_scales": _half(super_scale)}


# Types in which one index picks several weights from a grid. The grid has few magnitudes, which fit a 4-bit table.


def _grid_type(type_name: str, divisor: int, group: int, scale_nibbles: Callable[[Tensor], Tensor]) -> BlockType:
    """A type whose weights are `super_scale * (2 * nibble + 1) * level / divisor`, where a level is a whole number."""
    magnitudes = getattr(gguf.quants, type_name).grid_map
    levels = sorted(sign * magnitude for magnitude in magnitudes for sign in (-1, 1))
    code_by_level = np.zeros(256, np.uint8)  # negative levels count from the end
    code_by_level[levels] = range(len(levels))

    def unpack(blocks: Tensor) -> Fields:
        """Have the `gguf` package dequantize with `divisor` as the super-scale, and find each weight's level."""
        rescaled = blocks.numpy().copy()
        rescaled[:, :2] = np.array([divisor], np.float16).view(np.uint8)
        weights = torch.from_numpy(gguf.dequantize(rescaled, gguf.GGMLQuantizationType[type_name]))
        scales = scale_nibbles(blocks) * 2 + 1
        found = weights.unflatten(1, (scales.shape[1], -1)) / scales[:, :, None].float()
        codes = torch.from_numpy(code_by_level.take(found.long().numpy()))
        return {"codes": codes, "scales": _signed(scales), "super_scales": _half(blocks[:, :2])}

    values = [level / divisor for level in levels] + [0.0] * (16 - len(levels))
    return BlockType(unpack, 4, tuple(values), group, TWO_LEVEL, is_widened=True)


BLOCK_TYPES = {
    "Q4_0": BlockType(_q4_0, 4, "int", 32, HALF),
    "Q4_1": BlockType(_q4_1, 4, "uint", 32, HALF),
    "Q5_0": BlockType(_q5_0, 5, "int", 32, HALF),
    "Q5_1": BlockType(_q5_1, 5, "uint", 32, HALF),
    "Q8_0": BlockType(_q8_0, 8, "int", 32, HALF),
    "Q4_K": BlockType(_q4_k, 4, "uint", 32, TWO_LEVEL),
    "Q5_K": BlockType(_q5_k, 5, "uint", 32, TWO_LEVEL),
    "Q6_K": BlockType(_q6_k, 6, "int", 16, TWO_LEVEL),
    "IQ4_NL": BlockType(_q4_0, 4, IQ4_VALUES, 32, HALF),
    "IQ4_XS": BlockType(_iq4_xs, 4, IQ4_VALUES, 32, TWO_LEVEL),
    "MXFP4": BlockType(_mxfp4, 4, E2M1_VALUES, 32, ScaleSpec("e8m0")),
    "Q2_K": BlockType(_q2_k, 4, "uint", 16, TWO_LEVEL, is_widened=True),
    "Q3_K": BlockType(_q3_k, 4, "int", 16, TWO_LEVEL, is_widened=True),
    "IQ2_XXS": _grid_type("IQ2_XXS", 8, 32, lambda blocks: blocks[:, 9::8] >> 4),
    "IQ2_XS": _grid_type("IQ2_XS", 8, 16, lambda blocks: _split_bytes(blocks[:, -8:], 4, 1)),
    "IQ2_S": _grid_type("IQ2_S", 8, 16, lambda blocks: _split_bytes(blocks[:, -8:], 4, 1)),
    "IQ3_XXS": _grid_type("IQ3_XXS", 4, 32, lambda blocks: blocks[:, -29::4] >> 4),
    "IQ3_S": _grid_type("IQ3_S", 1, 32, lambda blocks: _split_bytes(blocks[:, -4:], 4, 1)),
}
