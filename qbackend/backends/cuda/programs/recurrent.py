"""The mixers whose state has a fixed size: the causal convolution, and the gated delta rule of `GatedDeltaNet`.

    qkv        [tokens, 2 * key_heads * key_dim + value_heads * value_dim]
    gates      [tokens, value_heads * value_dim + 2 * value_heads]      z, b and a, in strided rows
    state      [sequences, value_heads, key_dim, value_dim]             float32
    readouts   [tokens, value_heads, value_dim]                         float32

The columns of a delta rule's state never meet. So a program is one warp, which holds a few columns of one head in
registers, and goes through a sequence's tokens in order. A prompt and a single token run the same instructions, and
so give the same bits. The norm is over all of a head's columns, so `gated_norm` follows as a kernel of its own.
`chunked_delta` is faster for many tokens, and gives other bits.

A token's time goes in sums over the key's features, and most of that in passing values between threads. So the
warp's part of the state is a tuple of `[columns, features]` chunks, so narrow that only four threads share a column.

The previous step wrote the states, so like activations they are read only after `await_inputs`. The
`TokenBatch` is read before it, which is safe for the reason that `attention` gives.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import functions, ragged, threads

UNIT_LENGTH_EPS = tl.constexpr(1e-6)


@triton.jit(do_not_specialize=["num_sequences"], do_not_specialize_on_alignment=["slots", "starts"])
def convolve(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    state: tl.tensor,  # `[sequences, TAPS - 1, CHANNELS]`, oldest first
    slots: tl.tensor,
    starts: tl.tensor,
    num_sequences: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_TOKENS: tl.constexpr,  # 1 if no sequence has more, or at least `TAPS - 1`, so only one tile reads the state
    BLOCK_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Convolve a tile of one sequence's tokens, for a block of channels. The first tile also writes the new state."""
    threads.start_next_launch(OVERLAP)
    KEPT: tl.constexpr = TAPS - 1
    if TILE_TOKENS == 1:
        sequence = tl.program_id(0)
        tile = 0
    else:
        sequence, tile = ragged.find_sequence(starts, num_sequences, tl.program_id(0), TILE_TOKENS)
    first_row, new_tokens = ragged.span(starts, sequence)
    token = tile * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    channel_mask = channel < CHANNELS
    state_end = state + (sequence.to(tl.int64) + 1) * (KEPT * CHANNELS) + channel
    sources = (x + first_row * x_stride + channel, state_end, slots + first_row)
    tap_weights = ()
    for tap in tl.static_range(TAPS):
        tap_weights += (tl.load(weight + channel * TAPS + tap, channel_mask, 0.0).to(tl.float32),)
    total = tl.zeros([TILE_TOKENS, BLOCK], tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel_mask, 0.0).to(tl.float32)

    threads.await_inputs(OVERLAP)
    kept = tl.arange(0, BLOCK_TAPS)[:, None] - KEPT  # counted back from the end
    kept_mask = kept < tl.where(tile == 0, 0, -KEPT)
    new_state = _load_history(sources, x_stride, new_tokens + kept, kept_mask, channel_mask, CHANNELS)
    for tap in tl.static_range(TAPS):
        history = _load_history(sources, x_stride, token + (tap - KEPT), token < new_tokens, channel_mask, CHANNELS)
        total = tl.fma(history, tl.broadcast_to(tap_weights[tap], TILE_TOKENS, BLOCK), total)
    target = out + (first_row + token) * CHANNELS + channel
    tl.store(target, functions.activate(total, ACTIVATION), (token < new_tokens) & channel_mask)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(state_end + kept * CHANNELS, new_state, kept_mask & channel_mask)


@triton.jit
def _load_history(
    sources: tl.tuple,  # pointers to a sequence's first new input, the end of its state, and its first slot
    x_stride: tl.tensor,
    token: tl.tensor,
    token_mask: tl.tensor,
    channel_mask: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A sequence's inputs, with zeros for padding. Negative tokens are earlier ones, which the state holds."""
    inputs, state_end, slots = sources
    is_new = token_mask & (token >= 0)
    new = tl.load(inputs + token.to(tl.int64) * x_stride, is_new & channel_mask, 0.0).to(tl.float32)
    old = tl.load(state_end + token * CHANNELS, token_mask & (token < 0) & channel_mask, 0.0).to(tl.float32)
    return tl.where(tl.load(slots + token, is_new, -1) >= 0, new, old)


@triton.jit(do_not_specialize=["gates_stride"], do_not_specialize_on_alignment=["slots", "starts"])
def delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    log_decay: tl.tensor,
    decay_bias: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    readouts: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MAX_TOKENS: tl.constexpr,  # longer sequences are left to `chunked_delta`; or None
    CHUNK: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Run the recurrence for a block of columns. The grid is (each sequence's blocks of columns, value heads)."""
    threads.start_next_launch(OVERLAP)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_WIDTH: tl.constexpr = VALUE_HEADS * VALUE_DIM
    QKV_WIDTH: tl.constexpr = 2 * KEY_WIDTH + VALUE_WIDTH
    BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    CHUNKS: tl.constexpr = (KEY_DIM + CHUNK - 1) // CHUNK
    sequence = (tl.program_id(0) // BLOCKS).to(tl.int64)
    first_row, new_tokens = ragged.span(starts, sequence)
    first_column = tl.program_id(0) % BLOCKS * BLOCK_COLUMNS
    head = tl.program_id(1)
    column = first_column + tl.arange(0, BLOCK_COLUMNS)[:, None]
    feature = tl.arange(0, CHUNK)[None, :]
    column_mask = column < VALUE_DIM
    value_offset = head * VALUE_DIM + column
    # Each column loads the query and the key for itself, so that they arrive in the threads that need them.
    query_offset = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + tl.broadcast_to(feature, BLOCK_COLUMNS, CHUNK)
    sources = (qkv + query_offset, qkv + 2 * KEY_WIDTH + value_offset, gates + VALUE_WIDTH + head, slots)
    state_rows = state + ((sequence * VALUE_HEADS + head) * KEY_DIM + feature) * VALUE_DIM
    decay_parameters = load_decay_parameters(log_decay, decay_bias, head)
    chunk_masks = ()
    for chunk in tl.static_range(CHUNKS):
        chunk_masks += (chunk * CHUNK + feature < KEY_DIM,)
        if OVERLAP:  # L2 is coherent, so this cannot fetch a stale state
            threads.prefetch(state_rows + chunk * CHUNK * VALUE_DIM + first_column, chunk_masks[chunk])

    if MAX_TOKENS is not None:
        new_tokens = tl.where(new_tokens > MAX_TOKENS, 0, new_tokens)
    threads.await_inputs(OVERLAP)
    if new_tokens == 0:
        return
    upcoming = _load_token(
        sources, first_row, gates_stride, chunk_masks, column_mask, QKV_WIDTH, KEY_WIDTH, VALUE_HEADS
    )
    memory = ()
    for chunk in tl.static_range(CHUNKS):
        memory += (tl.load(state_rows + chunk * CHUNK * VALUE_DIM + column, chunk_masks[chunk] & column_mask, 0.0),)
    for token in range(new_tokens):
        query, key, value, b, a, slot = upcoming
        row = first_row + token
        # The next token's loads are in flight during this one's arithmetic. Without the branch, the assembler would
        # move them to the end of the iteration.
        if token + 1 < new_tokens:
            upcoming = _load_token(
                sources, row + 1, gates_stride, chunk_masks, column_mask, QKV_WIDTH, KEY_WIDTH, VALUE_HEADS
            )
        query_scale, key_scale = unit_scales(_dot(query, query), _dot(key, key), KEY_DIM)
        token_log_decay, strength = log_decay_and_strength(b, a, slot, decay_parameters)
        decay = tl.exp(token_log_decay)

        # The scalars are applied after the sums, which then need not wait for them.
        recalled = _dot(key, memory) * (decay * key_scale)
        correction = (value.to(tl.float32) - recalled) * (strength * key_scale)
        updated = ()
        for chunk in tl.static_range(CHUNKS):
            updated += (memory[chunk] * decay + key[chunk].to(tl.float32) * correction,)
        memory = updated
        tl.store(readouts + row * VALUE_WIDTH + value_offset, _dot(query, memory) * query_scale, column_mask)
    for chunk in tl.static_range(CHUNKS):
        tl.store(state_rows + chunk * CHUNK * VALUE_DIM + column, memory[chunk], chunk_masks[chunk] & column_mask)


@triton.jit
def _load_token(
    sources: tl.tuple,  # pointers to the first row's query, value, b and slot
    row: tl.tensor,
    gates_stride: tl.tensor,
    chunk_masks: tl.tuple,
    column_mask: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
) -> tl.tuple:
    """A token's query and key in chunks, and its value, b, a and slot. Converting them here would wait for them."""
    queries, values, gates, slots = sources
    query = ()
    key = ()
    for chunk in tl.static_range(len(chunk_masks)):
        source = queries + (row * QKV_WIDTH + chunk * queries.shape[1])
        query += (tl.load(source, chunk_masks[chunk], 0.0),)
        key += (tl.load(source + KEY_WIDTH, chunk_masks[chunk], 0.0),)
    value = tl.load(values + row * QKV_WIDTH, column_mask, 0.0)
    b = tl.load(gates + row * gates_stride)
    a = tl.load(gates + row * gates_stride + VALUE_HEADS)
    return query, key, value, b, a, tl.load(slots + row)


@triton.jit
def _dot(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Each column's dot product over all the chunks of features, in float32."""
    products = tl.zeros(left[0].shape, tl.float32)
    for chunk in tl.static_range(len(left)):
        products = tl.fma(left[chunk].to(tl.float32), right[chunk].to(tl.float32), products)
    return tl.sum(products, 1, keep_dims=True)


@triton.jit
def unit_scales(query_square: tl.tensor, key_square: tl.tensor, KEY_DIM: tl.constexpr) -> tl.tuple:
    """What a query and a key are multiplied by, from their squared lengths."""
    return tl.rsqrt((query_square + UNIT_LENGTH_EPS) * KEY_DIM), tl.rsqrt(key_square + UNIT_LENGTH_EPS)


@triton.jit
def load_decay_parameters(log_decay: tl.tensor, decay_bias: tl.tensor, head: tl.tensor) -> tl.tuple:
    """A head's rate of decay, and its bias."""
    return tl.exp(tl.load(log_decay + head).to(tl.float32)), tl.load(decay_bias + head).to(tl.float32)


@triton.jit
def log_decay_and_strength(b: tl.tensor, a: tl.tensor, slot: tl.tensor, decay_parameters: tl.tuple) -> tl.tuple:
    """How much a token forgets, and how much it writes. Padding does neither."""
    rate, bias = decay_parameters
    log_decay = -rate * _softplus(a.to(tl.float32) + bias)
    return tl.where(slot >= 0, log_decay, 0.0), tl.where(slot >= 0, tl.sigmoid(b.to(tl.float32)), 0.0)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 20, x, tl.log(1 + tl.exp(x)))


@triton.jit(do_not_specialize=["gates_stride"])
def gated_norm(
    readouts: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    weight: tl.tensor,  # this and the next two are from `norms.rms_arguments`
    weight_offset: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token and head: `norm(readout) * silu(z)`."""
    threads.start_next_launch(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    mask = column < VALUE_DIM
    offset = (row * tl.num_programs(1) + head) * VALUE_DIM + column
    gains = functions.load_gains(weight, weight_offset, column, mask)
    threads.await_inputs(OVERLAP)
    values = tl.load(readouts + offset, mask, 0.0)
    z = tl.load(gates + row * gates_stride + head * VALUE_DIM + column, mask, 0.0).to(tl.float32)
    values *= functions.inverse_rms(values * values, eps, VALUE_DIM) * gains
    tl.store(out + offset, values * functions.activate(z, "silu"), mask)
