"""Products with a panel: a small piece of a matrix, laid out so that each lane accumulates an output of its own.

Attention and the adapters read matrices that cannot be repacked beforehand, so they transpose a piece at a time.
No sum crosses lanes, so an output's bits do not depend on which others are computed with it.
"""

from collections.abc import Callable, Sequence

from qbackend.backends.cpu.vectors import F32, Emitter, Value, Variable


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a matrix that has a power of two of rows, and no more columns than rows.

    Each round swaps the two off-diagonal quarters of every square, and then halves the squares.
    """
    size = len(rows)
    width = rows[0].lanes
    assert width
    vectors = [row.shuffle([lane % width for lane in range(size)]) for row in rows]
    half = size // 2
    while half:
        left = [size + lane - half if lane & half else lane for lane in range(size)]
        right = [lane + half for lane in left]
        for upper in range(size):
            if not upper & half:
                top, bottom = vectors[upper], vectors[upper + half]
                vectors[upper] = top.shuffle(left, bottom)
                vectors[upper + half] = top.shuffle(right, bottom)
        half //= 2
    return vectors[:width]


def add_products(
    e: Emitter,
    sums: Sequence[Sequence[Variable]],
    rows: Sequence[Value],
    load_panel: Callable[[Value, int], Value],
    start: Value | int,
    stop: Value | int,
) -> None:
    """`sums[row][vector] += rows[row][k] * load_panel(k, vector)` for each k in turn. Rows are float32 in memory."""
    with e.loop(start, stop) as k:
        # Whichever side is smaller stays in registers, while the other passes through one.
        if len(rows) < len(sums[0]):
            factors = [e.load(row + k * 4, F32) for row in rows]
            for vector in range(len(sums[0])):
                entries = load_panel(k, vector)
                for factor, row_sums in zip(factors, sums, strict=True):
                    row_sums[vector].value = entries.fma(factor, row_sums[vector].value)
        else:
            vectors = [load_panel(k, vector) for vector in range(len(sums[0]))]
            for row, row_sums in zip(rows, sums, strict=True):
                factor = e.load(row + k * 4, F32)
                for entries, total in zip(vectors, row_sums, strict=True):
                    total.value = entries.fma(factor, total.value)
