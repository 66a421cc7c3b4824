"""The gated delta rule for long steps, a chunk of tokens at a time on the tensor cores. `recurrent` has the layouts.

With unit keys, a token decays the state S, and then adds `outer(k, u)`, where `u = strength * (v - k @ S)`. Let S be
the state before a chunk, d[i] the decay from there to token i, and D[i, j] that from token j to token i. Unrolled:

    (I + A) @ U = strength * (V - d * K @ S)      A = strength * D * (K @ K.T), below the diagonal
    readouts    = d * Q @ S + scores @ U          scores = D * (Q @ K.T), on and below the diagonal
    next S      = d[-1] * S + K.T @ (D[-1] * U)

`prepare_chunks` works out all that does not depend on S, for every chunk at once. `scan_chunks` then goes through a
sequence's chunks in order. No decay is ever divided by another, so none exceeds 1. Queries and keys are multiplied as
they come, which rounds nothing, and their lengths go into the factors. The other products are in TF32.

    solutions, scores   [tokens, value_heads, CHUNK_TOKENS]    a token's rows of `inverse(I + A) * strength` and scores
    factors             [value_heads, 4, tokens]               for its rows of K @ S, Q @ S and U, and its chunk's d[-1]
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import ragged, recurrent, threads

# As good as forgetting everything. Without a limit, one token's log decay could swamp the later ones in their sum.
MIN_LOG_DECAY = tl.constexpr(-40.0)


@triton.jit(
    do_not_specialize=["gates_stride", "num_sequences", "num_rows"], do_not_specialize_on_alignment=["slots", "starts"]
)
def prepare_chunks(
    gates: tl.tensor,
    gates_stride: tl.tensor,
    log_decay: tl.tensor,
    decay_bias: tl.tensor,
    slots: tl.tensor,
    qkv: tl.tensor,
    starts: tl.tensor,
    num_sequences: tl.tensor,
    num_rows: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MIN_TOKENS: tl.constexpr,  # shorter sequences are left to `recurrent.delta_rule`
    CHUNK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Solve one chunk's system. The grid is (chunks as `ragged` numbers them, value heads)."""
    threads.start_next_launch(OVERLAP)
    head = tl.program_id(1)
    sequence, chunk = ragged.find_sequence(starts, num_sequences, tl.program_id(0), CHUNK_TOKENS)
    first_row, num_tokens = ragged.span(starts, sequence)
    threads.await_inputs(OVERLAP)
    if (num_tokens < MIN_TOKENS) | (chunk * CHUNK_TOKENS >= num_tokens):
        return

    index = tl.arange(0, CHUNK_TOKENS)
    exists = chunk * CHUNK_TOKENS + index < num_tokens
    row = first_row + chunk * CHUNK_TOKENS + index
    query, key = _load_heads(qkv, row, exists, head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, BLOCK_DIM)
    query_scale, key_scale = recurrent.unit_scales(_squared_length(query), _squared_length(key), KEY_DIM)
    b_pointer = gates + row * gates_stride + VALUE_HEADS * VALUE_DIM + head
    token_log_decay, strength = recurrent.log_decay_and_strength(
        tl.load(b_pointer, exists, 0.0),
        tl.load(b_pointer + VALUE_HEADS, exists, 0.0),
        tl.load(slots + row, exists, -1),
        recurrent.load_decay_parameters(log_decay, decay_bias, head),
    )
    token_log_decay = tl.maximum(token_log_decay, MIN_LOG_DECAY, propagate_nan=tl.PropagateNan.ALL)
    log_decays = tl.cumsum(token_log_decay, 0)
    chunk_log_decay = tl.sum(tl.where(index == CHUNK_TOKENS - 1, log_decays, 0.0))
    head_factors = factors + (head * 4).to(tl.int64) * num_rows + row
    tl.store(head_factors, tl.exp(log_decays) * key_scale, exists)
    tl.store(head_factors + num_rows, tl.exp(log_decays) * query_scale, exists)
    tl.store(head_factors + 2 * num_rows, tl.exp(chunk_log_decay - log_decays) * key_scale, exists)
    tl.store(head_factors + 3 * num_rows, tl.exp(chunk_log_decay), exists)

    is_causal = index[:, None] >= index[None, :]
    decays = tl.exp(tl.where(is_causal, log_decays[:, None] - log_decays[None, :], float("-inf"))) * key_scale[None, :]
    offset = (row[:, None] * VALUE_HEADS + head) * CHUNK_TOKENS + index[None, :]
    chunk_scores = tl.dot(query, tl.trans(key)) * decays * query_scale[:, None]
    tl.store(scores + offset, _round_to_tf32(chunk_scores), exists[:, None])
    system = tl.dot(key, tl.trans(key)) * decays * (strength * key_scale)[:, None]
    tl.store(solutions + offset, _round_to_tf32(_invert(system) * strength[None, :]), exists[:, None])


@triton.jit
def _invert(system: tl.tensor) -> tl.tensor:
    """The inverse of I + A, where A is what `system` has below its diagonal.

    It inverts blocks along the diagonal, and doubles their size, with

        inverse([[P, 0], [C, R]]) = [[inverse(P), 0], [-inverse(R) @ C @ inverse(P), inverse(R)]]

    Every number on the way is part of the result, and so at most 1. The powers of A in a series would be huge where
    keys repeat, and their sum would cancel to noise.
    """
    SIZE: tl.constexpr = system.shape[0]
    row = tl.arange(0, SIZE)[:, None]
    column = tl.arange(0, SIZE)[None, :]
    system = tl.where(row > column, _round_to_tf32(system), 0.0)
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -system, 0.0))
    size = 2
    while size < SIZE:
        corners = tl.where(((row ^ column) >= size) & ((row ^ column) < 2 * size), system, 0.0)
        inverse = _round_to_tf32(inverse - tl.dot(_round_to_tf32(tl.dot(inverse, corners)), inverse))
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["num_sequences", "num_rows"], do_not_specialize_on_alignment=["starts"])
def scan_chunks(
    state: tl.tensor,
    readouts: tl.tensor,
    qkv: tl.tensor,  # from here on, the arguments are those of `prepare_chunks`
    starts: tl.tensor,
    num_sequences: tl.tensor,
    num_rows: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MIN_TOKENS: tl.constexpr,
    CHUNK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Carry a block of columns through the chunks. The grid is (blocks, value heads, shares of the sequences)."""
    threads.start_next_launch(OVERLAP)
    VALUE_START: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    VALUE_WIDTH: tl.constexpr = VALUE_HEADS * VALUE_DIM
    head = tl.program_id(1)
    column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    feature = tl.arange(0, BLOCK_DIM)[:, None]
    index = tl.arange(0, CHUNK_TOKENS)
    state_mask = (feature < KEY_DIM) & (column < VALUE_DIM)
    value_offset = head * VALUE_DIM + column
    factors += (head * 4).to(tl.int64) * num_rows
    threads.await_inputs(OVERLAP)
    for sequence in range(tl.program_id(2), num_sequences, tl.num_programs(2)):
        first_row, num_tokens = ragged.span(starts, sequence)
        if num_tokens >= MIN_TOKENS:
            head_state = state + (tl.cast(sequence, tl.int64) * VALUE_HEADS + head) * (KEY_DIM * VALUE_DIM)
            memory = tl.load(head_state + feature * VALUE_DIM + column, state_mask, 0.0)
            for first_token in range(0, num_tokens, CHUNK_TOKENS):
                exists = first_token + index < num_tokens
                row = first_row + first_token + index
                mask = exists[:, None] & (column < VALUE_DIM)
                query, key = _load_heads(qkv, row, exists, head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, BLOCK_DIM)
                value = tl.load(
                    qkv + row[:, None] * (VALUE_START + VALUE_WIDTH) + VALUE_START + value_offset, mask, 0.0
                )
                offset = (row[:, None] * VALUE_HEADS + head) * CHUNK_TOKENS + index[None, :]
                solution = tl.load(solutions + offset, exists[:, None], 0.0)
                chunk_scores = tl.load(scores + offset, exists[:, None], 0.0)
                key_factor = tl.load(factors + row, exists, 0.0)[:, None]
                query_factor = tl.load(factors + num_rows + row, exists, 0.0)[:, None]
                update_factor = tl.load(factors + 2 * num_rows + row, exists, 0.0)[:, None]
                chunk_decay = tl.load(factors + 3 * num_rows + first_row + first_token)

                rounded = _round_to_tf32(memory)
                errors = value.to(tl.float32) - tl.dot(key.to(tl.float32), rounded) * key_factor
                updates = tl.dot(solution, _round_to_tf32(errors))
                readout = tl.dot(query.to(tl.float32), rounded) * query_factor
                readout = tl.dot(chunk_scores, _round_to_tf32(updates), readout)
                tl.store(readouts + row[:, None] * VALUE_WIDTH + value_offset, readout, mask)
                decayed_updates = _round_to_tf32(updates * update_factor)
                memory = tl.dot(tl.trans(key).to(tl.float32), decayed_updates, memory * chunk_decay)
            tl.store(head_state + feature * VALUE_DIM + column, memory, state_mask)


@triton.jit
def _load_heads(
    qkv: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    value_head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tuple:
    """A chunk's queries and keys."""
    QKV_WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    feature = tl.arange(0, BLOCK_DIM)[None, :]
    queries = qkv + row[:, None] * QKV_WIDTH + value_head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + feature
    mask = exists[:, None] & (feature < KEY_DIM)
    return tl.load(queries, mask, 0.0), tl.load(queries + KEY_HEADS * KEY_DIM, mask, 0.0)


@triton.jit
def _squared_length(heads: tl.tensor) -> tl.tensor:
    heads = heads.to(tl.float32)
    return tl.sum(heads * heads, 1)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to the nearest, where the tensor cores would round towards zero. It keeps NaN."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & ~0x1FFF).to(tl.float32, bitcast=True)
    return tl.fma(x, 0.0, rounded)
