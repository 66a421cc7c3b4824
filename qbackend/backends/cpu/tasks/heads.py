"""Gets queries, keys or values ready for attention: clip, norm, rotary embedding, and the KV cache update.

    source   [num_tokens, heads, head_size]                with any strides for tokens and heads
    rotary   [positions, 2 * pairs], float32               cosines, sines, and perhaps a column of temperatures
    target   [num_tokens, heads, head_size]                for queries, where `capacity` is 0
             [sequences, heads, capacity, head_size]       for keys and values: a ring, indexed by `slot % capacity`

A head is copied to scratch memory as float32, changed there step by
step, and rounded once as it is stored. The source is never written, since keys and values may be the same memory.
A step that does not apply costs next to nothing: there are no pairs to rotate, or the clip is infinite.
"""

from qbackend.backends.cpu.tasks.norms import RowNorm, float_row
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I64, Emitter, Value, Variable


def prepare(e: Emitter, frame: Value, interleaved: bool, norm_after_rotary: bool) -> None:
    """Prepare one of the three kinds of head. The items divide the tokens among them."""
    item = Item(e, frame)
    num_tokens, sequences, heads, head_size, source, token_stride, head_stride = item.next_arguments(7)
    target, capacity, slots, positions, rotary, rotary_stride, pairs, has_temperature = item.next_arguments(8)
    ring_stride, target_head_stride, place_stride = item.next_arguments(3)
    (clip,) = item.next_floats(1)
    row_norm = RowNorm(e, item)
    buffer = item.scratch
    buffered = float_row(e, buffer)

    def normalize() -> None:
        with e.when(row_norm.is_present):
            normalized = row_norm.apply(buffered, head_size)
            for feature, lanes in e.vectors(0, head_size):
                e.store(buffer + feature * 4, normalized(feature, lanes))

    with item.loop_over(num_tokens) as token:
        angles = rotary + e.load(positions + token * 8, I64) * rotary_stride * 4
        temperature = Variable(e.real(1.0))
        with e.when(has_temperature.compare("!=", 0)):
            temperature.value = e.load(angles + pairs * 2 * 4, F32)

        # Where the token's heads go, counted in elements.
        slot = e.load(slots + token * 8, I64)
        first_place = Variable(token * ring_stride)
        with e.when(capacity.compare(">", 0)):
            first_place.value = e.load(sequences + token * 8, I64) * ring_stride + slot % capacity * place_stride

        # Padding has the slot -1, and stays out of the cache.
        with e.when(slot.compare(">=", 0) | capacity.compare("==", 0)), e.loop(0, heads) as head:
            for feature, lanes in e.vectors(0, head_size):
                values = e.read(source, token * token_stride + head * head_stride + feature, lanes)
                e.store(buffer + feature * 4, values.at_least(clip * -1.0).at_most(clip))
            if not norm_after_rotary:
                normalize()
            _rotate(e, buffer, angles, pairs, interleaved)
            if norm_after_rotary:
                normalize()
            place = first_place.value + head * target_head_stride
            for feature, lanes in e.vectors(0, head_size):
                e.write(target, place + feature, buffered(feature, lanes) * temperature.value)


def _rotate(e: Emitter, head: Value, angles: Value, pairs: Value, interleaved: bool) -> None:
    """Rotate the first `2 * pairs` features of a float32 head in place."""
    for pair, lanes in e.vectors(0, pairs):
        cos = e.load(angles + pair * 4, F32, lanes)
        sin = e.load(angles + (pair + pairs) * 4, F32, lanes)
        if interleaved:
            address = head + pair * 2 * 4
            both = e.load(address, F32, 2 * lanes)
            evens = both.shuffle(range(0, 2 * lanes, 2))
            odds = both.shuffle(range(1, 2 * lanes, 2))
            evens, odds = _turn(evens, odds, cos, sin)
            alternating = [lane + half for lane in range(lanes) for half in (0, lanes)]
            e.store(address, evens.shuffle(alternating, odds))
        else:
            low_address = head + pair * 4
            high_address = low_address + pairs * 4
            low, high = _turn(e.load(low_address, F32, lanes), e.load(high_address, F32, lanes), cos, sin)
            e.store(low_address, low)
            e.store(high_address, high)


def _turn(first: Value, second: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    return first * cos - second * sin, second * cos + first * sin
