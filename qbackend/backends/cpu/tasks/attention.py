"""Rotary position embedding, the KV cache update, and attention, for both prefill and decoding.

    qkv            [num_tokens, heads + 2 * kv_heads, head_size]    queries, then keys, then values
    keys, values   [sequences, kv_heads, capacity, head_size]       the KV cache
    rotary         [positions, head_size], float32                  cosines, then sines
    out            [num_tokens, heads, head_size]

Each sequence has `query_len` consecutive tokens. `rope_and_cache` runs first, for all of them. `attend`
then takes one token and a few query heads of the same KV head at a time, in three passes:

    scores = query . keys * scale            for a vector of slots at a time, keeping the maximum
    probs = exp(scores - maximum)            in place in scratch memory, keeping the sum
    out = probs . values / sum

    slots   0           context_len - sliding_window     context_len          capacity
            | too old   | attended                       | not yet visible    |

There is no online softmax and no split over the context. A token's sums run over its own slots in one
order, so its result does not depend on what else is in the step.
"""

import math

from qbackend.backends.cpu.tasks.dense import dot_rows
from qbackend.backends.cpu.tasks.rowwise import inverse_rms
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I32, I64, Emitter, Value, Variable

PREFETCH_SLOTS = 32  # how far ahead keys and values are fetched


def rope_and_cache(e: Emitter, frame: Value, heads: int, kv_heads: int, head_size: int, norm_eps: float | None) -> None:
    """Rotate the queries in place, and put the rotated keys and the values in the KV cache.

    With a `norm_eps`, each query and key head is RMS-normalized first.
    """
    item = Item(e, frame)
    num_tokens, query_len, qkv, keys, values, capacity = item.next_arguments(6)
    rotary, positions, slots, query_norm, key_norm = item.next_arguments(5)
    half = head_size // 2
    head_bytes = head_size * e.itemsize
    lanes = math.gcd(half, e.isa.lanes)

    def rotate_head(source: Value, target: Value, norm_weight: Value, cos_sin: Value) -> None:
        norm_factor = None if norm_eps is None else inverse_rms(e, source, head_size, norm_eps)
        with e.loop(0, half, lanes) as i:
            low = e.read(source, i, lanes)
            high = e.read(source, i + half, lanes)
            if norm_factor is not None:
                low = low * norm_factor * e.read(norm_weight, i, lanes)
                high = high * norm_factor * e.read(norm_weight, i + half, lanes)
            cos = e.load(cos_sin + i * 4, F32, lanes)
            sin = e.load(cos_sin + (i + half) * 4, F32, lanes)
            e.write(target, i, low * cos - high * sin)
            e.write(target, i + half, high * cos + low * sin)

    with item.loop_over(num_tokens) as token:
        queries = qkv + token * ((heads + 2 * kv_heads) * head_bytes)
        position = e.load(positions + token * 8, I64)
        cos_sin = rotary + position * (head_size * 4)
        slot = e.load(slots + token * 8, I64)
        with e.loop(queries, queries + heads * head_bytes, head_bytes) as query:
            rotate_head(query, query, query_norm, cos_sin)

        # Padding has the slot -1.
        with e.when(slot.compare(">=", 0)), e.loop(0, kv_heads) as kv_head:
            sequence = token // query_len
            cache_offset = ((sequence * kv_heads + kv_head) * capacity + slot) * head_bytes
            key = queries + (kv_head + heads) * head_bytes
            rotate_head(key, keys + cache_offset, key_norm, cos_sin)
            with e.loop(0, head_size, lanes) as i:
                cached_value = values + cache_offset
                value = key + kv_heads * head_bytes
                e.write(cached_value, i, e.read(value, i, lanes))


def attend(
    e: Emitter, frame: Value, heads: int, kv_heads: int, head_size: int, heads_per_pass: int, scale: float
) -> None:
    """Compute attention over the KV cache, for `heads_per_pass` query heads of one KV head at a time."""
    item = Item(e, frame)
    num_tokens, query_len, qkv, keys, values, capacity = item.next_arguments(6)
    context_lens, sliding_window, out = item.next_arguments(3)
    head_bytes = head_size * e.itemsize
    # A float32 buffer of `capacity` scores for each query head.
    buffers = [item.scratch + capacity * (4 * query) for query in range(heads_per_pass)]

    # The items take turns and not slices, since later tokens have more to attend to.
    with e.loop(item.index, num_tokens * (heads // heads_per_pass), item.count) as unit:
        token = unit % num_tokens
        first_head = unit // num_tokens * heads_per_pass
        context_len = e.load(context_lens + token * 8, I64)
        num_slots = context_len.at_most(sliding_window)
        sequence = token // query_len
        cache_head = sequence * kv_heads + first_head // (heads // kv_heads)
        cache_offset = (cache_head * capacity + context_len - num_slots) * head_bytes
        queries = qkv + (token * (heads + 2 * kv_heads) + first_head) * head_bytes

        maxima = _compute_scores(e, buffers, queries, keys, cache_offset, num_slots, head_size, scale)
        denominators = [
            _exponentiate(e, buffer, num_slots, maximum.value) for buffer, maximum in zip(buffers, maxima, strict=True)
        ]
        first_value = values + cache_offset
        outputs = out + (token * heads + first_head) * head_bytes
        _sum_values(e, buffers, denominators, first_value, num_slots, head_size, outputs)


def _compute_scores(
    e: Emitter,
    buffers: list[Value],
    queries: Value,
    keys: Value,
    cache_offset: Value,
    num_slots: Value,
    head_size: int,
    scale: float,
) -> list[Variable]:
    """Fill each query's buffer with its scores, and return each one's maximum in every lane."""
    lanes = e.isa.lanes
    head_bytes = head_size * e.itemsize
    key_offsets = [e.integer(lane * head_bytes) for lane in range(lanes)]
    maxima = [Variable(e.vector(F32, [-math.inf] * lanes)) for _ in buffers]
    with e.loop(0, num_slots, lanes) as first_slot:
        # The last vector can read a few slots too far, though still inside the cache. Those are masked.
        slots = e.vector(I32, range(lanes)) + first_slot.convert("trunc", I32)
        is_attended = slots.compare("<", num_slots.convert("trunc", I32))
        key_rows = keys + cache_offset + first_slot * head_bytes
        for query, (buffer, maximum) in enumerate(zip(buffers, maxima, strict=True)):
            prefetch = key_rows + PREFETCH_SLOTS * head_bytes if query == 0 else None
            dots = dot_rows(e, queries + query * head_bytes, key_rows, key_offsets, head_size, prefetch)
            scores = (dots * scale).where(is_attended, -math.inf)
            e.store(buffer + first_slot * 4, scores)
            maximum.value = maximum.value.at_least(scores)
    return maxima


def _exponentiate(e: Emitter, buffer: Value, num_slots: Value, lane_maxima: Value) -> Value:
    """Replace each score in a buffer by `exp(score - maximum)`, and return their sum."""
    lanes = e.isa.lanes
    maximum = lane_maxima.reduce(Value.at_least)
    total = Variable(e.zeros(lanes))
    with e.loop(0, num_slots, lanes) as slot:
        address = buffer + slot * 4
        probs = (e.load(address, F32, lanes) - maximum).exp()
        e.store(address, probs)
        total.value += probs
    # The top score alone gives 1, so the limit affects only a token that attends to nothing. It gets zeros.
    return total.value.reduce().at_least(1.0)


def _sum_values(
    e: Emitter,
    buffers: list[Value],
    denominators: list[Value],
    values: Value,
    num_slots: Value,
    head_size: int,
    out: Value,
) -> None:
    """Write `probs . values / denominator` for each query, for as many features at a time as registers hold."""
    lanes = math.gcd(head_size, e.isa.lanes)
    registers_per_query = e.isa.registers * 5 // 8 // len(buffers)
    vectors_in_head = head_size // lanes
    num_vectors = max(count for count in range(1, registers_per_query + 1) if vectors_in_head % count == 0)

    with e.loop(0, head_size, num_vectors * lanes) as feature:
        sums = [[Variable(e.zeros(lanes)) for _ in range(num_vectors)] for _ in buffers]
        with e.loop(0, num_slots) as slot:
            for line in range(0, num_vectors * lanes * e.itemsize, CACHE_LINE):
                e.prefetch(values + ((slot + PREFETCH_SLOTS) * head_size + feature) * e.itemsize + line)
            index = slot * head_size + feature
            value_vectors = [e.read(values, index + vector * lanes, lanes) for vector in range(num_vectors)]
            for buffer, query_sums in zip(buffers, sums, strict=True):
                prob = e.load(buffer + slot * 4, F32)
                for total, value in zip(query_sums, value_vectors, strict=True):
                    total.value = value.fma(prob, total.value)
        for query, (query_sums, denominator) in enumerate(zip(sums, denominators, strict=True)):
            for vector, total in enumerate(query_sums):
                e.write(out, feature + (query * head_size + vector * lanes), total.value / denominator)
