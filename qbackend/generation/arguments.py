"""Decides whether a fast path covers one call. Whatever is not known to be covered raises `NotCoveredError`."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import Cache, GenerationConfig, PretrainedConfig, PreTrainedModel, StoppingCriteriaList

from qbackend.core.fused_ops import NotCoveredError
from qbackend.generation.edits import TRAINING
from qbackend.generation.shared_cache import link_of
from qbackend.nn.changes import is_hooked, is_stock
from qbackend.utils import cache_compat, compat
from qbackend.utils.dtypes import autocast_dtype_on

Arguments = Mapping[str, Any]  # of a forward, by name

READ_ARGUMENTS = frozenset(
    {
        "attention_mask",
        "cache",
        "cache_position",
        "input_ids",
        "logits_to_keep",
        "past_key_values",
        "position_ids",
        "return_dict",
        "use_cache",
        "tokenizer",  # `generate()` passes it on after making its stop strings, and no forward reads it
    }
)
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
# Other arguments are covered when they are None, or have the value that asks for nothing.
NEUTRAL_VALUES = {"is_causal": True, "synced_gpus": False, **dict.fromkeys(EXTRA_OUTPUTS, False)}
ATTENTION_NAMES = ("sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention")

# Classes whose own `prepare_inputs_for_generation` changes nothing for a text prompt...
IMAGE_ONLY_OVERRIDES = (
    "Gemma3ForConditionalGeneration",
    "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForConditionalGeneration",
    "Molmo2ForConditionalGeneration",
)
# ...and those in which it recomputes the KV cache, when LongRoPE switches to its long factors.
LONGROPE_OVERRIDES = ("Phi3ForCausalLM", "Phi4MultimodalForCausalLM", "PhimoeForCausalLM")


def cache_in(arguments: Arguments) -> Cache | None:
    """The KV cache among a call's arguments, under either of its names."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def is_batching_step(arguments: Arguments) -> bool:
    """Whether a forward is one that transformers' continuous batching makes when it runs the modules."""
    return type(cache_in(arguments)).__module__.startswith("transformers.generation.continuous_batching")


def config_refusal(config: PretrainedConfig) -> str | None:
    """Why the config sends every call to the modules, if it does."""
    for name in EXTRA_OUTPUTS:
        if getattr(config, name, False) or getattr(config.get_text_config(), name, False):
            return f"config.{name} is set"
    attention = compat.attention_name(config.get_text_config())
    if attention is None or attention == "eager":
        return None
    if attention not in ATTENTION_NAMES or not all(map(is_stock, compat.attention_functions(attention))):
        return f"the attention function {attention!r} is not one of transformers' own"
    return None


def require_covered_call(model: PreTrainedModel, arguments: Arguments) -> None:
    """Check what `model(...)` and `generate()` have in common: the arguments, and the state of the thread."""
    for name, value in arguments.items():
        if name not in READ_ARGUMENTS and value is not None and value is not NEUTRAL_VALUES.get(name):
            raise NotCoveredError(f"the call passes {name}=")
    if autocast_dtype_on(model.device.type) not in (None, model.dtype):
        raise NotCoveredError("autocast asks for another dtype than the model's")
    cache = cache_in(arguments)
    if cache is not None:
        _require_plain_cache(cache)


def _require_plain_cache(cache: Cache) -> None:
    if type(cache) is not transformers.DynamicCache or not compat.has_plain_layers(cache):
        raise NotCoveredError(f"the call passes a {type(cache).__name__} that is not a plain DynamicCache")
    may_need_gradients = torch.is_grad_enabled() and link_of(cache) is None
    if may_need_gradients and any(tensor.requires_grad for tensor in compat.cached_tensors(cache)):
        raise NotCoveredError(TRAINING)


def require_covered_loop(model: PreTrainedModel, config: GenerationConfig) -> None:
    """Check that transformers' own loop would do no more than qbackend's does."""
    if is_hooked([model]):
        raise NotCoveredError("the model has forward hooks or a replaced forward")
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name):
            raise NotCoveredError(f"the call passes {name}=")
    if reason := override_refusal(model):
        raise NotCoveredError(reason)


def require_no_rope_switch(model: PreTrainedModel, prompt_length: int, limit: int) -> None:
    """Check that a generation stops short of where transformers fills the cache again, or starts past it."""
    if _defining_class(model.prepare_inputs_for_generation) in LONGROPE_OVERRIDES:
        switch = getattr(model.config, "original_max_position_embeddings", None)
        if switch and prompt_length <= switch < limit:
            raise NotCoveredError(f"the generation may pass {switch} tokens, where LongRoPE rescales the cache")


def _defining_class(method: object) -> str:
    return getattr(method, "__qualname__", "").partition(".")[0]


def override_refusal(model: PreTrainedModel | type[PreTrainedModel]) -> str | None:
    """Why transformers' loop would prepare this model's inputs in a way of its own, if it would.

    PEFT's prompt tuning, for one, replaces `prepare_inputs_for_generation` for the length of a call.
    """
    for name in compat.LOOP_METHODS:
        method = getattr(model, name, None)
        if method is None:
            continue
        is_known = _defining_class(method) in ("GenerationMixin", *IMAGE_ONLY_OVERRIDES, *LONGROPE_OVERRIDES)
        if not is_known or not is_stock(method):
            return f"the model's {name} is overridden"
    return None


def length_limit(criteria: StoppingCriteriaList, prompt_length: int) -> int:
    """The most tokens that a generation can reach. A caller's own criterion replaces the config's `max_length`."""
    limits = [criterion.max_length for criterion in criteria if type(criterion) is transformers.MaxLengthCriteria]
    if not limits:
        raise NotCoveredError("the generation has no MaxLengthCriteria")
    return max(min(limits), prompt_length + 1)


def cached_length(ids: Tensor, arguments: Arguments, config: GenerationConfig) -> int:
    """How many of a generation's prompt tokens its cache already holds."""
    cache = cache_in(arguments)
    past = 0 if cache is None else int(cache.get_seq_length())
    length = ids.shape[1]
    mask = arguments.get("attention_mask")
    mask_length = cache_compat.mask_length(config, ids) if mask is None else mask.shape[-1]
    if past and (past >= length or mask_length != length):
        raise NotCoveredError("input_ids does not hold the cache's tokens and then new ones")
    require_usual_cache_position(arguments, past, length - past)
    return past


def prompt_mask(tokens: Tensor, arguments: Arguments) -> Tensor:
    """The attention mask of a generation's prompt, which must be padded on the left."""
    mask = arguments.get("attention_mask")
    if mask is None:
        return torch.ones_like(tokens)
    if mask.shape != tokens.shape or not mask[:, -1].all():
        raise NotCoveredError("the prompts are padded on the right, or the mask has another shape")
    return mask


def prompt_positions(mask: Tensor, given: Tensor | None, past: int) -> Tensor:
    """The positions of the prompt's tokens after the first `past`, for each sequence."""
    new_mask = mask[:, past:]
    positions = (mask.long().cumsum(1) - 1).clamp(min=0)[:, past:] if given is None else given
    if positions.shape[1:] != new_mask.shape[1:] or positions.is_floating_point():
        raise NotCoveredError("position_ids is not one integer for each token")
    return positions.expand_as(new_mask)


def require_usual_cache_position(arguments: Arguments, past: int, count: int) -> None:
    """Check that `cache_position` counts on from the cache. Releases of transformers differ on what others mean."""
    given = arguments.get("cache_position")
    if given is not None and given.tolist() != list(range(past, past + count)):
        raise NotCoveredError("cache_position does not follow on from the cache")
