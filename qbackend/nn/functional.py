"""Calls a kernel's methods, and keeps the promises that `Kernel` makes to them.

A kernel sees only a contiguous, non-empty 2-D input on the current device. It never deals with a column order.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qbackend.core.dequantizing import DequantizingKernel
from qbackend.core.kernel import Kernel, Packed, Stack
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight, WeightSpec, round_inputs
from qbackend.errors import ConsistencyError

# The cases in which a kernel's own `to_dense` has been seen to match the reference.
_verified_to_dense: set[tuple[type[Kernel], WeightSpec, torch.dtype, torch.device]] = set()


def multiply(kernel: Kernel, packed: Packed, spec: WeightSpec, x: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, for an `x` of shape `[..., in_features]` with any strides."""
    out_shape = (*x.shape[:-1], spec.rows)
    if x.numel() == 0:
        return x.new_empty(out_shape)
    with nullcontext() if torch.compiler.is_compiling() else registry().backends[x.device.type].guard(x.device):
        x = _kernel_input(x.reshape(-1, spec.columns), packed.get("order"), kernel, spec)
        return kernel.multiply(x, packed, spec, bias).view(out_shape)


def multiply_groups(stack: Stack, x: Tensor, groups: Tensor, one_by_one: bool = False) -> Tensor:
    """Multiply each row of a `[num_tokens, in_features]` input by the weight whose index `groups` gives for it.

    The indices must be in range. `one_by_one` passes over the kernel's own grouped matmul, for a loop.
    """
    if len(x) == 0:
        return x.new_empty((0, stack.spec.rows))
    orders = stack.packed.get("order")
    order_per_token = None if orders is None else orders[groups]
    with registry().backends[x.device.type].guard(x.device):
        x = _kernel_input(x, order_per_token, stack.kernel, stack.spec)
        matmul = partial(Kernel.multiply_groups, stack.kernel) if one_by_one else stack.kernel.multiply_groups
        return matmul(x, stack.packed, stack.spec, groups.long().contiguous())


def look_up(kernel: Kernel, packed: Packed, spec: WeightSpec, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """The dense rows at some 1-D indices, which must be in range."""
    if len(indices) == 0:
        return indices.new_empty((0, spec.columns), dtype=dtype)
    with registry().backends[indices.device.type].guard(indices.device):
        return kernel.look_up(indices.long().contiguous(), packed, spec, dtype).contiguous()


def _kernel_input(x: Tensor, order: Tensor | None, kernel: Kernel, spec: WeightSpec) -> Tensor:
    """A 2-D input as a kernel takes it: contiguous, in stored column order, and rounded to FP8 if the spec says so.

    `order` is one permutation for all the tokens, or a row of them with one for each.
    """
    if order is None:
        x = x.contiguous()
    elif order.ndim == 1:
        x = x.index_select(1, order)
    else:
        x = x.gather(1, order.long())
    if spec.fp8_inputs and not kernel.rounds_inputs:
        return round_inputs(x).to(x.dtype)
    return x


def on_work_device(packed: Packed) -> dict[str, Tensor]:
    """The tensors, on the device where weights are repacked."""
    device = next(iter(packed.values())).device
    work_device = registry().backend(device.type).work_device(device)
    return {name: tensor.to(work_device) for name, tensor in packed.items()}


def restore(kernel: Kernel, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
    """The `QuantizedWeight` that a kernel packed, with its column order, on the backend's work device."""
    tensors = on_work_device(packed)
    order = tensors.pop("order", None)
    return replace(kernel.restore(tensors, spec), order=order)


def to_dense(kernel: Kernel, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """Dequantize a packed weight: where it is if its kernel always does so, or else on the backend's work device.

    The load check does not cover another kernel's own `to_dense`, so its first result for each spec is checked here.
    """
    always_dequantizes = isinstance(kernel, DequantizingKernel)
    tensors = dict(packed) if always_dequantizes else on_work_device(packed)
    order = tensors.pop("order", None)
    device = next(iter(tensors.values())).device
    with registry().backend(device.type).guard(device):
        dense = kernel.to_dense(tensors, spec, dtype)
        case = (type(kernel), spec, dtype, device)
        if not always_dequantizes and case not in _verified_to_dense and type(kernel).to_dense is not Kernel.to_dense:
            reference = Kernel.to_dense(kernel, tensors, spec, dtype)
            if not torch.equal(dense, reference):
                raise ConsistencyError(f"Kernel {kernel.name!r} on {device} dequantizes {spec.label} weights wrongly.")
            _verified_to_dense.add(case)
    return dense if order is None else dense[:, order.argsort()]
