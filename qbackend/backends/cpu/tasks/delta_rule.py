"""The recurrence of Gated DeltaNet, for both prefill and decoding.

    qkv     [num_tokens, 2 * key_heads * key_size + value_heads * value_size]
    gates   [num_tokens, value_heads * value_size + 2 * value_heads]        z, b and a; rows may be strided
    state   [sequences, value_heads, key_size, value_size], float32
    out     [num_tokens, value_heads, value_size]

A unit of work is one value head of one sequence, through all its tokens. A token's update needs `k @ S` first, which
would take a second pass over the head's state S. So each pass also computes that product for the token after it.
S outgrows the first-level cache, but its columns are independent, so a strip of them takes a chunk of tokens at once:

    recalled = k[0] @ S
    for each chunk of tokens, each strip of a few vectors of columns, and each token t of the chunk:
        correction = strength * (v[t] - decay * recalled)
        for each row i:
            S[i] = decay * S[i] + k[t][i] * correction
            output[t] += q[t][i] * S[i]                            in registers
            recalled += k[t + 1][i] * S[i]                         likewise, from zero
    out[t] = norm(output[t]) * silu(z[t])                          after each chunk

Between a chunk's first token and its last, the strip lies in scratch memory, where its rows are contiguous.
`recalled` is summed in the same order in both places, so the bits do not depend on how tokens are cut into steps.
"""

from typing import NamedTuple

from qbackend.backends.cpu.recurrent import CHUNK, MAX_STRIP_VECTORS, scratch_offsets
from qbackend.backends.cpu.tasks.activations import sigmoid, silu, softplus
from qbackend.backends.cpu.tasks.norms import RowNorm, activation_row, float_row, row_sum
from qbackend.backends.cpu.tasks.scheduler import Item, tokens_of
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I64, Emitter, Value, Variable

UNIT_LENGTH_EPS = 1e-6


class _Strip(NamedTuple):
    """Some columns of a state, in the state itself or in scratch memory."""

    address: Value
    row_bytes: Value

    def row(self, row: Value) -> Value:
        return self.address + row * self.row_bytes


def recur(e: Emitter, frame: Value, key_size: int, value_size: int) -> None:
    """Run the recurrence. The items divide the sequences' value heads among them."""
    item = Item(e, frame)
    rule = _DeltaRule(e, item, key_size, value_size)
    with item.loop_over(rule.sequences * rule.value_heads) as unit:
        sequence = unit // rule.value_heads
        first_token, end_token = tokens_of(e, rule.starts, sequence)
        with e.when(first_token.compare("<", end_token)):
            rule.emit_unit(sequence, unit % rule.value_heads, first_token, end_token)


class _DeltaRule:
    """Emits the algorithm above. An `index` counts the tokens of a chunk."""

    def __init__(self, e: Emitter, item: Item, key_size: int, value_size: int) -> None:
        self.e = e
        self.key_size = key_size
        self.value_size = value_size
        self.sequences, self.starts, self.key_heads, self.value_heads = item.next_arguments(4)
        self.qkv, self.gates, self.gate_stride, self.log_decay, self.decay_bias = item.next_arguments(5)
        self.states, self.slots, self.out = item.next_arguments(3)
        self.norm = RowNorm(e, item)

        self.key_width = self.key_heads * key_size
        self.value_width = self.value_heads * value_size
        self.qkv_stride = self.key_width * 2 + self.value_width
        self.state_bytes = key_size * value_size * 4
        # Each vector of columns takes three registers, and each row's scalars take four.
        self.lanes, self.num_vectors = e.register_block(value_size, min(e.isa.registers // 8, MAX_STRIP_VECTORS))
        self.strip_width = self.num_vectors * self.lanes

        offsets = scratch_offsets(key_size, value_size)
        self.strip = item.scratch + offsets.strip
        self.queries = item.scratch + offsets.queries
        self.keys = item.scratch + offsets.keys
        self.outputs = item.scratch + offsets.outputs
        self.recalled = item.scratch + offsets.recalled
        self.decays = item.scratch + offsets.decays
        self.strengths = item.scratch + offsets.strengths

    def emit_unit(self, sequence: Value, head: Value, first_token: Value, end_token: Value) -> None:
        e = self.e
        state = self.states + (sequence * self.value_heads + head) * self.state_bytes
        query_start = head // (self.value_heads // self.key_heads) * self.key_size
        key_start = query_start + self.key_width

        with e.loop(first_token, end_token, CHUNK) as chunk_start:
            count = (end_token - chunk_start).at_most(CHUNK)
            with e.loop(0, count + 1) as index:
                # After the last token, what is recalled goes unused.
                token = (chunk_start + index).at_most(end_token - 1)
                self._load_unit_vector(self._key(index), token, key_start, 1.0)
            with e.loop(0, count) as index:
                self._load_unit_vector(self._query(index), chunk_start + index, query_start, self.key_size**-0.5)
                self._load_gates(index, chunk_start + index, head)
            with e.when(chunk_start.compare("==", first_token)):
                self._recall(state)
            with e.loop(0, self.value_size, self.strip_width) as first_column, e.loop(0, count) as index:
                source = self._strip_at(state, first_column, is_in_state=index.compare("==", 0))
                target = self._strip_at(state, first_column, is_in_state=index.compare("==", count - 1))
                self._update(source, target, first_column, index, chunk_start + index, head)
            with e.loop(0, count) as index:
                self._store_output(index, chunk_start + index, head)

    def _query(self, index: Value) -> Value:
        return self.queries + index * (self.key_size * 4)

    def _key(self, index: Value) -> Value:
        return self.keys + index * (self.key_size * 4)

    def _output(self, index: Value) -> Value:
        return self.outputs + index * (self.value_size * 4)

    def _strip_at(self, state: Value, first_column: Value, is_in_state: Value) -> _Strip:
        address = (state + first_column * 4).where(is_in_state, self.strip)
        return _Strip(address, self.e.integer(self.value_size * 4).where(is_in_state, self.strip_width * 4))

    def _load_unit_vector(self, buffer: Value, token: Value, start: Value, scale: float) -> None:
        """Fill a buffer with a query or a key of length `scale`."""
        e = self.e
        row = activation_row(e, self.qkv, token * self.qkv_stride + start)
        squares = row_sum(e, row, e.integer(self.key_size), lambda values: values * values)
        factor = (squares + UNIT_LENGTH_EPS).rsqrt() * scale
        for feature, lanes in e.vectors(0, self.key_size):
            e.store(buffer + feature * 4, row(feature, lanes) * factor)

    def _block_columns(self, first_column: Value) -> list[Value]:
        return [first_column + vector * self.lanes for vector in range(self.num_vectors)]

    def _zero_sums(self) -> list[Variable]:
        return [Variable(self.e.zeros(self.lanes)) for _ in range(self.num_vectors)]

    def _store_sums(self, buffer: Value, columns: list[Value], sums: list[Variable]) -> None:
        for column, total in zip(columns, sums, strict=True):
            self.e.store(buffer + column * 4, total.value)

    def _recall(self, state: Value) -> None:
        """`recalled = k[0] @ S`."""
        e = self.e
        block = self.strip_width
        with e.loop(0, self.value_size, block) as first_column:
            columns = self._block_columns(first_column)
            recalled = self._zero_sums()
            with e.loop(0, self.key_size) as row:
                # Fetch the next head's state meanwhile, in the order in which it lies in memory.
                ahead = state + self.state_bytes + (first_column * self.key_size + row * block) * 4
                for line in range(0, block * 4, CACHE_LINE):
                    e.prefetch(ahead + line)
                key = e.load(self.keys + row * 4, F32)
                for column, total in zip(columns, recalled, strict=True):
                    entries = e.load(state + (row * self.value_size + column) * 4, F32, self.lanes)
                    total.value = entries.fma(key, total.value)
            self._store_sums(self.recalled, columns, recalled)

    def _load_gates(self, index: Value, token: Value, head: Value) -> None:
        """Work out a token's decay and strength."""
        e = self.e
        b_index = token * self.gate_stride + self.value_width + head
        a = e.read(self.gates, b_index + self.value_heads)
        rate = e.read(self.log_decay, head).exp() * softplus(a + e.read(self.decay_bias, head))
        e.store(self.decays + index * 4, (rate * -1.0).exp())
        # Padding writes nothing, so it leaves a state of zeros as it is.
        is_real = e.load(self.slots + token * 8, I64).compare(">=", 0)
        e.store(self.strengths + index * 4, sigmoid(e.read(self.gates, b_index)).where(is_real, 0.0))

    def _update(
        self, source: _Strip, target: _Strip, first_column: Value, index: Value, token: Value, head: Value
    ) -> None:
        """A token's one pass over a strip, which fills its part of the output, and of `recalled` for the next token."""
        e = self.e
        lanes = self.lanes
        decay = e.load(self.decays + index * 4, F32)
        strength = e.load(self.strengths + index * 4, F32)
        value = activation_row(e, self.qkv, token * self.qkv_stride + self.key_width * 2 + head * self.value_size)
        old_recalled = float_row(e, self.recalled)
        columns = self._block_columns(first_column)
        corrections = [(value(column, lanes) - old_recalled(column, lanes) * decay) * strength for column in columns]
        output = self._zero_sums()
        recalled = self._zero_sums()
        with e.loop(0, self.key_size) as row:
            query = e.load(self._query(index) + row * 4, F32)
            key = e.load(self._key(index) + row * 4, F32)
            next_key = e.load(self._key(index + 1) + row * 4, F32)
            for vector, correction in enumerate(corrections):
                offset = vector * lanes * 4
                entries = e.load(source.row(row) + offset, F32, lanes).fma(decay, correction * key)
                e.store(target.row(row) + offset, entries)
                output[vector].value = entries.fma(query, output[vector].value)
                recalled[vector].value = entries.fma(next_key, recalled[vector].value)
        self._store_sums(self._output(index), columns, output)
        self._store_sums(self.recalled, columns, recalled)

    def _store_output(self, index: Value, token: Value, head: Value) -> None:
        e = self.e
        head_start = head * self.value_size
        normalized = self.norm.apply(float_row(e, self._output(index)), e.integer(self.value_size))
        with e.loop(0, self.value_size, self.lanes) as feature:
            z = e.read(self.gates, token * self.gate_stride + head_start + feature, self.lanes)
            result = normalized(feature, self.lanes) * silu(z)
            e.write(self.out, token * self.value_width + head_start + feature, result)
