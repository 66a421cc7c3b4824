"""The activations, norms and conversions that several kernels apply to values in registers."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply one of the functions that `Activation` names. Each keeps NaN."""
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi)
        x *= tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "identity")
    return x


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(x / cap)`, or with a cap of None, `x`."""
    if cap is not None:
        x = cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)
    return x


@triton.jit
def for_dot(x: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    """An operand of `tl.dot`, in float32 for a GPU without tensor cores. There Triton 3.3 compiles no other."""
    return x.to(tl.float32) if WIDEN else x


@triton.jit
def load_gains(weight: tl.tensor, weight_offset: tl.tensor, feature: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """What a norm multiplies by: its weight plus the offset, or with a weight of None, ones."""
    gains = tl.full(feature.shape, 1.0, tl.float32)
    if weight is not None:
        gains = tl.load(weight + feature, mask, 0.0).to(tl.float32) + weight_offset
    return gains


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The factor that normalizes `WIDTH` values along the last axis, from their squares, padded with zeros."""
    return tl.rsqrt(tl.sum(squares, len(squares.shape) - 1, keep_dims=True) / WIDTH + eps)
