"""The forward hooks that move activations between the devices of a model that is split by blocks."""

import copy
from collections import OrderedDict
from typing import TypeVar

import torch
from accelerate.utils import send_to_device
from torch import nn

from qbackend.utils.compat import CACHE

HOST = torch.device("cpu")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")

Values = TypeVar("Values")


class MoveHooks:
    """Forward hooks that move a block's inputs, or its output, to one device."""

    def __init__(self, device: torch.device, through_host: bool) -> None:
        self.route = [HOST, device] if through_host else [device]

    def move_inputs(self, _: nn.Module, args: tuple, kwargs: dict[str, object]) -> tuple[tuple, dict[str, object]]:
        return self._move(args), self._move(kwargs)

    def move_output(self, _: nn.Module, args: tuple, output: Values) -> Values:
        return self._move(output)

    def _move(self, values: Values) -> Values:
        for device in self.route:
            # Each block's KV cache stays where that block made it.
            values = send_to_device(values, device, skip_keys=[CACHE, "past_key_value", "past_key_values"])
        return values


def _is_move(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), MoveHooks)


def has_move_hooks(module: nn.Module) -> bool:
    return any(_is_move(hook) for table in HOOK_TABLES for hook in list(vars(module)[table].values()))


def remove_move_hooks(module: nn.Module) -> None:
    for table in HOOK_TABLES:
        hooks = vars(module)[table]
        for key in [key for key, hook in hooks.items() if _is_move(hook)]:
            del hooks[key]


def without_move_hooks(module: nn.Module) -> nn.Module:
    """A shallow copy of the module that has only its other hooks."""
    bare = copy.copy(module)
    vars(bare).update({table: OrderedDict(vars(module)[table]) for table in HOOK_TABLES})
    remove_move_hooks(bare)
    return bare
