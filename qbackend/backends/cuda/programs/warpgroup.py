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

For batch invariance, it can instead give the very bits of `skinny`. There, each warp sums a chain of scaled k-tiles,
and the chains are then added in order. Here one program walks the `CHAINS` chains, one after another:

    k-tile    0  4  8 | 1  5  9 | 2  6 | 3  7        10 k-tiles in 4 chains

`wgmma` rounds as `mma` does. It gives each k-tile's unscaled product, which the threads scale and add to the chain's
sum while the other warpgroup has the tensor cores. With splits, each is one chain, and one more may hold the bias.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import fragments, strips, threads, tiled


@triton.jit(do_not_specialize=["num_tokens", "tile_tokens"])
def arrange_inputs(
    x: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    in_features: tl.tensor,
    tile_tokens: tl.tensor,
    BITS: tl.constexpr,
    CHAINS: tl.constexpr,  # 0 to leave the k-tiles in order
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
    num_k_tiles = in_features // 64
    place = _chain_start(k_tile % CHAINS, num_k_tiles, CHAINS) + k_tile // CHAINS if CHAINS else k_tile
    block = (first_token // tile_tokens * num_k_tiles + place).to(tl.int64)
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
    ROW_MAJOR: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    UNROLL: tl.constexpr,  # k-tiles in one iteration: an even number that, without chains, divides each split's
    STAGES: tl.constexpr,
    MMA_PTX: tl.constexpr,  # this and the next two are from `ptx.warpgroup_mma`
    WAIT_PTX: tl.constexpr,
    CONSTRAINTS: tl.constexpr,
    OVERLAP: tl.constexpr,
    L2_PREFETCH: tl.constexpr,  # how many k-tiles early the weights are brought into L2, or 0
    CHAINS: tl.constexpr,  # the warps of the skinny matmul whose bits it gives, or 0
) -> None:
    """Compute `out = x @ weight.T + bias + residual` for one tile of tokens, `WARPS` strips and one split."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    THREADS: tl.constexpr = 32 * WARPS
    STAGE_ELEMENTS: tl.constexpr = TILE_TOKENS * 64
    STAGE_BYTES: tl.constexpr = STAGE_ELEMENTS * 2
    SHARED_BYTES: tl.constexpr = 65536 if STAGES * STAGE_BYTES < 65536 else STAGES * STAGE_BYTES
    SCALES_WEIGHTS: tl.constexpr = GROUP_SIZE != 0 and not CHAINS
    SCALES_SUMS: tl.constexpr = GROUP_SIZE == 0 and not CHAINS
    thread = tl.arange(0, THREADS)
    ring, has_memory = threads.dynamic_shared_memory(thread, x, SHARED_BYTES)
    if not has_memory:  # then nothing is written, and the load check fails
        return
    mbarriers = threads.make_mbarriers(thread, STAGES)
    table = thread  # a placeholder: only 4-bit codes have a lookup table
    lane = thread % 32
    warp = thread // 32
    first_token = tl.program_id(0) * TILE_TOKENS
    layer, out_features, first_strip, first_column = strips.locate(
        layers, layer_widths, tl.program_id(1) * WARPS, WARPS
    )
    codes, scales, _zeros, bias = layer
    location = (layer, out_features, first_strip + warp, first_column)
    split = tl.program_id(2)
    all_k_tiles = in_features // 64
    if CHAINS:
        first_k_tile = split
        first_place = _chain_start(split, all_k_tiles, CHAINS)
        end_chain = tl.where(tl.num_programs(2) == 1, CHAINS, tl.minimum(split + 1, CHAINS))
        num_k_tiles = _chain_start(end_chain, all_k_tiles, CHAINS) - first_place
    else:
        first_k_tile = split * k_tiles_per_split
        first_place = first_k_tile
        num_k_tiles = tl.minimum(k_tiles_per_split, all_k_tiles - first_k_tile)
    inputs = x + (first_token.to(tl.int64) * in_features + first_place * STAGE_ELEMENTS)

    # Weights do not depend on the previous kernel, so they are on their way while it ends.
    next_weights = ()
    k_tile = first_k_tile
    ahead = first_k_tile  # the next k-tile to load
    for _ in tl.static_range(UNROLL):
        early_k_tile = ahead + 0 * lane  # `0 * lane` broadcasts a scalar to the threads
        next_weights += (
            fragments.load_weights(location, early_k_tile, lane, in_features, BITS, GROUP_SIZE, ROW_MAJOR, HAS_ZEROS),
        )
        ahead = _next_k_tile(ahead, all_k_tiles, CHAINS)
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
    chain_sums = accumulators
    totals = accumulators
    for k in range(0, num_k_tiles, UNROLL):
        weights = next_weights
        next_weights = ()
        if L2_PREFETCH:
            threads.prefetch(
                cache_lines + (k + L2_PREFETCH) * (128 * BITS), (lane < UNROLL * BITS) & (k + L2_PREFETCH < num_k_tiles)
            )
        for step in tl.static_range(UNROLL):
            weight_pairs = _dequantize_k_tile(
                weights[step], table + lane * 4, BITS, SCALES_WEIGHTS, HAS_ZEROS, DEQUANTIZE_PTX, DTYPE
            )
            current = (k + step).to(tl.uint32)
            # The last iteration asks for a k-tile past the end, which loads nothing.
            has_next = k + UNROLL < num_k_tiles
            next_k_tile = tl.where(has_next, ahead + 0 * lane, all_k_tiles)
            ahead = _next_k_tile(ahead, all_k_tiles, CHAINS)
            next_weights += (
                fragments.load_weights(
                    location, next_k_tile, lane, in_features, BITS, GROUP_SIZE, ROW_MAJOR, HAS_ZEROS
                ),
            )

            if not CHAINS:
                _refill(ring, mbarriers, inputs, current, num_k_tiles, thread, STAGES, STAGE_ELEMENTS)
                accumulators = _start_mma(
                    accumulators, weight_pairs, ring, mbarriers, current, STAGES, STAGE_BYTES, MMA_PTX, CONSTRAINTS
                )
            elif k + step < num_k_tiles:
                products = _start_mma(
                    accumulators, weight_pairs, ring, mbarriers, current, STAGES, STAGE_BYTES, MMA_PTX, CONSTRAINTS
                )
                # Meeting here, while the tensor cores work, lets the warpgroups take turns with them.
                _refill(ring, mbarriers, inputs, current, num_k_tiles, thread, STAGES, STAGE_ELEMENTS)
                accumulators = _await_mma(products, WAIT_PTX, CONSTRAINTS)
                chain_sums = _add_scaled(chain_sums, accumulators, weights[step])
                if k_tile + CHAINS >= all_k_tiles:
                    totals = _add(totals, chain_sums)
                    chain_sums = (tl.zeros([THREADS], tl.float32),) * (TILE_TOKENS // 2)
                k_tile = _next_k_tile(k_tile, all_k_tiles, CHAINS)
    accumulators = totals if CHAINS else _await_mma(accumulators, WAIT_PTX, CONSTRAINTS)

    # Each thread applies per-row scales itself: scaling the matrix would cost another pass through shared memory.
    if SCALES_SUMS:
        upper_scale = tl.load(scales + strip * 16 + lane // 4)
        lower_scale = tl.load(scales + strip * 16 + lane // 4 + 8)
        row_scales = (upper_scale, lower_scale)
    tl.debug_barrier()  # Triton is about to reuse the ring's memory to reorder the results
    results = ()
    for i in tl.static_range(TILE_TOKENS // 2):
        results += (accumulators[i] * row_scales[i // 2 % 2] if SCALES_SUMS else accumulators[i],)
    total = _as_matrix(results, WARPS, TILE_TOKENS)
    token = first_token + tl.arange(0, TILE_TOKENS)[:, None]
    feature = first_strip * 16 + tl.arange(0, 16 * WARPS)[None, :]  # within its own layer
    if HAS_BIAS:  # in the last split only
        is_last = split == tl.num_programs(2) - 1
        total += tl.load(bias + feature, (feature < out_features) & is_last, 0.0).to(tl.float32)
    row_offset = (split * num_tokens + token).to(tl.int64) * out_stride
    offset = row_offset + (first_column + feature)
    tiled.add_and_store(total, residual, out, offset, (token < num_tokens) & (feature < out_features))


@triton.jit
def _chain_start(chain: tl.tensor, num_k_tiles: tl.tensor, CHAINS: tl.constexpr) -> tl.tensor:
    """How many k-tiles the chains before this one have."""
    return chain * (num_k_tiles // CHAINS) + tl.minimum(chain, num_k_tiles % CHAINS)


@triton.jit
def _next_k_tile(k_tile: tl.tensor, num_k_tiles: tl.tensor, CHAINS: tl.constexpr) -> tl.tensor:
    """The k-tile after this one: in its chain, or else at the start of the next chain."""
    following = k_tile + 1
    if CHAINS:
        following = tl.where(k_tile + CHAINS < num_k_tiles, k_tile + CHAINS, k_tile % CHAINS + 1)
    return following


@triton.jit
def _refill(
    ring: tl.tensor,
    mbarriers: tl.tensor,
    inputs: tl.tensor,
    current: tl.tensor,
    num_k_tiles: tl.tensor,
    thread: tl.tensor,
    STAGES: tl.constexpr,
    STAGE_ELEMENTS: tl.constexpr,
) -> None:
    """Wait until no warp is reading the k-tile two before the current one, and start a copy into its stage."""
    STAGE_BYTES: tl.constexpr = STAGE_ELEMENTS * 2
    tl.debug_barrier()
    refill = current + (STAGES - 2)
    threads.start_copy(
        ring + refill % STAGES * STAGE_BYTES,
        inputs + refill * STAGE_ELEMENTS,
        STAGE_BYTES,
        mbarriers + refill % STAGES * 8,
        (thread == 0) & (refill < num_k_tiles),
    )


@triton.jit
def _start_mma(
    accumulators: tl.tuple,
    weight_pairs: tl.tuple,
    ring: tl.tensor,
    mbarriers: tl.tensor,
    current: tl.tensor,
    STAGES: tl.constexpr,
    STAGE_BYTES: tl.constexpr,
    MMA_PTX: tl.constexpr,
    CONSTRAINTS: tl.constexpr,
) -> tl.tuple:
    """Wait for the current k-tile's inputs to arrive, and start multiplying them."""
    stage = current % STAGES
    threads.await_copy(mbarriers + stage * 8, current // STAGES % 2)
    operands = accumulators + weight_pairs + (ring + stage * STAGE_BYTES,)
    return tl.inline_asm_elementwise(
        MMA_PTX, CONSTRAINTS + ",r" * 17, operands, (tl.float32,) * len(accumulators), False, 1
    )


@triton.jit
def _await_mma(accumulators: tl.tuple, WAIT_PTX: tl.constexpr, CONSTRAINTS: tl.constexpr) -> tl.tuple:
    return tl.inline_asm_elementwise(WAIT_PTX, CONSTRAINTS, accumulators, (tl.float32,) * len(accumulators), False, 1)


@triton.jit
def _add_scaled(sums: tl.tuple, products: tl.tuple, rows: tl.tuple) -> tl.tuple:
    """Add a k-tile's products, each times the scale of its weight row. `rows` is from `fragments.load_weights`."""
    updated = ()
    for i in tl.static_range(len(sums)):
        updated += (tl.fma(products[i], rows[i // 2 % 2][1], sums[i]),)
    return updated


@triton.jit
def _add(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """Add registers in a block that is not pure. Else the compiler would add for every k-tile, and select after."""
    sums = ()
    for i in tl.static_range(len(left)):
        operands = [left[i], right[i]]
        sums += (tl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", operands, tl.float32, False, 1),)
    return sums


@triton.jit
def _dequantize_k_tile(
    rows: tl.tuple,  # as `fragments.load_weights` gives them
    lane_table: tl.tensor,
    BITS: tl.constexpr,
    APPLY_SCALES: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """A thread's 16 pairs of weights, perhaps scaled, with its two rows interleaved as `wgmma` takes them."""
    upper = fragments.dequantize(rows[0], lane_table, BITS, HAS_ZEROS, DEQUANTIZE_PTX, DTYPE)
    lower = fragments.dequantize(rows[1], lane_table, BITS, HAS_ZEROS, DEQUANTIZE_PTX, DTYPE)
    pairs = ()
    for i in tl.static_range(16):
        pair = upper[i // 2] if i % 2 == 0 else lower[i // 2]
        if APPLY_SCALES:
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
