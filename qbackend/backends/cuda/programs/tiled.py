"""The product for many rows and for every weight that the skinny one refuses, and decoding for the largest batches."""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import experts, threads


@triton.jit
def _values(
    rows: tl.tensor, values: tl.tensor, BITS: tl.constexpr, DECODE: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A window's unscaled values, from a pointer to each row's bytes."""
    codes = tl.load(rows + tl.arange(0, 8 * BITS)[None, :])
    if BITS == 4:
        if DECODE is None:
            low, high = tl.load(values + codes.to(tl.int32) % 16), tl.load(values + codes.to(tl.int32) // 16)
        else:
            low, high = tl.inline_asm_elementwise(DECODE, "=r,=r,=r,=r,r", [codes], (tl.int16, tl.int16), True, 4)
        found = tl.join(low, high).permute(0, 2, 1).reshape(codes.shape[0], 64)
    elif DECODE is None:
        found = tl.load(values + codes.to(tl.int32))
    else:
        found = tl.inline_asm_elementwise(DECODE, "=r,=r,r", [codes], tl.int16, True, 4)
    return found if DECODE is None else found.to(DTYPE, bitcast=True)


@triton.jit
def _window(
    layer: tl.tuple, values: tl.tensor, outputs: tl.tensor, window: tl.tensor, width: tl.tensor, columns: tl.tensor,
    BITS: tl.constexpr, GROUP: tl.constexpr, WRAPS: tl.constexpr, ZEROS: tl.constexpr, DECODE: tl.constexpr,
    DTYPE: tl.constexpr, SCALED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A window's `[outputs, 64]` weights. `GROUP` is 0 for one scale a row."""
    strips, rows = (outputs // 16).to(tl.int64)[:, None], (outputs % 16)[:, None]
    start = layer[0] + strips * (tl.cdiv(columns, 64) * (128 * BITS)) + rows * (8 * BITS)
    weights = _values(start + window * (128 * BITS), values, BITS, DECODE, DTYPE)
    column = window * 64
    if WRAPS or GROUP % 64:
        column = tl.minimum(column + tl.arange(0, 64)[None, :], columns - 1)
    if WRAPS:
        at = (tl.minimum(outputs, width - 1).to(tl.int64)[:, None] * columns + column) // GROUP
    elif GROUP:
        at = strips * (tl.cdiv(columns, GROUP) * 16) + rows + column // GROUP * 16
    else:
        at = strips * 16 + rows
    if ZEROS:
        weights -= tl.load(layer[2] + at).to(tl.float32).to(weights.dtype)
    if SCALED:
        scales = tl.load(layer[1] + at)
        # A scale can be too small for float16, though the weight that it gives is not.
        weights = weights * scales.to(DTYPE) if weights.dtype == tl.bfloat16 else weights.to(tl.float32) * scales
    return weights.to(DTYPE)


@triton.jit
def store(total: tl.tensor, add: tl.tensor, out: tl.tensor, at: tl.tensor, wanted: tl.tensor) -> None:
    if add is not None:
        total += tl.load(add + at, wanted, 0.0).to(tl.float32)
    tl.store(out + at, total, wanted)


@triton.jit(do_not_specialize=["rows", "windows", "repeats"])
def tiled_product(
    x: tl.tensor, layer: tl.tuple, values: tl.tensor, bias: tl.tensor, add: tl.tensor, out: tl.tensor, rows: tl.tensor,
    width: tl.tensor, columns: tl.tensor, out_stride: tl.tensor, windows: tl.tensor, tiles: tl.tensor,
    strides: tl.tuple, repeats: tl.tensor, BITS: tl.constexpr, GROUP: tl.constexpr, WRAPS: tl.constexpr,
    ZEROS: tl.constexpr, DECODE: tl.constexpr, RAGGED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The third grid axis splits the columns into runs of `windows`, each with its own `[rows, width]` of `out`.

    With `tiles`, the layer is a stack, as `experts.group` describes.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    if tiles is not None:  # noqa: SIM102 (the first is decided when compiling)
        if experts.is_empty(tiles, ROWS):
            return
    own, row = experts.select(layer, tiles, strides, ROWS), experts.place(tiles, tl.arange(0, ROWS), rows, ROWS)
    source = tl.maximum(row, 0) if tiles is None else tl.maximum(row, 0) // repeats
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    # Tiles past an edge read rows that exist, and are masked only when stored.
    readable = outputs % (tl.cdiv(width, 16) * 16)
    inputs = x + source.to(tl.int64)[None, :] * columns + tl.arange(0, 64)[:, None]
    # The weights are the left operand, which tensor cores can take straight from registers.
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    first = tl.program_id(2) * windows
    for window in range(first, tl.minimum(first + windows, tl.cdiv(columns, 64))):
        weights = _window(
            own, values, readable, window, width, columns, BITS, GROUP, WRAPS, ZEROS, DECODE, DTYPE, GROUP != 0
        )
        if RAGGED:
            part = tl.load(inputs + window * 64, window * 64 + tl.arange(0, 64)[:, None] < columns, 0.0)
        else:
            part = tl.load(inputs + window * 64)
        total = tl.dot(weights, part, total, input_precision="ieee")
        if tl.float32 != DTYPE:
            # Left to itself, Triton lets Hopper's product run on into the next turn, whose decoding then
            # overwrites the registers that it is still reading. Touching the total makes it wait.
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    if GROUP == 0:
        total *= tl.load(own[1] + readable)[:, None]
    if bias is not None:
        biased = tl.where(tl.program_id(2) == 0, width, 0)  # in the first part only
        total += tl.load(bias + outputs, outputs < biased, 0.0).to(tl.float32)[:, None]
    at = (tl.program_id(2) * rows + row).to(tl.int64)[None, :] * out_stride + outputs[:, None]
    store(total, add, out, at, (row >= 0)[None, :] & (outputs < width)[:, None])


@triton.jit(do_not_specialize=["rows", "count"])
def sum_parts(
    parts: tl.tensor, add: tl.tensor, out: tl.tensor, rows: tl.tensor, width: tl.tensor, out_stride: tl.tensor,
    count: tl.tensor, OUTPUTS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Adds a split product's parts in order. Atomic adds would round differently from run to run."""
    threads.start_next_launch(OVERLAP)
    row, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    total = tl.zeros([OUTPUTS], tl.float32)
    threads.await_inputs(OVERLAP)
    for first in range(0, count, 4):
        for part in tl.static_range(4):
            at = ((first + part) * rows + row) * width + outputs
            total += tl.load(parts + at, outputs < tl.where(first + part < count, width, 0), 0.0)
    store(total, add, out, row * out_stride + outputs, outputs < width)


@triton.jit
def decode_weight(
    layer: tl.tuple, values: tl.tensor, out: tl.tensor, width: tl.tensor, columns: tl.tensor, BITS: tl.constexpr,
    GROUP: tl.constexpr, WRAPS: tl.constexpr, ZEROS: tl.constexpr, DECODE: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    window, outputs = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    readable = outputs % (tl.cdiv(width, 16) * 16)
    weights = _window(layer, values, readable, window, width, columns, BITS, GROUP, WRAPS, ZEROS, DECODE, DTYPE, True)
    column = window * 64 + tl.arange(0, 64)[None, :]
    wanted = (outputs < width)[:, None] & (column < columns)
    tl.store(out + outputs.to(tl.int64)[:, None] * columns + column, weights, wanted)
