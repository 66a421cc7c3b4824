"""Makes attention's inputs ready: clips, normalizes and rotates them, and puts the keys and values in the cache.

A head is held as pairs of features, `low` and `high`, so that a rotation needs nothing from another thread. With
eight features, of which four are rotated:

    pair            0       1       2       3
    by halves     (0, 2)  (1, 3)  (4, 6)  (5, 7)
    interleaved   (0, 1)  (2, 3)  (4, 5)  (6, 7)
                  -- rotated ---

The batch and the block table are read before `await_inputs`, which is safe for the reason that `attention` gives.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import functions, kv_cache, threads


# A single token's views can have any strides, and a stride's alignment would decide the order of a norm's sum.
@triton.jit(
    do_not_specialize=["query_stride", "key_stride", "value_stride", "capacity"],
    do_not_specialize_on_alignment=["block_table", "positions", "slots", "sequences"],
)
def rope_and_cache(
    query: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_weight: tl.tensor,  # this and the next two are from `norms.rms_arguments`
    query_weight_offset: tl.tensor,
    query_eps: tl.tensor,
    key: tl.tensor,  # None, like `value`, for a layer that reads another's cache
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_weight: tl.tensor,
    key_weight_offset: tl.tensor,
    key_eps: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_weight: tl.tensor,
    value_weight_offset: tl.tensor,
    value_eps: tl.tensor,
    queries: tl.tensor,  # this and the cache are written, and are as `attention.attend` takes them
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    block_table: tl.tensor,
    capacity: tl.tensor,
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    table: tl.tensor,  # as `Rotary` describes it, or None
    positions: tl.tensor,
    slots: tl.tensor,  # -1 for padding
    sequences: tl.tensor,
    clip: tl.tensor,  # or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PLACE_STRIDE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HAS_TEMPERATURE: tl.constexpr,
    NORM_AFTER_ROTARY: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token and KV head: write its `GROUP` queries to `queries`, and its key and value to the cache."""
    threads.start_next_launch(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    member = tl.arange(0, BLOCK_GROUP)[:, None]
    head = kv_head * GROUP + member
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    features = pair_features(pair, HEAD_DIM, ROTARY_DIM, INTERLEAVED)
    mask = pair < HEAD_DIM // 2
    query_mask = mask & (member < GROUP)

    slot = tl.load(slots + row).to(tl.int32)
    cache_head = (tl.load(sequences + row), kv_head, capacity, page_stride, head_stride)
    entry = kv_cache.locate(block_table, cache_head, slot % capacity, slot >= 0, KV_HEADS, PAGE_SIZE, PLACE_STRIDE)
    cos = tl.full(pair.shape, 1.0, tl.float32)
    sin = tl.zeros(pair.shape, tl.float32)
    temperature = 1.0
    if ROTARY_DIM > 0:
        angles = table + tl.load(positions + row) * (ROTARY_DIM + 1 if HAS_TEMPERATURE else ROTARY_DIM)
        cos = tl.load(angles + pair, pair < ROTARY_DIM // 2, 1.0)
        sin = tl.load(angles + ROTARY_DIM // 2 + pair, pair < ROTARY_DIM // 2, 0.0)
        if HAS_TEMPERATURE:
            temperature = tl.load(angles + ROTARY_DIM)
    query_gains = _load_gains(query_weight, query_weight_offset, features, mask)
    key_gains = _load_gains(key_weight, key_weight_offset, features, mask)
    value_gains = _load_gains(value_weight, value_weight_offset, features, mask)

    # All the loads come before the first store, so that they wait for memory together.
    threads.await_inputs(OVERLAP)
    query_pairs = load_pairs(query + row * query_stride + head * query_head_stride, features, query_mask, clip)
    if key is not None:
        key_pairs = load_pairs(key + row * key_stride + kv_head * key_head_stride, features, mask, clip)
        value_pairs = load_pairs(value + row * value_stride + kv_head * value_head_stride, features, mask, clip)
        key_pairs = _normalize_and_rotate(key_pairs, key_gains, key_eps, cos, sin, HEAD_DIM, NORM_AFTER_ROTARY)
        value_pairs = _normalize(value_pairs, value_gains, value_eps, HEAD_DIM)
        _store_in_cache(keys, key_scales, entry, features, key_pairs, slot >= 0, HEAD_DIM)
        _store_in_cache(values, value_scales, entry, features, value_pairs, slot >= 0, HEAD_DIM)
    low, high = _normalize_and_rotate(query_pairs, query_gains, query_eps, cos, sin, HEAD_DIM, NORM_AFTER_ROTARY)
    target = queries + (row * (KV_HEADS * GROUP) + head) * HEAD_DIM
    store_pairs(target, features, (low * temperature, high * temperature), query_mask)


@triton.jit
def pair_features(
    pair: tl.tensor, HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    """The low and the high feature of each pair."""
    if INTERLEAVED:
        low = 2 * pair
        high = low + 1
    elif ROTARY_DIM == HEAD_DIM:
        low = pair
        high = pair + HEAD_DIM // 2
    else:
        is_rotated = pair < ROTARY_DIM // 2
        low = pair + tl.where(is_rotated, 0, ROTARY_DIM // 2)
        high = pair + tl.where(is_rotated, ROTARY_DIM // 2, HEAD_DIM // 2)
    return low, high


@triton.jit
def _load_gains(weight: tl.tensor, weight_offset: tl.tensor, features: tl.tuple, mask: tl.tensor) -> tl.tuple:
    low = functions.load_gains(weight, weight_offset, features[0], mask)
    high = functions.load_gains(weight, weight_offset, features[1], mask)
    return low, high


@triton.jit
def load_pairs(heads: tl.tensor, features: tl.tuple, mask: tl.tensor, clip: tl.tensor) -> tl.tuple:
    low = tl.load(heads + features[0], mask, 0.0).to(tl.float32)
    high = tl.load(heads + features[1], mask, 0.0).to(tl.float32)
    if clip is not None:
        low = tl.clamp(low, -clip, clip, propagate_nan=tl.PropagateNan.ALL)
        high = tl.clamp(high, -clip, clip, propagate_nan=tl.PropagateNan.ALL)
    return low, high


@triton.jit
def store_pairs(heads: tl.tensor, features: tl.tuple, pairs: tl.tuple, mask: tl.tensor) -> None:
    tl.store(heads + features[0], pairs[0], mask)
    tl.store(heads + features[1], pairs[1], mask)


@triton.jit
def _store_in_cache(
    cache: tl.tensor,
    scales: tl.tensor,  # None unless the cache is FP8
    entry: tl.tuple,  # from `kv_cache.locate`
    features: tl.tuple,
    pairs: tl.tuple,
    is_real: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    offset, scale_offset = entry
    low, high = pairs
    if scales is not None:
        # Magnitudes are in the same order as their bits, and among those NaN is the largest.
        magnitudes = tl.maximum(tl.abs(low).to(tl.int32, bitcast=True), tl.abs(high).to(tl.int32, bitcast=True))
        scale = kv_cache.scale_for(tl.max(magnitudes).to(tl.float32, bitcast=True))
        tl.store(scales + scale_offset, scale, is_real)
        low = kv_cache.encode(low * kv_cache.reciprocal(scale))
        high = kv_cache.encode(high * kv_cache.reciprocal(scale))
    mask = tl.arange(0, low.shape[1])[None, :] < tl.where(is_real, HEAD_DIM // 2, 0)
    store_pairs(cache + offset, features, (low, high), mask)


@triton.jit
def _normalize(pairs: tl.tuple, gains: tl.tuple, eps: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tuple:
    low, high = pairs
    if eps is not None:
        inverse_rms = functions.inverse_rms(low * low + high * high, eps, HEAD_DIM)
        low *= inverse_rms * gains[0]
        high *= inverse_rms * gains[1]
    return low, high


@triton.jit
def rotate(pairs: tl.tuple, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    low, high = pairs
    return tl.fma(low, cos, -high * sin), tl.fma(high, cos, low * sin)


@triton.jit
def _normalize_and_rotate(
    pairs: tl.tuple,
    gains: tl.tuple,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEAD_DIM: tl.constexpr,
    NORM_AFTER_ROTARY: tl.constexpr,
) -> tl.tuple:
    if not NORM_AFTER_ROTARY:
        pairs = _normalize(pairs, gains, eps, HEAD_DIM)
    pairs = rotate(pairs, cos, sin)
    if NORM_AFTER_ROTARY:
        pairs = _normalize(pairs, gains, eps, HEAD_DIM)
    return pairs
