"""Tasks that treat each row by itself: lookup, reordering, normalization and activations."""

import math
from collections.abc import Callable

from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import I32, I64, Emitter, Value, Variable


def _mean(e: Emitter, x: Value, width: int, term: Callable[[Value], Value]) -> Value:
    lanes = math.gcd(width, e.isa.lanes)
    total = Variable(e.zeros(lanes))
    with e.loop(0, width, lanes) as at:
        total.value += term(e.read(x, at, lanes))
    return total.value.fold() / float(width)


def inverse_rms(e: Emitter, x: Value, width: int, eps: float, centre: Value | float = 0.0) -> Value:
    root = (_mean(e, x, width, lambda values: (values - centre) * (values - centre)) + eps).call("llvm.sqrt.{}")
    return root.like(1.0) / root


def take(e: Emitter, frame: Value, width: int, adds: bool) -> None:
    item, lanes = Item(e, frame), math.gcd(width, e.isa.lanes)
    rows, table, indices, add, out = item.arguments(5)
    with e.loop(*item.share(rows)) as row, e.loop(0, width, lanes) as at:
        found = e.read(table, e.load(indices + row * 8, I64) * width + at, lanes)
        e.write(out, row * width + at, found + e.read(add, row * width + at, lanes) if adds else found)


def reorder(e: Emitter, frame: Value, width: int) -> None:
    item = Item(e, frame)
    rows, x, order, out = item.arguments(4)
    with e.loop(*item.share(rows)) as row, e.loop(0, width) as at:
        e.write(out, row * width + at, e.read(x, row * width + e.load(order + at * 4, I32).convert("sext", I64)))


def norm(e: Emitter, frame: Value, width: int, eps: float, centres: bool) -> None:
    item, lanes = Item(e, frame), math.gcd(width, e.isa.lanes)
    rows, x, weight, bias, out = item.arguments(5)
    with e.loop(*item.share(rows)) as row:
        start = x + row * width * e.itemsize
        centre = _mean(e, start, width, lambda values: values) if centres else 0.0
        factor = inverse_rms(e, start, width, eps, centre)
        with e.loop(0, width, lanes) as at:
            scaled = (e.read(start, at, lanes) - centre) * factor * e.read(weight, at, lanes)
            e.write(out, row * width + at, scaled + e.read(bias, at, lanes) if centres else scaled)


def _times_sigmoid(value: Value, of: Value) -> Value:
    return value / ((of * -1.0).exp() + 1.0)


def swiglu(e: Emitter, frame: Value, width: int) -> None:
    item, lanes = Item(e, frame), math.gcd(width, e.isa.lanes)
    rows, gate_up, out = item.arguments(3)
    with e.loop(*item.share(rows)) as row, e.loop(0, width, lanes) as at:
        gates, ups = (e.read(gate_up, (row * 2 + half) * width + at, lanes) for half in (0, 1))
        e.write(out, row * width + at, _times_sigmoid(gates, gates) * ups)


def gelu(e: Emitter, frame: Value, width: int) -> None:
    item, lanes = Item(e, frame), math.gcd(width, e.isa.lanes)
    rows, x, out = item.arguments(3)
    with e.loop(*item.share(rows)) as row, e.loop(row * width, (row + 1) * width, lanes) as at:
        values = e.read(x, at, lanes)
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        e.write(out, at, _times_sigmoid(values, (values * values).fma(0.044715, 1.0) * values * math.sqrt(8 / math.pi)))
