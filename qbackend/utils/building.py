"""Contexts in which to build a transformers model without disturbing other threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qbackend.utils import compat

# transformers swaps process-wide state while it builds a model, and then puts back what it found.
# Two builds that overlap would each put back the other's patches, for good.
BUILD_LOCK = threading.RLock()
LARGE_MATRIX = 2**16  # elements
_this_thread = threading.local()


@contextmanager
def building() -> Iterator[None]:
    """Wait for any other thread's build to end, and hide transformers' progress bars and tables."""
    with BUILD_LOCK, compat.quiet():
        yield


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Put the parameters of the modules that this thread makes on the meta device. Their buffers stay real."""
    _register_hook()
    _this_thread.wants_empty = True
    try:
        with _LargeMatricesOnMeta():
            yield
    finally:
        _this_thread.wants_empty = False


class _LargeMatricesOnMeta(TorchFunctionMode):
    """Never allocates a weight. Freeing each at once is not enough, since the heap then fragments to their sum."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            options: dict[str, Any] = kwargs | {"device": "meta"}
            on_meta = func(*args, **options)
            if on_meta.ndim > 1 and on_meta.numel() >= LARGE_MATRIX:
                return on_meta
        return func(*args, **kwargs)


@cache
def _register_hook() -> None:
    # It is never removed, since another thread may be iterating over torch's hooks at any moment.
    nn.modules.module.register_module_parameter_registration_hook(_move_to_meta)  # type: ignore[arg-type]


def _move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    """The parameter to register in place of this one, or None to leave it."""
    if not getattr(_this_thread, "wants_empty", False) or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)
