"""Kernels that treat each token by itself. The first grid axis is the token, and tensors are contiguous."""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads


@triton.jit
def norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """RMSNorm, or with a bias, LayerNorm."""
    threads.start_next_launch(OVERLAP)
    column = tl.arange(0, BLOCK)
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    gains = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    threads.await_inputs(OVERLAP)
    values = tl.load(x + offset, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(column < WIDTH, values - tl.sum(values) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + offset, values, column < WIDTH)


@triton.jit
def activate(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """SwiGLU of a token's two halves if `GATED`, and else the tanh form of GELU. `WIDTH` is that of the output."""
    threads.start_next_launch(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = x + token * (2 * WIDTH if GATED else WIDTH) + column
    threads.await_inputs(OVERLAP)
    values = tl.load(source, column < WIDTH, 0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(source + WIDTH, column < WIDTH, 0.0).to(tl.float32)
    else:  # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi)
        values *= tl.sigmoid(1.5957691216057308 * values * (1 + 0.044715 * values * values))
    tl.store(out + token * WIDTH + column, values, column < WIDTH)


@triton.jit
def to_fp8(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Quantize activations to FP8 with one scale a token, as `input_scales` and `round_inputs` define it."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    values = tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) * (2 / 448)
    tl.store(codes + token * WIDTH + column, (values * tl.div_rn(1.0, scale)).to(tl.float8e4nv), column < WIDTH)
    tl.store(scales + token, scale)
