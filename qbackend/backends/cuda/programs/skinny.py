"""The product for a few rows, which is bound by reading the weights once.

A program takes some strips of 16 outputs, and its warps take turns over the windows of 64 columns. The
weights are the tensor cores' 16-row operand and the inputs their 8-column one.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import experts, fragments, threads


@triton.jit
def _load_turn(
    sources: tl.tuple, first: tl.tensor, lane: tl.tensor, COLUMNS: tl.constexpr, BITS: tl.constexpr,
    WARPS: tl.constexpr, UNROLL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The inputs for each of a warp's windows in one turn, and each set of eight rows."""
    inputs = ()
    for slot in tl.static_range(UNROLL * len(sources)):
        window = first + slot // len(sources) * WARPS
        start, exists = sources[slot % len(sources)]
        inputs += (fragments.load_inputs(start + window * 64, exists & (window < COLUMNS // 64), lane, BITS),)
    return inputs


@triton.jit(do_not_specialize=["rows", "out_stride", "repeats"])
def skinny_product(
    x: tl.tensor, layers: tl.tuple, widths: tl.tuple, values: tl.tensor, add: tl.tensor, out: tl.tensor,
    rows: tl.tensor, out_stride: tl.tensor, tiles: tl.tensor, strides: tl.tuple, repeats: tl.tensor,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr, BIAS: tl.constexpr,
    DECODE: tl.constexpr, GATED: tl.constexpr, OCTETS: tl.constexpr, STRIPS: tl.constexpr, WARPS: tl.constexpr,
    UNROLL: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`OCTETS` is how many sets of eight input rows a program takes. An output's bits depend on `WARPS` alone.

    Weights are loaded a turn of `UNROLL` windows early, and with `AHEAD`, so are inputs.
    With `tiles`, the layers are stacks, as `experts.group` describes.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    THREADS: tl.constexpr = 32 * WARPS
    TURN: tl.constexpr = WARPS * UNROLL
    thread = tl.arange(0, THREADS)
    lane, warp = thread % 32, thread // 32
    if tiles is not None:
        threads.await_inputs(OVERLAP)
        if experts.is_empty(tiles, 8 * OCTETS):
            return
    own, places, sources = (), (), ()
    for index in tl.static_range(len(layers)):
        codes, scales, zeros = experts.select(layers[index], tiles, strides, 8 * OCTETS)
        own += ((codes, scales, zeros, layers[index][3]),)
    for index in tl.static_range(STRIPS):
        if GATED:
            places += ((own[index % 2], widths[index % 2], tl.program_id(1) * (STRIPS // 2) + index // 2),)
        else:
            places += (fragments.locate(own, widths, tl.program_id(1) * STRIPS + index),)
    for octet in tl.static_range(OCTETS):
        place = experts.place(tiles, octet * 8 + lane // 4, rows, 8 * OCTETS)
        sources += ((x + (place if tiles is None else place // repeats).to(tl.int64) * COLUMNS, place >= 0),)

    # Weights do not depend on the program before this one, so they are on their way while it ends.
    coming = ()
    for slot in tl.static_range(UNROLL * STRIPS):
        coming += (
            fragments.load_weights(
                places[slot % STRIPS], warp + slot // STRIPS * WARPS, lane, COLUMNS, BITS, GROUP, ZEROS
            ),
        )
    room = threads.shared_memory(thread, fragments.TABLE_BYTES if BITS == 4 else STRIPS * OCTETS * THREADS * 16)
    if BITS == 4:
        fragments.fill_table(room, values, thread, THREADS, DTYPE)
    threads.await_inputs(OVERLAP)
    threads.start_next_launch(OVERLAP)

    if AHEAD:
        next_inputs = _load_turn(sources, warp, lane, COLUMNS, BITS, WARPS, UNROLL)
    nothing = tl.zeros([THREADS], tl.float32)
    totals = ((nothing, nothing, nothing, nothing),) * (STRIPS * OCTETS)
    for turn in range(0, COLUMNS // 64, TURN):
        if AHEAD:
            inputs = next_inputs
            next_inputs = _load_turn(sources, turn + TURN + warp, lane, COLUMNS, BITS, WARPS, UNROLL)
        else:
            inputs = _load_turn(sources, turn + warp, lane, COLUMNS, BITS, WARPS, UNROLL)
        present, coming = coming, ()
        for slot in tl.static_range(UNROLL * STRIPS):
            window = turn + TURN + warp + slot // STRIPS * WARPS
            coming += (fragments.load_weights(places[slot % STRIPS], window, lane, COLUMNS, BITS, GROUP, ZEROS),)
        threads.issue_loads()
        for step in tl.static_range(UNROLL):
            updated = ()
            for index in tl.static_range(STRIPS):
                upper_row, lower_row = present[step * STRIPS + index]
                upper = fragments.decode(upper_row, room + lane * 4, BITS, ZEROS, DECODE, DTYPE)
                lower = fragments.decode(lower_row, room + lane * 4, BITS, ZEROS, DECODE, DTYPE)
                for octet in tl.static_range(OCTETS):
                    pairs = fragments.pair_inputs(inputs[step * OCTETS + octet], BITS)
                    sums = nothing, nothing, nothing, nothing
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
    _finish(room, places, thread, tiles, rows, add, out, out_stride, BIAS, GATED, OCTETS, WARPS)


@triton.jit
def _finish(
    room: tl.tensor, places: tl.tuple, thread: tl.tensor, tiles: tl.tensor, rows: tl.tensor, add: tl.tensor,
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
        target = experts.place(tiles, row, rows, 8 * OCTETS)
        wanted, results = (first + thread < STRIPS * OCTETS * 128) & (target >= 0), ()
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
        at = target.to(tl.int64) * out_stride + ((tl.program_id(1) * STRIPS + which) * 16 + output)
        if add is not None:
            result += tl.load(add + at, wanted, 0.0).to(tl.float32)
        tl.store(out + at, result, wanted)
