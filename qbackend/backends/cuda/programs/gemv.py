"""The matmul for a few tokens in plain Triton, with no PTX and no tensor cores. It reads the weights once.

It serves the GPUs and the encodings that `skinny` does not. Like that, it is written from one thread's point of view
(see `threads`), because Triton would otherwise pass every weight through shared memory on its way to a lookup table.

The grid is (tiles of `TOKENS` tokens, sets of `STRIPS` strips). 32 threads take one k-tile of each strip:

    thread % 32 // 2    its row
    thread % 2          its two runs of 16 columns: runs 0 and 2, or 1 and 3, which share 16 bytes of 4-bit codes
    thread // 32        its k-tile, of the `THREADS // 32` that a program takes in one iteration

In each iteration a thread starts loading the next one's weights, dequantizes this one's to float32, and adds their
products to one sum for each strip and token. The sums of a row's threads meet at the end. So the order of an output's
sums depends on `THREADS` alone, and not on the other tokens: this kernel is batch invariant.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import blocks, experts, functions, strips, threads, tiled


@triton.jit(do_not_specialize=["num_tokens", "out_stride", "top_k"])
def gemv_matmul(
    x: tl.tensor,
    layers: tl.tuple,  # as `strips` describes them
    layer_widths: tl.tuple,  # the out_features of each
    code_values: tl.tensor,
    residual: tl.tensor,  # None, or added to the output, whose strides it has
    out: tl.tensor,
    num_tokens: tl.tensor,
    out_stride: tl.tensor,
    tile_table: tl.tensor,  # this and the next two are None except for experts: see `experts`
    expert_strides: tl.tuple,
    top_k: tl.tensor,
    IN_FEATURES: tl.constexpr,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,  # "int", "uint", "e4m3", "table", or "dense" for row-major floats of any dtype
    GROUP_SIZE: tl.constexpr,  # this and the next three are as in `blocks`
    HAS_SHIFTS: tl.constexpr,
    SUPER_SIZE: tl.constexpr,
    SUPER_BLOCKS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,  # the layers are a gate and an up projection, and the output is `activation(gate) * up`
    TOKENS: tl.constexpr,
    STRIPS: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute `out = activation(x @ weight.T + bias) + residual` for one tile of tokens and `STRIPS` strips."""
    K_TILES: tl.constexpr = IN_FEATURES // 64
    K_STEP: tl.constexpr = THREADS // 32
    thread = tl.arange(0, THREADS)
    if tile_table is not None:
        threads.await_inputs(OVERLAP)  # which weights to load depends on the table
        if experts.is_empty_tile(tile_table, TOKENS):
            return
    locations = ()
    for index in tl.static_range(STRIPS):
        locations += (
            strips.of_program(layers, layer_widths, tile_table, expert_strides, TOKENS, index, STRIPS, GATED),
        )
    out_rows = ()
    input_rows = ()
    for token in tl.static_range(TOKENS):
        out_row = experts.output_row(tile_table, tl.full([], token, tl.int32), num_tokens, TOKENS)
        x_row = tl.maximum(out_row, 0)  # a token that does not exist reads one that does, and is not stored
        if tile_table is not None:
            x_row = x_row // top_k
        out_rows += (out_row,)
        input_rows += (x + x_row.to(tl.int64) * IN_FEATURES,)

    # Weights do not depend on the previous kernel, so they are on their way while it ends.
    k_tile = tl.minimum(thread // 32, K_TILES - 1)
    next_weights = _load_weights(
        locations, k_tile, thread, IN_FEATURES, BITS, VALUES, GROUP_SIZE, HAS_SHIFTS, SUPER_SIZE, SUPER_BLOCKS
    )
    threads.await_inputs(OVERLAP)
    threads.start_next_launch(OVERLAP)

    sums = (tl.zeros([THREADS], tl.float32),) * (STRIPS * TOKENS)
    for k in range(0, K_TILES, K_STEP):
        weights = next_weights
        first_column = k_tile * 64 + thread % 2 * 16
        k_tile = tl.minimum(k + K_STEP + thread // 32, K_TILES - 1)
        next_weights = _load_weights(
            locations, k_tile, thread, IN_FEATURES, BITS, VALUES, GROUP_SIZE, HAS_SHIFTS, SUPER_SIZE, SUPER_BLOCKS
        )
        updated = sums
        for run in tl.static_range(2):
            inputs = ()
            for token in tl.static_range(TOKENS):
                words = _load_run(input_rows[token], first_column + 32 * run)
                inputs += (_floats(words, x),)
            values = ()
            for index in tl.static_range(STRIPS):
                if VALUES == "dense":
                    values += (_floats(weights[2 * index + run], layers[0][0]),)
                else:
                    values += (
                        _dequantize(weights[2 * index + run], code_values, run, BITS, VALUES, HAS_SHIFTS, SUPER_BLOCKS),
                    )
            updated = _add_products(updated, values, inputs)
        if K_TILES % K_STEP:  # threads past the end have read the last k-tile again
            updated = _select(k + thread // 32 < K_TILES, updated, sums)
        sums = updated
    _reduce_and_store(sums, locations, out_rows, residual, out, out_stride, HAS_BIAS, ACTIVATION, GATED)


@triton.jit
def _load_16_bytes(base: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Load four words in each thread. The offset is in the elements of `base`."""
    PER_WORD: tl.constexpr = 32 // base.dtype.element_ty.primitive_bitwidth
    first_word = tl.multiple_of(offset // PER_WORD, 4)
    words = tl.load(base.to(tl.pointer_type(tl.int32)) + (first_word[:, None] + tl.arange(0, 4)[None, :]))
    evens, odds = tl.split(tl.reshape(words, [offset.shape[0], 2, 2]))
    first, third = tl.split(evens)
    second, fourth = tl.split(odds)
    return first, second, third, fourth


@triton.jit
def _load_run(base: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Load 16 elements in each thread, as words."""
    words = ()
    for start in tl.static_range(0, 16, 128 // base.dtype.element_ty.primitive_bitwidth):
        words += _load_16_bytes(base, offset + start)
    return words


@triton.jit
def _floats(words: tl.tuple, source: tl.tensor) -> tl.tuple:
    """The floats that words from this pointer hold, in float32."""
    floats = ()
    for i in tl.static_range(len(words)):
        if source.dtype.element_ty == tl.float32:
            floats += (words[i].to(tl.float32, bitcast=True),)
        elif source.dtype.element_ty == tl.bfloat16:  # by its bits, since not every GPU converts it
            floats += ((words[i] << 16).to(tl.float32, bitcast=True), (words[i] & -65536).to(tl.float32, bitcast=True))
        else:
            floats += threads.split_pair(words[i], tl.float16)
    return floats


@triton.jit
def _load_weights(
    locations: tl.tuple,
    k_tile: tl.tensor,
    thread: tl.tensor,
    IN_FEATURES: tl.constexpr,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_SHIFTS: tl.constexpr,
    SUPER_SIZE: tl.constexpr,
    SUPER_BLOCKS: tl.constexpr,
) -> tl.tuple:
    """For each run of each strip: the words of a dense weight, or else four of codes, the high bits and the block.

    A strip past the end reads the last one again.
    """
    ROW_BYTES: tl.constexpr = 64 if BITS == 8 else 32
    row = thread % 32 // 2
    weights = ()
    for index in tl.static_range(len(locations)):
        layer, out_features, strip, _first_column = locations[index]
        strip = tl.minimum(strip, (out_features - 1) // 16)
        features = strip * 16 + row
        for half in tl.static_range(2):
            run = thread % 2 + 2 * half
            column = k_tile * 64 + run * 16
            if VALUES == "dense":
                strip_start = layer[0] + strip.to(tl.int64) * (16 * IN_FEATURES)
                weights += (
                    _load_run(strip_start, tl.minimum(row, out_features - 1 - strip * 16) * IN_FEATURES + column),
                )
            else:
                strip_start = layer[0] + strip.to(tl.int64) * (IN_FEATURES // 4 * ROW_BYTES)
                words = _load_run(
                    strip_start, (k_tile * 16 + row) * ROW_BYTES + (run if BITS == 8 else thread % 2) * 16
                )
                high_bits = words[0]
                if BITS % 4:
                    high_bits = blocks.load_high_bits(layer, features, k_tile, run, IN_FEATURES, BITS)
                block = blocks.load(
                    layer, features, k_tile, column, out_features, IN_FEATURES,
                    GROUP_SIZE, False, HAS_SHIFTS, SUPER_SIZE, SUPER_BLOCKS,
                )  # fmt: skip
                weights += (words + (high_bits,) + block,)  # noqa: RUF005 (Triton cannot unpack)
    return weights


@triton.jit
def _dequantize(
    loaded: tl.tuple,  # one run's, from `_load_weights`
    code_values: tl.tensor,
    NIBBLE: tl.constexpr,  # which half of each byte the run has, unless codes have 8 bits
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    HAS_SHIFTS: tl.constexpr,
    SUPER_BLOCKS: tl.constexpr,
) -> tl.tuple:
    """A run's 16 weights, in float32."""
    words = (loaded[0], loaded[1], loaded[2], loaded[3])
    high_bits = loaded[4]
    block = (loaded[5], loaded[6], loaded[7], loaded[8])
    scale, shift = blocks.decode(block, code_values, BITS, SUPER_BLOCKS)
    if VALUES == "table":
        values = _look_up(words, code_values, NIBBLE)
    elif VALUES == "e4m3":
        values = _from_e4m3(words)
    else:
        zero = tl.full(scale.shape, 1 << (BITS - 1) if VALUES == "int" else 0, tl.float32)
        if HAS_SHIFTS and VALUES == "int":
            zero += shift
        values = _from_integers(words, high_bits.to(tl.int32), zero, 0 if BITS == 8 else 4 * NIBBLE, BITS)
    weights = ()
    for i in tl.static_range(16):
        weights += (tl.fma(values[i], scale, shift) if VALUES == "uint" else values[i] * scale,)
    return weights


@triton.jit
def _look_up(words: tl.tuple, code_values: tl.tensor, NIBBLE: tl.constexpr) -> tl.tuple:
    """The table's 64 bytes stay in one line of the cache, from which a warp reads them all at once."""
    values = ()
    for i in tl.static_range(16):
        values += (tl.load(code_values + (words[i // 4] >> (i % 4 * 8 + 4 * NIBBLE) & 15)),)
    return values


@triton.jit
def _from_e4m3(words: tl.tuple) -> tl.tuple:
    """Line each code's fields up with float32's, and multiply by the difference in exponent bias."""
    values = ()
    for i in tl.static_range(16):
        fields = words[i // 4] << (24 - i % 4 * 8) >> 4 & ~0x780FFFFF
        values += (fields.to(tl.float32, bitcast=True) * 2.0**120,)
    return values


@triton.jit
def _from_integers(
    words: tl.tuple, high_bits: tl.tensor, zero: tl.tensor, FIRST_BIT: tl.constexpr, BITS: tl.constexpr
) -> tl.tuple:
    """`code - zero`, for codes that begin at `FIRST_BIT` of each byte.

    Converting an integer is slow. So each code stays where it lies in its half of the word, and becomes the mantissa
    of a float whose exponent makes its lowest bit worth 1.
    """
    LOW_BITS: tl.constexpr = 8 if BITS == 8 else 4
    HIGH_BITS: tl.constexpr = BITS - LOW_BITS
    values = ()
    for pair in tl.static_range(8):
        half_word = words[pair // 2] >> (pair % 2 * 16)
        for byte in tl.static_range(2):
            code = half_word & ((1 << LOW_BITS) - 1 << 8 * byte + FIRST_BIT)
            if HIGH_BITS:
                code |= (high_bits >> (2 * pair + byte) * HIGH_BITS & (1 << HIGH_BITS) - 1) << 8 * byte + FIRST_BIT + 4
            number = (code | (150 - 8 * byte - FIRST_BIT) << 23).to(tl.float32, bitcast=True)
            values += (number - (zero + (1 << 23 - 8 * byte - FIRST_BIT)),)
    return values


@triton.jit
def _add_products(sums: tl.tuple, weights: tl.tuple, inputs: tl.tuple) -> tl.tuple:
    """Add a run's products to the sums, which are flattened from `[strips, tokens]`."""
    updated = ()
    for index in tl.static_range(len(weights)):
        for token in tl.static_range(len(inputs)):
            total = sums[index * len(inputs) + token]
            for i in tl.static_range(16):
                total = tl.fma(weights[index][i], inputs[token][i], total)
            updated += (total,)
    return updated


@triton.jit
def _select(condition: tl.tensor, new: tl.tuple, old: tl.tuple) -> tl.tuple:
    selected = ()
    for index in tl.static_range(len(new)):
        selected += (tl.where(condition, new[index], old[index]),)
    return selected


@triton.jit
def _reduce_and_store(
    sums: tl.tuple,
    locations: tl.tuple,
    out_rows: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    HAS_BIAS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Add up the sums of each row's threads, apply bias, activation and residual, and store the outputs."""
    PROJECTIONS: tl.constexpr = 2 if GATED else 1
    for first in tl.static_range(0, len(locations), PROJECTIONS):
        _layer, out_features, strip, first_column = locations[first]
        features = strip * 16 + tl.arange(0, 16)
        for token in tl.static_range(len(out_rows)):
            totals = ()
            for index in tl.static_range(first, first + PROJECTIONS):
                by_thread = sums[index * len(out_rows) + token]
                total = tl.sum(tl.sum(tl.reshape(by_thread, [by_thread.shape[0] // 32, 16, 2]), 2), 0)
                if HAS_BIAS:
                    layer = locations[index][0]
                    total += tl.load(layer[len(layer) - 1] + features, features < out_features, 0.0).to(tl.float32)
                totals += (total,)
            result = functions.activate(totals[0], ACTIVATION)
            if GATED:
                result *= totals[1]
            offset = out_rows[token].to(tl.int64) * out_stride + first_column + features
            mask = features < tl.where(out_rows[token] >= 0, out_features, 0)
            tiled.add_and_store(result, residual, out, offset, mask)
