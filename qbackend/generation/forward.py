"""`model(...)` through the fused step, reading and extending an ordinary transformers cache."""

import inspect
import typing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache

from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from qbackend.core.collectives import CallPath
from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.registry import registry
from qbackend.generation.arguments import Arguments, cache_in, require_covered_call, require_usual_cache_position
from qbackend.generation.batches import PaddedBatch, read_batch
from qbackend.generation.cache_bridge import CacheBridge
from qbackend.generation.continuation import continuing, limit_with_room
from qbackend.generation.engine import Engine
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.lockstep import require_same_call
from qbackend.generation.multimodal import HAS_MEDIA, has_media, text_arguments, text_positions
from qbackend.generation.segments import kv_source
from qbackend.generation.session import MOST_DRAFT_TOKENS, Session
from qbackend.generation.session_pool import Lease
from qbackend.generation.shared_cache import link_of
from qbackend.generation.states import LayerState
from qbackend.nn.state import stock_class
from qbackend.utils import compat


@cache
def _output_class(stock_forward: Callable[..., object]) -> type[ModelOutput]:
    """What a stock forward says that it returns."""
    annotation = inspect.signature(stock_forward).return_annotation
    options = typing.get_args(annotation) or [annotation]
    outputs = (option for option in options if inspect.isclass(option) and issubclass(option, ModelOutput))
    return next(outputs, CausalLMOutputWithPast)


def forward(
    model: PreTrainedModel, engine: Engine, step: FusedStep, arguments: Arguments
) -> ModelOutput | tuple[object, ...]:
    """The model's output. Raises `NotCoveredError`, before it changes anything, for inputs that need the modules."""
    batch = _read_inputs(model, step, arguments)
    engine.warn_if_batch_shows(step, batch.num_sequences, batch.span)
    cache = cache_in(arguments)
    logits_to_keep = arguments.get("logits_to_keep", 0)
    returns_cache = _returns_cache(model, arguments)
    # A call that brings no cache often wants only the logits, and should then leave no session's memory behind.
    is_alone = cache is None and not (returns_cache and step.has_fp8_cache) and not step.static_shapes
    require_same_call(step, CallPath.FUSED_FORWARD, batch, logits_to_keep, is_alone)
    if cache is None and returns_cache:
        cache = compat.new_cache(model.config.get_text_config())
    if is_alone:
        return _output(model, arguments, _run_alone(step, batch, cache, logits_to_keep), cache)
    with _session_for(engine, step, batch, cache) as lease:
        logits = _extend(lease, batch, logits_to_keep)
    return _output(model, arguments, logits, cache)


def forward_before_checks(
    model: PreTrainedModel, engine: Engine, arguments: Arguments
) -> ModelOutput | tuple[object, ...] | None:
    """Start the next step of a cache at once, and look for edits to the model while the device runs it.

    Looking takes half as long as a large model's step. None means that the call must go through `forward`.
    """
    cache = cache_in(arguments)
    session = engine.sessions.session_behind(link_of(cache))
    if not isinstance(session, Session) or not registry().backend(session.device.type).runs_ahead:
        return None
    step = session.step
    if step.is_recurrent or step.has_collectives:
        return None
    try:
        batch = _read_inputs(model, step, arguments)
    except NotCoveredError:
        return None
    if batch.count > MOST_DRAFT_TOKENS:  # a window's ring may not be able to take so many back
        return None
    engine.read_constants_now()
    with _session_for(engine, step, batch, cache) as lease:
        logits = _extend(lease, batch, arguments.get("logits_to_keep", 0))
        lease.session.states.truncate(batch.past)
        if engine.describe(model).step is not step:
            return None
        lease.session.states.mark_written(batch.mask)
    engine.warn_if_batch_shows(step, batch.num_sequences, batch.span)
    return _output(model, arguments, logits, cache)


def _read_inputs(model: PreTrainedModel, step: FusedStep, arguments: Arguments) -> PaddedBatch:
    require_covered_call(model, text_arguments(model, arguments))
    tokens = arguments.get("input_ids")
    logits_to_keep = arguments.get("logits_to_keep", 0)
    cache = cache_in(arguments)
    if not isinstance(tokens, Tensor):
        raise NotCoveredError("the call has no input_ids")
    if has_media(model, tokens, arguments):
        raise NotCoveredError(HAS_MEDIA)
    if not isinstance(logits_to_keep, int) or logits_to_keep < 0:
        raise NotCoveredError("logits_to_keep is not a count")
    past = 0 if cache is None else int(cache.get_seq_length())
    positions = text_positions(model, arguments.get("position_ids"), past)
    batch = read_batch(step, tokens, arguments.get("attention_mask"), positions, past)
    require_usual_cache_position(arguments, past, batch.count)
    return batch


def _returns_cache(model: PreTrainedModel, arguments: Arguments) -> bool:
    given = arguments.get("use_cache")
    return model.config.get_text_config().use_cache if given is None else given


def _output(
    model: PreTrainedModel, arguments: Arguments, logits: Tensor, cache: Cache | None
) -> ModelOutput | tuple[object, ...]:
    output_class = _output_class(stock_class(model).forward)
    output = output_class(logits=logits, **{compat.CACHE: cache if _returns_cache(model, arguments) else None})
    return_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    return output if return_dict else output.to_tuple()


def _limit(batch: PaddedBatch) -> int:
    return limit_with_room(batch.past + batch.count, batch.num_sequences)


def _session_for(
    engine: Engine, step: FusedStep, batch: PaddedBatch, cache: Cache | None
) -> AbstractContextManager[Lease[Session]]:
    past_mask = batch.mask[:, : batch.past]
    return continuing(engine.sessions, step, cache, past_mask, batch.past + batch.count, _limit(batch))


def _extend(lease: Lease[Session], batch: PaddedBatch, logits_to_keep: int) -> Tensor:
    logits = lease.session.extend(batch, _limit(batch), logits_to_keep)
    lease.wait = registry().backend(logits.device.type).fetch(logits[0, 0, :1])
    return logits


def _run_alone(step: FusedStep, batch: PaddedBatch, cache: Cache | None, logits_to_keep: int) -> Tensor:
    with step.guard():
        rotary = step.rotary_tables(batch.span, step.is_long(batch.span))
        hidden = step.hidden(batch.flat(step.device), _states_in_turn(step, batch, cache), rotary)
        return step.last_logits(hidden, batch.num_sequences, logits_to_keep)


def _states_in_turn(step: FusedStep, batch: PaddedBatch, cache: Cache | None) -> Iterator[LayerState]:
    """A new state for each layer, which is written to the cache after the layer has run, so that few are held."""
    bridge = CacheBridge(batch.mask, step.dtype)
    sources = {kv_source(layer) for layer in step.spec.layers}
    shared: dict[int, LayerState] = {}
    for index, layer in enumerate(step.spec.layers):
        if (source := kv_source(layer)) is not None:
            yield shared[source]
            continue
        state = step.new_state(layer, batch.num_sequences, batch.count, batch.count)
        if index in sources:
            shared[index] = state
        yield state
        if cache is not None:
            bridge.write({index: state}, cache, past=0)
