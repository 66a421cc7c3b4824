"""Hopper's product for tens to hundreds of rows, which decodes the next weights while the tensor cores work.

Each warp takes a strip of outputs, whose weights go from memory to the tensor cores in registers. The
inputs are arranged once, in the order in which threads hold the weights' columns, and then copied to shared
memory a window at a time.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import fragments, threads, tiled


@triton.jit(do_not_specialize=["rows", "tile_rows"])
def arrange(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, tile_rows: tl.tensor, BITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """To words by `[tile, window, eight rows, pair, lane]`. Past the edge it repeats the last row."""
    threads.start_next_launch(OVERLAP)
    thread = tl.arange(0, 128)
    lane, first_row, window = (
        thread % 32,
        tl.program_id(1) * 16 + thread // 64 * 8,
        tl.program_id(0) * 2 + thread // 32 % 2,
    )
    start = x + tl.minimum(first_row + lane // 4, rows - 1).to(tl.int64) * columns + window * 64
    target = out + ((first_row // tile_rows * (columns // 64) + window) * tile_rows + first_row % tile_rows) * 32 + lane
    threads.await_inputs(OVERLAP)
    pairs = fragments.pair_inputs(fragments.load_inputs(start, lane >= 0, lane, BITS), BITS)
    for at in tl.static_range(8):
        tl.store(target + at * 32, pairs[at])


@triton.jit
def _as_matrix(totals: tl.tuple, WARPS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """`[rows, outputs]`, from each thread's fragments."""
    for _ in tl.static_range(7):
        if len(totals) > 1:
            joined = ()
            for at in tl.static_range(len(totals) // 2):
                joined += (tl.join(totals[at], totals[at + len(totals) // 2]),)
            totals = joined
    # Warp, output of eight, pair of rows, set of eight rows, half of the strip, row of the pair.
    return totals[0].reshape(WARPS, 8, 4, ROWS // 8, 2, 2).permute(3, 2, 5, 0, 4, 1).reshape(ROWS, 16 * WARPS)


@triton.jit(do_not_specialize=["rows", "windows"])
def warpgroup_product(
    x: tl.tensor, layers: tl.tuple, widths: tl.tuple, values: tl.tensor, add: tl.tensor, out: tl.tensor,
    rows: tl.tensor, out_stride: tl.tensor, windows: tl.tensor, columns: tl.tensor, BITS: tl.constexpr,
    GROUP: tl.constexpr, ZEROS: tl.constexpr, BIAS: tl.constexpr, DECODE: tl.constexpr, ROWS: tl.constexpr,
    WARPS: tl.constexpr, UNROLL: tl.constexpr, STAGES: tl.constexpr, START: tl.constexpr, FINISH: tl.constexpr,
    OPERANDS: tl.constexpr, OVERLAP: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is arranged, and the third grid axis is as in `tiled_product`.

    Weights are asked for `AHEAD` windows early, and loaded `UNROLL` early. That is even, and divides every run.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    THREADS: tl.constexpr = 32 * WARPS
    BYTES: tl.constexpr = ROWS * 128  # of one window's inputs
    thread = tl.arange(0, THREADS)
    room, has_room = threads.reserve_scratch(thread, x, 65536 if STAGES * BYTES < 65536 else STAGES * BYTES)
    if not has_room:  # then nothing is written, and the load check fails
        return
    signals, table = threads.make_signals(thread, STAGES), thread
    lane, warp, first_row = thread % 32, thread // 32, tl.program_id(0) * ROWS
    layer, width, first_strip = fragments.locate(layers, widths, tl.program_id(1) * WARPS)
    place, first = (layer, width, first_strip + warp), tl.program_id(2) * windows
    count, inputs = tl.minimum(windows, columns // 64 - first), x + (first_row * columns + first * (ROWS * 64))

    coming = ()
    for step in tl.static_range(UNROLL):
        coming += (fragments.load_weights(place, first + step + 0 * lane, lane, columns, BITS, GROUP, ZEROS),)
    strip = tl.minimum(first_strip + warp, (width - 1) // 16).to(tl.int64)
    lines = layer[0] + strip * (columns * 2 * BITS) + (first * BITS + lane) * 128  # a window has `BITS` cache lines
    for line in tl.static_range(0, AHEAD * BITS, 32):
        threads.prefetch(lines + line * 128, line + lane < count * BITS)
    if BITS == 4:
        table = threads.shared_memory(thread, fragments.TABLE_BYTES)
        fragments.fill_table(table, values, thread, THREADS, DTYPE)
    threads.await_inputs(OVERLAP)
    threads.start_next_launch(OVERLAP)
    for early in tl.static_range(STAGES - 2):
        wanted = (thread == 0) & (early < count)
        threads.start_copy(room + early * BYTES, inputs + early * (ROWS * 64), BYTES, signals + early * 8, wanted)

    totals = (tl.zeros([THREADS], tl.float32),) * (ROWS // 2)
    for turn in range(0, count, UNROLL):
        present, coming = coming, ()
        if AHEAD:
            threads.prefetch(lines + (turn + AHEAD) * (128 * BITS), (lane < UNROLL * BITS) & (turn + AHEAD < count))
        for step in tl.static_range(UNROLL):
            upper = fragments.decode(present[step][0], table + lane * 4, BITS, ZEROS, DECODE, DTYPE)
            lower = fragments.decode(present[step][1], table + lane * 4, BITS, ZEROS, DECODE, DTYPE)
            weights = ()
            for at in tl.static_range(16):
                both = upper[at // 2] if at % 2 == 0 else lower[at // 2]
                weights += (both if GROUP == 0 else threads.scale_pair(both, present[step][at % 2][1], DTYPE),)
            done = (turn + step).to(tl.uint32)
            later = tl.where(turn + UNROLL < count, first + turn + step + UNROLL + 0 * lane, columns // 64)
            coming += (fragments.load_weights(place, later, lane, columns, BITS, GROUP, ZEROS),)
            tl.debug_barrier()  # now no warp is reading the window two before this one, so its stage can be refilled
            next_one, stage = done + (STAGES - 2), done % STAGES
            threads.start_copy(
                room + next_one % STAGES * BYTES, inputs + next_one * (ROWS * 64), BYTES,
                signals + next_one % STAGES * 8, (thread == 0) & (next_one < count),
            )  # fmt: skip
            threads.await_copy(signals + stage * 8, done // STAGES % 2)
            operands = totals + weights + (room + stage * BYTES,)
            totals = tl.inline_asm_elementwise(
                START, OPERANDS + ",r" * 17, operands, (tl.float32,) * len(totals), False, 1
            )
    totals = tl.inline_asm_elementwise(FINISH, OPERANDS, totals, (tl.float32,) * len(totals), False, 1)

    if GROUP == 0:  # by each thread: scaling the matrix would cost another pass through shared memory
        scales = tl.load(layer[1] + strip * 16 + lane // 4), tl.load(layer[1] + strip * 16 + lane // 4 + 8)
    tl.debug_barrier()  # the inputs' room is about to serve for reordering the totals
    finished = ()
    for at in tl.static_range(ROWS // 2):
        finished += (totals[at] * scales[at // 2 % 2] if GROUP == 0 else totals[at],)
    total = _as_matrix(finished, WARPS, ROWS)
    row, inside = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, 16 * WARPS)[None, :]
    output = first_strip * 16 + inside
    if BIAS:
        total += tl.load(layer[3] + output, (output < width) & (tl.program_id(2) == 0), 0.0).to(tl.float32)
    at = (tl.program_id(2) * rows + row).to(tl.int64) * out_stride + (tl.program_id(1) * (16 * WARPS) + inside)
    tiled.store(total, add, out, at, (row < rows) & (output < width))
