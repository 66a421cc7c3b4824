"""What differs between transformers 4.55 and the releases of transformers 5."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

IS_V5 = int(transformers.__version__.split(".")[0]) >= 5
DTYPE = "dtype" if IS_V5 else "torch_dtype"
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"


def config_dtype(config: Any) -> torch.dtype | None:
    dtype = getattr(config, DTYPE, None) or getattr(config, "dtype", None)
    return getattr(torch, dtype, None) if isinstance(dtype, str) else dtype


def new_cache(config: Any) -> Any:
    return transformers.DynamicCache(config=config) if IS_V5 else transformers.DynamicCache()


def cached_keys_and_values(cache: Any, layer: int) -> tuple[Tensor, Tensor]:
    return cache.layers[layer].keys, cache.layers[layer].values


def forward_parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def takes_static_cache(model: Any) -> bool:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    is_plain = kinds <= {"full_attention", "sliding_attention"} and not getattr(model, "_is_stateful", False)
    return is_plain and getattr(model, "_can_compile_fullgraph", False) and CACHE in forward_parameters(model)


def static_cache(model: Any, sequences: int, capacity: int) -> Any:
    """With full-length layers throughout: a sliding one counts in Python, and the mask applies the window anyway."""
    if not IS_V5:
        sizes = {"max_batch_size": sequences, "max_cache_len": capacity}
        return transformers.StaticCache(config=model.config, device=model.device, dtype=model.dtype, **sizes)
    cache = transformers.StaticCache(config=model.config, max_cache_len=capacity)
    cache.layers = [transformers.cache_utils.StaticLayer(capacity) for _ in cache.layers]
    return cache


def seek(cache: Any, slots: Tensor) -> None:
    """Later releases count in the cache, where earlier ones take `cache_position`."""
    for layer in cache.layers:
        if isinstance(getattr(layer, "cumulative_length", None), Tensor):
            layer.cumulative_length.copy_(slots[0])


def is_output_recorder(hook: Callable[..., Any]) -> bool:
    """Version 5 leaves these hooks in place once hidden states have been asked for. They are idle otherwise."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def has_plain_fused_experts(module: Any) -> bool:
    """Version 5 holds a layer's experts in two 3-D parameters. Some models add biases, norms or gates of their own."""
    unusual = any(getattr(module, name, False) for name in ("has_bias", "is_transposed", "has_post_expert_norm"))
    gate = getattr(getattr(module, "_apply_gate", None), "__name__", "")
    has_layout = module._parameters.keys() == {"gate_up_proj", "down_proj"} and getattr(module, "is_concatenated", True)
    return has_layout and gate == "_default_apply_gate" and not unusual


def expert_layer_names(model: Any) -> tuple[str, str, str]:
    """What this architecture's checkpoints call an expert's gate, up and down projections."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    patterns = (pattern for rule in get_model_conversion_mapping(model) for pattern in rule.source_patterns)
    return ("w1", "w3", "w2") if any("w1" in pattern for pattern in patterns) else ("gate_proj", "up_proj", "down_proj")


def names_on_disk(model: Any, layers: list[str]) -> dict[str, str | None]:
    """What a checkpoint calls each layer, or None if saving does more to its weight than rename it."""
    if not IS_V5:
        return {name: name for name in layers}
    from transformers.core_model_loading import revert_weight_conversion

    weights = {name: torch.empty(model.get_submodule(name).weight.shape, device="meta") for name in layers}
    saved = revert_weight_conversion(model, {f"{name}.weight": weight for name, weight in weights.items()})
    keys = {id(weight): key.removesuffix(".weight") for key, weight in saved.items()}
    return {name: keys.get(id(weight)) for name, weight in weights.items()}


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the progress bar and tables of a load that qbackend reports on itself."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
