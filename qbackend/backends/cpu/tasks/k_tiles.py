"""Reads a packed weight one window at a time, for products and for decoding it whole."""

from collections.abc import Sequence
from typing import Any

from qbackend.backends.cpu.layout import STEP, TILE
from qbackend.backends.cpu.tasks.decoders import CodeReader
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I8, I32, Emitter, Value

TOTAL_BYTES = TILE * 4  # a float for each row of a tile


class PackedWeight:
    def __init__(
        self, e: Emitter, arguments: Sequence[Value], bits: int, values: str | tuple[float, ...], window: int,
        has_zeros: bool, wraps: bool,
    ) -> None:  # fmt: skip
        self.e, self.reader = e, CodeReader(e, bits, values)
        self.window, self.has_zeros, self.wraps = window, has_zeros, wraps
        # `extra` is the zero points, or for blocks that wrap, where in each window the second block starts.
        self.width, self.columns, self.codes, self.scales, self.extra, self.group, self.scale_rows = arguments
        self.tiles = (self.width + (TILE - 1)) // TILE


class Window:
    """One tile's columns from `start`. If blocks wrap, `part` picks the first or the second, and the rest is zero."""

    def __init__(self, weight: PackedWeight, tile: Value, start: Value, part: Value) -> None:
        self._weight, self._part = weight, part
        self.columns = (weight.columns - start).at_most(weight.window)
        block = start // weight.window * 2 + part if weight.wraps else start // weight.group
        scale_row = tile * weight.scale_rows + block
        self.scales = weight.scales + scale_row * TOTAL_BYTES
        self._extra = weight.extra + (scale_row // 2 if weight.wraps else scale_row) * TILE
        self._codes = weight.codes + (tile * weight.columns + start) // STEP * weight.reader.step_bytes

    def step(self, at: Value) -> Value:
        """Where the codes of the eight columns from `at` are."""
        return self._codes + at // STEP * self._weight.reader.step_bytes

    def floats(self, at: Value, column: int, row: Value) -> Value:
        """Unscaled weights of column `at + column`, for a vector of rows."""
        weight, e = self._weight, self._weight.e
        values = weight.reader.floats(self.step(at), row, column)
        if weight.has_zeros:
            return values - e.load(self._extra + row, I8, e.isa.lanes).convert("sitofp", F32)
        if weight.wraps:
            split = e.load(self._extra + row, I8, e.isa.lanes).convert("zext", I32)
            in_second = split.compare("<=", (at + column).convert("trunc", I32)).convert("zext", I32)
            return values.where(in_second.compare("==", self._part.convert("trunc", I32)), 0.0)
        return values


def decode(e: Emitter, frame: Value, *form: Any) -> None:
    """Write the weight's transpose, padded to whole tiles and steps."""
    item, lanes = Item(e, frame), e.isa.lanes
    *arguments, out = item.arguments(8)
    weight = PackedWeight(e, arguments, *form)
    windows = (weight.columns + (weight.window - 1)) // weight.window
    with e.loop(*item.share(windows * weight.tiles)) as unit:
        tile, start = unit % weight.tiles, unit // weight.tiles * weight.window
        parts = [Window(weight, tile, start, e.integer(part)) for part in range(1 + weight.wraps)]
        with e.loop(0, parts[0].columns, STEP) as at, e.loop(0, TILE, lanes) as row:
            for column in range(STEP):
                first, *second = (
                    part.floats(at, column, row) * weight.reader.gain * e.load(part.scales + row * 4, F32, lanes)
                    for part in parts
                )
                e.write(out, ((start + at + column) * weight.tiles + tile) * TILE + row, sum(second, first))
