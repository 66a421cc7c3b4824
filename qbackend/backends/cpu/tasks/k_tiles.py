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

from qbackend.backends.cpu.layout import K_STEP, N_TILE, N_TILE_BYTES, RUN, TENSORS, WeightConstants
from qbackend.backends.cpu.tasks.dequantize import Dequantizer, Step
from qbackend.backends.cpu.tasks.scales import BlockScales, Place
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I8, I32, I64, Emitter, Value

CODE_PREFETCH_BYTES = 4096  # how far ahead codes are fetched


class PackedWeight:
    """A weight as a task sees it: sizes and addresses from the task's next arguments, and compile-time constants."""

    def __init__(self, e: Emitter, item: Item, constants: WeightConstants) -> None:
        # `in_features` is padded.
        self.out_features, self.in_features, self.group_size, self.scales_per_row = item.next_arguments(4)
        self.addresses = dict(zip(TENSORS, item.next_arguments(len(TENSORS)), strict=True))
        self.e = e
        self.dequantizer = Dequantizer(e, constants)
        self.k_tile_width = constants.k_tile_width
        self.has_zeros = constants.has_zeros
        self.wraps = constants.wraps
        self.scales_per_k_tile = 2 if constants.wraps else 1
        self.n_tiles = self.out_features.ceil_div(N_TILE)

        def addresses_of(name: str) -> list[Value]:
            return [self.addresses[name], self.addresses[f"super_{name}"], self.addresses["scale_constant"]]

        self.scales = BlockScales(e, constants.scales, addresses_of("scales"), self.n_tiles, self.in_features)
        self.offsets = None
        if constants.offsets:
            self.offsets = BlockScales(e, constants.offsets, addresses_of("offsets"), self.n_tiles, self.in_features)


class KTile:
    """The columns of one n_tile from `k_start` on. `scale_index` is 0 unless blocks wrap."""

    def __init__(self, weight: PackedWeight, expert: Value, n_tile: Value, k_start: Value, scale_index: Value) -> None:
        self.weight = weight
        self.start = k_start
        self.width = (weight.in_features - k_start).at_most(weight.k_tile_width)
        self._e = weight.e
        self._scale_index = scale_index
        # The experts' weights lie one after another, so their n_tiles are numbered straight through.
        self._n_tile = expert * weight.n_tiles + n_tile
        group = k_start // weight.k_tile_width * 2 + scale_index if weight.wraps else k_start // weight.group_size
        self._place = Place(expert, n_tile, k_start, self._n_tile * weight.scales_per_row + group)

        first_step = (self._n_tile * weight.in_features + k_start) // K_STEP
        self._codes = weight.addresses["codes"] + first_step * weight.dequantizer.step_bytes

    def step(self, k: Value) -> Step:
        """Where the eight columns from `k` on are."""
        weight = self.weight
        codes = self._codes + k // K_STEP * weight.dequantizer.step_bytes
        column = self._n_tile * weight.in_features.ceil_div(RUN) * RUN + self.start + k
        first_bit = column * weight.dequantizer.num_high_bits
        high_bits = weight.addresses["high_bits"] + first_bit // 32 * N_TILE_BYTES
        return Step(codes, high_bits, high_shift=(first_bit % 32 // 4).convert("trunc", I32))

    def prefetch_scales(self) -> None:
        """Prefetch the scales and offsets of a later k_tile."""
        self.weight.scales.prefetch(self._place)
        if self.weight.offsets:
            self.weight.offsets.prefetch(self._place)

    def prefetch_codes(self, k: Value, first_row: Value, num_rows: int) -> None:
        """Prefetch these rows' share of a later step."""
        dequantizer = self.weight.dequantizer
        step = self.step(k)
        row_bytes = dequantizer.step_bytes // N_TILE
        for line in range(0, num_rows * row_bytes, CACHE_LINE):
            self._e.prefetch(step.codes + first_row * row_bytes + CODE_PREFETCH_BYTES + line)
            if dequantizer.num_high_bits:
                self._e.prefetch(step.high_bits + first_row * row_bytes + CODE_PREFETCH_BYTES // 2 + line)

    def load_scales(self, row: Value) -> Value:
        """The scales of a vector of rows, without the dequantizer's `scale_factor`."""
        return self.weight.scales.load(self._place, row)

    def load_offsets(self, row: Value) -> Value:
        """The offsets of a vector of rows, for a weight that has them."""
        assert self.weight.offsets
        return self.weight.offsets.load(self._place, row)

    def load_zeros(self, row: Value) -> Value:
        """The zero points of a vector of rows as float32, for a weight that has them."""
        address = self.weight.addresses["zeros"] + self._place.group * N_TILE + row
        return self._e.load(address, I8, self._e.isa.lanes).convert("sitofp", F32)

    def floats(self, k: Value, column: int, row: Value) -> Value:
        """The unscaled weights of column `k + column` for a vector of rows, with zero points subtracted."""
        weight = self.weight
        e = self._e
        values = weight.dequantizer.floats(self.step(k), row, column, e.isa.lanes)
        if weight.has_zeros:
            return values - self.load_zeros(row)
        if weight.wraps:
            address = weight.addresses["splits"] + self._place.group // 2 * N_TILE + row
            splits = e.load(address, I8, e.isa.lanes).convert("zext", I32)
            is_past_split = splits.compare("<=", (k + column).convert("trunc", I32))
            scale_indices = is_past_split.convert("zext", I32)
            return values.where(scale_indices.compare("==", self._scale_index.convert("trunc", I32)), 0.0)
        return values

    def bf16_pairs(self, k: Value, column: int, row: Value) -> Value:
        """`floats` of an even column and the next, as a bfloat16 pair in each int32 lane."""
        weight = self.weight
        if weight.dequantizer.bits == 4 and not weight.has_zeros and not weight.wraps:
            return weight.dequantizer.bf16_pairs(self.step(k), row, column)
        even = self.floats(k, column, row).view(I32)
        odd = self.floats(k, column + 1, row).view(I32)
        return odd | (even >> 16)  # unscaled weights are exact in bfloat16, so their low halves are zero


def _visits(weight: PackedWeight, n_tile: Value, k_start: Value) -> list[KTile]:
    """A k_tile of an ordinary layer, once for each of its scales."""
    e = weight.e
    return [KTile(weight, e.integer(0), n_tile, k_start, e.integer(index)) for index in range(weight.scales_per_k_tile)]


def _decode_step(visits: Sequence[KTile], k: Value, row: Value) -> list[Value]:
    """The exact weights of each column of a step, for a vector of rows."""
    weight = visits[0].weight
    scale_factor = weight.dequantizer.scale_factor
    scales = [k_tile.load_scales(row) for k_tile in visits]
    offsets = [visits[0].load_offsets(row)] if weight.offsets else []
    columns = []
    for column in range(K_STEP):
        unscaled = [k_tile.floats(k, column, row) * scale_factor for k_tile in visits]
        columns.append(reduce(operator.add, [*map(operator.mul, unscaled, scales), *offsets]))
    return columns


def to_dense(e: Emitter, frame: Value, constants: WeightConstants) -> None:
    """Dequantize a whole weight into its transpose, `[padded in_features, n_tiles * N_TILE]`."""
    item = Item(e, frame)
    weight = PackedWeight(e, item, constants)
    (out,) = item.next_arguments(1)
    k_tiles = weight.in_features.ceil_div(weight.k_tile_width)

    with item.loop_over(k_tiles * weight.n_tiles) as unit:
        n_tile = unit % weight.n_tiles
        k_start = unit // weight.n_tiles * weight.k_tile_width
        visits = _visits(weight, n_tile, k_start)
        with e.loop(0, visits[0].width, K_STEP) as k, e.loop(0, N_TILE, e.isa.lanes) as row:
            for column, values in enumerate(_decode_step(visits, k, row)):
                e.write(out, ((k_start + k + column) * weight.n_tiles + n_tile) * N_TILE + row, values)


def look_up(e: Emitter, frame: Value, constants: WeightConstants) -> None:
    """Dequantize the rows at some indices into `[num_tokens, padded in_features]`. Each is one lane of a vector."""
    item = Item(e, frame)
    weight = PackedWeight(e, item, constants)
    num_tokens, indices, out = item.next_arguments(3)

    with item.loop_over(num_tokens) as token, e.loop(0, weight.in_features, weight.k_tile_width) as k_start:
        index = e.load(indices + token * 8, I64)
        lane = index % e.isa.lanes
        visits = _visits(weight, index // N_TILE, k_start)
        with e.loop(0, visits[0].width, K_STEP) as k:
            for column, values in enumerate(_decode_step(visits, k, row=index % N_TILE - lane)):
                e.write(out, token * weight.in_features + k_start + k + column, values.lane(lane))
