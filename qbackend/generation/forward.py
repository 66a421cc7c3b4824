"""`model(...)` through the fused step, reading and extending an ordinary transformers cache."""

from collections.abc import Iterator

from torch import Tensor
from transformers import Cache, PretrainedConfig
from transformers.modeling_outputs import (
    CausalLMOutputWithCrossAttentions,
    CausalLMOutputWithPast,
    MoeCausalLMOutputWithPast,
)
from transformers.utils import ModelOutput

from qbackend.core.fused_ops import NotCoveredError, Rows
from qbackend.core.registry import registry
from qbackend.generation.arguments import Arguments, cache_in, require_usual_cache_position
from qbackend.generation.cache_bridge import CacheBridge
from qbackend.generation.engine import Engine
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.session import Session
from qbackend.utils import compat

MOST_REPLAYED_BYTES = 2**29  # of cache: a recorded step needs a second copy of all of it, and not of one block's
OUTPUT_CLASSES: dict[str, type[ModelOutput]] = {
    "gpt2": CausalLMOutputWithCrossAttentions,
    "mixtral": MoeCausalLMOutputWithPast,
    "qwen3_moe": MoeCausalLMOutputWithPast,
}


def forward(
    engine: Engine, step: FusedStep, config: PretrainedConfig, arguments: Arguments
) -> ModelOutput | tuple[object, ...]:
    """The model's output. Raises `NotCoveredError`, before it changes anything, for inputs that need the modules."""
    tokens = arguments.get("input_ids")
    mask = arguments.get("attention_mask")
    logits_to_keep = arguments.get("logits_to_keep", 0)
    cache = cache_in(arguments)
    if not isinstance(tokens, Tensor):
        raise NotCoveredError("the call has no input_ids")
    if not isinstance(logits_to_keep, int) or logits_to_keep < 0:
        raise NotCoveredError("logits_to_keep is not a count")
    past = 0 if cache is None else int(cache.get_seq_length())
    rows, next_position = step.rows(tokens, mask, arguments.get("position_ids"), past)
    batch_size, count = tokens.shape
    require_usual_cache_position(arguments, past, count)
    cache_bytes = _cache_bytes(step, cache, batch_size, past) if cache is not None and past else 0

    def setting(name: str) -> bool:
        return getattr(config, name) if arguments.get(name) is None else arguments[name]

    if cache is None and setting("use_cache"):
        cache = compat.new_cache(config)
    bridge = CacheBridge(rows.slots, mask, past)
    if cache is not None and count == 1 and 0 < cache_bytes <= MOST_REPLAYED_BYTES:
        with engine.session((step, batch_size), lambda: Session(step, batch_size)) as session:
            session.resume(rows, next_position, past)
            logits = _replay_step(session, cache, bridge)
    else:
        with step.guard():
            logits = _run_step(step, rows, next_position, past, cache, bridge, logits_to_keep)

    output_class = OUTPUT_CLASSES.get(config.model_type, CausalLMOutputWithPast)
    output = output_class(logits=logits, **{compat.CACHE: cache if setting("use_cache") else None})
    return output if setting("return_dict") else output.to_tuple()


def _cache_bytes(step: FusedStep, cache: Cache, batch_size: int, past: int) -> int:
    """The size of a cache, which must hold all `past` tokens of every block, as the step would have written them."""
    attention = step.decoder.blocks[0].attention
    expected = ((batch_size, attention.kv_heads, past, attention.head_size), step.dtype, step.device)
    tensors = compat.cached_tensors(cache)[: 2 * len(step.decoder.blocks)]
    fitting = [tensor for tensor in tensors if (tensor.shape, tensor.dtype, tensor.device) == expected]
    if len(fitting) < 2 * len(step.decoder.blocks):
        raise NotCoveredError("the KV cache does not hold every token of every block in the model's dtype")
    return sum(tensor.nbytes for tensor in fitting)


def _replay_step(session: Session, cache: Cache, bridge: CacheBridge) -> Tensor:
    """Decode one token with the recorded step, over a copy of the whole cache."""
    for index, block_cache in enumerate(session.caches):
        bridge.load_past(block_cache, cache, index)
    logits = session.replay()[:, None].clone()
    for index, block_cache in enumerate(session.caches):
        bridge.store_new(block_cache, cache, index)
    # Wait for the device, since the session's next user may be on another stream.
    registry().backend(session.device.type).fetch(logits[:1, 0, :1])()
    return logits


def _run_step(
    step: FusedStep,
    rows: Rows,
    next_position: int,
    past: int,
    cache: Cache | None,
    bridge: CacheBridge,
    logits_to_keep: int,
) -> Tensor:
    """Run the step unrecorded. The blocks take turns in one block's worth of cache."""
    batch_size, count = rows.tokens.shape
    block_cache = step.new_cache(batch_size, past + count)

    def caches() -> Iterator[Tensor]:
        for index in range(len(step.decoder.blocks)):
            if cache is not None and past:
                bridge.load_past(block_cache, cache, index)
            yield block_cache
            if cache is not None:
                bridge.store_new(block_cache, cache, index)

    hidden = step.hidden(rows, caches(), step.rotary(next_position))
    return step.last_logits(hidden, batch_size, logits_to_keep)
