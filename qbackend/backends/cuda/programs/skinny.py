"""The product for a few rows, which is bound by reading the weights once.

A program takes some strips of 16 outputs, and its warps take turns over the windows of 64 columns. The
weights are the tensor cores' 16-row operand and the inputs their 8-column one. A thread holds 16 columns
of two weight rows and of one input row; which 16 does not matter, so long as both sides agree.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads


@triton.jit
def _locate(
    layers: tl.tuple, widths: tl.tuple, index: tl.constexpr, STRIPS: tl.constexpr, GATED: tl.constexpr
) -> tl.tuple:
    """The layer (codes, scales, zeros, bias) of the program's strip `index`, its width, and the strip's number."""
    if GATED:
        layer, width = layers[index % 2], widths[index % 2]
        strip = tl.program_id(1) * (STRIPS // 2) + index // 2
    else:
        layer, width, strip = layers[0], widths[0], tl.program_id(1) * STRIPS + index
        for later in tl.static_range(1, len(layers)):
            if strip * 16 >= width:
                strip -= width // 16
                layer, width = layers[later], widths[later]
    return layer, width, strip


@triton.jit
def _load_weights(
    place: tl.tuple, window: tl.tensor, lane: tl.tensor, COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each of a thread's two rows: its words of codes, its scale and its zero point."""
    layer, width, strip = place
    strip = tl.minimum(strip, (width - 1) // 16).to(tl.int64)
    wanted, rows = window < COLUMNS // 64, ()
    for half in tl.static_range(2):
        row = lane // 4 + 8 * half
        scale, zero = wanted.to(tl.float32), tl.zeros(lane.shape, tl.float32)
        if BITS == 16:  # a dense, row-major weight
            start = layer[0] + tl.minimum(strip * 16 + row, width - 1) * COLUMNS + (window * 64 + lane % 4 * 8)
            words = threads.stream_16_bytes(start, wanted) + threads.stream_16_bytes(start + 32, wanted)
        else:
            start = (
                layer[0] + strip * (COLUMNS * 2 * BITS) + (window * (128 * BITS) + (row * 4 + lane % 4) * (2 * BITS))
            )
            words = threads.stream_8_bytes(start, wanted) if BITS == 4 else threads.stream_16_bytes(start, wanted)
            at = strip * ((COLUMNS + GROUP - 1) // GROUP * 16) + (window // (GROUP // 64) * 16 + row)
            scale = tl.load(layer[1] + at, wanted, 0.0)
            if ZEROS:
                zero = tl.load(layer[2] + at, wanted, 0).to(tl.float32)
        rows += ((words, scale, zero),)
    return rows


@triton.jit
def _load_inputs(start: tl.tensor, wanted: tl.tensor, lane: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Eight pairs of one input row's window, matching the thread's pairs of weights."""
    if BITS == 8:
        start += lane % 4 * 16
        pairs = threads.load_16_bytes(start, wanted) + threads.load_16_bytes(start + 8, wanted)
    else:
        start += lane % 4 * 8
        low, high = threads.load_16_bytes(start, wanted), threads.load_16_bytes(start + 32, wanted)
        if BITS == 16:
            pairs = low + high
        else:
            pairs = ()
            for word in tl.static_range(4):
                pairs += (
                    threads.permute_bytes(low[word], high[word], 0x5410),
                    threads.permute_bytes(low[word], high[word], 0x7632),
                )
    return pairs


@triton.jit
def _decode(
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
def _fill_table(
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


@triton.jit(do_not_specialize=["rows", "out_stride"])
def skinny_product(
    x: tl.tensor, layers: tl.tuple, widths: tl.tuple, values: tl.tensor, add: tl.tensor, out: tl.tensor,
    rows: tl.tensor, out_stride: tl.tensor, COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ZEROS: tl.constexpr, BIAS: tl.constexpr, DECODE: tl.constexpr, GATED: tl.constexpr, OCTETS: tl.constexpr,
    STRIPS: tl.constexpr, WARPS: tl.constexpr, UNROLL: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`OCTETS` is how many sets of eight input rows a program takes. An output's bits depend on `WARPS` alone."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    THREADS: tl.constexpr = 32 * WARPS
    TURN: tl.constexpr = WARPS * UNROLL
    thread = tl.arange(0, THREADS)
    lane, warp, first_row = thread % 32, thread // 32, tl.program_id(0) * (8 * OCTETS)
    places = ()
    for index in tl.static_range(STRIPS):
        places += (_locate(layers, widths, index, STRIPS, GATED),)

    # Weights do not depend on the program before this one, so they are on their way while it ends.
    coming = ()
    for slot in tl.static_range(UNROLL * STRIPS):
        coming += (
            _load_weights(places[slot % STRIPS], warp + slot // STRIPS * WARPS, lane, COLUMNS, BITS, GROUP, ZEROS),
        )
    room = threads.shared_memory(thread)
    if BITS == 4:
        _fill_table(room, values, thread, THREADS, DTYPE)
    threads.await_inputs(OVERLAP)
    threads.start_next_launch(OVERLAP)

    nothing = tl.zeros([THREADS], tl.float32)
    totals = ((nothing, nothing, nothing, nothing),) * (STRIPS * OCTETS)
    for turn in range(0, COLUMNS // 64, TURN):
        inputs = ()
        for slot in tl.static_range(UNROLL * OCTETS):
            window, row = turn + warp + slot // OCTETS * WARPS, first_row + slot % OCTETS * 8 + lane // 4
            start = x + row.to(tl.int64) * COLUMNS + window * 64
            inputs += (_load_inputs(start, (row < rows) & (window < COLUMNS // 64), lane, BITS),)
        present, coming = coming, ()
        for slot in tl.static_range(UNROLL * STRIPS):
            window = turn + TURN + warp + slot // STRIPS * WARPS
            coming += (_load_weights(places[slot % STRIPS], window, lane, COLUMNS, BITS, GROUP, ZEROS),)
        for step in tl.static_range(UNROLL):
            updated = ()
            for index in tl.static_range(STRIPS):
                upper_row, lower_row = present[step * STRIPS + index]
                upper = _decode(upper_row, room + lane * 4, BITS, ZEROS, DECODE, DTYPE)
                lower = _decode(lower_row, room + lane * 4, BITS, ZEROS, DECODE, DTYPE)
                for octet in tl.static_range(OCTETS):
                    pairs, sums = inputs[step * OCTETS + octet], (nothing, nothing, nothing, nothing)
                    for at in tl.static_range(0, 8, 2):
                        weights = upper[at], lower[at], upper[at + 1], lower[at + 1]
                        sums = threads.multiply_tiles(weights, (pairs[at], pairs[at + 1]), sums, DTYPE)
                    four = ()
                    for at in tl.static_range(4):
                        total = totals[index * OCTETS + octet][at]
                        added = tl.fma(sums[at], upper_row[1] if at < 2 else lower_row[1], total)
                        if COLUMNS // 64 % TURN:
                            added = tl.where(turn + warp + step * WARPS < COLUMNS // 64, added, total)
                        four += (added,)
                    updated += (four,)
            totals = updated

    tl.debug_barrier()  # the table's room is about to hold the warps' totals
    for slot in tl.static_range(STRIPS * OCTETS):
        threads.store_shared(room + (slot * THREADS + thread) * 16, totals[slot])
    tl.debug_barrier()
    _finish(room, places, thread, first_row, rows, add, out, out_stride, BIAS, GATED, OCTETS, WARPS)


@triton.jit
def _finish(
    room: tl.tensor, places: tl.tuple, thread: tl.tensor, first_row: tl.tensor, rows: tl.tensor, add: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, BIAS: tl.constexpr, GATED: tl.constexpr, OCTETS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the warps' totals in order, one output a thread."""
    PARTS: tl.constexpr = 2 if GATED else 1
    STRIPS: tl.constexpr = len(places) // PARTS
    for first in tl.static_range(0, STRIPS * OCTETS * 128, 32 * WARPS):
        element = (first + thread) % (STRIPS * OCTETS * 128)
        output, which, row = element % 16, element // 16 % STRIPS, element // (16 * STRIPS)
        fragment = (output % 8 * 4 + row % 8 // 2) * 16 + (output // 8 * 2 + row % 2) * 4
        wanted, results = (first + thread < STRIPS * OCTETS * 128) & (first_row + row < rows), ()
        for part in tl.static_range(PARTS):
            total = tl.zeros(thread.shape, tl.float32)
            for warp in tl.static_range(WARPS):
                slot = (which * PARTS + part) * OCTETS + row // 8
                total += threads.load_shared(room + (slot * WARPS + warp) * 512 + fragment).to(tl.float32, bitcast=True)
            for index in tl.static_range(STRIPS):
                layer, width, strip = places[index * PARTS + part]
                wanted &= (which != index) | (strip * 16 + output < width)
                if BIAS:
                    total += tl.load(layer[3] + strip * 16 + output, wanted & (which == index), 0.0).to(tl.float32)
            results += (total,)
        result = results[0] * tl.sigmoid(results[0]) * results[1] if GATED else results[0]
        at = (first_row + row).to(tl.int64) * out_stride + ((tl.program_id(1) * STRIPS + which) * 16 + output)
        if add is not None:
            result += tl.load(add + at, wanted, 0.0).to(tl.float32)
        tl.store(out + at, result, wanted)
