"""Sends each `model(...)` and `generate()` call down the fastest path that covers it, and records which."""

import inspect
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache, PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.generation.arguments import Arguments, cache_in, is_batching_step
from qbackend.generation.calls import OTHER_SEARCH
from qbackend.generation.edits import TRAINING
from qbackend.generation.engine import Engine
from qbackend.generation.families import family_of, in_family
from qbackend.generation.forward import forward, forward_before_checks
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.loop import plan_generation
from qbackend.generation.multimodal import HAS_MEDIA
from qbackend.generation.request import Request
from qbackend.nn.changes import is_hooked
from qbackend.utils import compat

StockCall = Callable[[], Any]  # the same call on transformers' own code

SHORT_CALL_TOKENS = 256
NOT_INVARIANT = "This call needs the model's own modules, so batch_invariant does not hold for it"


@dataclass
class _Generation:
    """A `generate()` call in progress."""

    engine: Engine
    reached_loop: bool = False
    # Set once a search in transformers' own loop has run a forward on the fused step.
    step: FusedStep | None = None
    cache: Cache | None = None


_generation: ContextVar[_Generation | None] = ContextVar("generation", default=None)


def _is_decoder_only(model: PreTrainedModel) -> bool:
    """Whether the fast paths are meant for such a model, so that leaving them is worth a warning."""
    return model.can_generate() and not model.config.is_encoder_decoder


def _is_short(arguments: Arguments) -> bool:
    """Whether a forward has so few tokens that the modules' overhead is most of its time."""
    ids = arguments.get("input_ids")
    embeddings = arguments.get("inputs_embeds")
    inputs = embeddings if ids is None else ids
    return isinstance(inputs, Tensor) and inputs.shape[:2].numel() <= SHORT_CALL_TOKENS


def dispatch_forward(model: PreTrainedModel, engine: Engine, arguments: Arguments, stock: StockCall) -> Any:
    """Run `model(...)` on the fused step if that covers it, and otherwise on the modules."""
    try:
        output = _fused_forward(model, engine, arguments)
    except NotCoveredError as refusal:
        reason = str(refusal)
    else:
        engine.calls.count("fused")
        return output
    engine.calls.count("stock")
    # No faster path could train or see. For a model with no fused step, only `generate()` is slower than it could be.
    could_be_faster = in_family(model) and reason not in (TRAINING, HAS_MEDIA) and _is_short(arguments)
    engine.calls.note_fallback(reason, warn=could_be_faster)
    if engine.batch_invariant:
        warnings.warn(f"{NOT_INVARIANT}: {reason}.", RuntimeWarning, stacklevel=6)
    return stock()


def _fused_forward(model: PreTrainedModel, engine: Engine, arguments: Arguments) -> Any:
    if is_batching_step(arguments):  # first, since a CUDA graph may be capturing it
        raise NotCoveredError(engine.calls.batching_refusal)
    search = _search_of(engine)
    cache = cache_in(arguments)
    if search is None:
        if (output := forward_before_checks(model, engine, arguments)) is not None:
            return output
    elif search.step is not None and cache is not None and cache is search.cache and not is_hooked([model]):
        # As in qbackend's own loop, edits to the model are looked for once, at the first step.
        return forward(model, engine, search.step, arguments)
    family_of(model)
    paths = engine.paths_for(model)
    if paths.step is None:
        raise NotCoveredError(paths.step_refusal)
    output = forward(model, engine, paths.step, arguments)
    if search is not None and search.step is None:
        search.step = paths.step
        search.cache = cache
    return output


def _search_of(engine: Engine) -> _Generation | None:
    """This engine's generation in progress, if it has beams or drafts and runs in transformers' own loop."""
    generation = _generation.get()
    is_search = generation is not None and generation.engine is engine and not generation.reached_loop
    return generation if is_search else None


def dispatch_generate(model: PreTrainedModel, engine: Engine, stock: StockCall) -> Any:
    """Run transformers' `generate()`, which comes back to `dispatch_loop` for greedy search and sampling."""
    generation = _Generation(engine)
    token = _generation.set(generation)
    try:
        output = stock()
    finally:
        _generation.reset(token)
    if not generation.reached_loop:
        loop_refusal = engine.describe(model).loop_refusal
        if loop_refusal or generation.step is None:
            engine.calls.note_fallback(loop_refusal or OTHER_SEARCH, warn=_is_decoder_only(model))
    return output


def dispatch_loop(model: PreTrainedModel, engine: Engine, request: Request, stock: StockCall) -> Any:
    """Run a greedy search or sampling in qbackend's own loop if that covers it, and otherwise in transformers'."""
    generation = _generation.get()
    if generation is not None and generation.engine is engine:
        generation.reached_loop = True
    try:
        path, run = plan_generation(model, engine, request)
        output = run()
    except NotCoveredError as refusal:
        reason = str(refusal)
    else:
        engine.calls.count(path)
        return output
    engine.calls.note_fallback(reason, warn=_is_decoder_only(model))
    return stock()


def dispatch_batching(model: PreTrainedModel, engine: Engine, arguments: Arguments, stock: StockCall) -> Any:
    """Give `init_continuous_batching` a manager that runs the fused step if that covers it, or else its own."""
    try:
        return _fused_manager(model, engine, arguments)
    except NotCoveredError as refusal:
        reason = str(refusal)
    engine.calls.batching_refusal = reason
    engine.calls.note_fallback(reason, warn=True)
    return stock()


def _fused_manager(model: PreTrainedModel, engine: Engine, arguments: Arguments) -> Any:
    """Its modules are imported here, since they need a transformers that has what they name."""
    try:
        from qbackend.generation.batching.manager import fused_manager

        inspect.signature(fused_manager).bind(model, engine, **arguments)
    except (ImportError, TypeError) as error:
        reason = f"qbackend does not support the continuous batching of transformers {compat.VERSION}"
        raise NotCoveredError(reason) from error
    return fused_manager(model, engine, **arguments)
