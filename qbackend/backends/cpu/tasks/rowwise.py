"""Tasks that treat each row by itself: lookup, reordering, normalization and the gated activation."""

import math

from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import I32, I64, Emitter, Value, Variable


def inverse_rms(e: Emitter, x: Value, width: int, eps: float) -> Value:
    lanes = math.gcd(width, e.isa.lanes)
    squares = Variable(e.zeros(lanes))
    with e.loop(0, width, lanes) as at:
        values = e.read(x, at, lanes)
        squares.value = values.fma(values, squares.value)
    root = (squares.value.fold() / float(width) + eps).call("llvm.sqrt.{}")
    return root.like(1.0) / root


def take(e: Emitter, frame: Value, width: int) -> None:
    item, lanes = Item(e, frame), math.gcd(width, e.isa.lanes)
    rows, table, indices, out = item.arguments(4)
    with e.loop(*item.share(rows)) as row, e.loop(0, width, lanes) as at:
        e.write(out, row * width + at, e.read(table, e.load(indices + row * 8, I64) * width + at, lanes))


def reorder(e: Emitter, frame: Value, width: int) -> None:
    item = Item(e, frame)
    rows, x, order, out = item.arguments(4)
    with e.loop(*item.share(rows)) as row, e.loop(0, width) as at:
        e.write(out, row * width + at, e.read(x, row * width + e.load(order + at * 4, I32).convert("sext", I64)))


def norm(e: Emitter, frame: Value, width: int, eps: float) -> None:
    item, lanes = Item(e, frame), math.gcd(width, e.isa.lanes)
    rows, x, weight, out = item.arguments(4)
    with e.loop(*item.share(rows)) as row:
        factor = inverse_rms(e, x + row * width * e.itemsize, width, eps)
        with e.loop(0, width, lanes) as at:
            e.write(out, row * width + at, e.read(x, row * width + at, lanes) * factor * e.read(weight, at, lanes))


def gate(e: Emitter, frame: Value, width: int) -> None:
    item, lanes = Item(e, frame), math.gcd(width, e.isa.lanes)
    rows, gate_up, out = item.arguments(3)
    with e.loop(*item.share(rows)) as row, e.loop(0, width, lanes) as at:
        gates, ups = (e.read(gate_up, (row * 2 + half) * width + at, lanes) for half in (0, 1))
        e.write(out, row * width + at, gates / ((gates * -1.0).exp() + 1.0) * ups)
