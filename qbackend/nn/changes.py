"""Detects hooks and edits on a model, after which a fast path would no longer match its ordinary forward.

Much of this runs on every forward, so it uses `map` and `itertools` instead of Python loops.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress
from operator import attrgetter, is_not, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from qbackend.utils import compat

TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
# `kernels` and `huggingface_hub` decorate transformers' own functions.
STOCK_PACKAGES = frozenset({"huggingface_hub", "kernels", "qbackend", "torch", "transformers"})
GAUDI_HOOKS = "habana_frameworks.torch.core.torch_overwrites"


class Snapshot:
    """Shallow copies of some dicts and lists, which tell in one comparison whether any has been edited."""

    def __init__(self, containers: Iterable[Mapping[str, object] | list[object]]) -> None:
        self._live = list(containers)
        self._saved = [dict(live) if isinstance(live, Mapping) else copy.copy(live) for live in self._live]

    def is_current(self) -> bool:
        """Whether every container still equals its copy."""
        try:
            return self._live == self._saved
        except (RuntimeError, ValueError):  # a replaced tensor or array has no single truth value
            return False


def _entries(modules: Sequence[nn.Module], table: str) -> Iterator[Any]:
    """The values other than None in one of torch's per-module dicts, such as `_parameters`."""
    tables = filter(None, map(attrgetter(table), modules))
    return filter(partial(is_not, None), chain.from_iterable(map(dict.values, tables)))


def tensor_addresses(modules: Sequence[nn.Module]) -> list[int]:
    """The addresses of the modules' own parameters and buffers."""
    tensors = chain(_entries(modules, "_parameters"), _entries(modules, "_buffers"))
    return list(map(Tensor.data_ptr, tensors))


def is_stock(function: object) -> bool:
    """Whether a function, and each one that it wraps, was defined by torch, transformers, qbackend or Python."""
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return False
    # Not `__module__`, which `functools.wraps` copies from the function that a patch replaces.
    package = function.__globals__.get("__name__", "").partition(".")[0]
    if package not in STOCK_PACKAGES and package not in sys.stdlib_module_names:
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)


def has_global_hooks() -> bool:
    """Whether a hook is registered for every module in the process."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_naming_hook(hook: object) -> bool:
    """Whether Gaudi's bridge set this hook, as it does on every module in lazy mode, to name it for the profiler."""
    return getattr(hook, "__module__", None) == GAUDI_HOOKS


def _is_idle(hook: Callable[..., object]) -> bool:
    if is_naming_hook(hook) or compat.is_output_recorder(hook):
        return True
    return compat.only_asks_for_gradients(hook) and not torch.is_grad_enabled()


def is_hooked(modules: Sequence[nn.Module]) -> bool:
    """Whether any of the modules has a forward hook, or a `forward` set on the instance."""
    # At once, since another thread may be adding one.
    pre_hooks = list(_entries(modules, "_forward_pre_hooks"))
    hooks = list(_entries(modules, "_forward_hooks"))
    if has_global_hooks() or not all(map(is_naming_hook, pre_hooks)) or not all(map(_is_idle, hooks)):
        return True
    instance_forwards = map(methodcaller("get", "forward"), map(vars, modules))
    patched = compress(modules, instance_forwards)
    # Removing a patch often leaves the class's own method, bound, on the instance.
    return any(getattr(module.forward, "__func__", None) is not type(module).forward for module in patched)
