"""The matmul for up to 16 tokens at a time, as in decoding. Its speed is that of reading the weights once.

The weights are the tensor cores' 16-row operand and the tokens their 8-column one, so little is wasted on a single
token. Weights go from global memory straight to registers, and are dequantized there (see `fragments`).

The grid is (tiles of 8 or 16 tokens, sets of `STRIPS` strips). A program's warps split the k-tiles between them.
With `WARPS = 4` and `UNROLL = 2`:

    k-tile     0  1  2  3  4  5  6  7  |  8  9 10 11 12 13 14 15  | ...
    warp       0  1  2  3  0  1  2  3  |  0  1  2  3  0  1  2  3  |
               ---- iteration 0 -----     ---- iteration 1 -----

In each iteration a warp:

1. starts loading the next iteration's weights;
2. dequantizes this iteration's, and multiplies each k-tile by the inputs, unscaled, in four `mma` instructions;
3. multiplies each result by the k-tile's scale, and adds it to a float32 accumulator.

At the end the warps' accumulators meet in shared memory and are summed in order. So the order of an output's sums
depends on `WARPS` alone, and not on the other tokens: this kernel is batch invariant.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import experts, fragments, functions, lora, strips, threads


@triton.jit(do_not_specialize=["num_tokens", "out_stride", "top_k"])
def skinny_matmul(
    x: tl.tensor,
    layers: tl.tuple,  # `(codes, scales, zeros, bias)` for each of the layers whose outputs are concatenated
    layer_widths: tl.tuple,  # the out_features of each
    code_values: tl.tensor,
    residual: tl.tensor,  # None, or added to the output, whose strides it has
    out: tl.tensor,
    num_tokens: tl.tensor,
    out_stride: tl.tensor,
    tile_table: tl.tensor,  # this and the next two are None except for experts: see `experts`
    expert_strides: tl.tuple,
    top_k: tl.tensor,
    adapters: tl.tuple,  # None, or what `lora.expand_output` takes
    RANK: tl.constexpr,  # of the adapters
    IN_FEATURES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROW_MAJOR: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,  # the layers are a gate and an up projection, and the output is `activation(gate) * up`
    OCTETS: tl.constexpr,  # how many sets of eight tokens a program takes
    STRIPS: tl.constexpr,
    WARPS: tl.constexpr,
    UNROLL: tl.constexpr,  # k-tiles for each warp in one iteration
    PREFETCH_INPUTS: tl.constexpr,  # load the inputs an iteration early, like the weights
    AWAIT_TABLE: tl.constexpr,  # the previous kernel may still be writing it
    OVERLAP: tl.constexpr,
) -> None:
    """Compute `out = activation(x @ weight.T + bias) + residual` for one tile of tokens and `STRIPS` strips."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    THREADS: tl.constexpr = 32 * WARPS
    K_TILES: tl.constexpr = IN_FEATURES // 64
    K_STEP: tl.constexpr = WARPS * UNROLL
    TILE_TOKENS: tl.constexpr = 8 * OCTETS
    thread = tl.arange(0, THREADS)
    lane = thread % 32
    warp = thread // 32
    if tile_table is not None:
        threads.await_inputs(OVERLAP and AWAIT_TABLE)  # which weights to load depends on the table
        if experts.is_empty_tile(tile_table, TILE_TOKENS):
            return

    # Find this program's strips, and the token that this thread reads in each octet.
    locations = ()
    for index in tl.static_range(STRIPS):
        locations += (
            strips.of_program(layers, layer_widths, tile_table, expert_strides, TILE_TOKENS, index, STRIPS, GATED),
        )
    input_rows = ()
    for octet in tl.static_range(OCTETS):
        out_row = experts.output_row(tile_table, octet * 8 + lane // 4, num_tokens, TILE_TOKENS)
        x_row = out_row if tile_table is None else out_row // top_k
        input_rows += ((x + x_row.to(tl.int64) * IN_FEATURES, out_row >= 0),)

    # Weights do not depend on the previous kernel, so they are on their way while it ends.
    next_weights = _load_weights(
        locations, warp, lane, IN_FEATURES, BITS, GROUP_SIZE, ROW_MAJOR, HAS_ZEROS, WARPS, UNROLL
    )
    if adapters is not None:
        for index in tl.static_range(STRIPS):
            _layer, width, own_strip, first_column = locations[index]
            layer_start = index % 2 * width if GATED else first_column
            lora.prefetch_strip(adapters, layer_start + own_strip * 16, thread, RANK)
    SHARED_BYTES: tl.constexpr = fragments.TABLE_BYTES if BITS == 4 else STRIPS * OCTETS * THREADS * 16
    shared = threads.static_shared_memory(thread, SHARED_BYTES)
    if BITS == 4:
        fragments.fill_table(shared, code_values, thread, THREADS, DTYPE)
    threads.await_inputs(OVERLAP)
    threads.start_next_launch(OVERLAP)

    if PREFETCH_INPUTS:
        next_inputs = _load_inputs(input_rows, warp, lane, IN_FEATURES, BITS, WARPS, UNROLL)
    zero = tl.zeros([THREADS], tl.float32)
    accumulators = ((zero, zero, zero, zero),) * (STRIPS * OCTETS)
    for k in range(0, K_TILES, K_STEP):
        if PREFETCH_INPUTS:
            inputs = next_inputs
            next_inputs = _load_inputs(input_rows, k + K_STEP + warp, lane, IN_FEATURES, BITS, WARPS, UNROLL)
        else:
            inputs = _load_inputs(input_rows, k + warp, lane, IN_FEATURES, BITS, WARPS, UNROLL)
        weights = next_weights
        next_weights = _load_weights(
            locations, k + K_STEP + warp, lane, IN_FEATURES, BITS, GROUP_SIZE, ROW_MAJOR, HAS_ZEROS, WARPS, UNROLL
        )
        threads.issue_loads()
        for step in tl.static_range(UNROLL):
            updated = ()
            for index in tl.static_range(STRIPS):
                upper_row, lower_row = weights[step * STRIPS + index]
                upper = fragments.dequantize(upper_row, shared + lane * 4, BITS, HAS_ZEROS, DEQUANTIZE_PTX, DTYPE)
                lower = fragments.dequantize(lower_row, shared + lane * 4, BITS, HAS_ZEROS, DEQUANTIZE_PTX, DTYPE)
                for octet in tl.static_range(OCTETS):
                    input_pairs = fragments.pair_inputs(inputs[step * OCTETS + octet], BITS)
                    unscaled = _multiply_k_tile(upper, lower, input_pairs, zero, DTYPE)
                    fragment = ()
                    for i in tl.static_range(4):
                        scale = upper_row[1] if i < 2 else lower_row[1]
                        old = accumulators[index * OCTETS + octet][i]
                        new = tl.fma(unscaled[i], scale, old)
                        if K_TILES % K_STEP:  # the last iteration runs past the end, where registers hold anything
                            new = tl.where(k + warp + step * WARPS < K_TILES, new, old)
                        fragment += (new,)
                    updated += (fragment,)
            accumulators = updated

    tl.debug_barrier()  # the accumulators are about to overwrite the lookup table
    for slot in tl.static_range(STRIPS * OCTETS):
        threads.store_shared(shared + (slot * THREADS + thread) * 16, accumulators[slot])
    tl.debug_barrier()
    _reduce_and_store(
        shared, locations, thread, tile_table, num_tokens, residual, out, out_stride, adapters,
        RANK, HAS_BIAS, ACTIVATION, GATED, OCTETS, WARPS,
    )  # fmt: skip


@triton.jit
def _load_weights(
    locations: tl.tuple,
    first_k_tile: tl.tensor,
    lane: tl.tensor,
    IN_FEATURES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROW_MAJOR: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    WARPS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Load a warp's weights for one iteration, flattened from `[UNROLL, STRIPS]`."""
    weights = ()
    for step in tl.static_range(UNROLL):
        k_tile = first_k_tile + step * WARPS
        for i in tl.static_range(len(locations)):
            weights += (
                fragments.load_weights(locations[i], k_tile, lane, IN_FEATURES, BITS, GROUP_SIZE, ROW_MAJOR, HAS_ZEROS),
            )
    return weights


@triton.jit
def _load_inputs(
    input_rows: tl.tuple,
    first_k_tile: tl.tensor,
    lane: tl.tensor,
    IN_FEATURES: tl.constexpr,
    BITS: tl.constexpr,
    WARPS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Load a warp's inputs for one iteration, flattened from `[UNROLL, OCTETS]`."""
    inputs = ()
    for step in tl.static_range(UNROLL):
        k_tile = first_k_tile + step * WARPS
        for octet in tl.static_range(len(input_rows)):
            start, exists = input_rows[octet]
            inputs += (fragments.load_inputs(start + k_tile * 64, exists & (k_tile < IN_FEATURES // 64), lane, BITS),)
    return inputs


@triton.jit
def _multiply_k_tile(
    upper: tl.tuple, lower: tl.tuple, inputs: tl.tuple, zero: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """Multiply `[16, 64]` weights by `[64, 8]` inputs, 16 columns at a time. Returns the thread's four results."""
    sums = (zero, zero, zero, zero)
    for i in tl.static_range(0, 8, 2):
        weights = (upper[i], lower[i], upper[i + 1], lower[i + 1])
        sums = threads.mma(weights, (inputs[i], inputs[i + 1]), sums, DTYPE)
    return sums


@triton.jit
def _reduce_and_store(
    shared: tl.tensor,  # float32 `[strip, octet, warp, lane, 4]`
    locations: tl.tuple,
    thread: tl.tensor,
    tile_table: tl.tensor,
    num_tokens: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    adapters: tl.tuple,
    RANK: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    OCTETS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Sum the warps' accumulators in order, apply bias, adapters, activation and residual, and store the outputs."""
    PROJECTIONS: tl.constexpr = 2 if GATED else 1
    OUT_STRIPS: tl.constexpr = len(locations) // PROJECTIONS
    ELEMENTS: tl.constexpr = OUT_STRIPS * OCTETS * 128
    for first_element in tl.static_range(0, ELEMENTS, 32 * WARPS):
        element = (first_element + thread) % ELEMENTS
        feature = element % 16
        out_strip = element // 16 % OUT_STRIPS
        token = element // (16 * OUT_STRIPS)
        # The lane, and the register of its four, in which each warp had this output.
        source_lane = feature % 8 * 4 + token % 8 // 2
        byte_offset = source_lane * 16 + (feature // 8 * 2 + token % 2) * 4
        out_row = experts.output_row(tile_table, token, num_tokens, 8 * OCTETS)
        mask = (first_element + thread < ELEMENTS) & (out_row >= 0)
        column = feature
        totals = ()
        for projection in tl.static_range(PROJECTIONS):
            total = tl.zeros(thread.shape, tl.float32)
            for warp in tl.static_range(WARPS):
                slot = (out_strip * PROJECTIONS + projection) * OCTETS + token // 8
                word = threads.load_shared(shared + (slot * WARPS + warp) * 512 + byte_offset)
                total += word.to(tl.float32, bitcast=True)
            # A tuple takes only constant indices, so go through every strip and mask out the others.
            for index in tl.static_range(OUT_STRIPS):
                layer, out_features, strip, first_column = locations[index * PROJECTIONS + projection]
                column = tl.where(out_strip == index, first_column + strip * 16 + feature, column)
                mask &= (out_strip != index) | (strip * 16 + feature < out_features)
                if HAS_BIAS:
                    bias = layer[3]
                    total += tl.load(bias + strip * 16 + feature, mask & (out_strip == index), 0.0).to(tl.float32)
            if adapters is not None:
                gate_width = locations[0][1]  # the up projection's outputs follow the gate's
                total += lora.expand_output(adapters, out_row, column + projection * gate_width, mask, RANK)
            totals += (total,)
        result = functions.activate(totals[0], ACTIVATION)
        if GATED:
            result *= totals[1]
        offset = out_row.to(tl.int64) * out_stride + column
        if residual is not None:
            result += tl.load(residual + offset, mask, 0.0).to(tl.float32)
        tl.store(out + offset, result, mask)
