"""Tasks that treat each token by itself: embedding lookup, column reordering, normalization and activations.

Each writes a contiguous `[num_tokens, width]` output, and its items divide the tokens among them. `width` is
compiled in. Vectors have `gcd(width, lanes)` lanes, so that a row is a whole number of them and needs no
mask. Arithmetic is in float32, and each result is rounded to the activations' dtype once, when it is stored.
"""

import math
from collections.abc import Callable

from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import I32, I64, Emitter, Value, Variable


def embedding(e: Emitter, frame: Value, width: int, has_addend: bool) -> None:
    """`out = table[indices]`, plus `addend` if there is one."""
    item = Item(e, frame)
    num_tokens, table, indices, addend, out = item.next_arguments(5)
    lanes = math.gcd(width, e.isa.lanes)
    with item.loop_over(num_tokens) as token, e.loop(0, width, lanes) as feature:
        table_row = e.load(indices + token * 8, I64)
        values = e.read(table, table_row * width + feature, lanes)
        index = token * width + feature
        if has_addend:
            values += e.read(addend, index, lanes)
        e.write(out, index, values)


def reorder(e: Emitter, frame: Value, width: int) -> None:
    """`out = x[:, order]`, for an int32 `order`."""
    item = Item(e, frame)
    num_tokens, x, order, out = item.next_arguments(4)
    with item.loop_over(num_tokens) as token, e.loop(0, width) as feature:
        row_start = token * width
        index = row_start + feature
        source_feature = e.load(order + feature * 4, I32).convert("sext", I64)
        e.write(out, index, e.read(x, row_start + source_feature))


def norm(e: Emitter, frame: Value, width: int, eps: float, is_layer_norm: bool) -> None:
    """RMSNorm, or LayerNorm, which also subtracts the mean and adds a bias."""
    item = Item(e, frame)
    num_tokens, x, weight, bias, out = item.next_arguments(5)
    lanes = math.gcd(width, e.isa.lanes)
    with item.loop_over(num_tokens) as token:
        row = x + token * width * e.itemsize
        mean = _mean(e, row, width, lambda values: values) if is_layer_norm else 0.0
        factor = inverse_rms(e, row, width, eps, mean)
        with e.loop(0, width, lanes) as feature:
            normalized = (e.read(row, feature, lanes) - mean) * factor
            result = normalized * e.read(weight, feature, lanes)
            index = token * width + feature
            if is_layer_norm:
                result += e.read(bias, feature, lanes)
            e.write(out, index, result)


def inverse_rms(e: Emitter, row: Value, width: int, eps: float, mean: Value | float = 0.0) -> Value:
    """`1 / sqrt(average((row - mean)**2) + eps)`, for the activations at the address `row`."""
    variance = _mean(e, row, width, lambda values: (values - mean) * (values - mean))
    rms = (variance + eps).call("llvm.sqrt.{}")
    return rms.like(1.0) / rms


def _mean(e: Emitter, row: Value, width: int, transform: Callable[[Value], Value]) -> Value:
    """The mean of `transform(row)`."""
    lanes = math.gcd(width, e.isa.lanes)
    total = Variable(e.zeros(lanes))
    with e.loop(0, width, lanes) as feature:
        total.value += transform(e.read(row, feature, lanes))
    return total.value.reduce() / float(width)


def swiglu(e: Emitter, frame: Value, width: int) -> None:
    """`out = silu(gate) * up`, where each row of the input is `gate` and then `up`."""
    item = Item(e, frame)
    num_tokens, gate_up, out = item.next_arguments(3)
    lanes = math.gcd(width, e.isa.lanes)
    with item.loop_over(num_tokens) as token, e.loop(0, width, lanes) as feature:
        gate = e.read(gate_up, token * 2 * width + feature, lanes)
        up = e.read(gate_up, (token * 2 + 1) * width + feature, lanes)
        e.write(out, token * width + feature, _times_sigmoid(gate, gate) * up)


def gelu(e: Emitter, frame: Value, width: int) -> None:
    """The tanh form of GELU: `x * (1 + tanh(u)) / 2`, which is `x * sigmoid(2 * u)`."""
    item = Item(e, frame)
    num_tokens, x, out = item.next_arguments(3)
    lanes = math.gcd(width, e.isa.lanes)
    with item.loop_over(num_tokens) as token, e.loop(token * width, (token + 1) * width, lanes) as index:
        values = e.read(x, index, lanes)
        twice_u = (values * values).fma(0.044715, 1.0) * values * math.sqrt(8 / math.pi)
        e.write(out, index, _times_sigmoid(values, twice_u))


def _times_sigmoid(value: Value, argument: Value) -> Value:
    """`value * sigmoid(argument)`."""
    return value / ((argument * -1.0).exp() + 1.0)
