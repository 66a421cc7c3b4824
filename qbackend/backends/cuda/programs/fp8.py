"""The kernels on either side of a matmul whose inputs are rounded to FP8."""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import functions, threads, tiled


@triton.jit
def quantize_inputs(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,  # None to dequantize again, so that `out` has the dtype of `x`
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Quantize one token to FP8, as `input_scales` and `round_inputs` define it."""
    threads.start_next_launch(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    threads.await_inputs(OVERLAP)
    values = tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) * (2 / 448)
    scaled = values * tl.div_rn(1.0, scale)
    if scales is None:
        tl.store(out + token * WIDTH + column, _round_to_e4m3(scaled) * scale, column < WIDTH)
    else:
        tl.store(out + token * WIDTH + column, scaled.to(tl.float8e4nv), column < WIDTH)
        tl.store(scales + token, scale)


@triton.jit
def _round_to_e4m3(x: tl.tensor) -> tl.tensor:
    """By arithmetic, since Ampere has no such dtype. It has three mantissa bits, and a least exponent of -6."""
    magnitude = tl.abs(x)
    exponent = tl.maximum(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    # Adding a number 2**20 times as large leaves three of float32's 23 mantissa bits.
    large = exponent.to(tl.float32, bitcast=True) * 2.0**20
    rounded = (magnitude + large) - large
    return tl.where(x < 0, -rounded, rounded)


@triton.jit
def _scaled_products(
    layers: tl.tuple, layer_widths: tl.tuple, token_scale: tl.tensor, token: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Some columns of the layers' concatenated outputs, scaled and with their biases."""
    total = tl.zeros([token.shape[0], column.shape[1]], tl.float32)
    for index in tl.static_range(len(layers)):
        width = layer_widths[index]
        mask = (column >= 0) & (column < width)
        products = tl.load(layers[index][0] + token * width + column, mask, 0.0).to(tl.float32)
        total += products * tl.load(layers[index][1] + column, mask, 0.0) * token_scale
        if len(layers[index]) == 3:
            total += tl.load(layers[index][2] + column, mask, 0.0).to(tl.float32)
        column -= width
    return total


@triton.jit(do_not_specialize=["num_tokens"])
def scale_outputs(
    layers: tl.tuple,  # for each, the products of the codes, the scale of each weight row, and any bias
    layer_widths: tl.tuple,
    token_scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,  # of `out`
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finish one tile of an FP8 matmul. The grid is (tiles of tokens, tiles of output features)."""
    threads.start_next_launch(OVERLAP)
    token = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * TILE_FEATURES + tl.arange(0, TILE_FEATURES)[None, :]
    safe_token = tl.minimum(token, num_tokens - 1)
    threads.await_inputs(OVERLAP)
    token_scale = tl.load(token_scales + safe_token)
    result = functions.activate(_scaled_products(layers, layer_widths, token_scale, safe_token, column), ACTIVATION)
    if GATED:
        result *= _scaled_products(layers, layer_widths, token_scale, safe_token, column + WIDTH)
    tiled.add_and_store(result, residual, out, token * WIDTH + column, (token < num_tokens) & (column < WIDTH))
