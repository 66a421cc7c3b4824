"""Grouped-query attention over the KV cache.

    queries, out    [sequences * new_tokens, heads, head_dim]
    keys, values    [sequences, kv_heads, capacity, head_dim]     the KV cache, with no padding
    context_lens    [sequences * new_tokens]                      how many slots there are up to each token

`rotary.rope_and_cache` runs first, so `attend` finds every key in the cache. `attend` is FlashAttention: it goes
through blocks of keys with an online softmax. A program takes all `GROUP` query heads that share a KV head, so that
they share its reads. It is launched in one of two ways:

- Prefill: a program takes a tile of one sequence's tokens, goes through all their keys, and writes the output.
- Decode (and prefill, if batch invariant), as in Flash-Decoding: a program takes one token and one split of the
  blocks of keys, and `combine_splits` merges the results. The splits are interleaved, so that which keys a split
  gets does not depend on the cache's capacity. They start at the first block that the token's window reaches:

      block of keys          0  1  2  3  4  5  6 ...
      split, no window       0  1  2  3  0  1  2 ...
      split, with a window         0  1  2  3  0 ...

Under a window the cache is a ring. Blocks are aligned to slots and divide the capacity, so none wraps part way.

Context lengths are read before `await_inputs`. That is safe because they are older than the inputs of the matmul
that made the queries, and a matmul lets the next kernel begin only when its own inputs are there.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import functions, threads

# The running maximum before any key. It is finite, since -inf less -inf would be NaN for a query that sees no key.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are multiplied by this, for `exp2`


@triton.jit(
    do_not_specialize=["gate_stride", "first_tile", "new_tokens", "capacity"],
    do_not_specialize_on_alignment=["context_lens"],
)
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    context_lens: tl.tensor,
    out: tl.tensor,  # the output, or with splits, unnormalized float32 `[tokens, heads, splits, head_dim]`
    softmax_stats: tl.tensor,  # None, or with splits, `[tokens, heads, splits, 2]`: the maximum and the denominator
    sinks: tl.tensor,  # this and the gate are for `_finish`, which splits leave to `combine_splits`
    gate: tl.tensor,
    gate_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,  # or None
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
    GATE_HEAD_STRIDE: tl.constexpr,
    GATE_FEATURE_STRIDE: tl.constexpr,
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
    window_start = _window_start(tl.min(tl.where(query_exists, context_len, max_context_len)), SLIDING_WINDOW)
    split_start = (window_start // BLOCK_KEYS + split) * BLOCK_KEYS
    cache_start = (sequence * KV_HEADS + kv_head) * capacity * HEAD_DIM
    keys += cache_start
    values += cache_start
    if OVERLAP and softmax_stats is not None:  # bring the first block into L2, in cache lines of 64 elements
        line = tl.arange(0, BLOCK_KEYS * BLOCK_DIM // 64) * 64
        line_offset = _place(split_start, capacity, SLIDING_WINDOW) * HEAD_DIM + line
        is_line_needed = line < tl.minimum(max_context_len - split_start, BLOCK_KEYS) * HEAD_DIM
        threads.prefetch(keys + line_offset, is_line_needed)
        threads.prefetch(values + line_offset, is_line_needed)
    query_offset = (row * (KV_HEADS * GROUP) + head)[:, None] * HEAD_DIM + feature
    threads.await_inputs(OVERLAP)
    block_queries = tl.load(queries + query_offset, mask, 0.0)

    max_score = tl.full([BLOCK_QUERIES], NO_SCORE, tl.float32)
    denominator = tl.zeros([BLOCK_QUERIES], tl.float32)
    accumulator = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for first_slot in range(split_start, max_context_len, tl.num_programs(2) * BLOCK_KEYS):
        slot = first_slot + tl.arange(0, BLOCK_KEYS)
        place = _place(first_slot, capacity, SLIDING_WINDOW) + tl.arange(0, BLOCK_KEYS)
        cache_offset = place[:, None] * HEAD_DIM + feature
        is_needed = slot < max_context_len  # other places may hold NaN
        if SLIDING_WINDOW is not None:
            is_needed &= slot >= window_start
        cache_mask = is_needed[:, None] & (feature < HEAD_DIM)
        block_keys = tl.load(keys + cache_offset, cache_mask, 0.0)
        block_values = tl.load(values + cache_offset, cache_mask, 0.0)
        scores = tl.dot(block_queries, tl.trans(block_keys))
        if softcap is None:
            scores *= scale * LOG2_E
        else:
            scores = functions.soft_cap(scores * scale, softcap) * LOG2_E
        scores = tl.where(slot[None, :] < context_len[:, None], scores, float("-inf"))
        if SLIDING_WINDOW is not None:
            scores = tl.where(slot[None, :] >= context_len[:, None] - SLIDING_WINDOW, scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        accumulator = tl.dot(probs.to(block_values.dtype), block_values, accumulator * rescale[:, None])
        denominator = denominator * rescale + tl.sum(probs, 1)
        max_score = new_max_score

    if softmax_stats is None:
        gate_offset = (row * gate_stride + head * GATE_HEAD_STRIDE)[:, None] + feature * GATE_FEATURE_STRIDE
        # A tile's spare queries have heads that exist, so their sinks can be read.
        output = _finish(
            accumulator, max_score[:, None], denominator[:, None], sinks, head[:, None], gate, gate_offset, mask
        )
        tl.store(out + query_offset, output, mask)
    elif split_start < max_context_len:
        entry = (tl.program_id(0) * (KV_HEADS * GROUP) + head) * tl.num_programs(2) + split
        tl.store(out + entry[:, None] * HEAD_DIM + feature, accumulator, mask)
        tl.store(softmax_stats + 2 * entry, max_score, query_exists)
        tl.store(softmax_stats + 2 * entry + 1, denominator, query_exists)


@triton.jit(
    do_not_specialize=["gate_stride", "first_row", "num_splits"], do_not_specialize_on_alignment=["context_lens"]
)
def combine_splits(
    partial_outputs: tl.tensor,
    softmax_stats: tl.tensor,
    context_lens: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    first_row: tl.tensor,
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    GATE_HEAD_STRIDE: tl.constexpr,
    GATE_FEATURE_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token and head: rescale the splits of `attend` to a common maximum, add them up, and normalize."""
    threads.start_next_launch(OVERLAP)
    row = (first_row + tl.program_id(0)).to(tl.int64)
    head = tl.program_id(1)
    first_entry = (tl.program_id(0) * HEADS + head) * num_splits
    feature = tl.arange(0, BLOCK_DIM)
    context_len = tl.load(context_lens + row).to(tl.int32)
    num_blocks = tl.cdiv(context_len, BLOCK_KEYS) - _window_start(context_len, SLIDING_WINDOW) // BLOCK_KEYS
    num_written = tl.minimum(num_blocks, num_splits)  # a split with no block wrote no entry
    threads.await_inputs(OVERLAP)

    # A thread takes one feature of every split, so no thread waits for another.
    splits = ()
    max_score = NO_SCORE
    for split in tl.static_range(MAX_SPLITS):
        is_written = split < num_written
        entry = first_entry + split
        split_max = tl.load(softmax_stats + 2 * entry, is_written, NO_SCORE)
        split_denominator = tl.load(softmax_stats + 2 * entry + 1, is_written, 0.0)
        output_mask = feature < tl.where(is_written, HEAD_DIM, 0)
        split_output = tl.load(partial_outputs + entry * HEAD_DIM + feature, output_mask, 0.0)
        splits += ((split_max, split_denominator, split_output),)
        max_score = tl.maximum(max_score, split_max)

    denominator = 0.0
    accumulator = tl.zeros([BLOCK_DIM], tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        split_max, split_denominator, split_output = splits[split]
        rescale = tl.exp2(split_max - max_score)
        denominator += split_denominator * rescale
        accumulator += split_output * rescale
    gate_offset = row * gate_stride + head * GATE_HEAD_STRIDE + feature * GATE_FEATURE_STRIDE
    output = _finish(accumulator, max_score, denominator, sinks, head, gate, gate_offset, feature < HEAD_DIM)
    tl.store(out + (row * HEADS + head) * HEAD_DIM + feature, output, feature < HEAD_DIM)


@triton.jit
def _window_start(context_len: tl.tensor, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    """The first slot that a token sees."""
    start = 0
    if SLIDING_WINDOW is not None:
        start = tl.maximum(context_len - SLIDING_WINDOW, 0)
    return start


@triton.jit
def _place(slot: tl.tensor, capacity: tl.tensor, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    """Where the cache holds a slot. Only a cache under a window wraps, so the others are spared the division."""
    if SLIDING_WINDOW is not None:
        slot %= capacity
    return slot


@triton.jit
def _finish(
    accumulator: tl.tensor,
    max_score: tl.tensor,
    denominator: tl.tensor,
    sinks: tl.tensor,  # or None
    head: tl.tensor,
    gate: tl.tensor,  # or None
    gate_offset: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Divide the weighted sum of values by the softmax's denominator, with its sink, and apply the output gate."""
    # The denominator is at least 1, unless the query saw no key. Then the output is 0.
    denominator = tl.maximum(denominator, 1.0)
    if sinks is not None:
        denominator += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - max_score)
    output = accumulator / denominator
    if gate is not None:
        output *= tl.sigmoid(tl.load(gate + gate_offset, mask, 0.0).to(tl.float32))
    return output
