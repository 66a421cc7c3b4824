"""Hopper's matmul for tens to hundreds of tokens. It dequantizes the next weights while the tensor cores work.

It is built on `wgmma`, by which a warpgroup (four warps) asynchronously multiplies 64 rows in registers by a matrix
in shared memory. The rows are weights, one strip to a warp, and the matrix is a tile of tokens:

    weights   global --load, UNROLL k-tiles early--> registers --dequantize, scale--> registers --+
                                                                                                  +--> wgmma
    inputs    global --arrange_inputs--> global --bulk copy, STAGES - 2 k-tiles early--> shared --+

Threads hold a k-tile's columns out of order (see `fragments`). So a small kernel first puts the inputs in the same
order, and makes each k-tile of a tile of tokens contiguous, so that one bulk copy fetches it.

Shared memory is a ring of `STAGES` k-tiles of inputs. While k-tile `k` is being dequantized, the tensor cores may
still be reading `k - 1`, so the stage that is refilled is that of `k - 2`.

The grid is (tiles of tokens, sets of `WARPS` strips, splits of the k-tiles). Split-K works as in `tiled`.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import fragments, threads, tiled


@triton.jit(do_not_specialize=["num_tokens", "tile_tokens"])
def arrange_inputs(
    x: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    in_features: tl.tensor,
    tile_tokens: tl.tensor,
    BITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy `x` to 32-bit words laid out as `[tile of tokens, k-tile, eight tokens, pair, lane]`.

    A program takes 16 tokens and two k-tiles. The last tile is padded by repeating the last token.
    """
    threads.start_next_launch(OVERLAP)
    thread = tl.arange(0, 128)
    lane = thread % 32
    first_token = tl.program_id(1) * 16 + thread // 64 * 8
    k_tile = tl.program_id(0) * 2 + thread // 32 % 2
    token = tl.minimum(first_token + lane // 4, num_tokens - 1)
    source = x + token.to(tl.int64) * in_features + k_tile * 64
    block = first_token // tile_tokens * (in_features // 64) + k_tile
    target = out + (block * tile_tokens + first_token % tile_tokens) * 32 + lane
    threads.await_inputs(OVERLAP)
    every_lane = lane >= 0
    pairs = fragments.pair_inputs(fragments.load_inputs(source, every_lane, lane, BITS), BITS)
    for i in tl.static_range(8):
        tl.store(target + i * 32, pairs[i])


@triton.jit(do_not_specialize=["num_tokens", "k_tiles_per_split"])
def warpgroup_matmul(
    x: tl.tensor,  # as `arrange_inputs` leaves it
    layers: tl.tuple,  # `(codes, scales, zeros, bias)` for each of the layers whose outputs are concatenated
    layer_widths: tl.tuple,  # the out_features of each
    code_values: tl.tensor,
    residual: tl.tensor,  # None, or added to the output, whose strides it has
    out: tl.tensor,
    num_tokens: tl.tensor,
    out_stride: tl.tensor,
    k_tiles_per_split: tl.tensor,
    in_features: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    UNROLL: tl.constexpr,  # k-tiles in one iteration: an even number that divides every split's k-tiles
    STAGES: tl.constexpr,
    MMA_PTX: tl.constexpr,  # this and the next two are from `ptx.warpgroup_mma`
    WAIT_PTX: tl.constexpr,
    CONSTRAINTS: tl.constexpr,
    OVERLAP: tl.constexpr,
    L2_PREFETCH: tl.constexpr,  # how many k-tiles early the weights are brought into L2, or 0
) -> None:
    """Compute `out = x @ weight.T + bias + residual` for one tile of tokens, `WARPS` strips and one split."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    THREADS: tl.constexpr = 32 * WARPS
    STAGE_ELEMENTS: tl.constexpr = TILE_TOKENS * 64
    STAGE_BYTES: tl.constexpr = STAGE_ELEMENTS * 2
    SHARED_BYTES: tl.constexpr = 65536 if STAGES * STAGE_BYTES < 65536 else STAGES * STAGE_BYTES
    thread = tl.arange(0, THREADS)
    ring, has_memory = threads.dynamic_shared_memory(thread, x, SHARED_BYTES)
    if not has_memory:  # then nothing is written, and the load check fails
        return
    mbarriers = threads.make_mbarriers(thread, STAGES)
    table = thread  # a placeholder: only 4-bit codes have a lookup table
    lane = thread % 32
    warp = thread // 32
    first_token = tl.program_id(0) * TILE_TOKENS
    layer, out_features, first_strip, first_column = fragments.locate_strip(
        layers, layer_widths, tl.program_id(1) * WARPS, WARPS
    )
    codes, scales, _, bias = layer
    location = (layer, out_features, first_strip + warp, first_column)
    first_k_tile = tl.program_id(2) * k_tiles_per_split
    num_k_tiles = tl.minimum(k_tiles_per_split, in_features // 64 - first_k_tile)
    inputs = x + (first_token * in_features + first_k_tile * STAGE_ELEMENTS)

    # Weights do not depend on the previous kernel, so they are on their way while it ends.
    next_weights = ()
    for step in tl.static_range(UNROLL):
        early_k_tile = first_k_tile + step + 0 * lane  # `0 * lane` broadcasts a scalar to the threads
        next_weights += (
            fragments.load_weights(location, early_k_tile, lane, in_features, BITS, GROUP_SIZE, HAS_ZEROS),
        )
    strip = tl.minimum(first_strip + warp, (out_features - 1) // 16).to(tl.int64)
    # A strip's k-tile fills `BITS` cache lines of 128 bytes. Each lane prefetches one line.
    cache_lines = codes + strip * (in_features * 2 * BITS) + (first_k_tile * BITS + lane) * 128
    for line in tl.static_range(0, L2_PREFETCH * BITS, 32):
        threads.prefetch(cache_lines + line * 128, line + lane < num_k_tiles * BITS)
    if BITS == 4:
        table = threads.static_shared_memory(thread, fragments.TABLE_BYTES)
        fragments.fill_table(table, code_values, thread, THREADS, DTYPE)
    threads.await_inputs(OVERLAP)
    threads.start_next_launch(OVERLAP)
    for early in tl.static_range(STAGES - 2):
        should_copy = (thread == 0) & (early < num_k_tiles)
        threads.start_copy(
            ring + early * STAGE_BYTES, inputs + early * STAGE_ELEMENTS, STAGE_BYTES, mbarriers + early * 8, should_copy
        )

    accumulators = (tl.zeros([THREADS], tl.float32),) * (TILE_TOKENS // 2)
    for k in range(0, num_k_tiles, UNROLL):
        weights = next_weights
        next_weights = ()
        if L2_PREFETCH:
            threads.prefetch(
                cache_lines + (k + L2_PREFETCH) * (128 * BITS), (lane < UNROLL * BITS) & (k + L2_PREFETCH < num_k_tiles)
            )
        for step in tl.static_range(UNROLL):
            weight_pairs = _dequantize_k_tile(
                weights[step], table + lane * 4, BITS, GROUP_SIZE, HAS_ZEROS, DEQUANTIZE_PTX, DTYPE
            )
            current = (k + step).to(tl.uint32)
            # The last iteration asks for a k-tile past the end, which loads nothing.
            has_next = k + UNROLL < num_k_tiles
            next_k_tile = tl.where(has_next, first_k_tile + k + step + UNROLL + 0 * lane, in_features // 64)
            next_weights += (
                fragments.load_weights(location, next_k_tile, lane, in_features, BITS, GROUP_SIZE, HAS_ZEROS),
            )

            tl.debug_barrier()  # now no warp is reading the k-tile two before this one, so its stage can be refilled
            refill = current + (STAGES - 2)
            stage = current % STAGES
            threads.start_copy(
                ring + refill % STAGES * STAGE_BYTES,
                inputs + refill * STAGE_ELEMENTS,
                STAGE_BYTES,
                mbarriers + refill % STAGES * 8,
                (thread == 0) & (refill < num_k_tiles),
            )
            threads.await_copy(mbarriers + stage * 8, current // STAGES % 2)
            operands = accumulators + weight_pairs + (ring + stage * STAGE_BYTES,)
            accumulators = tl.inline_asm_elementwise(
                MMA_PTX, CONSTRAINTS + ",r" * 17, operands, (tl.float32,) * len(accumulators), False, 1
            )
    accumulators = tl.inline_asm_elementwise(
        WAIT_PTX, CONSTRAINTS, accumulators, (tl.float32,) * len(accumulators), False, 1
    )

    # Each thread applies per-row scales itself: scaling the matrix would cost another pass through shared memory.
    if GROUP_SIZE == 0:
        upper_scale = tl.load(scales + strip * 16 + lane // 4)
        lower_scale = tl.load(scales + strip * 16 + lane // 4 + 8)
        row_scales = (upper_scale, lower_scale)
    tl.debug_barrier()  # Triton is about to reuse the ring's memory to reorder the results
    results = ()
    for i in tl.static_range(TILE_TOKENS // 2):
        results += (accumulators[i] * row_scales[i // 2 % 2] if GROUP_SIZE == 0 else accumulators[i],)
    total = _as_matrix(results, WARPS, TILE_TOKENS)
    token = first_token + tl.arange(0, TILE_TOKENS)[:, None]
    feature = first_strip * 16 + tl.arange(0, 16 * WARPS)[None, :]  # within its own layer
    if HAS_BIAS:  # in the first split only
        total += tl.load(bias + feature, (feature < out_features) & (tl.program_id(2) == 0), 0.0).to(tl.float32)
    row_offset = (tl.program_id(2) * num_tokens + token).to(tl.int64) * out_stride
    offset = row_offset + (first_column + feature)
    tiled.add_and_store(total, residual, out, offset, (token < num_tokens) & (feature < out_features))


@triton.jit
def _dequantize_k_tile(
    rows: tl.tuple,  # as `fragments.load_weights` gives them
    lane_table: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """A thread's 16 pairs of weights, times any group scales, with its two rows interleaved as `wgmma` takes them."""
    upper = fragments.dequantize(rows[0], lane_table, BITS, HAS_ZEROS, DEQUANTIZE_PTX, DTYPE)
    lower = fragments.dequantize(rows[1], lane_table, BITS, HAS_ZEROS, DEQUANTIZE_PTX, DTYPE)
    pairs = ()
    for i in tl.static_range(16):
        pair = upper[i // 2] if i % 2 == 0 else lower[i // 2]
        if GROUP_SIZE:
            scale = rows[i % 2][1]
            pair = threads.scale_pair(pair, scale, DTYPE)
        pairs += (pair,)
    return pairs


@triton.jit
def _as_matrix(registers: tl.tuple, WARPS: tl.constexpr, TILE_TOKENS: tl.constexpr) -> tl.tensor:
    """Turn each thread's accumulators into an ordinary `[tokens, out_features]` Triton tensor."""
    for _ in tl.static_range(7):  # each round halves the tuple, which has at most 2**7 registers
        if len(registers) > 1:
            joined = ()
            for i in tl.static_range(len(registers) // 2):
                joined += (tl.join(registers[i], registers[i + len(registers) // 2]),)
            registers = joined
    # The axes: warp, lane // 4 (weight row), lane % 4 (pair of tokens), eight tokens, upper or lower, token in pair.
    by_thread = registers[0].reshape(WARPS, 8, 4, TILE_TOKENS // 8, 2, 2)
    return by_thread.permute(3, 2, 5, 0, 4, 1).reshape(TILE_TOKENS, 16 * WARPS)
