"""Joins attention's results over segments of the context, and writes its output.

    out     [num_tokens, heads, head_size]
    gates   [num_tokens, heads, head_size or 1]        with any strides for tokens and heads

A query's partials are always added one after another, oldest first. `attention.attend` does that as it goes, unless
the threads divide the context. Then it leaves them in `[num_tokens, heads, most_segments]` for `merge`.
"""

import math

from qbackend.backends.cpu.attention import SEGMENT, AttentionConstants
from qbackend.backends.cpu.tasks.activations import sigmoid
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I64, Emitter, Value

LOWEST_FLOAT = -3e38  # the maximum of no scores. It is finite, so that no infinity is subtracted from another


class Partial:
    """One query's attention over some slots, as float32 in memory. These three attributes are addresses.

    With `probs = exp(scores - maximum)`, `sums` is `probs @ values`, and `denominator` is the sum of `probs`.
    """

    def __init__(self, address: Value, head_size: int) -> None:
        self.sums = address
        self.maximum = address + head_size * 4
        self.denominator = self.maximum + 4


class Results:
    """The arguments that both tasks start with, and what both do with partials."""

    def __init__(self, e: Emitter, item: Item, constants: AttentionConstants) -> None:
        self._e = e
        self._constants = constants
        self._lanes = math.gcd(constants.head_size, e.isa.lanes)
        self.num_sequences, self.starts, self._context_lens, self._window, self.heads = item.next_arguments(5)
        self._partials, self._most_segments, self._sinks = item.next_arguments(3)
        self._gates, self._gate_token_stride, self._gate_head_stride, self._out = item.next_arguments(4)
        self.is_split = self._partials.compare("!=", 0)

    def visible_slots(self, token: Value) -> tuple[Value, Value]:
        """The start and the end of the slots that a token attends to."""
        context_len = self._e.load(self._context_lens + token * 8, I64)
        return (context_len - self._window).at_least(0), context_len

    def stored(self, token: Value, head: Value, segment: Value) -> Partial:
        """Where a partial waits for `merge`."""
        first_slot, _ = self.visible_slots(token)
        index = (token * self.heads + head) * self._most_segments + segment - first_slot // SEGMENT
        return Partial(self._partials + index * self._constants.partial_bytes, self._constants.head_size)

    def clear_sums(self, partial: Partial) -> None:
        with self._e.loop(0, self._constants.head_size, self._lanes) as feature:
            self._e.store(partial.sums + feature * 4, self._e.zeros(self._lanes))

    def start(self, total: Partial, head: Value) -> None:
        """Make `total` the attention over nothing but the head's sink, if it has one."""
        e = self._e
        sink = e.read_optional(self._sinks, head, -math.inf)
        maximum = sink.at_least(LOWEST_FLOAT)
        e.store(total.maximum, maximum)
        e.store(total.denominator, (sink - maximum).exp())
        self.clear_sums(total)

    def copy(self, target: Partial, source: Partial) -> None:
        e = self._e
        for index, lanes in e.vectors(0, self._constants.head_size + 2):
            e.store(target.sums + index * 4, e.load(source.sums + index * 4, F32, lanes))

    def add(self, total: Partial, partial: Partial) -> None:
        """Extend `total` by the slots of `partial`."""
        e = self._e
        old_maximum = e.load(total.maximum, F32)
        new_maximum = e.load(partial.maximum, F32)
        maximum = old_maximum.at_least(new_maximum)
        old_weight = (old_maximum - maximum).exp()
        new_weight = (new_maximum - maximum).exp()

        def add_weighted(target: Value, source: Value, lanes: int | None) -> None:
            e.store(target, e.load(source, F32, lanes).fma(new_weight, e.load(target, F32, lanes) * old_weight))

        e.store(total.maximum, maximum)
        add_weighted(total.denominator, partial.denominator, lanes=None)
        with e.loop(0, self._constants.head_size, self._lanes) as feature:
            add_weighted(total.sums + feature * 4, partial.sums + feature * 4, self._lanes)

    def write(self, total: Partial, token: Value, head: Value) -> None:
        """Normalize, gate and write one head's output."""
        e = self._e
        head_size = self._constants.head_size
        gate_start = token * self._gate_token_stride + head * self._gate_head_stride
        # The top score alone gives 1, so the limit affects only a token that attends to nothing. It gets zeros.
        denominator = e.load(total.denominator, F32).at_least(1.0)
        with e.loop(0, head_size, self._lanes) as feature:
            result = e.load(total.sums + feature * 4, F32, self._lanes) / denominator
            if self._constants.gate == "per_feature":
                result *= sigmoid(e.read(self._gates, gate_start + feature, self._lanes))
            elif self._constants.gate == "per_head":
                result *= sigmoid(e.read(self._gates, gate_start))
            e.write(self._out, (token * self.heads + head) * head_size + feature, result)


def merge(e: Emitter, frame: Value, constants: AttentionConstants) -> None:
    """Write the output from the stored partials. The items divide the tokens' heads among them."""
    item = Item(e, frame)
    results = Results(e, item, constants)
    total = Partial(item.scratch, constants.head_size)
    num_tokens = e.load(results.starts + results.num_sequences * 8, I64)
    with item.loop_over(num_tokens * results.heads) as row:
        token = row // results.heads
        head = row % results.heads
        first_slot, end_slot = results.visible_slots(token)
        results.start(total, head)
        with e.loop(first_slot // SEGMENT, end_slot.ceil_div(SEGMENT)) as segment:
            results.add(total, results.stored(token, head, segment))
        results.write(total, token, head)
