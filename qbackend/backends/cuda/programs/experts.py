"""Programs around a mixture of experts' products, and how a product finds the rows of its tile."""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads


@triton.jit(do_not_specialize=["rows", "spacing"], do_not_specialize_on_alignment=["groups"])
def group(
    groups: tl.tensor, tiles: tl.tensor, rows: tl.tensor, spacing: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Deal one group's rows into tiles: each has `ROWS` row numbers, with -1 for none, and then the group's number.

    A group's tiles start at its rank among the rows, or with `spacing`, at that over `ROWS` plus its number.
    Either way no two groups meet, every tile is written, and no size has to be known on the host.
    """
    threads.start_next_launch(OVERLAP)
    number, span = tl.program_id(0), tl.arange(0, BLOCK)
    threads.await_inputs(OVERLAP)
    before, own = 0, 0
    for first in range(0, rows, BLOCK):
        found = tl.load(groups + first + span, first + span < rows, number + 1)
        before, own = before + tl.sum((found < number).to(tl.int32)), own + tl.sum((found == number).to(tl.int32))
    start = tl.where(spacing != 0, before // ROWS + number, before)
    end = tl.where(spacing != 0, (before + own) // ROWS + number + 1, before + own)
    for first in range(0, (end - start) * (ROWS + 1), BLOCK):
        tile, at = (first + span) // (ROWS + 1), (first + span) % (ROWS + 1)
        unfilled = (start + tile < end) & ((at == ROWS) | (tile * ROWS + at >= own))
        tl.store(tiles + (start + tile) * (ROWS + 1) + at, tl.where(at == ROWS, number, -1), unfilled)
    dealt = 0
    for first in range(0, tl.where(own > 0, rows, 0), BLOCK):
        is_own = tl.load(groups + first + span, first + span < rows, -1) == number
        rank = dealt + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(tiles + (start + rank // ROWS) * (ROWS + 1) + rank % ROWS, first + span, is_own)
        dealt += tl.sum(is_own.to(tl.int32))


@triton.jit
def is_empty(tiles: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.load(tiles + tl.program_id(0) * (ROWS + 1)) < 0


@triton.jit
def place(tiles: tl.tensor, row: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The output row for a row of this program's tile, or -1. Without `tiles`, the rows come in order."""
    if tiles is None:
        found = tl.where(tl.program_id(0) * ROWS + row < rows, tl.program_id(0) * ROWS + row, -1)
    else:
        found = tl.load(tiles + tl.program_id(0) * (ROWS + 1) + row)
    return found


@triton.jit
def select(layer: tl.tuple, tiles: tl.tensor, strides: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """The codes, scales and zero points for this program's tile."""
    if tiles is None:
        found = layer[0], layer[1], layer[2]
    else:
        number = tl.load(tiles + tl.program_id(0) * (ROWS + 1) + ROWS).to(tl.int64)
        found = layer[0] + number * strides[0], layer[1] + number * strides[1], layer[2] + number * strides[1]
    return found


@triton.jit
def route(
    logits: tl.tensor, chosen: tl.tensor, weights: tl.tensor, EXPERTS: tl.constexpr, CHOICES: tl.constexpr,
    NORMALIZES: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    threads.start_next_launch(OVERLAP)
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    threads.await_inputs(OVERLAP)
    scores = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    shares, rank = tl.exp(scores - tl.max(scores)), tl.full([BLOCK], CHOICES, tl.int32)
    # As integers that sort like the 16-bit scores, with room to break ties, so that even NaN makes a valid choice.
    bits = scores.to(logits.dtype.element_ty).to(tl.int16, bitcast=True).to(tl.int32)
    keys = tl.where(expert < EXPERTS, (bits ^ (bits >> 15 & 0x7FFF)) * 65536 + (65535 - expert), -(2**31))
    for choice in tl.static_range(CHOICES):
        rank = tl.where(keys == tl.max(tl.where(rank == CHOICES, keys, -(2**31))), choice, rank)
    total = tl.sum(tl.where(rank < CHOICES, shares, 0.0) if NORMALIZES else shares)
    tl.store(chosen + row * CHOICES + rank, expert, rank < CHOICES)
    tl.store(weights + row * CHOICES + rank, shares / total, rank < CHOICES)


@triton.jit
def mix(
    outputs: tl.tensor, weights: tl.tensor, add: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, CHOICES: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    threads.start_next_launch(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    threads.await_inputs(OVERLAP)
    total = tl.load(add + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    for choice in tl.static_range(CHOICES):
        output = tl.load(outputs + (row * CHOICES + choice) * WIDTH + column, column < WIDTH, 0.0)
        total += output.to(tl.float32) * tl.load(weights + row * CHOICES + choice)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
