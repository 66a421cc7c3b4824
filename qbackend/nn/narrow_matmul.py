"""Multiplies float32 activations by a 16-bit weight, without widening all of it at once."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.devices import backend_operations
from qbackend.core.fused_ops import NotCoveredError, Operations
from qbackend.core.model_spec import NARROW_WEIGHTS, DenseLinear
from qbackend.core.registry import registry
from qbackend.core.weights import row_runs

FEW_TOKENS = 16  # for more, widening costs little beside the matmul, and torch's is the faster one


def narrow_operations(device: torch.device) -> Operations | None:
    """The device's float32 operations, if they widen 16-bit weights as they read them."""
    if device.type not in registry().backends:
        return None
    try:
        operations = backend_operations(device, torch.float32, batch_invariant=False)
    except NotCoveredError:
        return None
    return operations if NARROW_WEIGHTS in operations.features else None


def _widened_runs(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for rows in row_runs(len(weight), weight.shape[1], weight.device):
        yield rows, weight[rows].float()


def multiply_in_runs(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in plain torch."""
    out = x.new_empty((*x.shape[:-1], len(weight)))
    for rows, widened in _widened_runs(weight):
        out[..., rows] = F.linear(x, widened)
    return out


def _multiply(x: Tensor, weight: Tensor) -> Tensor:
    is_decoding = 0 < x.numel() <= FEW_TOKENS * weight.shape[1]
    operations = narrow_operations(x.device) if is_decoding and weight.numel() and weight.is_contiguous() else None
    layer = DenseLinear("weight", weight, bias=None, is_narrow=True)
    if operations is None or operations.linear_refusal(layer):
        return multiply_in_runs(x, weight)
    with registry().backend(x.device.type).guard(x.device):
        return operations.linear(x.reshape(-1, weight.shape[1]).contiguous(), [layer]).view(*x.shape[:-1], -1)


# An operator, so that neither autograd nor `torch.compile` keeps a widened copy.
operator = torch.library.custom_op("qbackend::narrow_matmul", _multiply, mutates_args=())


@operator.register_fake
def _fake_multiply(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)))


def _save_weight(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _input_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    (weight,) = ctx.saved_tensors
    total = gradient.new_zeros((*gradient.shape[:-1], weight.shape[1]))
    for rows, widened in _widened_runs(weight):
        total = total + gradient[..., rows] @ widened
    return total, None


operator.register_autograd(_input_gradient, setup_context=_save_weight)
