"""The product of activations and a packed weight.

Each output is one fixed chain: a window's products are summed in column order, then scaled and added
to the total. Every path below runs that same chain, so the row count changes speed and never bits.
"""

from collections.abc import Callable
from typing import Any

from qbackend.backends.cpu.layout import DIRECT_ROWS, PANEL, ROW_BLOCK, STEP, SWEEP_ROWS, TILE
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.tasks.windows import TOTAL_BYTES, PackedWeight, Window
from qbackend.backends.cpu.vectors import F32, I32, I64, Emitter, Value, Variable

PREFETCH_BYTES = 4096

# The unscaled weights at (column of the window, column of the step, row of the tile).
Weights = Callable[[Value, int, Value], Value]


def product(e: Emitter, frame: Value, grouped: bool, *form: Any) -> None:
    (_GroupedProduct if grouped else _Product)(e, Item(e, frame), form).write()


class _Product:
    def __init__(self, e: Emitter, item: Item, form: tuple[Any, ...]) -> None:
        self.e, self.item = e, item
        *weight, self.x, self.rows, self.bias, self.add, self.out, self.out_stride = item.arguments(13)
        self.weight = PackedWeight(e, weight, *form)
        self.totals, self.panel = item.scratch, item.scratch + ROW_BLOCK * TOTAL_BYTES
        self.widened = self.panel + PANEL * TOTAL_BYTES
        self.stride = 2 if e.multiplies_pairs else 1  # columns that one instruction takes

    def _block_count(self) -> Value:
        return (self.rows + (ROW_BLOCK - 1)) // ROW_BLOCK

    def _block(self, block: Value) -> tuple[Value, Value, Value]:
        """Which weight of a stack it takes, its first row, and its number of rows."""
        first_row, end = ((block + side) * self.rows // self._block_count() for side in (0, 1))
        return self.e.integer(0), first_row, end - first_row

    def _places(self, row: Value) -> tuple[Value, Value]:
        """Where a block's row is in the input and in the output."""
        return row, row

    def write(self) -> None:
        e, weight, tiles = self.e, self.weight, self.weight.tiles
        with e.loop(*self.item.share(tiles * self._block_count())) as unit:
            tile, (member, self.first_row, rows) = unit % tiles, self._block(unit // tiles)
            with e.loop(0, rows * TOTAL_BYTES, 4 * e.isa.lanes) as offset:
                e.store(self.totals + offset, e.zeros(e.isa.lanes))
            with e.loop(0, weight.columns, weight.window) as start, e.loop(0, 1 + weight.wraps) as part:
                self._add(self.x + start * e.itemsize, rows, Window(weight, member * tiles + tile, start, part))
            self._finish(rows, tile * TILE)

    def _add(self, x: Value, rows: Value, window: Window) -> None:
        e, reader, lanes = self.e, self.weight.reader, self.e.isa.lanes
        for line in range(0, TOTAL_BYTES, 64):
            e.prefetch(window.scales + 4 * TOTAL_BYTES + line)

        def decoded(at: Value, column: int, row: Value) -> Value:
            step = window.step(at)
            if reader.bits == 8 or column == 0:  # once for each cache line, or more often for short vectors
                e.prefetch(step + (row * 4 if reader.bits == 4 else e.integer(column * TILE)) + PREFETCH_BYTES)
            if not e.multiplies_pairs:
                return window.floats(at, column, row)
            if reader.bits == 8:
                e.prefetch(step + (column + 1) * TILE + PREFETCH_BYTES)
            elif not (self.weight.has_zeros or self.weight.wraps):
                return reader.table_pairs(step, row, column)
            even, odd = (window.floats(at, column + side, row).view(I32) for side in (0, 1))
            return odd | even >> 16  # both are bfloat16 values, so their low halves are zero

        def in_panel(at: Value, column: int, row: Value) -> Value:
            return self.panel + (at + column) // self.stride * TOTAL_BYTES + row * 4

        def from_panel(at: Value, column: int, row: Value) -> Value:
            return e.load(in_panel(at, column, row), I32 if e.multiplies_pairs else F32, lanes)

        with e.when(rows.compare("<=", DIRECT_ROWS)):
            self._sweep((4, 2, 1), decoded, x, rows, window)
        with e.when(rows.compare(">", DIRECT_ROWS)):
            with e.loop(0, window.columns, STEP) as at, e.loop(0, TILE, lanes) as row:
                for column in range(0, STEP, self.stride):
                    e.store(in_panel(at, column, row), decoded(at, column, row))
            self._sweep((SWEEP_ROWS, 2, 1), from_panel, x, rows, window)

    def _sweep(self, heights: tuple[int, ...], weights: Weights, x: Value, rows: Value, window: Window) -> None:
        """Add one window to every row's totals, taking as many rows at a time as registers allow."""
        e, lanes, columns = self.e, self.e.isa.lanes, window.columns
        done = Variable(e.integer(0))
        for height in heights:
            vectors = 4 if 4 * height <= e.isa.registers * 3 // 4 else 2
            with e.repeat_while(lambda height=height: (done.value + height).compare("<=", rows)):  # type: ignore[misc]
                sources = (self._places(self.first_row + done.value + row)[0] for row in range(height))
                inputs = [x + source * self.weight.columns * e.itemsize for source in sources]
                if e.itemsize == 2 and not e.multiplies_pairs:
                    inputs = [self._widen(start, columns, slot) for slot, start in enumerate(inputs)]
                with e.loop(0, TILE, vectors * lanes) as first:
                    tile_rows = [first + vector * lanes for vector in range(vectors)]
                    sums = self._sums(weights, inputs, tile_rows, columns)
                    for vector, row in enumerate(tile_rows):
                        scale = e.load(window.scales + row * 4, F32, lanes) * self.weight.reader.gain
                        for offset in range(height):
                            total = self.totals + (done.value + offset) * TOTAL_BYTES + row * 4
                            e.store(total, sums[offset][vector].value.fma(scale, e.load(total, F32, lanes)))
                done.value += height

    def _widen(self, x: Value, columns: Value, slot: int) -> Value:
        """A float32 copy of a row's window, since only that is broadcast straight from memory."""
        e, copy = self.e, self.widened + slot * PANEL * 4
        with e.loop(0, columns, STEP) as at:
            e.store(copy + at * 4, e.read(x, at, STEP))
        return copy

    def _sums(self, weights: Weights, inputs: list[Value], rows: list[Value], columns: Value) -> list[list[Variable]]:
        e = self.e
        sums = [[Variable(e.zeros(e.isa.lanes)) for _ in rows] for _ in inputs]
        with e.loop(0, columns, STEP) as at:
            for column in range(0, STEP, self.stride):
                vectors = [weights(at, column, row) for row in rows]
                for x, row_sums in zip(inputs, sums, strict=True):
                    factor = e.load(x + (at + column) * (4 // self.stride), I32 if e.multiplies_pairs else F32)
                    for total, vector in zip(row_sums, vectors, strict=True):
                        total.value = e.add_products(total.value, vector, factor)
        return sums

    def _finish(self, rows: Value, first_output: Value) -> None:
        e, lanes = self.e, self.e.isa.lanes
        outputs = (self.weight.width - first_output).at_most(TILE)
        whole = outputs // lanes * lanes
        with e.loop(0, rows) as row:
            target = self._places(self.first_row + row)[1] * self.out_stride
            for start, stop, count in ((e.integer(0), whole, lanes), (whole, outputs, None)):
                with e.loop(start, stop, count or 1) as offset:
                    total = e.load(self.totals + row * TOTAL_BYTES + offset * 4, F32, count)
                    output = first_output + offset
                    finish(e, total, self.bias, output, self.add, self.out, target + output)


class _GroupedProduct(_Product):
    """Its blocks are those of `experts.group`. Each input row serves `repeats` output rows in a run."""

    def write(self) -> None:
        self.order, self.blocks, self.repeats = self.item.arguments(16)[13:]
        super().write()

    def _block_count(self) -> Value:
        return self.e.load(self.blocks, I64)

    def _block(self, block: Value) -> tuple[Value, Value, Value]:
        weight, first_row, rows = (self.e.load(self.blocks + (block * 3 + field) * 8, I64) for field in (1, 2, 3))
        return weight, first_row, rows

    def _places(self, row: Value) -> tuple[Value, Value]:
        place = self.e.load(self.order + row * 8, I64)
        return place // self.repeats, place


def finish(e: Emitter, total: Value, bias: Value, output: Value, add: Value, out: Value, index: Value) -> None:
    """Store `total + bias[output] + add[index]` at `out[index]`. A null address is left out."""
    result = Variable(total)
    for base, at in ((bias, output), (add, index)):
        with e.when(base.compare("!=", 0)):
            result.value += e.read(base, at, total.lanes)
    e.write(out, index, result.value)
