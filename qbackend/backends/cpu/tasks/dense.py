"""Products with row-major dense matrices: the output head, skipped layers, and attention's keys."""

import math

from qbackend.backends.cpu.tasks.quantized import finish
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I32, Emitter, Value, Variable

ROW_BLOCK = 64  # input rows that stay in cache while the weight streams past


def dot_rows(e: Emitter, x: Value, matrix: Value, starts: list[Value], columns: int, ahead: Value | None) -> Value:
    """A vector of the dot products of `x` with the rows at `matrix + starts[lane]`.

    Every lane's sum is rounded in the same order. `ahead` is memory to prefetch, as large as these rows.
    """
    pairs = e.multiplies_pairs and columns % 32 == 0
    step = 32 if pairs else math.gcd(columns, e.isa.lanes)
    lanes = 16 if pairs else step

    def load(base: Value, at: Value) -> Value:
        return e.load(base + at * 2, I32, lanes) if pairs else e.read(base, at, lanes)

    sums = [Variable(e.zeros(lanes)) for _ in starts]
    with e.loop(0, columns, step) as at:
        factor = load(x, at)
        for total, start in zip(sums, starts, strict=True):
            total.value = e.add_products(total.value, load(matrix + start, at), factor)
        if ahead is not None:
            for line in range(0, len(starts) * step * e.itemsize, 64):
                e.prefetch(ahead + at * (len(starts) * e.itemsize) + line)
    return _sum_each([total.value for total in sums])


def _sum_each(vectors: list[Value]) -> Value:
    """Lane `i` is the sum of `vectors[i]`. Each round halves every vector's partial sums, two vectors at a time."""
    assert vectors[0].lanes
    parts = vectors[0].lanes
    while parts > 1 or len(vectors) > 1:
        assert vectors[0].lanes
        lanes = 2 * vectors[0].lanes
        couples = list(zip(vectors[0::2], vectors[1::2], strict=True))
        if parts == 1:
            vectors = [left.shuffle(range(lanes), right) for left, right in couples]
            continue
        parts //= 2
        low = [lane for lane in range(lanes) if lane // parts % 2 == 0]
        high = [lane + parts for lane in low]
        vectors = [left.shuffle(low, right) + left.shuffle(high, right) for left, right in couples]
    return vectors[0]


def product(e: Emitter, frame: Value, columns: int) -> None:
    item, lanes, row_bytes = Item(e, frame), e.isa.lanes, columns * e.itemsize
    x, rows, weight, width, bias, add, out, out_stride = item.arguments(8)
    first, last = item.share((width + (lanes - 1)) // lanes)
    with e.loop(0, rows, ROW_BLOCK) as block, e.loop(first * lanes, last * lanes, lanes) as output:
        matrix, outputs = weight + output * row_bytes, (width - output).at_most(lanes)
        with e.loop(block, (block + ROW_BLOCK).at_most(rows)) as row:
            inputs, index = x + row * row_bytes, row * out_stride + output
            with e.when(outputs.compare("==", lanes)):
                starts = [e.integer(lane * row_bytes) for lane in range(lanes)]
                for is_first, ahead in (("==", matrix + lanes * row_bytes), ("!=", None)):
                    with e.when(row.compare(is_first, block)):
                        finish(e, dot_rows(e, inputs, matrix, starts, columns, ahead), bias, output, add, out, index)
            with e.when(outputs.compare("<", lanes)):
                starts = [(outputs - 1).at_most(lane) * row_bytes for lane in range(lanes)]
                e.store(item.scratch, dot_rows(e, inputs, matrix, starts, columns, None))
                with e.loop(0, outputs) as lane:
                    finish(e, e.load(item.scratch + lane * 4, F32), bias, output + lane, add, out, index + lane)
