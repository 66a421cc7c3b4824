"""Keeps a model's fast path true to the model, and decides call by call whether it serves."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from qbackend.decoding import family, static
from qbackend.decoding.architectures import NotCoveredError
from qbackend.decoding.step import FusedStep
from qbackend.decoding.step_check import check_fused_step
from qbackend.errors import first_line
from qbackend.experts import Experts, outside_experts
from qbackend.model_check import BlockTrace, trace_blocks
from qbackend.registry import registry
from qbackend.watch import fingerprint, is_foreign, is_watched, settings

WATCHED = "the model has hooks, is in training mode, or needs gradients"


@dataclass
class FastPaths:
    """At most one is on. Each refusal is the reason why one is off."""

    step: FusedStep | None = None
    step_refusal: str | None = WATCHED
    static_refusal: str | None = WATCHED
    is_captured: bool = False
    error: float | None = None  # what the check measured on the one that is on


class Engine:
    def __init__(self, batch_invariant: bool, check: bool) -> None:
        self.batch_invariant, self.check = batch_invariant, check
        self._lock = threading.RLock()
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.batch_invariant, self.check)  # a copy of the model builds its own paths

    def forget(self) -> None:
        """Let go of the weights and the cache, which the model may be about to replace."""
        self._paths = FastPaths()
        self._modules: list[nn.Module] = []
        self._foreign: list[nn.Module] = []
        self._fingerprint: list[int] | None = None
        self._idle: list[Any] = []

    def _state(self, model: nn.Module) -> tuple[list[int], bool]:
        """The model's fingerprint, and whether it is watched. Lists of experts answer for their own layers."""
        surveys = [module.survey() for module in self._modules if isinstance(module, Experts)]
        marks = fingerprint([model, *self._modules]) + [found.serial for found in surveys]
        marks.append(hash(settings(self._foreign)))
        return marks, is_watched(self._modules) or any(found.is_hooked for found in surveys)

    def paths_for(self, model: nn.Module, trace: BlockTrace | None = None) -> FastPaths:
        """Built and checked again if the model has changed."""
        with self._lock:
            marks, watched = self._state(model)
            if marks != self._fingerprint:
                self.forget()
                # Without the model itself, which this would keep alive.
                self._modules = list(outside_experts(model))
                self._foreign = list(filter(is_foreign, self._modules))
                marks, watched = self._state(model)
                if watched:
                    return FastPaths()
                # Set first, since the check calls the model, which asks here and must get its modules.
                self._fingerprint = marks
                try:
                    with registry().backend(_device(model).type).guard(_device(model)), torch.no_grad():
                        self._paths = self._build(model, trace)
                except BaseException:
                    self.forget()
                    raise
            return FastPaths() if watched else self._paths

    def _fused_step(self, model: Any) -> FusedStep:
        decoder, backend = family.describe(model), registry().backend(model.device.type)
        operations = backend.operations(model.device, model.dtype, self.batch_invariant)
        if operations is None:
            raise NotCoveredError(f"the {backend.name} backend has none")
        if any(decoder.stacks()) and not operations.mixes_experts:
            raise NotCoveredError(f"the {backend.name} backend's has no experts")
        if reason := operations.refusal(decoder):
            raise NotCoveredError(reason)
        return FusedStep(decoder, operations)

    def _build(self, model: Any, trace: BlockTrace | None) -> FastPaths:
        paths = FastPaths(static_refusal="the fused step serves")
        try:
            step = self._fused_step(model)
        except NotCoveredError as reason:
            paths.step_refusal = str(reason)
        else:
            paths.step_refusal = None
            if self.check:
                with _turned_off_if_wrong("The fused step", lambda why: setattr(paths, "step_refusal", why)):
                    paths.error = check_fused_step(step, trace or trace_blocks(model))
            paths.step = None if paths.step_refusal else step
        if not paths.step:
            paths.static_refusal = static.refusal(model)
            if not paths.static_refusal and self.check:
                with _turned_off_if_wrong(
                    "Generation at fixed shapes", lambda why: setattr(paths, "static_refusal", why)
                ):
                    paths.error, paths.is_captured = static.check(model, trace or trace_blocks(model))
        return paths

    @contextmanager
    def session(self, key: object, make: Callable[[], Any]) -> Iterator[Any]:
        """A session that no other thread has. The last one is kept, to save recording its step again."""
        with self._lock:
            paths, idle, self._idle = self._paths, [kept for kept in self._idle if kept.key == key], []
        session = idle.pop() if idle else make()
        with registry().backend(session.device.type).guard(session.device):
            yield session
        if paths is self._paths:
            self._idle = [session]


def _device(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


@contextmanager
def _turned_off_if_wrong(name: str, turn_off: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the modules can serve in its place
        turn_off(f"it failed its check: {first_line(error)}")
        warnings.warn(
            f"{name} failed its check and is off, so generation is slower: {first_line(error)}", RuntimeWarning, 2
        )
