"""Rotary positions and attention. A token's sums run over its own slots in order, whatever else is in the step."""

import math

from qbackend.backends.cpu.tasks.dense import dot_rows
from qbackend.backends.cpu.tasks.rowwise import inverse_rms
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I32, I64, Emitter, Value, Variable

PREFETCH_SLOTS = 32


def rotate(e: Emitter, frame: Value, heads: int, kv_heads: int, size: int, eps: float | None) -> None:
    """Rotate the queries in place, and put keys and values in the cache."""
    item, half, head_bytes = Item(e, frame), size // 2, size * e.itemsize
    lanes = math.gcd(half, e.isa.lanes)
    rows, tokens, qkv, keys, values, capacity, rotary, positions, slots, query_weight, key_weight = item.arguments(11)

    def turn(source: Value, target: Value, weight: Value, angles: Value) -> None:
        factor = None if eps is None else inverse_rms(e, source, size, eps)
        with e.loop(0, half, lanes) as at:
            low, high = (e.read(source, at + side, lanes) for side in (0, half))
            if factor is not None:
                low, high = low * factor * e.read(weight, at, lanes), high * factor * e.read(weight, at + half, lanes)
            cos, sin = (e.load(angles + (at + side) * 4, F32, lanes) for side in (0, half))
            e.write(target, at, low * cos - high * sin)
            e.write(target, at + half, high * cos + low * sin)

    with e.loop(*item.share(rows)) as row:
        start = qkv + row * ((heads + 2 * kv_heads) * head_bytes)
        angles, slot = rotary + e.load(positions + row * 8, I64) * (size * 4), e.load(slots + row * 8, I64)
        with e.loop(start, start + heads * head_bytes, head_bytes) as query:
            turn(query, query, query_weight, angles)
        with e.when(slot.compare(">=", 0)), e.loop(0, kv_heads) as head:
            place = ((row // tokens * kv_heads + head) * capacity + slot) * head_bytes
            key = start + (head + heads) * head_bytes
            turn(key, keys + place, key_weight, angles)
            with e.loop(0, size, lanes) as at:
                e.write(values + place, at, e.read(key + kv_heads * head_bytes, at, lanes))


def attend(e: Emitter, frame: Value, heads: int, kv_heads: int, size: int, together: int, scale: float) -> None:
    """Attend for `together` query heads at a time, which read the same keys and values."""
    item, lanes, head_bytes = Item(e, frame), e.isa.lanes, size * e.itemsize
    rows, tokens, qkv, keys, values, capacity, visible, window, out = item.arguments(9)
    scores = [item.scratch + capacity * (4 * query) for query in range(together)]
    # Items take turns, since later tokens have more to attend to.
    with e.loop(item.index, rows * (heads // together), item.count) as unit:
        row, head = unit % rows, unit // rows * together
        end = e.load(visible + row * 8, I64)
        count = end.at_most(window)
        # The last block of keys can run a few slots past this head's, into the rest of the cache; those are masked.
        place = ((row // tokens * kv_heads + head // (heads // kv_heads)) * capacity + end - count) * head_bytes
        queries = qkv + (row * (heads + 2 * kv_heads) + head) * head_bytes

        highest = [Variable(e.vector(F32, [-math.inf] * lanes)) for _ in scores]
        with e.loop(0, count, lanes) as slot:
            seen = (e.vector(I32, range(lanes)) + slot.convert("trunc", I32)).compare("<", count.convert("trunc", I32))
            block, starts = keys + place + slot * head_bytes, [e.integer(lane * head_bytes) for lane in range(lanes)]
            for query, (score, top) in enumerate(zip(scores, highest, strict=True)):
                ahead = block + PREFETCH_SLOTS * head_bytes if query == 0 else None
                dots = dot_rows(e, queries + query * head_bytes, block, starts, size, ahead)
                dots = (dots * scale).where(seen, -math.inf)
                e.store(score + slot * 4, dots)
                top.value = top.value.at_least(dots)
        totals = [_exponentiate(e, score, count, top.value) for score, top in zip(scores, highest, strict=True)]
        _mix(e, scores, totals, values + place, count, size, out + (row * heads + head) * head_bytes)


def _exponentiate(e: Emitter, scores: Value, count: Value, highest: Value) -> Value:
    top, total = highest.fold(Value.at_least), Variable(e.zeros(e.isa.lanes))
    with e.loop(0, count, e.isa.lanes) as slot:
        shares = (e.load(scores + slot * 4, F32, e.isa.lanes) - top).exp()
        e.store(scores + slot * 4, shares)
        total.value += shares
    return total.value.fold().at_least(1.0)  # the top score alone gives 1, so this changes only an empty sum


def _mix(
    e: Emitter, shares: list[Value], totals: list[Value], values: Value, count: Value, size: int, out: Value
) -> None:
    lanes = math.gcd(size, e.isa.lanes)
    room = e.isa.registers * 5 // 8 // len(shares)
    vectors = max(count for count in range(1, room + 1) if size // lanes % count == 0)
    with e.loop(0, size, vectors * lanes) as first:
        sums = [[Variable(e.zeros(lanes)) for _ in range(vectors)] for _ in shares]
        with e.loop(0, count) as slot:
            for line in range(0, vectors * lanes * e.itemsize, 64):
                e.prefetch(values + ((slot + PREFETCH_SLOTS) * size + first) * e.itemsize + line)
            parts = [e.read(values, slot * size + first + vector * lanes, lanes) for vector in range(vectors)]
            for share, query_sums in zip(shares, sums, strict=True):
                factor = e.load(share + slot * 4, F32)
                for total, part in zip(query_sums, parts, strict=True):
                    total.value = part.fma(factor, total.value)
        for query, (query_sums, divisor) in enumerate(zip(sums, totals, strict=True)):
            for vector, total in enumerate(query_sums):
                e.write(out, first + (query * size + vector * lanes), total.value / divisor)
