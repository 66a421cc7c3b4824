"""What qbackend knows of the insides of transformers' dynamic cache, to keep its tokens in a session for a while.

tests/test_shared_cache.py holds each of them to what is assumed of it.
"""

from typing import Any

import torch
import transformers
from torch import Tensor

ASSISTED_METHOD = "_assisted_decoding"
LAYER_SETTINGS = ("is_initialized", "record_past", "sliding_window")  # attributes that more tokens do not change
# A subclass with this set to None is not registered as the class for a type of layer.
LAYER_TYPE_ATTRIBUTE = "_layer_type"


def window_of(cache: transformers.Cache, layer: int) -> int | None:
    """The sliding window past which a layer drops its tokens, or None if it keeps them all."""
    held = cache.layers[layer] if layer < len(cache.layers) else None
    return None if getattr(held, "record_past", False) else getattr(held, "sliding_window", None)


def skip_tokens(cache: transformers.Cache, layer: int, count: int) -> None:
    """Have a layer with a sliding window count tokens that it would have dropped anyway."""
    held: Any = cache.layers[layer]
    held.cumulative_length += count


def drop_tokens(cache: transformers.Cache, layer: int) -> None:
    """Empty an attention layer, and let go of its memory."""
    held: Any = cache.layers[layer]
    held.keys = held.keys[:, :, :0].clone()
    held.values = held.values[:, :, :0].clone()
    if hasattr(held, "cumulative_length"):
        held.cumulative_length = 0


def cropped_length(length: int, argument: int) -> int:
    """What `crop(argument)` leaves of `length` tokens. Releases differ on what the argument means, so this asks."""
    layer: Any = transformers.cache_utils.DynamicLayer()
    layer.keys = layer.values = torch.empty((), device="cpu").expand(1, 1, length, 1)
    layer.is_initialized = True
    layer.crop(argument)
    return layer.keys.shape[2]


def mask_length(config: transformers.GenerationConfig, ids: Tensor) -> int:
    """The length of the mask that `generate()` was given, which later releases drop if it hides nothing."""
    return getattr(config, "_mask_length", ids.shape[1])


def takes_dynamic_cache(model: transformers.PreTrainedModel) -> bool:
    """Whether `generate()` continues a plain `DynamicCache` for this model. Some have a class of their own."""
    generator: Any = model
    return not model.config.is_encoder_decoder and generator._supports_default_dynamic_cache()


def new_dynamic_cache(model: transformers.PreTrainedModel) -> transformers.DynamicCache:
    """An empty one, as `generate()` makes it. transformers 4.55 has one kind of layer in it, and reads no config."""
    if hasattr(transformers.cache_utils, "DynamicSlidingWindowLayer"):
        return transformers.DynamicCache(config=model.config.get_text_config(decoder=True))
    return transformers.DynamicCache()


def can_crop(cache: transformers.Cache) -> bool:
    """Whether every layer still has all its tokens. A recurrent state or a full window cannot give any back."""
    length = cache.get_seq_length()
    for index, layer in enumerate(cache.layers):
        # By name, since a layer that the fused step stands behind has a subclass with the same one.
        if type(layer).__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer"):
            return False
        if (window := window_of(cache, index)) is not None and window <= length:
            return False
    return True
