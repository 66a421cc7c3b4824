"""What vision-language wrappers add to a call. The stock forward does a prompt with images, and the fused step text."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.generation.families import FAMILIES
from qbackend.generation.reader.parts import text_model

HAS_MEDIA = "the prompt has images, video or audio"
# They matter only to the prompt: later tokens see them through the cache.
MEDIA_ARGUMENTS = frozenset(
    {
        "image_grid_thw",
        "image_hidden_states",
        "image_position_ids",
        "image_sizes",
        "input_features",
        "input_features_mask",
        "mm_encoder_outputs",
        "num_frames_per_video",
        "pixel_attention_mask",
        "pixel_values",
        "pixel_values_videos",
        "video_grid_thw",
        "video_position_ids",
    }
)
TOKEN_TYPES = frozenset({"mm_token_type_ids", "token_type_ids"})  # zero for text
PLACEHOLDER_TOKENS = ("audio_token_id", "image_token_id", "video_token_id")


def is_wrapper(model: PreTrainedModel) -> bool:
    family = FAMILIES.get(type(model).__name__)
    return family is not None and bool(family.text_models)


def text_arguments(model: PreTrainedModel, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """A call's arguments, less those that describe a wrapper's images, video and audio."""
    if not is_wrapper(model):
        return arguments
    return {name: value for name, value in arguments.items() if name not in MEDIA_ARGUMENTS | TOKEN_TYPES}


def has_media(model: PreTrainedModel, tokens: Tensor, arguments: Mapping[str, Any]) -> bool:
    """Whether a wrapper's inputs are more than text."""
    if not is_wrapper(model):
        return False
    given = [arguments.get(name) for name in MEDIA_ARGUMENTS]
    if any(
        any(x is not None for x in value.values()) if isinstance(value, dict) else value is not None for value in given
    ):
        return True
    new_types = [arguments[name][:, -tokens.shape[-1] :] for name in TOKEN_TYPES if arguments.get(name) is not None]
    placeholders = [getattr(model.config, name, None) for name in PLACEHOLDER_TOKENS]
    marks = [*new_types, *(tokens == token for token in placeholders if token is not None)]
    return any(bool(mark.any()) for mark in marks)


def text_positions(model: PreTrainedModel, positions: Tensor | None, past: int) -> Tensor | None:
    """One position for each token. Qwen's models give three, for time, height and width, which are equal for text."""
    if not hasattr(getattr(text_model(model), "rotary_emb", None), "mrope_section"):
        return positions
    if positions is None:
        offsets = getattr(model.base_model, "rope_deltas", None)
        if past and offsets is not None and offsets.any():
            raise NotCoveredError("the model offsets positions after an image, and the call gives none")
        return None
    if positions.ndim != 3:
        return positions
    # A fourth row comes first, and counts tokens. It may be ahead of the others, but must keep pace with them.
    is_text = torch.equal(positions[-3:], positions[-1].expand_as(positions[-3:]))
    if not is_text or (positions[0] - positions[-1]).diff().any():
        raise NotCoveredError(HAS_MEDIA)
    return positions[-1]
