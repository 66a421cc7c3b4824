"""Launches the activation kernel."""

import torch
from torch import Tensor

from qbackend.backends.cuda.launch import launch
from qbackend.backends.cuda.programs import rowwise
from qbackend.plugin import Activation, ceil_div


def activate(
    x: Tensor, activation: Activation, factor: Tensor | None, *, overlap: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """`activation(x) * factor`, in `dtype` if not that of `x`. The rows of both may be strided."""
    num_tokens, width = x.shape
    out = x.new_empty((num_tokens, width), dtype=dtype)
    factor_stride = None if factor is None else factor.stride(0)
    launch(
        rowwise.activate, (num_tokens, ceil_div(width, 1024)),
        x, x.stride(0), factor, factor_stride, out,
        WIDTH=width, ACTIVATION=activation, BLOCK=1024, OVERLAP=overlap,
    )  # fmt: skip
    return out


def activate_outputs(
    outputs: Tensor, activation: Activation, *, gated: bool, overlap: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """Finish a matmul that did not apply its activation itself. The options are those of `matmul.multiply`."""
    if gated:
        gate, up = outputs.chunk(2, dim=1)
        return activate(gate, activation, up, overlap=overlap, dtype=dtype)
    return outputs if activation == "identity" else activate(outputs, activation, None, overlap=overlap, dtype=dtype)
