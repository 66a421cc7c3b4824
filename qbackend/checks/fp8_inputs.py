"""Keeps a run of the fused step's operations on another run's side of each FP8 rounding, as `near_ties` explains."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from qbackend.checks.tolerances import token_errors, tolerance
from qbackend.core.fused_ops import Operations
from qbackend.core.model_spec import Activation, Linear, PackedLinear

InputHook = Callable[[PackedLinear, Tensor], Tensor]  # from a layer and its input to the input that it is to get


class _Hooked:
    """Passes every call on to some operations, but first gives a hook each input that will be rounded to FP8."""

    def __init__(self, operations: Operations, hook: InputHook) -> None:
        self._operations = operations
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operations, name)

    def linear(self, x: Tensor, layers: Sequence[Linear], add: Tensor | None = None) -> Tensor:
        return self._operations.linear(self._input(x, layers), layers, add)

    def activated(self, x: Tensor, layers: Sequence[Linear], activation: Activation, gated: bool) -> Tensor:
        return self._operations.activated(self._input(x, layers), layers, activation, gated)

    def _input(self, x: Tensor, layers: Sequence[Linear]) -> Tensor:
        for layer in layers:
            if isinstance(layer, PackedLinear) and layer.spec.fp8_inputs:
                return self._hook(layer, x)
        return x


def noting_inputs(operations: Operations, inputs: dict[PackedLinear, Tensor]) -> Operations:
    """The same operations, which keep in `inputs` the latest input that each layer rounded to FP8."""

    def note(layer: PackedLinear, x: Tensor) -> Tensor:
        inputs[layer] = operations.run_torch(x.clone)
        return x

    return cast(Operations, _Hooked(operations, note))


def following_inputs(operations: Operations, input_of: Callable[[PackedLinear], Tensor]) -> Operations:
    """The same operations, which round another run's input instead of their own, for each token at which they agree."""

    def follow(layer: PackedLinear, x: Tensor) -> Tensor:
        theirs = input_of(layer).to(x)
        agrees = token_errors(theirs, x) <= tolerance("block", x.dtype)
        return torch.where(agrees[:, None].to(x.device), theirs, x)

    return cast(Operations, _Hooked(operations, follow))
