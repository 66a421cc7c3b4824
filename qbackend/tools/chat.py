"""Streams a model's answer to a prompt."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from qbackend.errors import CheckpointError, OptionError, PlacementError, QBackendError, first_line
from qbackend.utils.tables import printable
from qbackend.utils.text import render_chat, require_unicode

# Below the least, sampling is greedy in all but name, and dividing by the temperature can overflow.
LEAST_TEMPERATURE = 1e-6
MOST_TEMPERATURE = 1e6
# For one sequence that is decoded a token at a time, whatever search a checkpoint asks for.
ONE_STREAM = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "num_return_sequences": 1,
    "penalty_alpha": None,
    "dola_layers": None,
    "force_words_ids": None,
    "token_healing": False,
    "return_dict_in_generate": False,
}


class _Printer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        shown = printable(text, keep="\n\t") if sys.stdout.isatty() else text
        print(shown, end="\n" if stream_end else "", flush=True)


def overrides(model: Any, wanted: Mapping[str, object]) -> dict[str, Any]:
    """Those of the wanted settings that the model's generation config sets otherwise."""
    config = model.generation_config
    return {name: value for name, value in wanted.items() if getattr(config, name, None) not in (None, value)}


@contextmanager
def explained_failures() -> Iterator[None]:
    """Name the cause when `generate()` fails on a checkpoint's own settings, or for want of memory."""
    try:
        yield
    except (OSError, QBackendError):  # the first comes from the stream that is written to
        raise
    except torch.OutOfMemoryError as error:
        raise PlacementError(f"Ran out of memory while generating: {first_line(error)}") from error
    except Exception as error:  # each setting fails in its own way
        raise CheckpointError(
            f"The model cannot generate, perhaps for a setting in its generation_config.json: {first_line(error)}"
        ) from error


def sampling_settings(temperature: float) -> dict[str, Any]:
    """The arguments for `generate()`. A temperature of 0 is greedy."""
    if not 0 <= temperature <= MOST_TEMPERATURE:
        raise OptionError(f"The temperature must be from 0 to {MOST_TEMPERATURE:,.0f}, not {temperature}.")
    if temperature < LEAST_TEMPERATURE:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature}


def encode_prompt(model: Any, tokenizer: PreTrainedTokenizerBase, prompt: str) -> Tensor:
    """The prompt's ids, once they are known to suit the model. That may be a skeleton without weights."""
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise OptionError(f"{type(model).__name__} does not generate text from text. Use qbackend.load from Python.")
    require_unicode(prompt, "The prompt")
    if tokenizer.chat_template:
        prompt = render_chat(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
    ids = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
    longest = _positions(model) - 1
    if not 1 <= len(ids) <= longest:
        raise OptionError(f"The prompt has {len(ids)} tokens, and this model takes from 1 to {longest}.")
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if max(ids) >= vocabulary:
        raise CheckpointError(
            f"The tokenizer gives the id {max(ids)}, and the model has only {vocabulary} tokens. "
            "They are not of the same model."
        )
    return torch.tensor([ids])


def _positions(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def answer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Tensor,
    max_new_tokens: int,
    sampling: dict[str, Any],
    stream: bool,
) -> list[int]:
    """The ids of the new tokens."""
    ids = prompt.to(model.device)
    start = 1 if model.config.is_encoder_decoder else ids.shape[1]
    settings = sampling | overrides(model, ONE_STREAM)
    if stream:
        settings["streamer"] = _Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    if model.generation_config.stop_strings:
        settings["tokenizer"] = tokenizer
    count = min(max_new_tokens, _positions(model) - start)
    with explained_failures():
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings)
    return output[0, start:].tolist()
