"""Tasks around a mixture of experts' products: choosing, sorting rows by expert, and summing."""

import math

from qbackend.backends.cpu.layout import ROW_BLOCK
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I64, Emitter, Value, Variable


def route(e: Emitter, frame: Value, experts: int, choices: int, normalizes: bool) -> None:
    item = Item(e, frame)
    rows, logits, chosen, weights = item.arguments(4)

    def left(expert: Value) -> Value:
        return e.load(item.scratch + expert * 4, F32)

    with e.loop(*item.share(rows)) as row:
        with e.loop(0, experts) as expert:
            e.store(item.scratch + expert * 4, e.read(logits, row * experts + expert))
        with e.loop(row * choices, (row + 1) * choices) as at:
            best = Variable(e.integer(0))
            highest = Variable(left(best.value))
            with e.loop(1, experts) as expert, e.when(left(expert).compare(">", highest.value)):
                best.value, highest.value = expert, left(expert)
            e.store(chosen + at * 8, best.value)
            e.store(weights + at * 4, highest.value)
            e.store(item.scratch + best.value * 4, highest.value.like(-math.inf))
        top = e.load(weights + row * (choices * 4), F32)
        total = Variable(top.like(0.0))
        with e.loop(0, 0 if normalizes else experts) as expert:
            total.value += (left(expert) - top).exp()
        with e.loop(row * choices, (row + 1) * choices) as at:
            total.value += (e.load(weights + at * 4, F32) - top).exp()
        with e.loop(row * choices, (row + 1) * choices) as at:
            e.store(weights + at * 4, (e.load(weights + at * 4, F32) - top).exp() / total.value)


def group(e: Emitter, frame: Value) -> None:
    """A counting sort into `order`. `blocks` gets their number, then each one's group, first place and rows."""
    item = Item(e, frame)
    rows, groups, count, order, blocks = item.arguments(5)

    def advance(row: Value) -> Value:
        counter = item.scratch + e.load(groups + row * 8, I64) * 8
        e.store(counter, (before := e.load(counter, I64)) + 1)
        return before

    with e.loop(0, count) as number:
        e.store(item.scratch + number * 8, e.integer(0))
    with e.loop(0, rows) as row:
        advance(row)
    start, made = Variable(e.integer(0)), Variable(e.integer(0))
    with e.loop(0, count) as number:
        end = start.value + e.load(item.scratch + number * 8, I64)
        e.store(item.scratch + number * 8, start.value)
        with e.loop(start.value, end, ROW_BLOCK) as first:
            for field, value in enumerate((number, first, (end - first).at_most(ROW_BLOCK)), 1):
                e.store(blocks + (made.value * 3 + field) * 8, value)
            made.value += 1
        start.value = end
    e.store(blocks, made.value)
    with e.loop(0, rows) as row:
        e.store(order + advance(row) * 8, row)


def mix(e: Emitter, frame: Value, width: int, choices: int) -> None:
    item, lanes = Item(e, frame), math.gcd(width, e.isa.lanes)
    rows, outputs, weights, add, out = item.arguments(5)
    with e.loop(*item.share(rows)) as row, e.loop(0, width, lanes) as at:
        total = Variable(e.zeros(lanes))
        with e.loop(row * choices, (row + 1) * choices) as choice:
            total.value = e.read(outputs, choice * width + at, lanes).fma(
                e.load(weights + choice * 4, F32), total.value
            )
        e.write(out, row * width + at, total.value + e.read(add, row * width + at, lanes))
