"""What the integer kernel and its tasks agree on. `tasks/integer_products.py` describes the method."""

import math
from functools import cache
from typing import NamedTuple

import torch

from qbackend.backends.cpu import layout
from qbackend.plugin import WeightSpec

# The numbers of tokens for which weights are dequantized in registers, and the vectors of sums that each then has.
DIRECT_VECTORS = {6: 1, 5: 1, 4: 1, 3: 2, 2: 4, 1: 8}
MEAN_INPUT = 2**13  # the mean size of a k_tile's rounded inputs is less
MAX_K_TILE = 64  # a wider one would leave a table too few bits
LARGEST_TABLE_ENTRY = 2**14
TABLE_ERROR = 2**-9  # the most by which a value may be rounded, as a fraction of it


@cache
def weight_constants(spec: WeightSpec, table_dtype: torch.dtype) -> layout.WeightConstants:
    """As `layout.weight_constants`, for the integer matmul. It needs no table for integer codes."""
    constants = layout.weight_constants(spec, table_dtype)
    values = constants.values if isinstance(spec.values, tuple) else spec.values
    return constants._replace(values=values, k_tile_width=min(constants.k_tile_width, MAX_K_TILE), in_integers=True)


class IntegerTable(NamedTuple):
    """A table of values, each rounded to an integer times `step`."""

    integers: tuple[int, ...]
    step: float


def integer_table(values: tuple[float, ...], k_tile_width: int) -> IntegerTable:
    """Round a table as finely as int32 sums over a k_tile allow."""
    largest_entry = min(LARGEST_TABLE_ENTRY, 2**31 // (MEAN_INPUT * k_tile_width))
    largest_value = max(map(abs, values)) or 1.0
    step = 2.0 ** math.ceil(math.log2(largest_value / largest_entry))
    return IntegerTable(tuple(round(value / step) for value in values), step)


def table_refusal(constants: layout.WeightConstants) -> str | None:
    """Why a weight's table cannot be rounded to integers, or None if it can or there is none."""
    if not isinstance(constants.values, tuple):
        return None
    table = integer_table(constants.values, constants.k_tile_width)
    for value, integer in zip(constants.values, table.integers, strict=True):
        if abs(integer * table.step - value) > abs(value) * TABLE_ERROR:
            return f"would round the table's value {value:.3g} too far"
    return None


def record_bytes(k_tile_width: int) -> int:
    """The size of one token's rounded inputs to a k_tile, with their scale and their sum."""
    return 2 * k_tile_width + 8
