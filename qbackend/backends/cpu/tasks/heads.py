"""Gets queries, keys or values ready for attention: clip, norm, rotary embedding, and the KV cache update.

    source   [num_tokens, heads, head_size]                with any strides for tokens and heads
    rotary   [positions, 2 * pairs], float32               cosines, sines, and perhaps a column of temperatures
    target   [num_tokens, heads, head_size]                for queries, where the cache's capacity is 0
             the keys or the values of a `KVCache`

A head is copied to scratch memory as float32, changed there step by step, and rounded once as it is stored.
The source is never written, since keys and values may be the same memory.
A step that does not apply costs next to nothing: there are no pairs to rotate, or the clip is infinite.
"""

from qbackend.backends.cpu.tasks.kv_cache import CacheLayout, store_fp8
from qbackend.backends.cpu.tasks.norms import RowNorm, float_row
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I64, Emitter, Value, Variable


def prepare(e: Emitter, frame: Value, interleaved: bool, norm_after_rotary: bool, is_fp8: bool) -> None:
    """Prepare one of the three kinds of head. The items divide the tokens among them."""
    item = Item(e, frame)
    num_tokens, heads, head_size, source, token_stride, head_stride = item.next_arguments(6)
    target, scales, sequences, slots = item.next_arguments(4)
    positions, rotary, rotary_stride, pairs, has_temperature = item.next_arguments(5)
    (clip,) = item.next_floats(1)
    row_norm = RowNorm(e, item)
    layout = CacheLayout(e, item)
    is_query = layout.capacity.compare("==", 0)
    buffer = item.scratch
    buffered = float_row(e, buffer)

    def normalize() -> None:
        with e.when(row_norm.is_present):
            normalized = row_norm.apply(buffered, head_size)
            for feature, lanes in e.vectors(0, head_size):
                e.store(buffer + feature * 4, normalized(feature, lanes))

    def store(token: Value, slot: Value, head: Value, temperature: Value) -> None:
        address = Variable(target + (token * heads + head) * head_size * e.itemsize)
        with e.when(~is_query):
            place = layout.locate(e.load(sequences + token * 8, I64), slot)
            address.value = target + layout.head_offset(place, head)
            if is_fp8:
                store_fp8(e, buffered, head_size, address.value, scales + layout.scale_offset(place, head))
        if not is_fp8:
            for feature, lanes in e.vectors(0, head_size):
                e.write(address.value, feature, buffered(feature, lanes) * temperature)

    with item.loop_over(num_tokens) as token:
        angles = rotary + e.load(positions + token * 8, I64) * rotary_stride * 4
        temperature = Variable(e.real(1.0))
        with e.when(has_temperature.compare("!=", 0)):
            temperature.value = e.load(angles + pairs * 2 * 4, F32)

        # Padding has the slot -1, and stays out of the cache.
        slot = e.load(slots + token * 8, I64)
        with e.when(slot.compare(">=", 0) | is_query), e.loop(0, heads) as head:
            for feature, lanes in e.vectors(0, head_size):
                values = e.read(source, token * token_stride + head * head_stride + feature, lanes)
                e.store(buffer + feature * 4, values.at_least(clip * -1.0).at_most(clip))
            if not norm_after_rotary:
                normalize()
            _rotate(e, buffer, angles, pairs, interleaved)
            if norm_after_rotary:
                normalize()
            store(token, slot, head, temperature.value)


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
