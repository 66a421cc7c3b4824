"""`model(...)` through the fused step, reading and extending an ordinary transformers cache."""

import inspect
import typing
from collections.abc import Callable, Iterator
from functools import cache

from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.registry import registry
from qbackend.generation.arguments import Arguments, cache_in, require_covered_call, require_usual_cache_position
from qbackend.generation.batches import PaddedBatch, read_batch
from qbackend.generation.cache_bridge import CacheBridge
from qbackend.generation.continuation import continuing, limit_with_room
from qbackend.generation.engine import Engine
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.multimodal import HAS_MEDIA, has_media, text_arguments, text_positions
from qbackend.generation.segments import kv_source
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
    require_covered_call(model, text_arguments(model, arguments))
    tokens = arguments.get("input_ids")
    mask = arguments.get("attention_mask")
    logits_to_keep = arguments.get("logits_to_keep", 0)
    cache = cache_in(arguments)
    if not isinstance(tokens, Tensor):
        raise NotCoveredError("the call has no input_ids")
    if has_media(model, tokens, arguments):
        raise NotCoveredError(HAS_MEDIA)
    if not isinstance(logits_to_keep, int) or logits_to_keep < 0:
        raise NotCoveredError("logits_to_keep is not a count")
    past = 0 if cache is None else int(cache.get_seq_length())
    batch = read_batch(step, tokens, mask, text_positions(model, arguments.get("position_ids"), past), past)
    require_usual_cache_position(arguments, past, batch.count)

    engine.warn_if_batch_shows(step, batch.num_sequences, batch.span)

    text_config = model.config.get_text_config()
    use_cache = text_config.use_cache if arguments.get("use_cache") is None else arguments["use_cache"]
    return_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    # A call that brings no cache often wants only the logits, and should then leave no session's memory behind.
    is_alone = cache is None and not (use_cache and step.has_fp8_cache)
    if cache is None and use_cache:
        cache = compat.new_cache(text_config)
    if is_alone:
        logits = _run_alone(step, batch, cache, logits_to_keep)
    else:
        logits = _run_in_session(engine, step, batch, cache, logits_to_keep)

    output_class = _output_class(stock_class(model).forward)
    output = output_class(logits=logits, **{compat.CACHE: cache if use_cache else None})
    return output if return_dict else output.to_tuple()


def _run_in_session(
    engine: Engine, step: FusedStep, batch: PaddedBatch, cache: Cache | None, logits_to_keep: int
) -> Tensor:
    length = batch.past + batch.count
    limit = limit_with_room(length, batch.num_sequences)
    with continuing(engine.sessions, step, cache, batch.mask[:, : batch.past], length, limit) as lease:
        logits = lease.session.extend(batch, limit, logits_to_keep)
        lease.wait = registry().backend(step.device.type).fetch(logits[0, 0, :1])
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
