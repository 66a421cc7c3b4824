"""`model(...)` through the fused step, reading and extending an ordinary transformers cache."""

import inspect
import typing
from collections.abc import Callable, Iterator
from functools import cache

from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from qbackend.core.fused_ops import NotCoveredError, TokenBatch
from qbackend.core.registry import registry
from qbackend.generation.arguments import Arguments, cache_in, require_covered_call, require_usual_cache_position
from qbackend.generation.cache_bridge import CacheBridge, require_usable_cache
from qbackend.generation.engine import Engine
from qbackend.generation.fused_step import FusedStep, kv_source
from qbackend.generation.multimodal import HAS_MEDIA, has_media, text_arguments, text_positions
from qbackend.generation.session import Session
from qbackend.generation.states import LayerState
from qbackend.nn.state import stock_class
from qbackend.utils import compat

MOST_REPLAYED_BYTES = 2**29  # of cache: a recorded step needs a second copy of all of it, and not of one layer's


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
    batch, span = step.token_batch(tokens, mask, text_positions(model, arguments.get("position_ids"), past), past)
    batch_size, count = tokens.shape
    require_usual_cache_position(arguments, past, count)
    cache_bytes = 0 if cache is None else require_usable_cache(step, cache, batch_size, past)

    engine.warn_if_batch_shows(step, batch_size, span)

    text_config = model.config.get_text_config()
    use_cache = text_config.use_cache if arguments.get("use_cache") is None else arguments["use_cache"]
    return_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    if cache is None and use_cache:
        cache = compat.new_cache(text_config)
    bridge = CacheBridge(mask, past, count, step.device)
    if cache is not None and count == 1 and 0 < cache_bytes <= MOST_REPLAYED_BYTES:
        with engine.session((step, batch_size), lambda: Session(step, batch_size)) as session:
            session.resume(batch, span, length=past + 1, limit=past + 1)
            logits = _replay_step(session, cache, bridge)
    else:
        with step.guard():
            states = _states_in_turn(step, batch, past, cache, bridge)
            hidden = step.hidden(batch, states, step.rotary_tables(span, step.is_long(span)))
            logits = step.last_logits(hidden, batch_size, logits_to_keep)

    output_class = _output_class(stock_class(model).forward)
    output = output_class(logits=logits, **{compat.CACHE: cache if use_cache else None})
    return output if return_dict else output.to_tuple()


def _replay_step(session: Session, cache: Cache, bridge: CacheBridge) -> Tensor:
    """Decode one token with the recorded step, over a copy of the whole cache."""
    bridge.read_all(session.step, session.states, cache)
    logits = session.replay()[:, None].clone()
    bridge.write_all(session.step, session.states, cache)
    # Wait for the device, since the session's next user may be on another stream.
    registry().backend(session.device.type).fetch(logits[:1, 0, :1])()
    return logits


def _states_in_turn(
    step: FusedStep, batch: TokenBatch, past: int, cache: Cache | None, bridge: CacheBridge
) -> Iterator[LayerState]:
    """Each layer's state, read from the cache before the layer runs and written to it after, so that few are held."""
    batch_size, count = batch.tokens.shape
    sources = {kv_source(layer) for layer in step.spec.layers}
    shared: dict[int, LayerState] = {}
    for index, layer in enumerate(step.spec.layers):
        source = kv_source(layer)
        state = step.new_state(layer, batch_size, past + count, count) if source is None else shared[source]
        if index in sources:
            shared[index] = state
        if cache is not None and past:
            bridge.read(layer, state, cache, index)
        yield state
        if cache is not None:
            bridge.write(layer, state, cache, index)
