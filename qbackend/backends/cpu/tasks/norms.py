"""Normalization of a row, for the two tasks here and for those that normalize a head.

A row is read once for its mean, if the norm is centered, once for its variance, and once for the result. Its width
and the kind of norm are run-time arguments, so all norms share one compiled copy. Items divide whole rows.
"""

from collections.abc import Callable

from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, Emitter, Value, Variable

# Emits the float32 vector of a row for `(feature, lanes)`.
Row = Callable[[Value, int], Value]


def activation_row(e: Emitter, base: Value, start: Value) -> Row:
    """The activations from `base[start]` on."""
    return lambda feature, lanes: e.read(base, start + feature, lanes)


def float_row(e: Emitter, address: Value) -> Row:
    """The float32 numbers from an address on, as in scratch memory."""
    return lambda feature, lanes: e.load(address + feature * 4, F32, lanes)


def row_sum(e: Emitter, row: Row, width: Value, term: Callable[[Value], Value]) -> Value:
    """The sum of `term(row)`."""
    totals = {lanes: Variable(e.zeros(lanes)) for lanes in (e.isa.lanes, 1)}
    for feature, lanes in e.vectors(0, width):
        totals[lanes].value += term(row(feature, lanes))
    return totals[e.isa.lanes].value.reduce() + totals[1].value.reduce()


class RowNorm:
    """A `Norm` or None, from a task's next arguments. `norm_arguments` in `arguments.py` gives them."""

    def __init__(self, e: Emitter, item: Item) -> None:
        self._e = e
        is_present, is_centered, self._weight, self._bias = item.next_arguments(4)
        self._eps, self._weight_offset = item.next_floats(2)
        self.is_present = is_present.compare("!=", 0)
        self._is_centered = is_centered.compare("!=", 0)

    def apply(self, row: Row, width: Value) -> Row:
        """Emit the row's statistics here, and return the normalized row. An absent norm changes nothing."""
        e = self._e
        count = width.convert("sitofp", F32)
        mean = Variable(e.real(0.0))
        factor = Variable(e.real(1.0))

        def centered(feature: Value, lanes: int) -> Value:
            return row(feature, lanes) - mean.value

        def normalized(feature: Value, lanes: int) -> Value:
            weight = e.read_optional(self._weight, feature, 1.0, lanes) + self._weight_offset
            bias = e.read_optional(self._bias, feature, 0.0, lanes)
            return centered(feature, lanes) * factor.value * weight + bias

        with e.when(self._is_centered):
            mean.value = row_sum(e, row, width, lambda values: values) / count
        with e.when(self.is_present):
            variance = row_sum(e, centered, width, lambda values: values * values) / count
            factor.value = (variance + self._eps).rsqrt()
        return normalized


def norm(e: Emitter, frame: Value) -> None:
    """`out = norm(x)`. The rows of `x` may be strided."""
    item = Item(e, frame)
    num_tokens, width, out, x, x_stride = item.next_arguments(5)
    row_norm = RowNorm(e, item)
    with item.loop_over(num_tokens) as token:
        normalized = row_norm.apply(activation_row(e, x, token * x_stride), width)
        for feature, lanes in e.vectors(0, width):
            e.write(out, token * width + feature, normalized(feature, lanes))


def residual(e: Emitter, frame: Value) -> None:
    """`out = (stream + branch_scale * norm(branch)) * output_scale`. The last is an address, and may be null."""
    item = Item(e, frame)
    num_tokens, width, out, stream, branch, output_scale = item.next_arguments(6)
    (branch_scale,) = item.next_floats(1)
    row_norm = RowNorm(e, item)
    factor = e.read_optional(output_scale, 0, 1.0)
    with item.loop_over(num_tokens) as token:
        normalized = row_norm.apply(activation_row(e, branch, token * width), width)
        for feature, lanes in e.vectors(0, width):
            index = token * width + feature
            total = normalized(feature, lanes).fma(branch_scale, e.read(stream, index, lanes))
            e.write(out, index, total * factor)
