"""Calling a kernel by the rules that every kernel relies on."""

from dataclasses import replace

import torch
from torch import Tensor

from qbackend.core.kernel import Kernel, Packed, Stack
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight, WeightSpec, round_inputs
from qbackend.errors import ConsistencyError

_sound_decoders: set[tuple[type[Kernel], WeightSpec, torch.dtype, torch.device]] = set()


def multiply(kernel: Kernel, packed: Packed, spec: WeightSpec, x: Tensor, bias: Tensor | None) -> Tensor:
    """The rules that every kernel relies on: rank, strides, column order and the current device."""
    shape, order = (*x.shape[:-1], spec.rows), packed.get("order")
    if x.numel() == 0:
        return x.new_empty(shape)
    rows = x.reshape(-1, spec.columns)
    rows = rows.contiguous() if order is None else rows.index_select(1, order)
    with registry().backends[x.device.type].guard(x.device):
        return kernel.multiply(_rounded(rows, kernel, spec), packed, spec, bias).view(shape)


def multiply_groups(stack: Stack, x: Tensor, groups: Tensor) -> Tensor:
    """The same rules, for `[rows, columns]` inputs and each one's weight, whose number must be in range."""
    kernel, spec, orders = stack.kernel, stack.spec, stack.packed.get("order")
    if len(x) == 0:
        return x.new_empty((0, spec.rows))
    rows = x.contiguous() if orders is None else x.gather(1, orders[groups].long())
    with registry().backends[x.device.type].guard(x.device):
        return kernel.multiply_groups(_rounded(rows, kernel, spec), stack.packed, spec, groups.long().contiguous())


def _rounded(x: Tensor, kernel: Kernel, spec: WeightSpec) -> Tensor:
    return round_inputs(x).to(x.dtype) if spec.fp8_inputs and not kernel.rounds_inputs else x


def _for_work(packed: Packed) -> tuple[Packed, Tensor | None]:
    """The kernel's own tensors and the column order, on the device where weights are repacked."""
    device = next(iter(packed.values())).device
    work_device = registry().backend(device.type).work_device(device)
    parts = {name: tensor.to(work_device) for name, tensor in packed.items()}
    return parts, parts.pop("order", None)


def restore(kernel: Kernel, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
    parts, order = _for_work(packed)
    return replace(kernel.restore(parts, spec), order=order)


def to_dense(kernel: Kernel, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """The dense weight. The load check never sees a kernel's decoder, so the first use for each spec is checked."""
    parts, order = _for_work(packed)
    device = next(iter(parts.values())).device
    with registry().backend(device.type).guard(device):
        dense = kernel.to_dense(parts, spec, dtype)
        key = type(kernel), spec, dtype, device
        if key not in _sound_decoders and type(kernel).to_dense is not Kernel.to_dense:
            if not torch.equal(dense, Kernel.to_dense(kernel, parts, spec, dtype)):
                raise ConsistencyError(f"Kernel {kernel.name!r} on {device} decodes {spec.label} weights wrongly.")
            _sound_decoders.add(key)
    return dense if order is None else dense[:, order.argsort()]
