"""Notices when a shortcut past some modules would no longer do what they do. It runs on every call, so loops in C."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, compress
from operator import attrgetter, is_not, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from qbackend import compat

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


class Reporting(nn.Module):
    """Counts the changes made to all such modules, of which a mixture of experts has too many to look through."""

    changes = 0

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        Reporting.changes += 1

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        Reporting.changes += 1
        return super().register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        Reporting.changes += 1
        return super().register_forward_pre_hook(*args, **kwargs)


def _entries(modules: Sequence[nn.Module], table: str) -> Iterator[Any]:
    tables = filter(None, map(attrgetter(table), modules))
    return filter(partial(is_not, None), chain.from_iterable(map(dict.values, tables)))


def children(modules: Sequence[nn.Module]) -> list[int]:
    return list(map(id, _entries(modules, "_modules")))


def fingerprint(modules: Sequence[nn.Module]) -> list[int]:
    """Changes when a module or a tensor is replaced or moved."""
    tensors = chain(_entries(modules, "_parameters"), _entries(modules, "_buffers"))
    return [*children(modules), *map(Tensor.data_ptr, tensors)]


def is_foreign(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] not in ("qbackend", "torch", "transformers")


def settings(modules: Sequence[nn.Module]) -> str:
    """Changes with the modules' plain attributes, such as which adapter is on, which a recording would not follow."""
    values = (value for module in modules for name, value in vars(module).items() if name not in _TORCH_ATTRIBUTES)
    return repr([value for value in values if isinstance(value, bool | int | float | str | list | dict)])


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_hooked(modules: Sequence[nn.Module]) -> bool:
    if has_global_hooks():
        return True
    patched = compress(modules, map(methodcaller("get", "forward"), map(vars, modules)))
    return (
        any(map(attrgetter("_forward_pre_hooks"), modules))
        or not all(map(compat.is_output_recorder, _entries(modules, "_forward_hooks")))
        or any(getattr(module.forward, "__func__", None) is not type(module).forward for module in patched)
    )


def is_watched(modules: Sequence[nn.Module]) -> bool:
    """Whether anything counts on these modules being called: a hook, training mode or autograd."""
    if torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), _entries(modules, "_parameters"))):
        return True
    return any(map(attrgetter("training"), modules)) or is_hooked(modules)
