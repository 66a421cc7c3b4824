"""Keeps a model's fused step true to the model, and decides call by call whether it serves."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from qbackend.decoding import family
from qbackend.decoding.session import Session
from qbackend.decoding.step import FusedStep
from qbackend.errors import first_line
from qbackend.model_check import BlockTrace, check_fused_step, trace_blocks
from qbackend.registry import registry

WATCHED = "the model has hooks, is in training mode, or needs gradients"


class Engine:
    def __init__(self, batch_invariant: bool, check: bool) -> None:
        self.batch_invariant, self.check = batch_invariant, check
        self.refusal: str | None = "not built yet"
        self.error: float | None = None  # the worst block's, when the step was checked
        self._step: FusedStep | None = None
        self._modules: list[nn.Module] = []
        self._fingerprint: list[int] | None = None
        self._idle: list[Session] = []
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.batch_invariant, self.check)  # a copy of the model builds its own step

    def _marks(self, model: nn.Module) -> list[int]:
        return family.fingerprint([model, *self._modules])

    def step_for(self, model: nn.Module, trace: BlockTrace | None = None) -> FusedStep | None:
        """The step, rebuilt and checked again if the model has changed, or None if the modules must run."""
        with self._lock:
            if self._fingerprint != self._marks(model):
                # Without the model itself, which would keep it alive; its own hooks run around the step anyway.
                self._modules = list(model.modules())[1:]
                self.forget()
                if family.is_watched(self._modules):
                    self.refusal = WATCHED
                    return None
                self._fingerprint = self._marks(model)
                self._build(model, trace)
            if self._step is not None:
                self.refusal = WATCHED if family.is_watched(self._modules) else None
            return None if self.refusal else self._step

    def forget(self) -> None:
        """Let go of the weights and the cache, which the model may be about to replace."""
        self._step, self._fingerprint, self._idle, self.error = None, None, [], None

    def _build(self, model: Any, trace: BlockTrace | None) -> None:
        self.refusal = family.refusal(model)
        if self.refusal:
            return
        operations = registry().backend(model.device.type).operations(model.device, model.dtype, self.batch_invariant)
        if operations is None:
            self.refusal = f"the {model.device.type} backend has none"
            return
        step = FusedStep(model, operations)
        self.refusal = operations.refusal(step.decoder)
        if not self.refusal and self.check:
            try:
                with step.guard(), torch.no_grad():
                    self.error = check_fused_step(step, trace or trace_blocks(model))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the modules can serve in its place
                self.refusal = f"it failed its check: {first_line(error)}"
                warnings.warn(f"The fused step is off, and generation slower: {self.refusal}", RuntimeWarning, 2)
        self._step = None if self.refusal else step

    @contextmanager
    def session(self, step: FusedStep, sequences: int) -> Iterator[Session]:
        """A session that no other thread has. The last one is kept, to save recording the step again."""
        with self._lock:
            idle, self._idle = self._idle, []
        idle = [kept for kept in idle if kept.step is step and kept.sequences == sequences]
        session = idle.pop() if idle else Session(step, sequences)
        with step.guard():
            yield session
        if step is self._step:
            self._idle = [session]
