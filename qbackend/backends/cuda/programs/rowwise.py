"""Kernels that treat each token by itself. The first grid axis is the token, and rows with no stride are contiguous."""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import functions, threads


@triton.jit
def norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,  # this and the next three are as in `Norm`
    weight_offset: tl.tensor,
    eps: tl.tensor,  # None for no norm at all
    bias: tl.tensor,
    stream: tl.tensor,  # None for the norm alone
    branch_scale: tl.tensor,
    output_scale: tl.tensor,  # None, or a pointer to one number
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`norm(x)`, or with a stream, `(stream + branch_scale * norm(x)) * output_scale`."""
    threads.start_next_launch(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    mask = column < WIDTH
    gains = functions.load_gains(weight, weight_offset, column, mask)
    if bias is not None:
        biases = tl.load(bias + column, mask, 0.0).to(tl.float32)
    if output_scale is not None:
        last_factor = tl.load(output_scale).to(tl.float32)
    threads.await_inputs(OVERLAP)
    values = tl.load(x + token * x_stride + column, mask, 0.0).to(tl.float32)
    if stream is not None:
        residual = tl.load(stream + token * WIDTH + column, mask, 0.0).to(tl.float32)
    if CENTERED:
        values = tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)
    if eps is not None:
        values = values * functions.inverse_rms(values * values, eps, WIDTH) * gains
    if bias is not None:
        values += biases
    if stream is not None:
        values = residual + branch_scale * values
    if output_scale is not None:
        values *= last_factor
    tl.store(out + token * WIDTH + column, values, mask)


@triton.jit
def activate(
    x: tl.tensor,
    x_stride: tl.tensor,
    factor: tl.tensor,  # None for the activation alone
    factor_stride: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`activation(x) * factor`, for one token and block of features."""
    threads.start_next_launch(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < WIDTH
    threads.await_inputs(OVERLAP)
    values = tl.load(x + token * x_stride + column, mask, 0.0).to(tl.float32)
    factors = 1.0
    if factor is not None:
        factors = tl.load(factor + token * factor_stride + column, mask, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, functions.activate(values, ACTIVATION) * factors, mask)


@triton.jit
def scale_logits(
    logits: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,  # or None
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Scale and cap one token's block of logits."""
    threads.start_next_launch(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    threads.await_inputs(OVERLAP)
    values = tl.load(logits + offset, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + offset, functions.soft_cap(values * scale, softcap), column < WIDTH)
