"""Activation functions and their relatives, for float32 vectors, each to about float32's precision."""

import math
from collections.abc import Callable

from qbackend.backends.cpu.vectors import Value
from qbackend.plugin import Activation

# From Cephes: `tanh(x) = x + x**3 * P(x**2)` for small x.
TANH_SERIES = (-5.70498872745e-3, 2.06390887954e-2, -5.37397155531e-2, 1.33314422036e-1, -3.33332819422e-1)
TANH_SERIES_LIMIT = 0.625
# From Numerical Recipes: `erfc(z) = t * exp(P(t) - z**2)` for `t = 1 / (1 + z / 2)` and any positive z.
ERFC_SERIES = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip


def _times_sigmoid(value: Value, argument: Value) -> Value:
    """`value * sigmoid(argument)`."""
    return value / ((argument * -1.0).exp() + 1.0)


def sigmoid(x: Value) -> Value:
    return _times_sigmoid(x.like(1.0), x)


def silu(x: Value) -> Value:
    return _times_sigmoid(x, x)


def gelu(x: Value) -> Value:
    """`x` times the normal distribution function of `x`."""
    z = x.abs() * math.sqrt(0.5)
    t = z.like(1.0) / z.fma(0.5, 1.0)
    tail = t * (t.polynomial(ERFC_SERIES) - z * z).exp() * 0.5
    return x * tail.where(x.compare("<", 0.0), tail.like(1.0) - tail)


def gelu_tanh(x: Value) -> Value:
    """The tanh form of GELU: `x * (1 + tanh(u)) / 2`, which is `x * sigmoid(2 * u)`."""
    twice_u = (x * x).fma(0.044715, 1.0) * x * math.sqrt(8 / math.pi)
    return _times_sigmoid(x, twice_u)


def relu(x: Value) -> Value:
    return x.at_least(0.0)


def soft_cap(x: Value, cap: Value) -> Value:
    """`cap * tanh(x / cap)`."""
    ratio = x / cap
    square = ratio * ratio
    # Near zero, the sigmoid's form would lose most of its digits to the subtraction.
    near_zero = (square.polynomial(TANH_SERIES) * square).fma(ratio, ratio)
    elsewhere = sigmoid(ratio * 2.0).fma(2.0, -1.0)
    return near_zero.where(ratio.abs().compare("<", TANH_SERIES_LIMIT), elsewhere) * cap


def softplus(x: Value) -> Value:
    """`log(1 + exp(x))` without overflow. It calls the C library, so it takes only a scalar."""
    return relu(x) + (x.abs() * -1.0).exp().call("log1pf")


ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "sigmoid": sigmoid,
    "identity": lambda x: x,
}
