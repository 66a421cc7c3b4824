"""Rotary positions and attention over the cache. `GROUP` query heads share each key-value head.

Positions, slots and counts are read before `await_inputs`. They are older than the inputs of the product that
made `qkv`, and a product lets the next program begin only when its own inputs are there.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads

# Finite, so that a query with no key to see subtracts one from another without making NaN.
UNSEEN = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["tokens", "capacity"], do_not_specialize_on_alignment=["positions", "slots"])
def rotate(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, rotary: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    query_weight: tl.tensor, key_weight: tl.tensor, eps: tl.tensor, tokens: tl.tensor, capacity: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """For one token and key-value head: rotate its queries in place, and put its key and value in the cache."""
    threads.start_next_launch(OVERLAP)
    HALF: tl.constexpr = SIZE // 2
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, feature = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    is_query, is_key, inside = member < GROUP, member == GROUP, feature < HALF
    head = tl.where(is_query, kv_head * GROUP + member, KV_HEADS * member + kv_head)
    source, wanted = qkv + (row * (KV_HEADS * (GROUP + 2)) + head) * SIZE + feature, (member < GROUP + 2) & inside
    slot, angles = tl.load(slots + row), rotary + tl.load(positions + row) * SIZE + feature
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + HALF, inside, 0.0)
    threads.await_inputs(OVERLAP)
    low, high = tl.load(source, wanted, 0.0).to(tl.float32), tl.load(source + HALF, wanted, 0.0).to(tl.float32)
    turned = is_query | is_key
    if key_weight is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
        weight = tl.where(is_query, query_weight, key_weight) + feature
        low *= tl.where(turned, factor * tl.load(weight, wanted, 0.0).to(tl.float32), 1.0)
        high *= tl.where(turned, factor * tl.load(weight + HALF, wanted, 0.0).to(tl.float32), 1.0)
    low, high = tl.where(turned, low * cos - high * sin, low), tl.where(turned, high * cos + low * sin, high)
    cached = tl.where(is_key, keys, values) + ((row // tokens * KV_HEADS + kv_head) * capacity + slot) * SIZE + feature
    target, wanted = tl.where(is_query, source, cached), wanted & (is_query | (slot >= 0))
    tl.store(target, low, wanted)
    tl.store(target + HALF, high, wanted)


@triton.jit(do_not_specialize=["first_tile", "tokens", "capacity"], do_not_specialize_on_alignment=["visible"])
def attend(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    scale: tl.tensor, first_tile: tl.tensor, tokens: tl.tensor, capacity: tl.tensor, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, TILE_TOKENS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    FEATURES: tl.constexpr, WINDOW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Online softmax for a tile of one sequence's tokens.

    With `statistics`, the programs along the third grid axis take turns over the blocks of keys, and leave their
    sums for `combine`. A token's bits depend on how many these splits are, and not on the batch or the capacity.
    """
    threads.start_next_launch(OVERLAP)
    tile, kv_head, split = first_tile + tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tiles = tl.cdiv(tokens, TILE_TOKENS)
    sequence, query, feature = (tile // tiles).to(tl.int64), tl.arange(0, QUERIES), tl.arange(0, FEATURES)[None, :]
    token, head = tile % tiles * TILE_TOKENS + query // GROUP, kv_head * GROUP + query % GROUP
    row, real = sequence * tokens + token, (query < TILE_TOKENS * GROUP) & (token < tokens)
    wanted = real[:, None] & (feature < SIZE)
    counts = tl.load(visible + row, real, 0).to(tl.int32)
    most, start = tl.max(counts), (sequence * KV_HEADS + kv_head) * capacity * SIZE
    if OVERLAP and statistics is not None:
        line = split * KEYS * SIZE + tl.arange(0, KEYS * FEATURES // 64) * 64
        threads.prefetch(keys + start + line, line < most * SIZE)
        threads.prefetch(values + start + line, line < most * SIZE)
    threads.await_inputs(OVERLAP)
    queries = tl.load(qkv + (row * (KV_HEADS * (GROUP + 2)) + head)[:, None] * SIZE + feature, wanted, 0.0)

    top, total = tl.full([QUERIES], UNSEEN, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, FEATURES], tl.float32)
    for first in range(split * KEYS, most, tl.num_programs(2) * KEYS):
        slot = first + tl.arange(0, KEYS)
        at, written = start + slot[:, None] * SIZE + feature, (slot < most)[:, None] & (feature < SIZE)
        block_keys, block_values = tl.load(keys + at, written, 0.0), tl.load(values + at, written, 0.0)
        scores = tl.dot(queries, tl.trans(block_keys)) * (scale * 1.4426950408889634)  # in bits, for exp2
        scores = tl.where(slot[None, :] < counts[:, None], scores, float("-inf"))
        if WINDOW is not None:
            scores = tl.where(slot[None, :] >= counts[:, None] - WINDOW, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mixed = tl.dot(shares.to(queries.dtype), block_values, mixed * fade[:, None])
        top, total = new_top, total * fade + tl.sum(shares, 1)

    if statistics is None:
        at = (row * (KV_HEADS * GROUP) + head)[:, None] * SIZE + feature
        tl.store(out + at, mixed / tl.maximum(total, 1.0)[:, None], wanted)
    elif split * KEYS < most:
        part = (tl.program_id(0) * (KV_HEADS * GROUP) + head) * tl.num_programs(2) + split
        tl.store(out + part[:, None] * SIZE + feature, mixed, wanted)
        tl.store(statistics + 2 * part, top, real)
        tl.store(statistics + 2 * part + 1, total, real)


@triton.jit(do_not_specialize=["first_row", "splits"], do_not_specialize_on_alignment=["visible"])
def combine(
    parts: tl.tensor, statistics: tl.tensor, visible: tl.tensor, out: tl.tensor, first_row: tl.tensor,
    splits: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
    MOST_SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    threads.start_next_launch(OVERLAP)
    row, head = (first_row + tl.program_id(0)).to(tl.int64), tl.program_id(1)
    first, feature = (tl.program_id(0) * HEADS + head) * splits, tl.arange(0, FEATURES)
    count = tl.minimum(tl.load(visible + row).to(tl.int32), splits * KEYS)
    threads.await_inputs(OVERLAP)
    # A thread takes one feature of every split, so no thread waits for another.
    found, top = (), UNSEEN
    for split in tl.static_range(MOST_SPLITS):
        used, part = split * KEYS < count, first + split
        own_top, own_total = tl.load(statistics + 2 * part, used, UNSEEN), tl.load(statistics + 2 * part + 1, used, 0.0)
        found += ((own_top, own_total, tl.load(parts + part * SIZE + feature, used & (feature < SIZE), 0.0)),)
        top = tl.maximum(top, own_top)
    total, mixed = 0.0, tl.zeros([FEATURES], tl.float32)
    for split in tl.static_range(MOST_SPLITS):
        fade = tl.exp2(found[split][0] - top)
        total, mixed = total + found[split][1] * fade, mixed + found[split][2] * fade
    tl.store(out + (row * HEADS + head) * SIZE + feature, mixed / tl.maximum(total, 1.0), feature < SIZE)
