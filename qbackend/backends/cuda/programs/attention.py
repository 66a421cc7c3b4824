"""Rotary embeddings, and grouped-query attention over the KV cache.

    qkv             [sequences * new_tokens, heads + 2 * kv_heads, head_dim]    a token's queries, keys, then values
    keys, values    [sequences, kv_heads, capacity, head_dim]                   the KV cache, with no padding
    context_lens    [sequences * new_tokens]                                    how many slots each token attends to

`rope_and_cache` runs first, so `attend` finds every key in the cache. `attend` is FlashAttention: it goes through
blocks of keys with an online softmax. A program takes all `GROUP` query heads that share a KV head, so that they
share its reads. It is launched in one of two ways:

- Prefill: a program takes a tile of one sequence's tokens, goes through all their keys, and writes the output.
- Decode (and prefill, if batch invariant), as in Flash-Decoding: a program takes one token and one split of the
  blocks of keys, and `combine_splits` merges the results. The splits are interleaved, so that which keys a split
  gets does not depend on the context length or the cache's capacity:

      block of keys   0  1  2  3  4  5  6 ...
      split           0  1  2  3  0  1  2 ...

Positions, slots and context lengths are read before `await_inputs`. That is safe because they are older than the
inputs of the matmul that made `qkv`, and a matmul lets the next kernel begin only when its own inputs are there.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads

# The running maximum before any key. It is finite, since -inf less -inf would be NaN for a query that sees no key.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["new_tokens", "capacity"], do_not_specialize_on_alignment=["positions", "slots"])
def rope_and_cache(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotary: tl.tensor,  # `[positions, head_dim]`: a position's cosines, then its sines
    positions: tl.tensor,
    slots: tl.tensor,  # each token's place in its sequence's cache, or -1 for padding
    query_norm_weight: tl.tensor,  # both are None if queries and keys have no RMSNorm
    key_norm_weight: tl.tensor,
    eps: tl.tensor,
    new_tokens: tl.tensor,  # in each sequence
    capacity: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token and KV head: normalize and rotate its queries in place, and cache its rotated key and its value."""
    threads.start_next_launch(OVERLAP)
    HALF: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    member = tl.arange(0, BLOCK_HEADS)[:, None]  # `GROUP` queries, then the key, then the value
    feature = tl.arange(0, BLOCK_HALF)[None, :]
    is_query = member < GROUP
    is_key = member == GROUP
    feature_mask = feature < HALF
    head = tl.where(is_query, kv_head * GROUP + member, KV_HEADS * member + kv_head)
    source = qkv + (row * (KV_HEADS * (GROUP + 2)) + head) * HEAD_DIM + feature
    mask = (member < GROUP + 2) & feature_mask
    slot = tl.load(slots + row)
    angles = rotary + tl.load(positions + row) * HEAD_DIM + feature
    cos = tl.load(angles, feature_mask, 0.0)
    sin = tl.load(angles + HALF, feature_mask, 0.0)

    threads.await_inputs(OVERLAP)
    low = tl.load(source, mask, 0.0).to(tl.float32)
    high = tl.load(source + HALF, mask, 0.0).to(tl.float32)
    is_rotated = is_query | is_key
    if key_norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + eps)
        weight = tl.where(is_query, query_norm_weight, key_norm_weight) + feature
        low *= tl.where(is_rotated, inverse_rms * tl.load(weight, mask, 0.0).to(tl.float32), 1.0)
        high *= tl.where(is_rotated, inverse_rms * tl.load(weight + HALF, mask, 0.0).to(tl.float32), 1.0)
    new_low = tl.where(is_rotated, low * cos - high * sin, low)
    new_high = tl.where(is_rotated, high * cos + low * sin, high)

    cache = tl.where(is_key, keys, values)
    sequence = row // new_tokens
    cache_entry = cache + ((sequence * KV_HEADS + kv_head) * capacity + slot) * HEAD_DIM + feature
    target = tl.where(is_query, source, cache_entry)
    store_mask = mask & (is_query | (slot >= 0))
    tl.store(target, new_low, store_mask)
    tl.store(target + HALF, new_high, store_mask)


@triton.jit(do_not_specialize=["first_tile", "new_tokens", "capacity"], do_not_specialize_on_alignment=["context_lens"])
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    context_lens: tl.tensor,
    out: tl.tensor,  # the output, or with splits, unnormalized float32 `[tokens, heads, splits, head_dim]`
    softmax_stats: tl.tensor,  # None, or with splits, `[tokens, heads, splits, 2]`: the maximum and the denominator
    scale: tl.tensor,
    first_tile: tl.tensor,
    new_tokens: tl.tensor,  # in each sequence
    capacity: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,  # at least `TILE_TOKENS * GROUP`
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend with an online softmax. The grid is (tiles of one sequence's tokens, KV heads, splits).

    A token's bits depend on the number of splits, and not on the batch or the capacity.
    """
    threads.start_next_launch(OVERLAP)
    tile = first_tile + tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    tiles_per_sequence = tl.cdiv(new_tokens, TILE_TOKENS)
    sequence = (tile // tiles_per_sequence).to(tl.int64)
    query = tl.arange(0, BLOCK_QUERIES)
    feature = tl.arange(0, BLOCK_DIM)[None, :]
    token = tile % tiles_per_sequence * TILE_TOKENS + query // GROUP
    head = kv_head * GROUP + query % GROUP
    row = sequence * new_tokens + token
    query_exists = (query < TILE_TOKENS * GROUP) & (token < new_tokens)
    mask = query_exists[:, None] & (feature < HEAD_DIM)
    context_len = tl.load(context_lens + row, query_exists, 0).to(tl.int32)
    max_context_len = tl.max(context_len)
    cache_start = (sequence * KV_HEADS + kv_head) * capacity * HEAD_DIM
    if OVERLAP and softmax_stats is not None:  # bring the first block into L2, in cache lines of 64 elements
        line = split * BLOCK_KEYS * HEAD_DIM + tl.arange(0, BLOCK_KEYS * BLOCK_DIM // 64) * 64
        threads.prefetch(keys + cache_start + line, line < max_context_len * HEAD_DIM)
        threads.prefetch(values + cache_start + line, line < max_context_len * HEAD_DIM)
    threads.await_inputs(OVERLAP)
    queries = tl.load(qkv + (row * (KV_HEADS * (GROUP + 2)) + head)[:, None] * HEAD_DIM + feature, mask, 0.0)

    max_score = tl.full([BLOCK_QUERIES], NO_SCORE, tl.float32)
    denominator = tl.zeros([BLOCK_QUERIES], tl.float32)
    accumulator = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for first_slot in range(split * BLOCK_KEYS, max_context_len, tl.num_programs(2) * BLOCK_KEYS):
        slot = first_slot + tl.arange(0, BLOCK_KEYS)
        cache_offset = cache_start + slot[:, None] * HEAD_DIM + feature
        is_written = (slot < max_context_len)[:, None] & (feature < HEAD_DIM)  # other slots may hold NaN
        block_keys = tl.load(keys + cache_offset, is_written, 0.0)
        block_values = tl.load(values + cache_offset, is_written, 0.0)
        scores = tl.dot(queries, tl.trans(block_keys)) * (scale * 1.4426950408889634)  # log2(e), for exp2
        scores = tl.where(slot[None, :] < context_len[:, None], scores, float("-inf"))
        if SLIDING_WINDOW is not None:
            scores = tl.where(slot[None, :] >= context_len[:, None] - SLIDING_WINDOW, scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        accumulator = tl.dot(probs.to(queries.dtype), block_values, accumulator * rescale[:, None])
        denominator = denominator * rescale + tl.sum(probs, 1)
        max_score = new_max_score

    if softmax_stats is None:
        out_offset = (row * (KV_HEADS * GROUP) + head)[:, None] * HEAD_DIM + feature
        # The denominator is at least 1, unless the query saw no key. Then the output is 0.
        tl.store(out + out_offset, accumulator / tl.maximum(denominator, 1.0)[:, None], mask)
    elif split * BLOCK_KEYS < max_context_len:
        entry = (tl.program_id(0) * (KV_HEADS * GROUP) + head) * tl.num_programs(2) + split
        tl.store(out + entry[:, None] * HEAD_DIM + feature, accumulator, mask)
        tl.store(softmax_stats + 2 * entry, max_score, query_exists)
        tl.store(softmax_stats + 2 * entry + 1, denominator, query_exists)


@triton.jit(do_not_specialize=["first_row", "num_splits"], do_not_specialize_on_alignment=["context_lens"])
def combine_splits(
    partial_outputs: tl.tensor,
    softmax_stats: tl.tensor,
    context_lens: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token and head: rescale the splits of `attend` to a common maximum, add them up, and normalize."""
    threads.start_next_launch(OVERLAP)
    row = (first_row + tl.program_id(0)).to(tl.int64)
    head = tl.program_id(1)
    first_entry = (tl.program_id(0) * HEADS + head) * num_splits
    feature = tl.arange(0, BLOCK_DIM)
    # A split wrote its entry only if its first block starts before this slot.
    end_slot = tl.minimum(tl.load(context_lens + row).to(tl.int32), num_splits * BLOCK_KEYS)
    threads.await_inputs(OVERLAP)

    # A thread takes one feature of every split, so no thread waits for another.
    splits = ()
    max_score = NO_SCORE
    for split in tl.static_range(MAX_SPLITS):
        is_written = split * BLOCK_KEYS < end_slot
        entry = first_entry + split
        split_max = tl.load(softmax_stats + 2 * entry, is_written, NO_SCORE)
        split_denominator = tl.load(softmax_stats + 2 * entry + 1, is_written, 0.0)
        split_output = tl.load(partial_outputs + entry * HEAD_DIM + feature, is_written & (feature < HEAD_DIM), 0.0)
        splits += ((split_max, split_denominator, split_output),)
        max_score = tl.maximum(max_score, split_max)

    denominator = 0.0
    accumulator = tl.zeros([BLOCK_DIM], tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        split_max, split_denominator, split_output = splits[split]
        rescale = tl.exp2(split_max - max_score)
        denominator += split_denominator * rescale
        accumulator += split_output * rescale
    target = out + (row * HEADS + head) * HEAD_DIM + feature
    tl.store(target, accumulator / tl.maximum(denominator, 1.0), feature < HEAD_DIM)
