"""Grouped-query attention over the KV cache.

    queries, out    [tokens, heads, head_dim]
    keys, values    as `KVCache` has them, like `block_table` and the scales

`rotary.rope_and_cache` runs first, so `attend` finds every key in the cache. `attend` is FlashAttention: it goes
through blocks of keys with an online softmax. A program takes a tile of one sequence's tokens, with all `GROUP` query
heads that share a KV head, so that they share its reads. As in Flash-Decoding, several programs may share a tile's
keys, which `splits` describes.

In latent attention, `values` are the latents, which are keys for `queries` too. `keys` are only the rotary keys, which
meet `rotary_queries`.

Under a window the cache is a ring. Blocks are aligned to slots and divide the capacity, so none wraps part way.

FP8 codes are multiplied as float16, which they convert to fastest. Queries are scaled into its range. A key's scale
multiplies its scores. The exponent of a value's scale is added to them, so that the running maximum keeps the scaled
probabilities in range too, and the denominator divides it out again.

The `TokenBatch` and the block table are read before `await_inputs`. That is safe because they are older than the
inputs of the matmul that made the queries, and a matmul lets the next kernel begin only when its own inputs are there.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import functions, kv_cache, splits, threads
from qbackend.backends.cuda.programs.splits import LOG2_E, NO_SCORE


@triton.jit(
    do_not_specialize=["capacity", "num_sequences", "num_rows", "max_splits", "gate_stride"],
    do_not_specialize_on_alignment=["block_table", "starts", "context_lens"],
)
def attend(
    queries: tl.tensor,
    rotary_queries: tl.tensor,  # None, except for latent attention
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,  # None, like `value_scales`, unless the cache is FP8
    value_scales: tl.tensor,
    block_table: tl.tensor,  # or None
    capacity: tl.tensor,
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,  # or None
    starts: tl.tensor,
    context_lens: tl.tensor,
    plan: tl.tensor,  # or None
    num_sequences: tl.tensor,
    num_rows: tl.tensor,
    max_splits: tl.tensor,
    partial_outputs: tl.tensor,  # None, like `softmax_stats`, if `max_splits` is 1
    softmax_stats: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,  # this and the gate are for `splits.finish`
    gate: tl.tensor,
    gate_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PLACE_STRIDE: tl.constexpr,
    MIN_BLOCKS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,  # None without a plan
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,  # of `rotary_queries`, or 0
    BLOCK_ROTARY: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    FIXED_SPLITS: tl.constexpr,
    GATE_HEAD_STRIDE: tl.constexpr,
    GATE_FEATURE_STRIDE: tl.constexpr,
    HAS_FP8: tl.constexpr,  # whether the GPU converts it
    PAIRS_SCALES: tl.constexpr,  # in one load, by a choice between pointers that AMD's Triton fails to compile
    WIDEN: tl.constexpr,  # see `functions.for_dot`
    OVERLAP: tl.constexpr,
) -> None:
    """Attend for one KV head, tile of tokens and split of the keys.

    The grid is (tiles * KV heads, sequences, splits), or with a plan, (its programs * KV heads).
    """
    threads.start_next_launch(OVERLAP)
    TILE_TOKENS: tl.constexpr = BLOCK_QUERIES // GROUP
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    program = tl.program_id(0) // KV_HEADS
    if plan is None:
        sequence = tl.program_id(1)
    else:
        threads.await_inputs(OVERLAP)
        sequence, program = splits.find_in_plan(plan, num_sequences, program, BLOCK_SEQUENCES)
    limits = (num_sequences, num_rows, max_splits)
    first_row, num_tokens, first_entry, num_splits = splits.of_sequence(
        plan, limits, starts, context_lens, sequence, MIN_BLOCKS, BLOCK_KEYS, SLIDING_WINDOW, FIXED_SPLITS
    )
    if plan is None:
        split = tl.program_id(2)
    else:
        split = program % num_splits
        program //= num_splits
    tile = tl.cdiv(num_tokens, TILE_TOKENS) - 1 - program  # the last tiles take longest, so they go first
    if (tile < 0) | (split >= num_splits):
        if tl.program_id(0) == 0:  # which is enough to keep this kernel from ending before the previous one
            threads.await_inputs(OVERLAP)
        return

    query = tl.arange(0, BLOCK_QUERIES)[:, None]
    feature = tl.arange(0, BLOCK_DIM)[None, :]
    token = tile * TILE_TOKENS + query // GROUP
    head = kv_head * GROUP + query % GROUP
    row = first_row + token
    query_exists = (query < TILE_TOKENS * GROUP) & (token < num_tokens)
    mask = query_exists & (feature < HEAD_DIM)
    context_len = tl.load(context_lens + row, query_exists, 0).to(tl.int32)
    tile_lens = context_lens + first_row + tile * TILE_TOKENS
    start = splits.window_start(tl.load(tile_lens).to(tl.int32), SLIDING_WINDOW)
    end = tl.load(tile_lens + tl.minimum(num_tokens - tile * TILE_TOKENS, TILE_TOKENS) - 1).to(tl.int32)
    cache_head = (sequence, kv_head, capacity, page_stride, head_stride)
    cycle = num_splits if FIXED_SPLITS is None else FIXED_SPLITS
    if OVERLAP and plan is None:  # bring the first block into L2, in cache lines of 1,024 bits
        LINE: tl.constexpr = min(1024 // keys.dtype.element_ty.primitive_bitwidth, BLOCK_DIM)
        line = tl.arange(0, BLOCK_DIM // LINE)[None, :] * LINE
        key = tl.arange(0, BLOCK_KEYS)[:, None]
        first_slot = _first_slot(start, split, cycle, BLOCK_KEYS, SLIDING_WINDOW)
        is_needed = (first_slot + key >= start) & (first_slot + key < end)
        place = kv_cache.place_of(first_slot, capacity, SLIDING_WINDOW) + key
        offset, _ = kv_cache.locate(block_table, cache_head, place, is_needed, KV_HEADS, PAGE_SIZE, PLACE_STRIDE)
        threads.prefetch(keys + offset + line, is_needed & (line < HEAD_DIM))
        threads.prefetch(values + offset + line, is_needed & (line < HEAD_DIM))
        threads.await_inputs(OVERLAP)

    query_offset = (row * HEADS + head) * HEAD_DIM + feature
    block_queries = functions.for_dot(tl.load(queries + query_offset, mask, 0.0), WIDEN)
    if key_scales is not None and block_queries.dtype == tl.bfloat16:
        query_scales = kv_cache.scale_for(tl.max(tl.abs(block_queries.to(tl.float32)), 1, keep_dims=True))
        block_queries = (block_queries * kv_cache.reciprocal(query_scales)).to(tl.float16)
        scale *= query_scales
    tile_inputs = (block_queries, scale, context_len, start, end)
    if rotary_queries is not None:
        rotary_feature = tl.arange(0, BLOCK_ROTARY)[None, :]
        rotary_offset = (row * HEADS + head) * ROTARY_DIM + rotary_feature
        rotary_part = tl.load(rotary_queries + rotary_offset, query_exists & (rotary_feature < ROTARY_DIM), 0.0)
        tile_inputs += (functions.for_dot(rotary_part, WIDEN),)
    if FIXED_SPLITS is None:
        total = _attend_split(
            tile_inputs, split, cycle, keys, values, key_scales, value_scales, block_table, cache_head, softcap,
            KV_HEADS, HEAD_DIM, ROTARY_DIM, PAGE_SIZE, PLACE_STRIDE, BLOCK_KEYS, SLIDING_WINDOW, HAS_FP8, PAIRS_SCALES,
        )  # fmt: skip
    else:
        total = (
            tl.full([BLOCK_QUERIES, 1], NO_SCORE, tl.float32),
            tl.zeros([BLOCK_QUERIES, 1], tl.float32),
            tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32),
        )
        end_split = tl.where(num_splits > 1, split + 1, tl.minimum(tl.cdiv(end, BLOCK_KEYS), FIXED_SPLITS))
        for each_split in range(split, end_split):
            softmax = _attend_split(
                tile_inputs, each_split, cycle, keys, values, key_scales, value_scales, block_table, cache_head,
                softcap, KV_HEADS, HEAD_DIM, ROTARY_DIM, PAGE_SIZE, PLACE_STRIDE, BLOCK_KEYS, SLIDING_WINDOW, HAS_FP8,
                PAIRS_SCALES,
            )  # fmt: skip
            total = splits.merge(total, softmax)

    if num_splits == 1:
        gate_offset = row * gate_stride + head * GATE_HEAD_STRIDE + feature * GATE_FEATURE_STRIDE
        # A tile's spare queries have heads that exist, so their sinks can be read.
        tl.store(out + query_offset, splits.finish(total, sinks, head, gate, gate_offset, mask), mask)
    elif partial_outputs is not None:
        entry = (first_entry + token * num_splits + split).to(tl.int64) * HEADS + head
        tl.store(softmax_stats + 2 * entry, total[0], query_exists)
        tl.store(softmax_stats + 2 * entry + 1, total[1], query_exists)
        tl.store(partial_outputs + entry * HEAD_DIM + feature, total[2], mask)


@triton.jit
def _first_slot(
    start: tl.tensor, split: tl.tensor, cycle: tl.tensor, BLOCK_KEYS: tl.constexpr, SLIDING_WINDOW: tl.constexpr
) -> tl.tensor:
    """Where a split's first block begins, of those that are not wholly before slot `start`."""
    block = split
    if SLIDING_WINDOW is not None:
        block += tl.cdiv(tl.maximum(start // BLOCK_KEYS - split, 0), cycle) * cycle
    return block * BLOCK_KEYS


@triton.jit
def _attend_split(
    tile_inputs: tl.tuple,  # the queries, their scale and context lengths, and the range of slots that any of them sees
    split: tl.tensor,
    cycle: tl.tensor,  # the split has one block in so many
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    block_table: tl.tensor,
    cache_head: tl.tuple,  # as `kv_cache.locate` takes it
    softcap: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PLACE_STRIDE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PAIRS_SCALES: tl.constexpr,
) -> tl.tuple:
    """The softmax over one split, as `splits.merge` takes it. A block that a query does not see changes no bit."""
    queries, scale, context_len, start, end = tile_inputs[:5]  # any rotary queries come last
    feature = tl.arange(0, queries.shape[1])[None, :]
    max_score = tl.full([queries.shape[0]], NO_SCORE, tl.float32)
    denominator = tl.zeros([queries.shape[0]], tl.float32)
    PARTS: tl.constexpr = 1 if key_scales is None else 2  # of the values' features
    accumulators = ()
    for _ in tl.static_range(PARTS):
        accumulators += (tl.zeros([queries.shape[0], queries.shape[1] // PARTS], tl.float32),)
    for first_slot in range(_first_slot(start, split, cycle, BLOCK_KEYS, SLIDING_WINDOW), end, cycle * BLOCK_KEYS):
        slot = first_slot + tl.arange(0, BLOCK_KEYS)
        is_needed = slot < end  # other places may hold NaN
        if SLIDING_WINDOW is not None:
            is_needed &= slot >= start
        place = kv_cache.place_of(first_slot, cache_head[2], SLIDING_WINDOW) + tl.arange(0, BLOCK_KEYS)
        offset, scale_offset = kv_cache.locate(
            block_table, cache_head, place, is_needed, KV_HEADS, PAGE_SIZE, PLACE_STRIDE
        )
        cache_mask = is_needed[:, None] & (feature < HEAD_DIM)
        block_keys = tl.load((values if ROTARY_DIM else keys) + offset[:, None] + feature, cache_mask, 0)
        if ROTARY_DIM:
            block_values = (block_keys,)
            rotary_feature = tl.arange(0, tile_inputs[5].shape[1])[None, :]
            rotary_mask = is_needed[:, None] & (rotary_feature < ROTARY_DIM)
            rotary_keys = tl.load(keys + offset[:, None] + rotary_feature, rotary_mask, 0)
        elif key_scales is None:
            block_values = (tl.load(values + offset[:, None] + feature, cache_mask, 0),)
        else:
            block_keys = kv_cache.decode(block_keys, HAS_FP8)
            block_values = _load_fp8_values(values, offset, is_needed, HEAD_DIM, queries.shape[1], HAS_FP8)
            if PAIRS_SCALES:
                # Triton would have every thread load all the scales that it needs, if there were fewer than threads.
                scales = tl.where(tl.arange(0, 2)[None, :] == 0, key_scales, value_scales) + scale_offset[:, None]
                key_scale, value_scale = tl.split(tl.load(scales, is_needed[:, None], 0.0)[None, :, :])
            else:
                key_scale = tl.load(key_scales + scale_offset, is_needed, 0.0)[None, :]
                value_scale = tl.load(value_scales + scale_offset, is_needed, 0.0)[None, :]

        scores = tl.dot(queries, tl.trans(block_keys.to(queries.dtype)))
        if ROTARY_DIM:
            scores = tl.dot(tile_inputs[5], tl.trans(rotary_keys.to(queries.dtype)), scores)
        if key_scales is not None:
            scores *= key_scale
        if softcap is None:
            factor = scale * LOG2_E
        else:
            scores = functions.soft_cap(scores * scale, softcap)
            factor = LOG2_E
        scores = scores * factor if key_scales is None else tl.fma(scores, factor, kv_cache.exponent(value_scale))
        scores = tl.where(slot[None, :] < context_len, scores, float("-inf"))
        if SLIDING_WINDOW is not None:
            scores = tl.where(slot[None, :] >= context_len - SLIDING_WINDOW, scores, float("-inf"))

        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        weights = probs.to(queries.dtype)
        updated = ()
        for part in tl.static_range(PARTS):
            updated += (tl.dot(weights, block_values[part].to(queries.dtype), accumulators[part] * rescale[:, None]),)
        accumulators = updated
        if key_scales is not None:
            probs *= kv_cache.reciprocal(value_scale)
        denominator = tl.fma(denominator, rescale, tl.sum(probs, 1))
        max_score = new_max_score
    accumulator = accumulators[0] if PARTS == 1 else tl.interleave(accumulators[0], accumulators[1])
    return max_score[:, None], denominator[:, None], accumulator


@triton.jit
def _load_fp8_values(
    values: tl.tensor,
    offset: tl.tensor,
    is_needed: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tuple:
    """A block's even features and its odd ones, as float16.

    The tensor cores take values transposed, which shared memory does quickly only for elements of 16 bits.
    """
    pair = tl.arange(0, BLOCK_DIM // 2)[None, :]
    pairs = values.to(tl.pointer_type(tl.uint16)) + (offset >> 1)[:, None] + pair
    codes = tl.load(pairs, is_needed[:, None] & (pair < HEAD_DIM // 2), 0)
    return kv_cache.decode_byte(codes, 0, HAS_FP8), kv_cache.decode_byte(codes, 1, HAS_FP8)
