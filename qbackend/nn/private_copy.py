"""Copies of a model's modules and of a call's arguments, on which a check can run without affecting other callers."""

import copy
from collections import UserDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import PretrainedConfig

from qbackend.nn.changes import is_naming_hook
from qbackend.nn.layer import QuantizedLayer
from qbackend.nn.state import STATE_ATTRIBUTE
from qbackend.nn.tree import block_lists, copy_module, copy_tree, quantized_layers


def fp8_input_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    """The layers that round their inputs to FP8."""
    return {name: layer for name, layer in quantized_layers(model).items() if layer.spec.fp8_inputs}


def _holds_state(value: object) -> bool:
    """Whether this is an object in which blocks pass tensors on, such as a cache or shared keys and values."""
    if isinstance(value, nn.Module | PretrainedConfig | type) or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, UserDict):
        return True
    return any(base.__module__.startswith("transformers") for base in type(value).mro())


def _map_leaf(function: Callable[[Tensor], Tensor], value: Any) -> object:
    if isinstance(value, Tensor):
        return function(value)
    if not _holds_state(value):
        return value
    clone = copy.copy(value)
    vars(clone).update(map_tensors(function, vars(value)))
    if isinstance(value, dict):  # torch looks into no subclass of dict that it has not been told of
        clone.update(map_tensors(function, dict(value)))
    return clone


def map_tensors(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    """A copy of `values` with `function` applied to each tensor, including those inside caches."""
    return tree_map(partial(_map_leaf, function), values)


def _rebound(value: object, module: nn.Module, clone: nn.Module) -> object:
    """An attribute of `module`, bound to `clone` if it was a function bound to `module`."""
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, clone)
    if isinstance(value, partial) and value.args and value.args[0] is module:
        return partial(value.func, clone, *value.args[1:], **value.keywords)
    return value


def _call_on(module: nn.Module, hook: Callable[..., object], _clone: nn.Module, *arguments: object) -> object:
    return hook(module, *arguments)


def _copy_hooks(module: nn.Module, clone: nn.Module) -> None:
    """Give the clone the module's forward hooks. They are still passed the module that they were registered on."""
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = {key: hook for key, hook in getattr(module, table).copy().items() if not is_naming_hook(hook)}
        getattr(clone, table).update({key: partial(_call_on, module, hook) for key, hook in hooks.items()})
    for table in ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"):
        getattr(clone, table).update(getattr(module, table).copy())


def _ancestors_of_blocks(model: nn.Module) -> set[nn.Module]:
    """The modules that contain a transformer block, the model itself included."""
    ancestors: set[nn.Module] = set()
    for blocks in block_lists(model):
        for name in blocks:
            path = name.split(".")
            ancestors.update(model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    return ancestors


def private_copy(model: nn.Module) -> nn.Module:
    """A new tree of modules over the same tensors, which computes the same, hooks included, but has no fast paths."""
    above_blocks = _ancestors_of_blocks(model)

    def copy_one(module: nn.Module) -> tuple[nn.Module, bool]:
        clone = copy_module(module)
        state = vars(clone)
        state.pop(STATE_ATTRIBUTE, None)
        forward = state.get("forward")
        if module in above_blocks and _rebound(forward, module, clone) is forward:
            state.pop("forward", None)  # a patch that cannot be rebound would call the original blocks
        state.update({key: _rebound(value, module, clone) for key, value in state.items() if callable(value)})
        _copy_hooks(module, clone)
        return clone, True

    return copy_tree(model, copy_one)
