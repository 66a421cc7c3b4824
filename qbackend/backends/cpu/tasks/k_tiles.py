"""Reads a packed weight one k_tile at a time, for the matmul and for dequantizing the whole weight.

`layout.py` describes the tensors. A `KTile` finds the codes and scales of 64 rows by up to 128 columns.
Its users walk it in steps of eight columns, and take one column of a vector of rows at a time:

                k = 0             k = 8
    column      0 1 2 3 4 5 6 7 | 0 1 2 3 4 5 6 7 | ...
    row 0       . . . . . . . . | . . x . . . . . |
    ...         . . . . . . . . | . . x . . . . . |     x: floats(k=8, column=2, row=0)
    lanes - 1   . . . . . . . . | . . x . . . . . |
    ...

`k` and `row` are run-time loops. `column` is unrolled, since it decides which instructions unpack the codes.

When blocks wrap, a row can change scale inside a k_tile. The k_tile is then visited twice, once for each
scale, and the weights that belong to the other scale read as zero:

    row's split              v
    scale_index 0    w w w w 0 0 0 0
    scale_index 1    0 0 0 0 w w w w
"""

import operator
from collections.abc import Sequence
from functools import reduce

from qbackend.backends.cpu.layout import K_STEP, N_TILE, N_TILE_BYTES, WeightConstants
from qbackend.backends.cpu.tasks.dequantize import Dequantizer
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I8, I32, Emitter, Value


class PackedWeight:
    """A weight as a task sees it: run-time sizes and addresses, and compile-time constants."""

    NUM_ARGUMENTS = 7

    def __init__(self, e: Emitter, arguments: Sequence[Value], constants: WeightConstants) -> None:
        (
            self.out_features,
            self.in_features,  # padded
            self.codes,
            self.scales,
            self.zeros_or_splits,
            self.group_size,
            self.scales_per_row,
        ) = arguments
        self.e = e
        self.dequantizer = Dequantizer(e, constants)
        self.k_tile_width = constants.k_tile_width
        self.has_zeros = constants.has_zeros
        self.wraps = constants.wraps
        self.scales_per_k_tile = 2 if constants.wraps else 1
        self.n_tiles = self.out_features.ceil_div(N_TILE)


class KTile:
    """The columns of one n_tile from `k_start` on. `scale_index` is 0 unless blocks wrap."""

    def __init__(self, weight: PackedWeight, n_tile: Value, k_start: Value, scale_index: Value) -> None:
        self._weight = weight
        self._scale_index = scale_index
        self.width = (weight.in_features - k_start).at_most(weight.k_tile_width)

        group = k_start // weight.k_tile_width * 2 + scale_index if weight.wraps else k_start // weight.group_size
        scale_row = n_tile * weight.scales_per_row + group
        self.scales = weight.scales + scale_row * N_TILE_BYTES
        if weight.wraps:
            self._splits = weight.zeros_or_splits + scale_row // 2 * N_TILE
        if weight.has_zeros:
            self._zeros = weight.zeros_or_splits + scale_row * N_TILE

        first_step = (n_tile * weight.in_features + k_start) // K_STEP
        self._codes = weight.codes + first_step * weight.dequantizer.step_bytes

    def step_address(self, k: Value) -> Value:
        """The address of the codes of the eight columns from `k` on."""
        return self._codes + k // K_STEP * self._weight.dequantizer.step_bytes

    def load_scales(self, row: Value) -> Value:
        """The scales of a vector of rows, without the dequantizer's `scale_factor`."""
        e = self._weight.e
        return e.load(self.scales + row * 4, F32, e.isa.lanes)

    def floats(self, k: Value, column: int, row: Value) -> Value:
        """The unscaled weights of column `k + column` for a vector of rows, with zero points subtracted."""
        weight = self._weight
        e = weight.e
        values = weight.dequantizer.floats(self.step_address(k), row, column)
        if weight.has_zeros:
            zeros = e.load(self._zeros + row, I8, e.isa.lanes)
            return values - zeros.convert("sitofp", F32)
        if weight.wraps:
            splits = e.load(self._splits + row, I8, e.isa.lanes).convert("zext", I32)
            is_past_split = splits.compare("<=", (k + column).convert("trunc", I32))
            scale_indices = is_past_split.convert("zext", I32)
            return values.where(scale_indices.compare("==", self._scale_index.convert("trunc", I32)), 0.0)
        return values

    def bf16_pairs(self, k: Value, column: int, row: Value) -> Value:
        """`floats` of an even column and the next, as a bfloat16 pair in each int32 lane."""
        weight = self._weight
        if weight.dequantizer.bits == 4 and not weight.has_zeros and not weight.wraps:
            return weight.dequantizer.bf16_pairs(self.step_address(k), row, column)
        even = self.floats(k, column, row).view(I32)
        odd = self.floats(k, column + 1, row).view(I32)
        return odd | (even >> 16)  # unscaled weights are exact in bfloat16, so their low halves are zero


def to_dense(e: Emitter, frame: Value, constants: WeightConstants) -> None:
    """Dequantize a whole weight into its transpose, `[padded in_features, n_tiles * N_TILE]`."""
    item = Item(e, frame)
    weight_arguments = item.next_arguments(PackedWeight.NUM_ARGUMENTS)
    (out,) = item.next_arguments(1)
    weight = PackedWeight(e, weight_arguments, constants)
    scale_factor = weight.dequantizer.scale_factor
    k_tiles = weight.in_features.ceil_div(weight.k_tile_width)

    with item.loop_over(k_tiles * weight.n_tiles) as unit:
        n_tile = unit % weight.n_tiles
        k_start = unit // weight.n_tiles * weight.k_tile_width
        visits = [KTile(weight, n_tile, k_start, e.integer(index)) for index in range(weight.scales_per_k_tile)]
        with e.loop(0, visits[0].width, K_STEP) as k, e.loop(0, N_TILE, e.isa.lanes) as row:
            for column in range(K_STEP):
                terms = [k_tile.floats(k, column, row) * scale_factor * k_tile.load_scales(row) for k_tile in visits]
                index = ((k_start + k + column) * weight.n_tiles + n_tile) * N_TILE + row
                e.write(out, index, reduce(operator.add, terms))
