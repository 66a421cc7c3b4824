"""The quantized matmul as torch custom operators, so that it works under autograd and `torch.compile`.

An operator takes only tensors and plain values. So a layer passes its packed tensors as a list, with a string, the
`op_key`, that holds the rest: the kernel's name, the tensors' names and the `WeightSpec`.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from qbackend.core.kernel import Kernel, Packed
from qbackend.core.registry import registry
from qbackend.core.scales import ScaleSpec
from qbackend.core.weights import WeightSpec
from qbackend.nn.functional import look_up, multiply, to_dense


class _OpKey(NamedTuple):
    kernel_name: str
    tensor_names: list[str]
    spec: WeightSpec


def encode_op_key(kernel: Kernel, packed: Packed, spec: WeightSpec) -> str:
    """The string that describes a layer's weight to the operators."""
    return json.dumps([kernel.name, list(packed), asdict(spec)])


@cache
def _parse_op_key(op_key: str) -> _OpKey:
    return _OpKey(*json.loads(op_key, object_hook=_parse_spec))


def _parse_spec(fields: dict[str, Any]) -> WeightSpec | ScaleSpec:
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    return WeightSpec(**fields) if "rows" in fields else ScaleSpec(**fields)


def decode_weight(tensors: Iterable[Tensor], op_key: str) -> tuple[Kernel, Packed, WeightSpec]:
    """The weight that `op_key` describes. It takes as many of the tensors as it has."""
    kernel_name, tensor_names, spec = _parse_op_key(op_key)
    return registry().kernels[kernel_name], dict(zip(tensor_names, tensors, strict=False)), spec


def _linear(x: Tensor, bias: Tensor | None, tensors: list[Tensor], op_key: str) -> Tensor:
    kernel, packed, spec = decode_weight(tensors, op_key)
    # Detached, since autograd forbids in-place changes to an operator's result if that is a view.
    return multiply(kernel, packed, spec, x, bias).detach()


def _input_gradient(gradient: Tensor, tensors: list[Tensor], op_key: str) -> Tensor:
    kernel, packed, spec = decode_weight(tensors, op_key)
    return gradient @ to_dense(kernel, packed, spec, gradient.dtype).to(gradient.device)


def _look_up(indices: Tensor, tensors: list[Tensor], op_key: str, dtype: torch.dtype) -> Tensor:
    return look_up(*decode_weight(tensors, op_key), indices, dtype)


look_up_operator = torch.library.custom_op("qbackend::look_up", _look_up, mutates_args=())
# Not "linear": Gaudi's compiler goes by an operator's bare name, and would take it for torch's.
operator = torch.library.custom_op("qbackend::quantized_linear", _linear, mutates_args=())
_gradient_operator = torch.library.custom_op("qbackend::input_gradient", _input_gradient, mutates_args=())


@look_up_operator.register_fake
def _fake_look_up(indices: Tensor, tensors: list[Tensor], op_key: str, dtype: torch.dtype) -> Tensor:
    return indices.new_empty((len(indices), _parse_op_key(op_key).spec.columns), dtype=dtype)


@operator.register_fake
def _fake_linear(x: Tensor, bias: Tensor | None, tensors: list[Tensor], op_key: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], _parse_op_key(op_key).spec.rows))


@_gradient_operator.register_fake
def _fake_input_gradient(gradient: Tensor, tensors: list[Tensor], op_key: str) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], _parse_op_key(op_key).spec.columns))


class _Context(Protocol):
    """What is used here of autograd's `ctx`."""

    op_key: str
    needs_input_grad: tuple[bool, bool, list[bool], bool]  # for `x`, `bias`, `tensors` and `op_key`
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def _setup_context(ctx: _Context, inputs: tuple[Tensor, Tensor | None, list[Tensor], str], output: object) -> None:
    _, _, tensors, op_key = inputs
    ctx.op_key = op_key
    ctx.save_for_backward(*tensors)


def _gradients(
    ctx: _Context, gradient: Tensor, input_gradient: Callable[[Tensor, list[Tensor], str], Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the input and of the bias. The weight is frozen, and has none."""
    input_needs_grad, bias_needs_grad = ctx.needs_input_grad[:2]
    for_input = input_gradient(gradient, list(ctx.saved_tensors), ctx.op_key) if input_needs_grad else None
    for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if bias_needs_grad else None
    return for_input, for_bias


def _operator_backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, list[None], None]:
    for_input, for_bias = _gradients(ctx, gradient, _gradient_operator)
    for_tensors = [None] * len(ctx.needs_input_grad[2])
    return for_input, for_bias, for_tensors, None


operator.register_autograd(_operator_backward, setup_context=_setup_context)


class EagerMatmul(torch.autograd.Function):
    """The same as `operator`, but without torch's dispatcher, which takes longer than a small matmul on a GPU."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, bias: Tensor | None, tensors: list[Tensor], op_key: str) -> Tensor:
        _setup_context(ctx, (x, bias, tensors, op_key), None)
        return _linear(x, bias, tensors, op_key)

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        for_input, for_bias = _gradients(ctx, gradients[0], _input_gradient)
        return for_input, for_bias, None, None
