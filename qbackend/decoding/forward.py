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
from qbackend.decoding.step import FusedStep, export_cache, import_cache

# What the fused step reads, and what it may ignore. Any other argument that is set goes to the modules.
UNDERSTOOD = (
    "attention_mask", "cache", "cache_position", "input_ids", "logits_to_keep", "past_key_values", "position_ids",
    "return_dict", "use_cache",
)  # fmt: skip
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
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


def forward(step: FusedStep, config: Any, arguments: dict[str, Any]) -> Any:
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
    work = step.new_cache(len(tokens), past + tokens.shape[1])
    if past and any(
        compat.cached_keys_and_values(cache, index)[0].shape != work[0, :, :, :past].shape
        for index in range(len(step.decoder.blocks))
    ):
        return None

    def setting(name: str) -> bool:
        return getattr(config, name) if arguments.get(name) is None else arguments[name]

    if cache is None and setting("use_cache"):
        cache = compat.new_cache(config)

    def caches() -> Iterator[Tensor]:
        for index in range(len(step.decoder.blocks)):
            if past:
                import_cache(work, *compat.cached_keys_and_values(cache, index), mask)
            yield work
            if cache is not None:
                cache.update(*export_cache(work, rows.slots), index)

    with step.guard():
        logits = step.last_logits(step.hidden(rows, caches(), step.rotary(span)), len(tokens), keep)
    output = OUTPUT_CLASSES.get(config.model_type, CausalLMOutputWithPast)(logits=logits, **{compat.CACHE: cache})
    return output if setting("return_dict") else output.to_tuple()
