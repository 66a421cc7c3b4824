"""Loads and dequantizes fragments: each thread's part of a tensor-core operand. `skinny` and `warpgroup` use these.

A warp multiplies one strip's k-tile (16 weight rows by 64 columns) by eight tokens. With `g = lane // 4` and
`q = lane % 4`, a thread holds:

    weights    rows g ("upper") and g + 8 ("lower")     16 columns of each, as 8 pairs
    inputs     token g                                  the same 16 columns, as 8 pairs
    results    4 floats: (upper, token 2q), (upper, token 2q + 1), (lower, token 2q), (lower, token 2q + 1)

A dot product can be summed in any order, so which 16 columns a thread takes does not matter, so long as weights
and inputs agree. Each takes those that it can load whole, and no weight ever moves between threads:

    bits    the thread's columns                     pair i
    4       8q .. 8q + 7 and the same plus 32        columns 8q + i and 8q + i + 32, which are one byte of codes
    8       16q .. 16q + 15                          two neighbours
    16      8q .. 8q + 7 and the same plus 32        two neighbours

8-bit codes are dequantized by arithmetic (see `ptx`). A byte of two 4-bit codes is looked up in a table in shared
memory. Each entry is repeated for every lane, so that each lane has a bank to itself and lookups never conflict:

    address = table + byte * 128 + lane * 4    ->    the pair (value of the low nibble, value of the high nibble)

A "layer" here is a tuple of pointers: `(codes, scales, zeros, bias)`.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads

TABLE_BYTES = tl.constexpr(256 * 32 * 4)


@triton.jit
def load_weights(
    location: tl.tuple,  # as `strips.locate` gives it
    k_tile: tl.tensor,
    lane: tl.tensor,
    in_features: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # 0 for one scale a row
    ROW_MAJOR: tl.constexpr,  # of 8-bit codes; a dense weight always is
    HAS_ZEROS: tl.constexpr,
) -> tl.tuple:
    """Load `(words of codes, scale, zero point)` for each of a thread's two weight rows.

    A strip past the end reads the last one again, and a k-tile past the end reads nothing.
    """
    layer, out_features, strip, _first_column = location
    codes, scales, zeros, _bias = layer
    strip = tl.minimum(strip, (out_features - 1) // 16).to(tl.int64)
    mask = k_tile < in_features // 64
    rows = ()
    for half in tl.static_range(2):
        row = lane // 4 + 8 * half
        scale = mask.to(tl.float32)
        zero = tl.zeros(lane.shape, tl.float32)
        if BITS == 16:  # a dense, row-major weight
            row_start = codes + tl.minimum(strip * 16 + row, out_features - 1) * in_features
            start = row_start + (k_tile * 64 + lane % 4 * 8)
            words = threads.stream_16_bytes(start, mask) + threads.stream_16_bytes(start + 32, mask)
        else:
            # 16 weights take `2 * BITS` bytes. That is one column of a strip, or one thread's part of a row.
            strip_start = codes + strip * (in_features * 2 * BITS)
            if ROW_MAJOR:  # a row of a k-tile is then half a cache line
                start = strip_start + (row * in_features + k_tile * 64 + lane % 4 * 16)
                words = threads.stream_16_bytes(start, mask, WHOLE_LINE=True)
            else:
                start = strip_start + (k_tile * (128 * BITS) + (row * 4 + lane % 4) * (2 * BITS))
                words = threads.stream_8_bytes(start, mask) if BITS == 4 else threads.stream_16_bytes(start, mask)
            scale_index = strip * 16 + row
            if GROUP_SIZE:
                strip_offset = strip * ((in_features + GROUP_SIZE - 1) // GROUP_SIZE * 16)
                group = k_tile // (GROUP_SIZE // 64)
                scale_index = strip_offset + (group * 16 + row)
            scale = tl.load(scales + scale_index, mask, 0.0)
            if HAS_ZEROS:
                zero = tl.load(zeros + scale_index, mask, 0).to(tl.float32)
        rows += ((words, scale, zero),)
    return rows


@triton.jit
def load_inputs(start: tl.tensor, mask: tl.tensor, lane: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Load a thread's 16 columns, as eight words, from the k-tile of one token that begins at `start`."""
    start += lane % 4 * (16 if BITS == 8 else 8)
    return threads.load_16_bytes(start, mask) + threads.load_16_bytes(start + (8 if BITS == 8 else 32), mask)


@triton.jit
def pair_inputs(words: tl.tuple, BITS: tl.constexpr) -> tl.tuple:
    """Rearrange what `load_inputs` gave into eight pairs that match the thread's pairs of weights."""
    pairs = ()
    for i in tl.static_range(8):
        if BITS == 4:  # the high halves of two words 32 columns apart, or their low halves
            pairs += (threads.permute_bytes(words[i // 2], words[i // 2 + 4], 0x7632 if i % 2 else 0x5410),)
        else:
            pairs += (words[i],)
    return pairs


@triton.jit
def dequantize(
    row: tl.tuple,  # one of the two that `load_weights` gives
    lane_table: tl.tensor,  # the address of this lane's copy of the table's first entry
    BITS: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Turn a row's codes into eight pairs of values, less the zero point. The caller applies the scale."""
    words, _, zero = row
    pairs = ()
    for word in tl.static_range(len(words)):
        if BITS == 4:
            for byte in tl.static_range(4):
                # One instruction picks a byte out, multiplies it by the table's stride, and adds the base.
                address = threads.dot_bytes(words[word], 128 << 8 * byte, lane_table)
                pairs += (threads.load_shared(address),)
        elif BITS == 8:
            pairs += tl.inline_asm_elementwise(DEQUANTIZE_PTX, "=r,=r,r", [words[word]], (tl.int32, tl.int32), True, 1)
        else:
            pairs += (words[word],)
    if HAS_ZEROS:
        minus_zero = threads.make_pair(-zero, -zero, DTYPE)
        shifted = ()
        for i in tl.static_range(8):
            shifted += (threads.add_pairs(pairs[i], minus_zero, DTYPE),)
        pairs = shifted
    return pairs


@triton.jit
def fill_table(
    table: tl.tensor, code_values: tl.tensor, thread: tl.tensor, THREADS: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """Write the 4-bit lookup table to shared memory. A thread writes an entry's 32 copies, four at a time."""
    for first_byte in tl.static_range(0, 256, THREADS):
        byte = (first_byte + thread) % 256
        pair = threads.make_pair(tl.load(code_values + byte % 16), tl.load(code_values + byte // 16), DTYPE)
        for step in tl.static_range(8 * 256 // max(THREADS, 256)):
            # Neighbouring threads start at different copies, so that their stores go to different banks.
            offset = (thread + thread // 256 * 4 + step) % 8 * 16
            threads.store_shared(table + byte * 128 + offset, (pair, pair, pair, pair))
    tl.debug_barrier()
