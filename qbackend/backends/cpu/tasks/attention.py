"""Attention over the KV cache, for both prefill and decoding. `heads.py` has prepared its inputs.

    queries, out   [num_tokens, heads, head_size]
    keys, values   [sequences, kv_heads, capacity, head_size]       a ring, indexed by `slot % capacity`
    gates          [num_tokens, heads, head_size or 1]              with any strides for tokens and heads

A unit of work is one token and a few query heads of the same KV
head, in three passes:

    scores = query . keys * scale            for a vector of slots at a time, keeping the maximum
    probs = exp(scores - maximum)            in place in scratch memory, keeping the sum
    out = probs . values / sum

    slots   0           first_scored   first_slot                  end_slot
            | too old   | masked       | attended                  | not yet visible

Scoring starts at a multiple of the lanes, which also divide the capacity, so no vector of slots crosses the ring's
end. Nothing older is touched, so under a sliding window the cost stops growing.

There is no online softmax and no split over the context. A token's sums run over its own slots in one order, so its
result depends neither on what else is in the step nor on where the ring wraps.
"""

import math

from qbackend.backends.cpu.tasks.activations import sigmoid, soft_cap
from qbackend.backends.cpu.tasks.dense import dot_rows
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I32, I64, Emitter, Value, Variable

PREFETCH_SLOTS = 32  # how far ahead keys and values are fetched
LOWEST_FLOAT = -3e38


def attend(e: Emitter, frame: Value, head_size: int, heads_per_pass: int, has_softcap: bool, gate: str | None) -> None:
    """Compute attention, for `heads_per_pass` query heads of one KV head at a time."""
    item = Item(e, frame)
    attention = _Attention(e, item, head_size, heads_per_pass, has_softcap, gate)
    num_tokens = attention.num_tokens
    # The items take turns and not slices, since later tokens have more to attend to.
    with e.loop(item.index, num_tokens * (attention.heads // heads_per_pass), item.count) as unit:
        attention.emit_unit(token=unit % num_tokens, first_head=unit // num_tokens * heads_per_pass)


class _Span:
    """The slots that a token attends to, as in the module's diagram."""

    def __init__(self, context_len: Value, sliding_window: Value, lanes: int) -> None:
        self.end_slot = context_len
        self.first_slot = (context_len - sliding_window).at_least(0)
        self.first_scored = self.first_slot // lanes * lanes

    def score_address(self, buffer: Value, slot: Value) -> Value:
        return buffer + (slot - self.first_scored) * 4


class _Attention:
    """Emits the three passes. `query` always counts the query heads of one unit."""

    def __init__(
        self, e: Emitter, item: Item, head_size: int, heads_per_pass: int, has_softcap: bool, gate: str | None
    ) -> None:
        self.e = e
        self.head_size = head_size
        self.head_bytes = head_size * e.itemsize
        self.has_softcap = has_softcap
        self.gate = gate
        self.num_tokens, self.sequences, self.heads, self.kv_heads, self.queries, self.out = item.next_arguments(6)
        self.keys, self.values, self.capacity, self.context_lens, self.sliding_window = item.next_arguments(5)
        self.sinks, self.gates, self.gate_token_stride, self.gate_head_stride, buffer_bytes = item.next_arguments(5)
        self.ring_bytes, self.kv_head_bytes, self.place_bytes = item.next_arguments(3)
        self.scale, self.softcap = item.next_floats(2)
        # A float32 buffer of scores for each query.
        self.buffers = [item.scratch + buffer_bytes * query for query in range(heads_per_pass)]

    def emit_unit(self, token: Value, first_head: Value) -> None:
        e = self.e
        span = _Span(e.load(self.context_lens + token * 8, I64), self.sliding_window, e.isa.lanes)
        sequence = e.load(self.sequences + token * 8, I64)
        kv_head = first_head // (self.heads // self.kv_heads)
        cache_offset = sequence * self.ring_bytes + kv_head * self.kv_head_bytes
        queries = self.queries + (token * self.heads + first_head) * self.head_bytes

        maxima = self._compute_scores(span, queries, self.keys + cache_offset)
        denominators = [
            self._exponentiate(span, buffer, maxima[query].value, first_head + query)
            for query, buffer in enumerate(self.buffers)
        ]

        # As many features at a time as registers hold.
        lanes, num_vectors = e.register_block(self.head_size, e.isa.registers * 5 // 8 // len(self.buffers))
        with e.loop(0, self.head_size, num_vectors * lanes) as feature:
            values = self.values + cache_offset + feature * e.itemsize
            for query, sums in enumerate(self._sum_values(span, values, lanes, num_vectors)):
                for vector, total in enumerate(sums):
                    self._store(total.value / denominators[query], token, first_head + query, feature + vector * lanes)

    def _compute_scores(self, span: _Span, queries: Value, keys: Value) -> list[Variable]:
        """Fill each query's buffer with its scores, and return each one's maximum in every lane."""
        e = self.e
        lanes = e.isa.lanes
        key_offsets = [self.place_bytes * lane for lane in range(lanes)]
        maxima = [Variable(e.vector(F32, [-math.inf] * lanes)) for _ in self.buffers]
        place = Variable(span.first_scored % self.capacity)
        with e.loop(span.first_scored, span.end_slot, lanes) as slot:
            # The first and the last vector can read a few other places of the cache. Those are masked.
            slots = e.vector(I32, range(lanes)) + slot.convert("trunc", I32)
            is_recent = slots.compare(">=", span.first_slot.convert("trunc", I32))
            is_visible = slots.compare("<", span.end_slot.convert("trunc", I32))
            key_rows = keys + place.value * self.place_bytes
            for query, (buffer, maximum) in enumerate(zip(self.buffers, maxima, strict=True)):
                prefetch = key_rows + PREFETCH_SLOTS * self.head_bytes if query == 0 else None
                dots = dot_rows(e, queries + query * self.head_bytes, key_rows, key_offsets, self.head_size, prefetch)
                scores = dots * self.scale
                if self.has_softcap:
                    scores = soft_cap(scores, self.softcap)
                scores = scores.where(is_recent & is_visible, -math.inf)
                e.store(span.score_address(buffer, slot), scores)
                maximum.value = maximum.value.at_least(scores)
            next_place = place.value + lanes
            place.value = next_place.where(next_place.compare("<", self.capacity), 0)
        return maxima

    def _exponentiate(self, span: _Span, buffer: Value, lane_maxima: Value, head: Value) -> Value:
        """Replace each score in a buffer by `exp(score - maximum)`, and return their sum, with any sink's share."""
        e = self.e
        lanes = e.isa.lanes
        sink = e.read_optional(self.sinks, head, -math.inf)
        # Finite even if nothing is attended to, so that no infinity is subtracted from another.
        maximum = lane_maxima.reduce(Value.at_least).at_least(sink).at_least(LOWEST_FLOAT)
        total = Variable(e.zeros(lanes))
        with e.loop(span.first_scored, span.end_slot, lanes) as slot:
            address = span.score_address(buffer, slot)
            probs = (e.load(address, F32, lanes) - maximum).exp()
            e.store(address, probs)
            total.value += probs
        # The top score alone gives 1, so the limit affects only a token that attends to nothing. It gets zeros.
        return (total.value.reduce() + (sink - maximum).exp()).at_least(1.0)

    def _sum_values(self, span: _Span, values: Value, lanes: int, num_vectors: int) -> list[list[Variable]]:
        """`sums[query][vector]` of `probs . values`. `values` is the address of the first feature in place 0."""
        e = self.e
        sums = [[Variable(e.zeros(lanes)) for _ in range(num_vectors)] for _ in self.buffers]
        # A lap is the slots of one turn around the ring. The span touches at most two.
        first_lap = span.first_slot - span.first_slot % self.capacity
        with (
            e.loop(first_lap, span.end_slot, self.capacity) as lap,
            e.loop(lap.at_least(span.first_slot), (lap + self.capacity).at_most(span.end_slot)) as slot,
        ):
            row = values + (slot - lap) * self.place_bytes
            for line in range(0, num_vectors * lanes * e.itemsize, CACHE_LINE):
                e.prefetch(row + (PREFETCH_SLOTS * self.head_bytes + line))
            value_vectors = [e.read(row, vector * lanes, lanes) for vector in range(num_vectors)]
            for buffer, query_sums in zip(self.buffers, sums, strict=True):
                prob = e.load(span.score_address(buffer, slot), F32)
                for total, value in zip(query_sums, value_vectors, strict=True):
                    total.value = value.fma(prob, total.value)
        return sums

    def _store(self, result: Value, token: Value, head: Value, feature: Value) -> None:
        """Gate one vector of a head's output, and write it."""
        e = self.e
        gate_start = token * self.gate_token_stride + head * self.gate_head_stride
        if self.gate == "per_feature":
            result *= sigmoid(e.read(self.gates, gate_start + feature, result.lanes))
        elif self.gate == "per_head":
            result *= sigmoid(e.read(self.gates, gate_start))
        e.write(self.out, (token * self.heads + head) * self.head_size + feature, result)
