"""qbackend's own forward hooks. The fused step does their work itself, so they do not send a call to the modules."""

import copy
from collections import OrderedDict
from typing import TypeVar

from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


class StepHooks:
    """An object whose methods are such hooks."""


Owner = TypeVar("Owner", bound=StepHooks)


def hooks_of(module: nn.Module, kind: type[Owner]) -> list[Owner]:
    """The object behind each of the module's hooks of this kind."""
    hooks = [hook for table in HOOK_TABLES for hook in list(vars(module)[table].values())]
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    return [owner for owner in owners if isinstance(owner, kind)]


def has_step_hooks(module: nn.Module) -> bool:
    return bool(hooks_of(module, StepHooks))


def remove_hooks(module: nn.Module, kind: type[StepHooks]) -> None:
    for table in HOOK_TABLES:
        hooks = vars(module)[table]
        for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), kind)]:
            del hooks[key]


def without_step_hooks(module: nn.Module) -> nn.Module:
    """A shallow copy of the module that has only its other hooks."""
    bare = copy.copy(module)
    vars(bare).update({table: OrderedDict(vars(module)[table]) for table in HOOK_TABLES})
    remove_hooks(bare, StepHooks)
    return bare
