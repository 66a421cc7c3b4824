"""The kernels on either side of `attention.attend`, for the attention that `Latent` describes.

    query            [tokens, heads, KEY_SIZE + ROTARY_DIM]     with any strides for tokens and heads
    expansion        [heads, KEY_SIZE + VALUE_SIZE, RANK]
    queries, mixed   [tokens, heads, RANK]
    rotary_queries   [tokens, heads, ROTARY_DIM]
    entries          the cache's keys: for each token, its rotary key and then its latent

A program takes a tile of tokens, whose size is fixed so that no token's bits depend on the others. The batch and the
block table are read before `await_inputs`, which is safe for the reason that `attention` gives.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import functions, kv_cache, rotary, threads


# A single token's views can have any strides, and a stride's alignment would decide the order of the norm's sum.
@triton.jit(
    do_not_specialize=["query_stride", "key_stride", "latent_stride", "capacity", "num_tokens"],
    do_not_specialize_on_alignment=["block_table", "positions", "slots", "sequences"],
)
def absorb_and_cache(
    query: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    latent: tl.tensor,
    latent_stride: tl.tensor,
    norm_weight: tl.tensor,  # this and the next two are from `norms.rms_arguments`
    norm_weight_offset: tl.tensor,
    norm_eps: tl.tensor,
    expansion: tl.tensor,
    queries: tl.tensor,  # this and the next two are written
    rotary_queries: tl.tensor,
    entries: tl.tensor,
    block_table: tl.tensor,
    capacity: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,  # as `Rotary` describes it
    positions: tl.tensor,
    slots: tl.tensor,  # -1 for padding
    sequences: tl.tensor,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PLACE_STRIDE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    WIDEN: tl.constexpr,  # see `functions.for_dot`
    OVERLAP: tl.constexpr,
) -> None:
    """Make the queries, and store the tokens in the cache.

    The grid is (tiles of tokens, heads, tiles of columns + 1). Each head's last program rotates its queries, and
    stores every `HEADS`th token of the tile.
    """
    threads.start_next_launch(OVERLAP)
    first_token = tl.program_id(0).to(tl.int64) * TILE_TOKENS
    token = first_token + tl.arange(0, TILE_TOKENS)[:, None]
    exists = token < num_tokens
    head = tl.program_id(1)
    head_query = query + token * query_stride + head * query_head_stride
    if tl.program_id(2) * TILE_COLUMNS < RANK:
        feature = tl.arange(0, BLOCK_KEY)
        column = tl.program_id(2) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        rows = expansion + (head * (KEY_SIZE + VALUE_SIZE) + feature[:, None]) * RANK
        weights = tl.load(rows + column, (feature[:, None] < KEY_SIZE) & (column < RANK), 0.0)
        threads.await_inputs(OVERLAP)
        plain = tl.load(head_query + feature[None, :], exists & (feature[None, :] < KEY_SIZE), 0.0)
        head_queries = queries + (token * HEADS + head) * RANK + column
        absorbed = tl.dot(functions.for_dot(plain, WIDEN), functions.for_dot(weights, WIDEN))
        tl.store(head_queries, absorbed, exists & (column < RANK))
    else:
        pair = tl.arange(0, BLOCK_PAIRS)[None, :]
        latent_feature = tl.arange(0, BLOCK_RANK)
        in_latent = latent_feature < RANK
        gains = functions.load_gains(norm_weight, norm_weight_offset, latent_feature, in_latent)
        angles = table + tl.load(positions + token, exists, 0) * ROTARY_DIM
        threads.await_inputs(OVERLAP)
        target = rotary_queries + (token * HEADS + head) * ROTARY_DIM
        _rotate(head_query + KEY_SIZE, target, angles, pair, exists, ROTARY_DIM, INTERLEAVED)

        for row in range(first_token + head, tl.minimum(first_token + TILE_TOKENS, num_tokens), HEADS):
            slot = tl.load(slots + row).to(tl.int32)
            cache_head = (tl.load(sequences + row), tl.zeros([], tl.int32), capacity, page_stride, 0)
            offset, _ = kv_cache.locate(block_table, cache_head, slot, slot >= 0, 1, PAGE_SIZE, PLACE_STRIDE)
            row_angles = table + tl.load(positions + row) * ROTARY_DIM
            values = tl.load(latent + row * latent_stride + latent_feature, in_latent, 0.0).to(tl.float32)
            _rotate(key + row * key_stride, entries + offset, row_angles, pair, slot >= 0, ROTARY_DIM, INTERLEAVED)
            normalized = values * functions.inverse_rms(values * values, norm_eps, RANK) * gains
            is_stored = latent_feature < tl.where(slot >= 0, RANK, 0)
            tl.store(entries + offset + ROTARY_DIM + latent_feature, normalized, is_stored)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    pair: tl.tensor,
    exists: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Copy rotary features, turned by their rows of the table."""
    mask = pair < tl.where(exists, ROTARY_DIM // 2, 0)
    features = rotary.pair_features(pair, ROTARY_DIM, ROTARY_DIM, INTERLEAVED)
    cos = tl.load(angles + pair, mask, 1.0)
    sin = tl.load(angles + ROTARY_DIM // 2 + pair, mask, 0.0)
    rotary.store_pairs(target, features, rotary.rotate(rotary.load_pairs(source, features, mask, None), cos, sin), mask)


@triton.jit(do_not_specialize=["num_tokens"])
def expand_values(
    mixed: tl.tensor,  # each head's weighted sum of latents
    expansion: tl.tensor,
    out: tl.tensor,  # `[tokens, heads, VALUE_SIZE]`
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    WIDEN: tl.constexpr,  # see `functions.for_dot`
    OVERLAP: tl.constexpr,
) -> None:
    """Multiply by the values' half of the expansion. The grid is (tiles of tokens, heads, tiles of features)."""
    threads.start_next_launch(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    head = tl.program_id(1)
    feature = tl.program_id(2) * TILE_FEATURES + tl.arange(0, TILE_FEATURES)[None, :]
    column = tl.arange(0, BLOCK_RANK)
    rows = expansion + (head * (KEY_SIZE + VALUE_SIZE) + KEY_SIZE + feature) * RANK
    weights = tl.load(rows + column[:, None], (feature < VALUE_SIZE) & (column[:, None] < RANK), 0.0)
    threads.await_inputs(OVERLAP)
    exists = token < num_tokens
    latents = tl.load(mixed + (token * HEADS + head) * RANK + column[None, :], exists & (column[None, :] < RANK), 0.0)
    target = out + (token * HEADS + head) * VALUE_SIZE + feature
    expanded = tl.dot(functions.for_dot(latents, WIDEN), functions.for_dot(weights, WIDEN))
    tl.store(target, expanded, exists & (feature < VALUE_SIZE))
