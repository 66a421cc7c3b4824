"""Loads and decodes the scales of a weight's blocks, for `gemv` and `tiled`. `layout` says where they lie.

A "layer" here is a tuple of pointers, as in `Operand.weight_tensors`:

    codes, scales, shifts                                           for float32 scales and codes of 4 or 8 bits
    codes, scales, shifts, super_scales, super_shifts, high_bits    for the rest

A block's shift is its zero point or its offset. With flat super-blocks, `super_shifts` is the scales' constant.
`SUPER_BLOCKS` is None, or says what super-scales do: "multiply", "divide" or "flat".
"""

import triton
import triton.language as tl


@triton.jit
def _index(
    features: tl.tensor,
    column: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    SIZE: tl.constexpr,  # 0 for one number a row
    IS_FLAT: tl.constexpr,
) -> tl.tensor:
    """Where a tensor that has a number for each `SIZE` weights holds that of some features and columns."""
    strip = (features // 16).to(tl.int64)
    row = features % 16
    if IS_FLAT:
        index = (tl.minimum(features, out_features - 1).to(tl.int64) * in_features + column) // SIZE
    elif SIZE:
        index = strip * (tl.cdiv(in_features, SIZE) * 16) + row + column // SIZE * 16
    else:
        index = strip * 16 + row
    return index


@triton.jit
def load(
    layer: tl.tuple,
    features: tl.tensor,
    k_tile: tl.tensor,
    column: tl.tensor,  # one of those in the k-tile
    out_features: tl.tensor,
    in_features: tl.tensor,
    GROUP_SIZE: tl.constexpr,  # 0 for one scale a row
    WRAPS: tl.constexpr,  # groups run over the flattened weight, from one row into the next
    HAS_SHIFTS: tl.constexpr,
    SUPER_SIZE: tl.constexpr,
    SUPER_BLOCKS: tl.constexpr,
) -> tl.tuple:
    """A block's scale, shift, super-scale and super-shift as they are stored. The scale stands in for those it lacks.

    Nothing is converted, so that nothing waits for the loads.
    """
    # Where a k-tile's columns share a number, they all ask for it alike, and the compiler keeps one load.
    own_column = column if WRAPS or GROUP_SIZE % 64 else k_tile * 64
    index = _index(features, own_column, out_features, in_features, GROUP_SIZE, WRAPS)
    if HAS_SHIFTS:
        shift = tl.load(layer[2] + index)
        scale = tl.load(layer[1] + index)
    else:
        scale = tl.load(layer[1] + index)
        shift = scale
    super_scale = scale
    super_shift = scale
    if SUPER_BLOCKS == "flat":
        super_scale = tl.load(layer[3] + _index(features, own_column, out_features, in_features, SUPER_SIZE, True))
        super_shift = tl.load(layer[4])
    elif SUPER_BLOCKS is not None:
        super_column = column if SUPER_SIZE % 64 else k_tile * 64
        super_index = _index(features, super_column, out_features, in_features, SUPER_SIZE, False)
        super_scale = tl.load(layer[3] + super_index)
        if HAS_SHIFTS:
            super_shift = tl.load(layer[4] + super_index)
    return scale, shift, super_scale, super_shift


@triton.jit
def decode(block: tl.tuple, code_values: tl.tensor, BITS: tl.constexpr, SUPER_BLOCKS: tl.constexpr) -> tl.tuple:
    """The float32 scale and shift of what `load` gave. The values of 8-bit scales follow those of the codes."""
    scale_values = code_values + (1 << BITS)
    scale = _decode_number(block[0], block[2], scale_values, SUPER_BLOCKS)
    if SUPER_BLOCKS == "flat":
        scale += block[3]
    return scale, _decode_number(block[1], block[3], scale_values, SUPER_BLOCKS)


@triton.jit
def _decode_number(
    stored: tl.tensor, super_scale: tl.tensor, scale_values: tl.tensor, SUPER_BLOCKS: tl.constexpr
) -> tl.tensor:
    number = tl.load(scale_values + stored.to(tl.int32)) if stored.dtype == tl.uint8 else stored.to(tl.float32)
    if SUPER_BLOCKS == "divide":
        number = tl.div_rn(number, super_scale.to(tl.float32))
    elif SUPER_BLOCKS is not None:
        number *= super_scale.to(tl.float32)
    return number


@triton.jit
def load_high_bits(
    layer: tl.tuple, features: tl.tensor, k_tile: tl.tensor, run: tl.tensor, in_features: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """The high bits of one of the four runs of 16 codes in a k-tile, with the first code's lowest."""
    RUN_DTYPE: tl.constexpr = tl.uint16 if BITS == 5 else tl.int32
    cell = (features // 16).to(tl.int64) * tl.cdiv(in_features, 64) + k_tile
    return tl.load(layer[5].to(tl.pointer_type(RUN_DTYPE)) + cell * 64 + (features % 16 * 4 + run))
