"""The grouped matmul over a stack's parts as torch custom operators. custom_op.py does the same for a linear layer.

A stack passes its tensors as a list, with a string, the `op_key`, that describes its parts.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from qbackend.core.kernel import Packed, Stack
from qbackend.nn import custom_op, stack_parts
from qbackend.nn.stack_parts import DensePart, Part, QuantizedPart


def part_tensors(part: Part) -> Packed:
    """The tensors of a part, in the order in which the operators take them."""
    return {"weight": part.weight} if isinstance(part, DensePart) else part.stack.packed


def encode_op_key(parts: Sequence[Part]) -> str:
    """The string that describes a stack's parts to the operators."""
    entries = []
    for part in parts:
        entry: dict[str, object] = {"experts": part.experts}
        if isinstance(part, QuantizedPart):
            weight_key = custom_op.encode_op_key(part.stack.kernel, part.stack.packed, part.stack.spec)
            entry |= {"weight": weight_key, "is_joined": part.is_joined, "is_grouped": part.is_grouped}
        entries.append(entry)
    return json.dumps({"shape": stack_parts.weight_shape(parts[0]), "parts": entries})


@cache
def _parse_op_key(op_key: str) -> dict[str, Any]:
    return json.loads(op_key)


def decode_parts(tensors: list[Tensor], op_key: str) -> list[Part]:
    """The parts that `op_key` describes, over these tensors."""
    parts: list[Part] = []
    remaining = iter(tensors)
    for entry in _parse_op_key(op_key)["parts"]:
        experts = tuple(entry["experts"])
        if "weight" in entry:
            stack = Stack(*custom_op.decode_weight(remaining, entry["weight"]))
            parts.append(QuantizedPart(experts, stack, entry["is_joined"], entry["is_grouped"]))
        else:
            parts.append(DensePart(experts, next(remaining)))
    return parts


def multiply(x: Tensor, groups: Tensor, tensors: list[Tensor], op_key: str) -> Tensor:
    """What `operator` computes, without the cost of torch's dispatcher, and without a gradient."""
    return stack_parts.multiply(decode_parts(tensors, op_key), x, groups).detach()


def _input_gradient(gradient: Tensor, groups: Tensor, tensors: list[Tensor], op_key: str) -> Tensor:
    return stack_parts.input_gradient(decode_parts(tensors, op_key), gradient, groups)


operator = torch.library.custom_op("qbackend::grouped_linear", multiply, mutates_args=())
_gradient_operator = torch.library.custom_op("qbackend::grouped_input_gradient", _input_gradient, mutates_args=())


@operator.register_fake
def _fake_multiply(x: Tensor, groups: Tensor, tensors: list[Tensor], op_key: str) -> Tensor:
    out_features, _ = _parse_op_key(op_key)["shape"]
    return x.new_empty((x.shape[0], out_features))


@_gradient_operator.register_fake
def _fake_input_gradient(gradient: Tensor, groups: Tensor, tensors: list[Tensor], op_key: str) -> Tensor:
    _, in_features = _parse_op_key(op_key)["shape"]
    return gradient.new_empty((gradient.shape[0], in_features))


class _Context(Protocol):
    """What is used here of autograd's `ctx`."""

    op_key: str
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def _setup_context(ctx: _Context, inputs: tuple[Tensor, Tensor, list[Tensor], str], output: object) -> None:
    _, groups, tensors, op_key = inputs
    ctx.op_key = op_key
    ctx.save_for_backward(groups, *tensors)


def _backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, list[None], None]:
    groups, *tensors = ctx.saved_tensors
    return _gradient_operator(gradient, groups, tensors, ctx.op_key), None, [None] * len(tensors), None


operator.register_autograd(_backward, setup_context=_setup_context)
