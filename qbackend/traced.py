"""A quantized layer as torch operators, so that autograd and `torch.compile` can see through it.

An operator takes only tensors and plain values, so the kernel and the spec travel as a text: the recipe.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qbackend.contract import Kernel, Packed, Stack
from qbackend.errors import ConsistencyError
from qbackend.registry import registry
from qbackend.weights import QuantizedWeight, WeightSpec, round_inputs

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


def write_recipe(kernel: Kernel, packed: Packed, spec: WeightSpec) -> str:
    return json.dumps([kernel.name, list(packed), vars(spec)])


@cache
def _read_recipe(recipe: str) -> tuple[str, list[str], WeightSpec]:
    kernel, names, fields = json.loads(recipe)
    fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    return kernel, names, WeightSpec(**fields)


def _unpack(tensors: list[Tensor], recipe: str) -> tuple[Kernel, Packed, WeightSpec]:
    kernel, names, spec = _read_recipe(recipe)
    return registry().kernels[kernel], dict(zip(names, tensors, strict=True)), spec


def _linear(x: Tensor, bias: Tensor | None, tensors: list[Tensor], recipe: str) -> Tensor:
    # Detached, since autograd forbids in-place changes to an operator's result if that is a view.
    return multiply(*_unpack(tensors, recipe), x, bias).detach()


operator = torch.library.custom_op("qbackend::linear", _linear, mutates_args=())


@operator.register_fake
def _(x: Tensor, bias: Tensor | None, tensors: list[Tensor], recipe: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], _read_recipe(recipe)[2].rows))


def _input_gradient(gradient: Tensor, tensors: list[Tensor], recipe: str) -> Tensor:
    return gradient @ to_dense(*_unpack(tensors, recipe), gradient.dtype).to(gradient.device)


_gradient_operator = torch.library.custom_op("qbackend::input_gradient", _input_gradient, mutates_args=())


@_gradient_operator.register_fake
def _(gradient: Tensor, tensors: list[Tensor], recipe: str) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], _read_recipe(recipe)[2].columns))


def _gradients(ctx: Any, gradient: Tensor, through_weight: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    """The weight is frozen, so gradients reach only the input and the bias."""
    for_input, for_bias, *_ = ctx.needs_input_grad
    return (
        through_weight(gradient, list(ctx.saved_tensors), ctx.recipe) if for_input else None,
        gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None,
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    _, _, tensors, ctx.recipe = inputs
    ctx.save_for_backward(*tensors)


def _operator_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return *_gradients(ctx, gradient, _gradient_operator), [None] * len(ctx.needs_input_grad[2]), None


operator.register_autograd(_operator_backward, setup_context=_remember)


class Eager(torch.autograd.Function):
    """`operator` without the dispatcher, which takes longer than a GPU takes for a small product."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _remember(ctx, inputs, None)
        return _linear(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return *_gradients(ctx, gradients[0], _input_gradient), None, None
