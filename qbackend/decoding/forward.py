"""`model(...)` through the fused step, reading and extending an ordinary transformers cache."""

from collections.abc import Iterator
from typing import Any

import transformers
from torch import Tensor
from transformers.modeling_outputs import (
    CausalLMOutputWithCrossAttentions,
    CausalLMOutputWithPast,
    MoeCausalLMOutputWithPast,
)

from qbackend import compat
from qbackend.decoding.engine import Engine
from qbackend.decoding.session import Session
from qbackend.decoding.step import CacheBridge, FusedStep
from qbackend.registry import registry

# What the fused step reads, and what it may ignore. Any other argument that is set goes to the modules.
UNDERSTOOD = (
    "attention_mask", "cache", "cache_position", "input_ids", "logits_to_keep", "past_key_values", "position_ids",
    "return_dict", "use_cache",
)  # fmt: skip
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
MOST_REPLAYED_BYTES = 2**29  # of cache: a recorded step needs a second copy of all of it, and not of one block's
OUTPUT_CLASSES = {
    "gpt2": CausalLMOutputWithCrossAttentions,
    "mixtral": MoeCausalLMOutputWithPast,
    "qwen3_moe": MoeCausalLMOutputWithPast,
}


def covers(config: Any, arguments: dict[str, Any]) -> bool:
    if any(getattr(config, name, False) for name in EXTRA_OUTPUTS):
        return False
    if any(value is not None and value is not False and name not in UNDERSTOOD for name, value in arguments.items()):
        return False
    cache = cache_in(arguments)
    return cache is None or (type(cache) is transformers.DynamicCache and not getattr(cache, "offloading", False))


def cache_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in ("cache", "past_key_values") if arguments.get(name) is not None), None)


def forward(engine: Engine, step: FusedStep, config: Any, arguments: dict[str, Any]) -> Any:
    """The model's output, or None if the call is one for the modules."""
    tokens, mask, positions = (arguments.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    cache, keep = cache_in(arguments), arguments.get("logits_to_keep", 0)
    if not isinstance(tokens, Tensor) or not isinstance(keep, int) or keep < 0:
        return None
    past = 0 if cache is None else int(cache.get_seq_length())
    if positions is None and arguments.get("cache_position") is not None:
        positions = arguments["cache_position"][None]
    if (found := step.rows(tokens, mask, positions, past)) is None:
        return None
    rows, span = found
    (sequences, count), attention = tokens.shape, step.decoder.blocks[0].attention
    earlier = [compat.cached_keys_and_values(cache, index) for index in range(len(step.decoder.blocks) if past else 0)]
    if any(keys.shape != (sequences, attention.kv_heads, past, attention.head_size) for keys, _ in earlier):
        return None
    is_replayed = count == 1 and 0 < sum(2 * keys.nbytes for keys, _ in earlier) <= MOST_REPLAYED_BYTES
    del earlier  # so that each block's is freed as it is replaced

    def setting(name: str) -> bool:
        return getattr(config, name) if arguments.get(name) is None else arguments[name]

    if cache is None and setting("use_cache"):
        cache = compat.new_cache(config)
    bridge = CacheBridge(rows.slots, mask, past)

    def one_at_a_time(work: Tensor) -> Iterator[Tensor]:
        for index in range(len(step.decoder.blocks)):
            if past:
                bridge.fill(work, *compat.cached_keys_and_values(cache, index))
            yield work
            if cache is not None:
                cache.update(*bridge.new_entries(work), index)

    if is_replayed:
        with engine.session((step, sequences), lambda: Session(step, sequences)) as session:
            session.resume(rows, span, past)
            for index, work in enumerate(session.caches):
                bridge.fill(work, *compat.cached_keys_and_values(cache, index))
            logits = session.replay()[:, None].clone()
            for index, work in enumerate(session.caches):
                cache.update(*bridge.new_entries(work), index)
            registry().backend(step.device.type).fetch(logits[:1, 0, :1])()  # its next user may be on another stream
    else:
        with step.guard():
            caches = one_at_a_time(step.new_cache(sequences, past + count))
            logits = step.last_logits(step.hidden(rows, caches, step.rotary(span)), sequences, keep)
    output = OUTPUT_CLASSES.get(config.model_type, CausalLMOutputWithPast)(logits=logits, **{compat.CACHE: cache})
    return output if setting("return_dict") else output.to_tuple()
