"""The recurrence of Gated DeltaNet, for both prefill and decoding.

    qkv     [num_tokens, 2 * key_heads * key_size + value_heads * value_size]
    gates   [num_tokens, value_heads * value_size + 2 * value_heads]        z, b and a; rows may be strided
    state   [sequences, value_heads, key_size, value_size], float32
    out     [num_tokens, value_heads, value_size]

A unit of work is one value head of one sequence, through all its tokens, so that head's state S stays in the core's
cache. A token's update needs `k @ S` first, which would take a second pass over S. So each pass also computes that
product for the token after it:

    recalled = k[0] @ S
    for each token t:
        correction = strength * (v[t] - decay * recalled)
        for a few vectors of columns at a time, and each row i:
            S[i] = decay * S[i] + k[t][i] * correction
            output += q[t][i] * S[i]                               in registers
            recalled += k[t + 1][i] * S[i]                         likewise, from zero
        out[t] = norm(output) * silu(z[t])

`recalled` is summed in the same order in both places, so the bits do not depend on how tokens are cut into steps.
Scratch memory holds float32 `query`, `key` and `next_key` of `key_size`, then `recalled` and `output` of `value_size`.
"""

from qbackend.backends.cpu.tasks.activations import sigmoid, silu, softplus
from qbackend.backends.cpu.tasks.norms import RowNorm, activation_row, float_row, row_sum
from qbackend.backends.cpu.tasks.scheduler import Item, tokens_of
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I64, Emitter, Value, Variable

UNIT_LENGTH_EPS = 1e-6


def recur(e: Emitter, frame: Value, value_size: int) -> None:
    """Run the recurrence. The items divide the sequences' value heads among them."""
    item = Item(e, frame)
    rule = _DeltaRule(e, item, value_size)
    with item.loop_over(rule.sequences * rule.value_heads) as unit:
        sequence = unit // rule.value_heads
        first_token, end_token = tokens_of(e, rule.starts, sequence)
        with e.when(first_token.compare("<", end_token)):
            rule.emit_unit(sequence, unit % rule.value_heads, first_token, end_token)


class _DeltaRule:
    """Emits the algorithm above."""

    def __init__(self, e: Emitter, item: Item, value_size: int) -> None:
        self.e = e
        self.value_size = value_size
        self.sequences, self.starts, self.key_heads, self.value_heads, self.key_size = item.next_arguments(5)
        self.qkv, self.gates, self.gate_stride, self.log_decay, self.decay_bias = item.next_arguments(5)
        self.states, self.slots, self.out = item.next_arguments(3)
        self.norm = RowNorm(e, item)

        self.key_width = self.key_heads * self.key_size
        self.value_width = self.value_heads * value_size
        self.qkv_stride = self.key_width * 2 + self.value_width
        self.state_bytes = self.key_size * (value_size * 4)
        # Each vector of columns takes three registers, and each row's scalars take four.
        self.lanes, self.num_vectors = e.register_block(value_size, e.isa.registers // 8)

        self.query = item.scratch
        self.key = self.query + self.key_size * 4
        self.next_key = self.key + self.key_size * 4
        self.recalled = self.next_key + self.key_size * 4
        self.output = self.recalled + value_size * 4

    def emit_unit(self, sequence: Value, head: Value, first_token: Value, end_token: Value) -> None:
        e = self.e
        state = self.states + (sequence * self.value_heads + head) * self.state_bytes
        query_start = head // (self.value_heads // self.key_heads) * self.key_size
        key_start = query_start + self.key_width
        query_scale = self.key_size.convert("sitofp", F32).rsqrt()

        self._load_unit_vector(self.next_key, first_token, key_start, 1.0)
        self._recall(state)
        with e.loop(first_token, end_token) as token:
            for feature, lanes in e.vectors(0, self.key_size):
                e.store(self.key + feature * 4, e.load(self.next_key + feature * 4, F32, lanes))
            # After the last token, what is recalled goes unused.
            self._load_unit_vector(self.next_key, (token + 1).at_most(end_token - 1), key_start, 1.0)
            self._load_unit_vector(self.query, token, query_start, query_scale)
            self._update(state, token, head)
            self._store_output(token, head)

    def _load_unit_vector(self, buffer: Value, token: Value, start: Value, scale: Value | float) -> None:
        """Fill a buffer with a query or a key of length `scale`."""
        e = self.e
        row = activation_row(e, self.qkv, token * self.qkv_stride + start)
        squares = row_sum(e, row, self.key_size, lambda values: values * values)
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
        """`recalled = next_key @ S`, for the first token."""
        e = self.e
        block = self.num_vectors * self.lanes
        with e.loop(0, self.value_size, block) as first_column:
            columns = self._block_columns(first_column)
            recalled = self._zero_sums()
            with e.loop(0, self.key_size) as row:
                # Fetch the next head's state meanwhile, in the order in which it lies in memory.
                ahead = state + self.state_bytes + (first_column * self.key_size + row * block) * 4
                for line in range(0, block * 4, CACHE_LINE):
                    e.prefetch(ahead + line)
                key = e.load(self.next_key + row * 4, F32)
                for column, total in zip(columns, recalled, strict=True):
                    entries = e.load(state + (row * self.value_size + column) * 4, F32, self.lanes)
                    total.value = entries.fma(key, total.value)
            self._store_sums(self.recalled, columns, recalled)

    def _decay_and_strength(self, token: Value, head: Value) -> tuple[Value, Value]:
        e = self.e
        b_index = token * self.gate_stride + self.value_width + head
        a = e.read(self.gates, b_index + self.value_heads)
        rate = e.read(self.log_decay, head).exp() * softplus(a + e.read(self.decay_bias, head))
        # Padding writes nothing, so it leaves a state of zeros as it is.
        is_real = e.load(self.slots + token * 8, I64).compare(">=", 0)
        return (rate * -1.0).exp(), sigmoid(e.read(self.gates, b_index)).where(is_real, 0.0)

    def _update(self, state: Value, token: Value, head: Value) -> None:
        """A token's one pass over the state, which fills `output`, and `recalled` for the next token."""
        e = self.e
        lanes = self.lanes
        decay, strength = self._decay_and_strength(token, head)
        value = activation_row(e, self.qkv, token * self.qkv_stride + self.key_width * 2 + head * self.value_size)
        old_recalled = float_row(e, self.recalled)
        with e.loop(0, self.value_size, self.num_vectors * lanes) as first_column:
            columns = self._block_columns(first_column)
            corrections = [
                (value(column, lanes) - old_recalled(column, lanes) * decay) * strength for column in columns
            ]
            output = self._zero_sums()
            recalled = self._zero_sums()
            with e.loop(0, self.key_size) as row:
                query = e.load(self.query + row * 4, F32)
                key = e.load(self.key + row * 4, F32)
                next_key = e.load(self.next_key + row * 4, F32)
                for vector, column in enumerate(columns):
                    address = state + (row * self.value_size + column) * 4
                    entries = e.load(address, F32, lanes).fma(decay, corrections[vector] * key)
                    e.store(address, entries)
                    output[vector].value = entries.fma(query, output[vector].value)
                    recalled[vector].value = entries.fma(next_key, recalled[vector].value)
            self._store_sums(self.output, columns, output)
            self._store_sums(self.recalled, columns, recalled)

    def _store_output(self, token: Value, head: Value) -> None:
        e = self.e
        head_start = head * self.value_size
        normalized = self.norm.apply(float_row(e, self.output), e.integer(self.value_size))
        with e.loop(0, self.value_size, self.lanes) as feature:
            z = e.read(self.gates, token * self.gate_stride + head_start + feature, self.lanes)
            result = normalized(feature, self.lanes) * silu(z)
            e.write(self.out, token * self.value_width + head_start + feature, result)
