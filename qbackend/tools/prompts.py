"""Turns what a user asks into a model's inputs, and checks them. The model needs no weights for that."""

from collections.abc import Sequence
from typing import cast

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qbackend.checkpoints.source import Source
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.utils.text import Conversation, render_chat, require_unicode

Inputs = dict[str, Tensor]

LONGEST_PROMPT = 2**23  # in characters, which is about two million tokens


def vocabulary_size(model: PreTrainedModel) -> int:
    """The number of rows in the model's table of token embeddings."""
    return cast(Tensor, model.get_input_embeddings().weight).shape[0]


def max_seq_len(model: PreTrainedModel) -> int:
    """The most tokens that the model takes, prompt and answer together."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def text_generator(skeleton: nn.Module) -> PreTrainedModel:
    """The model itself. Raises unless it generates text from text."""
    model = cast(PreTrainedModel, skeleton)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise OptionError(f"{type(model).__name__} does not generate text from text. Use qbackend.load from Python.")
    return model


def require_usable_text(text: str) -> None:
    """Refuse what a tokenizer would fail on, or spend minutes on."""
    if len(text) > LONGEST_PROMPT:
        raise OptionError(f"The prompt is too long: the limit is {LONGEST_PROMPT:,} characters.")
    require_unicode(text, "The prompt")


def require_fit(model: PreTrainedModel, ids: Sequence[int], context: int) -> None:
    """Raise unless the model knows these tokens, and `context` leaves room for an answer after them."""
    if not 1 <= len(ids) < context:
        raise OptionError(f"The prompt has {len(ids)} tokens, and there is room for 1 to {context - 1}.")
    vocabulary = vocabulary_size(model)
    if max(ids) >= vocabulary:
        raise CheckpointError(
            f"The tokenizer gives the id {max(ids)}, and the model has only {vocabulary} tokens. "
            "They are not of the same model."
        )


def opening_turns(system: str | None) -> list[dict[str, str]]:
    """The turns that come before the user's first."""
    return [] if system is None else [{"role": "system", "content": system}]


def encode_turns(tokenizer: PreTrainedTokenizerBase, turns: Conversation) -> list[int]:
    """The tokens of a conversation in the chat template, up to where the model's answer starts."""
    text = render_chat(tokenizer, turns, add_generation_prompt=True)
    require_usable_text(text)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def encode_prompt(
    skeleton: nn.Module, tokenizer: PreTrainedTokenizerBase, prompt: str, system: str | None = None
) -> Inputs:
    """Tokenize a prompt, in the chat template if there is one."""
    model = text_generator(skeleton)
    require_usable_text(prompt)
    if tokenizer.chat_template:
        ids = encode_turns(tokenizer, [*opening_turns(system), {"role": "user", "content": prompt}])
    elif system is None:
        ids = tokenizer(prompt, verbose=False)["input_ids"]
    else:
        raise OptionError("The model has no chat template, so it takes no system prompt.")
    require_fit(model, ids, max_seq_len(model))
    return {"input_ids": torch.tensor([ids])}


def reads_media(skeleton: nn.Module) -> bool:
    """Whether the model has a part for images or sound."""
    config = cast(PreTrainedModel, skeleton).config
    return any(getattr(config, part, None) is not None for part in ("vision_config", "audio_config"))


def load_processor(source: Source) -> transformers.ProcessorMixin:
    """What prepares images and sound for a model that `reads_media`."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(source.name, **source.tokenizer_options)
    except Exception as error:  # its failures come as half a dozen types
        raise CheckpointError(f"Cannot load the processor of {source.name!r}: {first_line(error)}") from error
    if not isinstance(processor, transformers.ProcessorMixin):
        raise CheckpointError(f"{source.name!r} has a tokenizer, but no processor for images.")
    return processor


def encode_with_images(source: Source, prompt: str, images: Sequence[str], system: str | None = None) -> Inputs:
    """A prompt about some images, each of which is a file or a URL."""
    model = text_generator(source.skeleton)
    if not reads_media(model):
        raise OptionError(f"{type(model).__name__} does not read images.")
    require_usable_text(f"{system or ''}{prompt}")
    processor = load_processor(source)
    parts = [{"type": "image", "image": _read_image(image)} for image in images]
    turns: list = [{**turn, "content": [{"type": "text", "text": system}]} for turn in opening_turns(system)]
    turns.append({"role": "user", "content": [*parts, {"type": "text", "text": prompt}]})
    try:
        encoded = processor.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise OptionError(f"The model's processor does not take this prompt: {first_line(error)}") from error
    inputs = dict(cast(Inputs, encoded))
    require_fit(model, inputs["input_ids"][0].tolist(), max_seq_len(model))
    return inputs


def _read_image(name: str) -> object:
    try:
        return transformers.image_utils.load_image(name)
    except Exception as error:  # Pillow, the network and base64 each have their own
        raise OptionError(f"Cannot read the image {name!r}: {first_line(error)}") from error
