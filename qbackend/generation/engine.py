"""Keeps a model's fast paths true to the model: builds them, checks them, and builds them again after an edit."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers import PreTrainedModel

from qbackend.checks.blocks import BlockTrace, trace_blocks
from qbackend.core.collectives import Collectives, RanksDifferError
from qbackend.core.devices import backend_operations
from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.registry import registry
from qbackend.errors import ConsistencyError, first_line
from qbackend.generation import coverage, static_graph
from qbackend.generation.arguments import config_refusal
from qbackend.generation.calls import OTHER_SEARCH, CallLog
from qbackend.generation.drafts import speculation_refusal
from qbackend.generation.edits import EditTracker, Fingerprint, Settings
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.head_screen import HeadScreen, ScreenKeeper, screen_refusal
from qbackend.generation.session_pool import SessionPool
from qbackend.generation.verify.attention import check_far_attention, check_fp8_cache
from qbackend.generation.verify.common import require_close
from qbackend.generation.verify.drafts import check_drafts
from qbackend.generation.verify.loop import bare_copy, generate_probe
from qbackend.generation.verify.static import check_static_cache
from qbackend.generation.verify.step import check_fused_step, check_recording
from qbackend.nn.state import ModelState, ranks_of, set_state
from qbackend.utils import compat
from qbackend.utils.dtypes import autocast_dtype_on

SHORTEST_SEQUENCE = 4  # that the check can run
KEPT_STATES = 8  # callers switch back and forth among adapters, as an early-exit assistant does with the config


@dataclass(frozen=True, eq=False)
class FastPaths:
    """The paths for one state of a model, which is why they compare by identity.

    At most one of the fused step and the static cache is on. Each refusal is the reason why a path is off.
    """

    step: FusedStep | None
    step_refusal: str | None
    static_refusal: str | None
    loop_refusal: str | None = None  # why `generate()` cannot use qbackend's own loop over either
    draft_refusal: str | None = "the fused step is off"  # why it does not speculate
    is_captured: bool = False
    error: float | None = None  # what the check measured on the path that is on

    @classmethod
    def off(cls, reason: str) -> "FastPaths":
        """No fast path at all, for one reason."""
        return cls(step=None, step_refusal=reason, static_refusal=reason)


class Engine:
    """The fast paths of one model. It holds no reference to the model, so each method is given it."""

    def __init__(
        self,
        batch_invariant: bool,
        check: bool,
        has_fp8_cache: bool = False,
        speculate: bool = False,
        no_screen: str | None = "none was planned",
    ) -> None:
        """`no_screen` is why the output head must not be screened, if it must not."""
        self.batch_invariant = batch_invariant
        self.check = check
        self.has_fp8_cache = has_fp8_cache
        self.speculate = speculate
        self.no_screen = no_screen
        self.sessions = SessionPool()
        self.calls = CallLog(warns=False)  # replaced when the load ends, since its own calls are not the user's
        self._loaded_settings: Settings | None = None
        self._lock = threading.RLock()
        self.forget()

    def __getstate__(self) -> dict[str, object]:
        """A copy of the model builds its own paths, and counts its own calls."""
        settings = ("batch_invariant", "check", "has_fp8_cache", "speculate", "no_screen", "_loaded_settings")
        return {name: vars(self)[name] for name in settings}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, calls=CallLog(), sessions=SessionPool(), _lock=threading.RLock())
        self.forget()

    def forget(self) -> None:
        """Let go of the weights and the KV cache, which the model may be about to replace."""
        with self._lock:
            self._tracker: EditTracker | None = None
            self._built: list[tuple[Fingerprint, FastPaths]] = []
            self.sessions.clear()
            self.screens = ScreenKeeper()

    def release(self) -> None:
        """Free what is kept between calls. A cache that a caller holds gets a copy of its tokens."""
        self.screens = ScreenKeeper()
        for link in self.sessions.clear():
            link.end()

    def paths_for(self, model: PreTrainedModel, trace: BlockTrace | None = None) -> FastPaths:
        """The paths that hold for the model as it is now, built and checked if it has changed."""
        with self._lock:
            tracker = self._track(model)
            if reason := tracker.reason_to_call_modules() or config_refusal(model.config):
                return FastPaths.off(reason)
            if paths := self._find(tracker.fingerprint):
                return paths
            build = partial(self._build, model, tracker, trace)
            ranks = ranks_of(model)
            paths = build() if ranks is None else _build_on_every_rank(ranks, build)
            self._built = [(tracker.fingerprint, paths), *self._built][:KEPT_STATES]
            return paths

    def describe(self, model: PreTrainedModel) -> FastPaths:
        """Like `paths_for`, but it runs nothing: paths that the next call will build are given unchecked."""
        with self._lock:
            tracker = self._track(model)
            if reason := tracker.reason_to_call_modules() or config_refusal(model.config):
                return FastPaths.off(reason)
            return self._find(tracker.fingerprint) or self._plan(model, tracker)

    def screen_refusal(self, step: FusedStep | None) -> str | None:
        """Why no call gets a screened head, if none does."""
        return "the fused step is off" if step is None else self.no_screen or screen_refusal(step)

    def head_screen(self, step: FusedStep) -> HeadScreen | None:
        """The screen of the step's output head as it is now, if it can have one."""
        if self.screen_refusal(step):
            return None
        try:
            return self.screens.current(step, self.check)
        except ConsistencyError as error:
            self.no_screen = _report_failure("The screened head", error)
            return None

    def read_constants_now(self) -> None:
        """Read from the device what the next look for edits needs, so that it will not wait behind a step."""
        if (tracker := self._tracker) is not None:
            tracker.read_constants_now()

    def _track(self, model: PreTrainedModel) -> EditTracker:
        """The tracker of the model's present state. What was built for other modules or tensors is dropped."""
        if self._tracker is not None and self._tracker.is_current(model):
            return self._tracker
        tracker = EditTracker(model)
        if self._loaded_settings is None:
            self._loaded_settings = tracker.fingerprint.settings
        if self._tracker is None or tracker.fingerprint.addresses != self._tracker.fingerprint.addresses:
            self.forget()
        self._tracker = tracker
        return tracker

    def _find(self, fingerprint: Fingerprint) -> FastPaths | None:
        for index, (built_for, paths) in enumerate(self._built):
            if built_for is fingerprint or built_for == fingerprint:
                self._built[index] = (fingerprint, paths)  # so that the next call compares by identity
                return paths
        return None

    def _build(self, model: PreTrainedModel, tracker: EditTracker, trace: BlockTrace | None) -> FastPaths:
        with _plain_inference(model.device):
            paths = self._plan(model, tracker)
            return self._verify(model, paths, trace) if self.check else paths

    def _plan(self, model: PreTrainedModel, tracker: EditTracker) -> FastPaths:
        """Choose the paths, without checking them."""
        try:
            step = self._fused_step(model, tracker)
        except NotCoveredError as reason:
            return FastPaths(step=None, step_refusal=str(reason), static_refusal=static_graph.refusal(model))
        no_drafts = speculation_refusal(step) if self.speculate else "speculate=False"
        return FastPaths(step=step, step_refusal=None, static_refusal="the fused step is on", draft_refusal=no_drafts)

    def _fused_step(self, model: PreTrainedModel, tracker: EditTracker) -> FusedStep:
        spec = coverage.describe(model)
        coverage.require_known_edits(self._loaded_settings or {}, tracker.fingerprint.settings)
        if spec.max_seq_len is not None and spec.max_seq_len < SHORTEST_SEQUENCE:
            raise NotCoveredError(f"the fused step needs room for {SHORTEST_SEQUENCE} tokens, not {spec.max_seq_len}")
        operations_on = partial(backend_operations, dtype=spec.dtype, batch_invariant=self.batch_invariant)
        return FusedStep(spec, operations_on, self.has_fp8_cache)

    def _verify(self, model: PreTrainedModel, paths: FastPaths, trace: BlockTrace | None) -> FastPaths:
        """The paths, with any that fails its check turned off."""
        if paths.step is None and paths.static_refusal:
            return paths
        trace = trace or trace_blocks(model)
        if paths.step is not None:
            if paths.step.max_seq_len < trace.tokens.shape[1]:
                trace = trace_blocks(model, trace.tokens[:, : paths.step.max_seq_len])
            try:
                paths = replace(paths, error=_check_step(model, paths.step, trace))
            except Exception as error:
                reason = _report_failure("The fused step", error)
                paths = FastPaths(step=None, step_refusal=reason, static_refusal=static_graph.refusal(model))
        if paths.step is not None and paths.draft_refusal is None:
            try:
                check_drafts(paths.step, trace.tokens)
            except Exception as error:
                paths = replace(paths, draft_refusal=_report_failure("Speculative decoding", error))
        if paths.static_refusal is None:
            try:
                paths = replace(paths, error=check_static_cache(model, trace))
            except Exception as error:
                paths = replace(paths, static_refusal=_report_failure("The static cache", error))
        if paths.step is not None or paths.static_refusal is None:
            paths = self._verify_loop(model, paths, trace)
        for cache in paths.step.expert_caches if paths.step else ():
            cache.counts.zero_()  # the check's steps are not the user's
        return paths

    def _verify_loop(self, model: PreTrainedModel, paths: FastPaths, trace: BlockTrace) -> FastPaths:
        """Make one real `generate()` call, and see that it reaches qbackend's own loop."""
        trial = _TrialEngine(paths, self.batch_invariant)
        clone = bare_copy(model)
        set_state(clone, ModelState(engine=trial))
        try:
            last_logits = generate_probe(clone, trace.tokens)
            sessions = [lease.session for lease in trial.sessions.idle]
            static = next((session for session in sessions if isinstance(session, static_graph.StaticSession)), None)
            if trial.calls.total != 1 or trial.calls.last_fallback:  # in transformers' loop, each forward counts
                fallback = trial.calls.last_fallback
                cause = "it is never called" if fallback in (None, OTHER_SEARCH) else fallback
                raise ConsistencyError(f"generate() does not use it with transformers {compat.VERSION}: {cause}.")
            if static is not None:
                require_close("The captured step", last_logits, static.run_uncaptured(), model.dtype)
        except Exception as error:
            reason = _report_failure("qbackend's generation loop", error)
            static_refusal = paths.static_refusal or reason
            return replace(paths, loop_refusal=reason, static_refusal=static_refusal)
        return replace(paths, is_captured=static is not None and static.is_captured)

    def warn_if_batch_shows(self, step: FusedStep, batch_size: int, span: int) -> None:
        """Warn if the longest sequence of a batch may switch LongRoPE for the others, as it does in transformers."""
        if self.batch_invariant and batch_size > 1 and step.is_long(span):
            message = f"batch_invariant does not hold past {step.spec.rope_switch} tokens, where LongRoPE switches."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _build_on_every_rank(ranks: Collectives, build: Callable[[], FastPaths]) -> FastPaths:
    """The same paths on all the ranks: where one has to do without, they all do."""
    try:
        with ranks.building():
            paths = build()
            ranks.confirm("built", paths.step_refusal or paths.loop_refusal)
    except RanksDifferError as difference:
        return FastPaths.off(str(difference))
    return paths


def _check_step(model: PreTrainedModel, step: FusedStep, trace: BlockTrace) -> float:
    """The worst error. The modules have no FP8 cache, so that is checked apart, against a reference of its own."""
    unrounded = step.without_fp8_cache()
    errors = [check_fused_step(unrounded, trace), check_far_attention(model, unrounded)]
    if step.has_fp8_cache:
        errors.append(check_fp8_cache(step))
    check_recording(step, trace.tokens)
    return max(errors)


class _TrialEngine(Engine):
    """Offers paths that are still being checked."""

    def __init__(self, paths: FastPaths, batch_invariant: bool) -> None:
        super().__init__(batch_invariant, check=False)
        self._paths = paths

    def paths_for(self, model: PreTrainedModel, trace: BlockTrace | None = None) -> FastPaths:
        return self._paths

    def describe(self, model: PreTrainedModel) -> FastPaths:
        return self._paths


@contextmanager
def _plain_inference(device: torch.device) -> Iterator[None]:
    """On the model's device, and free of the modes that the call which asked for the paths may be in."""
    no_autocast = torch.autocast(device.type, enabled=False) if autocast_dtype_on(device.type) else nullcontext()
    with registry().backend(device.type).guard(device), torch.inference_mode(False), torch.no_grad(), no_autocast:
        yield


def _report_failure(subject: str, error: Exception) -> str:
    """Warn that a path failed its check, and return the reason for the report. The modules run in its place."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if isinstance(error, NotCoveredError):  # even the check's few tokens are more than the path takes
        return str(error)
    message = f"{subject} failed its check and is off, so generation is slower: {first_line(error)}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return f"{subject[0].lower()}{subject[1:]} failed its check: {first_line(error).rstrip('.')}"
