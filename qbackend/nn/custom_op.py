"""A quantized matmul as torch operators, so that autograd and `torch.compile` can see through it."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qbackend.core.kernel import Kernel, Packed
from qbackend.core.registry import registry
from qbackend.core.weights import WeightSpec
from qbackend.nn.functional import multiply, to_dense


def encode_op_key(kernel: Kernel, packed: Packed, spec: WeightSpec) -> str:
    return json.dumps([kernel.name, list(packed), vars(spec)])


@cache
def _parse_op_key(op_key: str) -> tuple[str, list[str], WeightSpec]:
    kernel, names, fields = json.loads(op_key)
    fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    return kernel, names, WeightSpec(**fields)


def _unpack(tensors: list[Tensor], op_key: str) -> tuple[Kernel, Packed, WeightSpec]:
    kernel, names, spec = _parse_op_key(op_key)
    return registry().kernels[kernel], dict(zip(names, tensors, strict=True)), spec


def _linear(x: Tensor, bias: Tensor | None, tensors: list[Tensor], op_key: str) -> Tensor:
    # Detached, since autograd forbids in-place changes to an operator's result if that is a view.
    return multiply(*_unpack(tensors, op_key), x, bias).detach()


operator = torch.library.custom_op("qbackend::linear", _linear, mutates_args=())


@operator.register_fake
def _(x: Tensor, bias: Tensor | None, tensors: list[Tensor], op_key: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], _parse_op_key(op_key)[2].rows))


def _input_gradient(gradient: Tensor, tensors: list[Tensor], op_key: str) -> Tensor:
    return gradient @ to_dense(*_unpack(tensors, op_key), gradient.dtype).to(gradient.device)


_gradient_operator = torch.library.custom_op("qbackend::input_gradient", _input_gradient, mutates_args=())


@_gradient_operator.register_fake
def _(gradient: Tensor, tensors: list[Tensor], op_key: str) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], _parse_op_key(op_key)[2].columns))


def _gradients(ctx: Any, gradient: Tensor, through_weight: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    """The weight is frozen, so gradients reach only the input and the bias."""
    for_input, for_bias, *_ = ctx.needs_input_grad
    return (
        through_weight(gradient, list(ctx.saved_tensors), ctx.op_key) if for_input else None,
        gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None,
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    _, _, tensors, ctx.op_key = inputs
    ctx.save_for_backward(*tensors)


def _operator_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return *_gradients(ctx, gradient, _gradient_operator), [None] * len(ctx.needs_input_grad[2]), None


operator.register_autograd(_operator_backward, setup_context=_remember)


class EagerMatmul(torch.autograd.Function):
    """`operator` without the dispatcher, which takes longer than a GPU takes for a small product."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _remember(ctx, inputs, None)
        return _linear(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return *_gradients(ctx, gradients[0], _input_gradient), None, None
