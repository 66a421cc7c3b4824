"""The general matmul, in ordinary Triton, and the kernel that dequantizes a whole weight for cuBLAS.

These take every encoding, shape and dtype. A program of `tiled_matmul` computes one tile of the transposed output,
since tensor cores can take their left operand straight from the registers in which it was dequantized:

    for each k-tile:  accumulator[TILE_FEATURES, TILE_TOKENS] += weights[TILE_FEATURES, 64] @ x.T[64, TILE_TOKENS]

The grid is (tiles of tokens, tiles of output features, splits). Where there are too few tiles to fill the GPU, the
k-tiles are split between programs (split-K). Each split writes float32 partial sums, which `sum_splits` adds up:

    k-tiles   0 1 2 3 | 4 5 6 7 | 8 9
    split        0         1       2     ->  [splits, num_tokens, out_features]  ->  [num_tokens, out_features]

A "layer" here is a tuple of pointers, which `blocks` describes along with the constants for its scales.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import blocks, experts, functions, threads


@triton.jit
def _join_nibbles(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The low nibbles are the first 32 columns, and the high ones the rest."""
    return tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], 64)


@triton.jit
def _load_values(
    layer: tl.tuple,
    code_values: tl.tensor,
    features: tl.tensor,
    k_tile: tl.tensor,
    in_features: tl.tensor,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load a k-tile's codes and return their unscaled values: in `DTYPE` by PTX, or else in float32."""
    ROW_BYTES: tl.constexpr = 64 if BITS == 8 else 32
    strip = (features // 16).to(tl.int64)
    row_starts = layer[0] + strip * (tl.cdiv(in_features, 64) * (16 * ROW_BYTES)) + features % 16 * ROW_BYTES
    codes = tl.load(row_starts + k_tile * (16 * ROW_BYTES) + tl.arange(0, ROW_BYTES)[None, :])
    if BITS % 4:
        column = tl.arange(0, 64)[None, :]
        high_bits = blocks.load_high_bits(layer, features, k_tile, 0, in_features, BITS)
        for run in tl.static_range(1, 4):
            later = blocks.load_high_bits(layer, features, k_tile, run, in_features, BITS)
            high_bits = tl.where(column >= 16 * run, later, high_bits)
        high = high_bits.to(tl.int32) >> (column % 16 * (BITS - 4)) & ((1 << (BITS - 4)) - 1)
        whole_codes = _join_nibbles(codes & 15, codes >> 4).to(tl.int32) | (high << 4)
        values = (whole_codes - (1 << (BITS - 1) if VALUES == "int" else 0)).to(tl.float32)
    elif BITS == 4:
        if DEQUANTIZE_PTX is None:
            low = tl.load(code_values + codes.to(tl.int32) % 16)
            high = tl.load(code_values + codes.to(tl.int32) // 16)
        else:
            low, high = tl.inline_asm_elementwise(
                DEQUANTIZE_PTX, "=r,=r,=r,=r,r", [codes], (tl.int16, tl.int16), True, 4
            )
        values = _join_nibbles(low, high)
    elif DEQUANTIZE_PTX is None:
        values = tl.load(code_values + codes.to(tl.int32))
    else:
        values = tl.inline_asm_elementwise(DEQUANTIZE_PTX, "=r,=r,r", [codes], tl.int16, True, 4)
    return values if DEQUANTIZE_PTX is None else values.to(DTYPE, bitcast=True)


@triton.jit
def _dequantize_k_tile(
    layer: tl.tuple,
    code_values: tl.tensor,
    features: tl.tensor,
    k_tile: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,  # "int", "uint", "e4m3" or "table"
    GROUP_SIZE: tl.constexpr,
    WRAPS: tl.constexpr,
    HAS_SHIFTS: tl.constexpr,
    SUPER_SIZE: tl.constexpr,
    SUPER_BLOCKS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    DTYPE: tl.constexpr,
    APPLY_SCALES: tl.constexpr,
) -> tl.tensor:
    """Return one k-tile of the weights of some output features, as `[features, 64]`."""
    rows = features[:, None]
    weights = _load_values(layer, code_values, rows, k_tile, in_features, BITS, VALUES, DEQUANTIZE_PTX, DTYPE)

    # A k-tile has one, two or four runs of columns that share a scale. With other blocks, each weight finds its own.
    IS_IRREGULAR: tl.constexpr = WRAPS or GROUP_SIZE % 16 != 0
    RUN: tl.constexpr = 64 if IS_IRREGULAR or GROUP_SIZE % 64 == 0 else 32 if GROUP_SIZE % 32 == 0 else 16
    place = tl.arange(0, 64)[None, :]
    for start in tl.static_range(0, 64, RUN):
        column = tl.minimum(k_tile * 64 + (place if IS_IRREGULAR else start), in_features - 1)
        block = blocks.load(
            layer, rows, k_tile, column, out_features, in_features,
            GROUP_SIZE, WRAPS, HAS_SHIFTS, SUPER_SIZE, SUPER_BLOCKS,
        )  # fmt: skip
        run_scale, run_shift = blocks.decode(block, code_values, BITS, SUPER_BLOCKS)
        if start == 0:
            scale = run_scale
            shift = run_shift
        else:
            scale = tl.where(place >= start, run_scale, scale)
            shift = tl.where(place >= start, run_shift, shift)

    if VALUES == "uint":  # the offset may cancel most of the product, which must not be rounded first
        weights = weights.to(tl.float32) * scale + shift
    else:
        if HAS_SHIFTS:
            weights -= shift.to(weights.dtype)
        if APPLY_SCALES:
            # A scale can be too small for float16, though the weight that it gives is not.
            weights = weights * scale.to(DTYPE) if weights.dtype == tl.bfloat16 else weights.to(tl.float32) * scale
    return weights.to(DTYPE)


@triton.jit
def add_and_store(total: tl.tensor, residual: tl.tensor, out: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> None:
    """Store `total`, plus the residual if there is one. That must have the strides of `out`."""
    if residual is not None:
        total += tl.load(residual + offset, mask, 0.0).to(tl.float32)
    tl.store(out + offset, total, mask)


@triton.jit(do_not_specialize=["num_tokens", "k_tiles_per_split", "top_k"])
def tiled_matmul(
    x: tl.tensor,
    layer: tl.tuple,
    code_values: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    out_stride: tl.tensor,
    k_tiles_per_split: tl.tensor,
    tile_table: tl.tensor,  # this and the next two are None except for experts: see `experts`
    expert_strides: tl.tuple,
    top_k: tl.tensor,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WRAPS: tl.constexpr,
    HAS_SHIFTS: tl.constexpr,
    SUPER_SIZE: tl.constexpr,
    SUPER_BLOCKS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    RAGGED: tl.constexpr,  # the last k-tile is not whole
    AWAIT_DOT: tl.constexpr,  # for Hopper, whose tensor cores work asynchronously
    WIDEN: tl.constexpr,  # see `functions.for_dot`
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """Compute `out = x @ weight.T + bias + residual` for one tile of the output and one split."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    HAS_GROUPS: tl.constexpr = GROUP_SIZE != 0  # without groups, the scales are applied once, at the end
    if tile_table is not None:  # noqa: SIM102 (the first is decided when compiling)
        if experts.is_empty_tile(tile_table, TILE_TOKENS):
            return
    selected = experts.select_expert(layer, tile_table, expert_strides, TILE_TOKENS)
    out_row = experts.output_row(tile_table, tl.arange(0, TILE_TOKENS), num_tokens, TILE_TOKENS)
    # Tiles past an edge read tokens and features that exist, and are masked only when stored.
    x_row = tl.maximum(out_row, 0)
    if tile_table is not None:
        x_row = x_row // top_k
    features = tl.program_id(1) * TILE_FEATURES + tl.arange(0, TILE_FEATURES)
    safe_features = features % (tl.cdiv(out_features, 16) * 16)
    x_pointers = x + x_row.to(tl.int64)[None, :] * in_features + tl.arange(0, 64)[:, None]

    total = tl.zeros([TILE_FEATURES, TILE_TOKENS], tl.float32)
    first_k_tile = tl.program_id(2) * k_tiles_per_split
    end_k_tile = tl.minimum(first_k_tile + k_tiles_per_split, tl.cdiv(in_features, 64))
    for k_tile in range(first_k_tile, end_k_tile):
        weights = _dequantize_k_tile(
            selected, code_values, safe_features, k_tile, out_features, in_features,
            BITS, VALUES, GROUP_SIZE, WRAPS, HAS_SHIFTS, SUPER_SIZE, SUPER_BLOCKS, DEQUANTIZE_PTX, DTYPE, HAS_GROUPS,
        )  # fmt: skip
        if RAGGED:
            inputs = tl.load(x_pointers + k_tile * 64, k_tile * 64 + tl.arange(0, 64)[:, None] < in_features, 0.0)
        else:
            inputs = tl.load(x_pointers + k_tile * 64)
        total = tl.dot(
            functions.for_dot(weights, WIDEN), functions.for_dot(inputs, WIDEN), total, input_precision="ieee"
        )
        if AWAIT_DOT:
            # Left to itself, Triton lets Hopper's matmul run on into the next iteration, whose dequantizing then
            # overwrites the registers that it is still reading. Touching the total makes it wait.
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)

    if GROUP_SIZE == 0:
        scales = selected[1]
        total *= tl.load(scales + safe_features)[:, None]
    if bias is not None:
        biased_features = tl.where(tl.program_id(2) == 0, out_features, 0)  # in the first split only
        total += tl.load(bias + features, features < biased_features, 0.0).to(tl.float32)[:, None]
    offset = (tl.program_id(2) * num_tokens + out_row).to(tl.int64)[None, :] * out_stride + features[:, None]
    add_and_store(total, residual, out, offset, (out_row >= 0)[None, :] & (features < out_features)[:, None])


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def sum_splits(
    partial_sums: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    out_features: tl.tensor,
    out_stride: tl.tensor,
    num_splits: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add up a split-K matmul's partial sums, in order. Atomic adds would round differently from run to run."""
    threads.start_next_launch(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    threads.await_inputs(OVERLAP)
    for first_split in range(0, num_splits, 4):
        for step in tl.static_range(4):  # four loads in flight at once
            split = first_split + step
            offset = (split * num_tokens + token) * out_features + features
            total += tl.load(partial_sums + offset, features < tl.where(split < num_splits, out_features, 0), 0.0)
    add_and_store(total, residual, out, token * out_stride + features, features < out_features)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["indices"])
def dequantize_weight(
    layer: tl.tuple,
    code_values: tl.tensor,
    indices: tl.tensor,  # None for the whole weight, or the rows to take
    out: tl.tensor,
    num_rows: tl.tensor,  # None without indices
    out_features: tl.tensor,
    in_features: tl.tensor,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WRAPS: tl.constexpr,
    HAS_SHIFTS: tl.constexpr,
    SUPER_SIZE: tl.constexpr,
    SUPER_BLOCKS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """Write the dense, row-major weight, or some rows of it. The grid is (k-tiles, tiles of rows)."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    APPLY_SCALES: tl.constexpr = True
    k_tile = tl.program_id(0)
    rows = tl.program_id(1) * TILE_FEATURES + tl.arange(0, TILE_FEATURES)
    if indices is None:
        exists = rows < out_features
        features = rows % (tl.cdiv(out_features, 16) * 16)
    else:
        exists = rows < num_rows
        features = tl.load(indices + rows, exists, 0).to(tl.int32)
    weights = _dequantize_k_tile(
        layer, code_values, features, k_tile, out_features, in_features,
        BITS, VALUES, GROUP_SIZE, WRAPS, HAS_SHIFTS, SUPER_SIZE, SUPER_BLOCKS, DEQUANTIZE_PTX, DTYPE, APPLY_SCALES,
    )  # fmt: skip
    column = k_tile * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * in_features + column, weights, exists[:, None] & (column < in_features))
