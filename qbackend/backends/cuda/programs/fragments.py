"""Weights and inputs as tensor cores take them, for programs written from one thread's point of view.

In a window of 64 columns, a thread holds 16 columns of two weight rows and of one input row. Which 16 does
not matter, so long as both sides agree.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads

TABLE_BYTES = tl.constexpr(256 * 32 * 4)


@triton.jit
def locate(layers: tl.tuple, widths: tl.tuple, strip: tl.tensor) -> tl.tuple:
    """Of layers that lie side by side: a strip's layer (codes, scales, zeros, bias), width, and place in it."""
    layer, width = layers[0], widths[0]
    for later in tl.static_range(1, len(layers)):
        if strip * 16 >= width:
            strip -= width // 16
            layer, width = layers[later], widths[later]
    return layer, width, strip


@triton.jit
def load_weights(
    place: tl.tuple, window: tl.tensor, lane: tl.tensor, columns: tl.tensor, BITS: tl.constexpr, GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each of a thread's two rows: its words of codes, its scale and its zero point."""
    layer, width, strip = place
    strip = tl.minimum(strip, (width - 1) // 16).to(tl.int64)
    wanted, rows = window < columns // 64, ()
    for half in tl.static_range(2):
        row = lane // 4 + 8 * half
        scale, zero = wanted.to(tl.float32), tl.zeros(lane.shape, tl.float32)
        if BITS == 16:  # a dense, row-major weight
            start = layer[0] + tl.minimum(strip * 16 + row, width - 1) * columns + (window * 64 + lane % 4 * 8)
            words = threads.stream_16_bytes(start, wanted) + threads.stream_16_bytes(start + 32, wanted)
        else:
            start = (
                layer[0] + strip * (columns * 2 * BITS) + (window * (128 * BITS) + (row * 4 + lane % 4) * (2 * BITS))
            )
            words = threads.stream_8_bytes(start, wanted) if BITS == 4 else threads.stream_16_bytes(start, wanted)
            at = strip * 16 + row
            if GROUP:  # which is 0 for one scale a row
                at = strip * ((columns + GROUP - 1) // GROUP * 16) + (window // (GROUP // 64) * 16 + row)
            scale = tl.load(layer[1] + at, wanted, 0.0)
            if ZEROS:
                zero = tl.load(layer[2] + at, wanted, 0).to(tl.float32)
        rows += ((words, scale, zero),)
    return rows


@triton.jit
def load_inputs(start: tl.tensor, wanted: tl.tensor, lane: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """A thread's eight words of one input row's window."""
    start += lane % 4 * (16 if BITS == 8 else 8)
    return threads.load_16_bytes(start, wanted) + threads.load_16_bytes(start + (8 if BITS == 8 else 32), wanted)


@triton.jit
def pair_inputs(words: tl.tuple, BITS: tl.constexpr) -> tl.tuple:
    """Those words as pairs that match the thread's pairs of weights."""
    pairs = ()
    for at in tl.static_range(8):
        if BITS == 4:
            pairs += (threads.permute_bytes(words[at // 2], words[at // 2 + 4], 0x7632 if at % 2 else 0x5410),)
        else:
            pairs += (words[at],)
    return pairs


@triton.jit
def decode(
    row: tl.tuple, table: tl.tensor, BITS: tl.constexpr, ZEROS: tl.constexpr, DECODE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    words, _, zero = row
    pairs = ()
    for word in tl.static_range(len(words)):
        if BITS == 4:
            for byte in tl.static_range(4):
                # One instruction picks a byte out, multiplies it by the table's stride, and adds the base.
                pairs += (threads.load_shared(threads.dot_bytes(words[word], 128 << 8 * byte, table)),)
        elif BITS == 8:
            pairs += tl.inline_asm_elementwise(DECODE, "=r,=r,r", [words[word]], (tl.int32, tl.int32), True, 1)
        else:
            pairs += (words[word],)
    if ZEROS:
        shift, shifted = threads.pair(-zero, -zero, DTYPE), ()
        for at in tl.static_range(8):
            shifted += (threads.add_pairs(pairs[at], shift, DTYPE),)
        pairs = shifted
    return pairs


@triton.jit
def fill_table(
    room: tl.tensor, values: tl.tensor, thread: tl.tensor, THREADS: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """Each byte's two values, 32 times over, so that every lane reads from a bank of its own."""
    for first in tl.static_range(0, 256, THREADS):
        byte = (first + thread) % 256
        both = threads.pair(tl.load(values + byte % 16), tl.load(values + byte // 16), DTYPE)
        for part in tl.static_range(8 * 256 // max(THREADS, 256)):
            offset = (thread + thread // 256 * 4 + part) % 8 * 16
            threads.store_shared(room + byte * 128 + offset, (both, both, both, both))
    tl.debug_barrier()
