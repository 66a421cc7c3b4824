"""The general matmul, in ordinary Triton, and the kernel that dequantizes a whole weight for cuBLAS.

These take every encoding, shape and dtype. A program of `tiled_matmul` computes one tile of the transposed output,
since tensor cores can take their left operand straight from the registers in which it was dequantized:

    for each k-tile:  accumulator[TILE_FEATURES, TILE_TOKENS] += weights[TILE_FEATURES, 64] @ x.T[64, TILE_TOKENS]

The grid is (tiles of tokens, tiles of output features, splits). Where there are too few tiles to fill the GPU, the
k-tiles are split between programs (split-K). Each split writes float32 partial sums, which `sum_splits` adds up:

    k-tiles   0 1 2 3 | 4 5 6 7 | 8 9
    split        0         1       2     ->  [splits, num_tokens, out_features]  ->  [num_tokens, out_features]

A "layer" here is a tuple of pointers: `(codes, scales, zeros)`.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import experts, threads


@triton.jit
def _load_values(
    row_starts: tl.tensor, code_values: tl.tensor, BITS: tl.constexpr, DEQUANTIZE_PTX: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Load a k-tile's codes and return their unscaled values: in `DTYPE` by PTX, or else in float32 by lookup."""
    codes = tl.load(row_starts + tl.arange(0, 8 * BITS)[None, :])
    if BITS == 4:
        if DEQUANTIZE_PTX is None:
            low = tl.load(code_values + codes.to(tl.int32) % 16)
            high = tl.load(code_values + codes.to(tl.int32) // 16)
        else:
            low, high = tl.inline_asm_elementwise(
                DEQUANTIZE_PTX, "=r,=r,=r,=r,r", [codes], (tl.int16, tl.int16), True, 4
            )
        # The low nibbles are the first 32 columns, and the high ones the rest.
        values = tl.join(low, high).permute(0, 2, 1).reshape(codes.shape[0], 64)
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
    GROUP_SIZE: tl.constexpr,  # 0 for one scale a row
    WRAPS: tl.constexpr,  # groups run over the flattened weight, from one row into the next
    HAS_ZEROS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    DTYPE: tl.constexpr,
    APPLY_SCALES: tl.constexpr,
) -> tl.tensor:
    """Return one k-tile of the weights of some output features, as `[features, 64]`."""
    codes, scales, zeros = layer
    strip = (features // 16).to(tl.int64)[:, None]
    row = (features % 16)[:, None]
    row_starts = codes + strip * (tl.cdiv(in_features, 64) * (128 * BITS)) + row * (8 * BITS)
    weights = _load_values(row_starts + k_tile * (128 * BITS), code_values, BITS, DEQUANTIZE_PTX, DTYPE)

    column = k_tile * 64
    if WRAPS or GROUP_SIZE % 64:  # the scale can change within a k-tile, so find one for each weight
        column = tl.minimum(column + tl.arange(0, 64)[None, :], in_features - 1)
    if WRAPS:
        flat_index = tl.minimum(features, out_features - 1).to(tl.int64)[:, None] * in_features + column
        scale_index = flat_index // GROUP_SIZE
    elif GROUP_SIZE:
        scale_index = strip * (tl.cdiv(in_features, GROUP_SIZE) * 16) + row + column // GROUP_SIZE * 16
    else:
        scale_index = strip * 16 + row
    if HAS_ZEROS:
        weights -= tl.load(zeros + scale_index).to(tl.float32).to(weights.dtype)
    if APPLY_SCALES:
        scale = tl.load(scales + scale_index)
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
    GROUP_SIZE: tl.constexpr,
    WRAPS: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    RAGGED: tl.constexpr,  # the last k-tile is not whole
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
            selected,
            code_values,
            safe_features,
            k_tile,
            out_features,
            in_features,
            BITS,
            GROUP_SIZE,
            WRAPS,
            HAS_ZEROS,
            DEQUANTIZE_PTX,
            DTYPE,
            HAS_GROUPS,
        )
        if RAGGED:
            inputs = tl.load(x_pointers + k_tile * 64, k_tile * 64 + tl.arange(0, 64)[:, None] < in_features, 0.0)
        else:
            inputs = tl.load(x_pointers + k_tile * 64)
        total = tl.dot(weights, inputs, total, input_precision="ieee")
        if tl.float32 != DTYPE:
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


@triton.jit
def dequantize_weight(
    layer: tl.tuple,
    code_values: tl.tensor,
    out: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WRAPS: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """Write the dense, row-major weight. The grid is (k-tiles, tiles of output features)."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    APPLY_SCALES: tl.constexpr = True
    k_tile = tl.program_id(0)
    features = tl.program_id(1) * TILE_FEATURES + tl.arange(0, TILE_FEATURES)
    safe_features = features % (tl.cdiv(out_features, 16) * 16)
    weights = _dequantize_k_tile(
        layer,
        code_values,
        safe_features,
        k_tile,
        out_features,
        in_features,
        BITS,
        GROUP_SIZE,
        WRAPS,
        HAS_ZEROS,
        DEQUANTIZE_PTX,
        DTYPE,
        APPLY_SCALES,
    )
    column = k_tile * 64 + tl.arange(0, 64)[None, :]
    mask = (features < out_features)[:, None] & (column < in_features)
    tl.store(out + features.to(tl.int64)[:, None] * in_features + column, weights, mask)
