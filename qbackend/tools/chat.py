"""Streams a model's answer to a prompt."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qbackend.errors import CheckpointError, OptionError, PlacementError, QBackendError, first_line
from qbackend.utils.tables import printable
from qbackend.utils.text import render_chat, require_unicode

# Below the minimum, sampling is greedy in all but name, and dividing by the temperature can overflow.
MIN_TEMPERATURE = 1e-6
MAX_TEMPERATURE = 1e6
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


def generate(model: PreTrainedModel, ids: Tensor, **settings: object) -> Tensor:
    """Call `model.generate`, which `PreTrainedModel` does not declare, and return the sequences."""
    return cast(Callable[..., Tensor], model.generate)(ids, **settings)


def vocabulary_size(model: PreTrainedModel) -> int:
    """The number of rows in the model's table of token embeddings."""
    return cast(Tensor, model.get_input_embeddings().weight).shape[0]


def overrides(model: PreTrainedModel, wanted: Mapping[str, object]) -> dict[str, Any]:
    """Those of the wanted settings that the model's generation config sets otherwise."""
    config = model.generation_config
    return {name: value for name, value in wanted.items() if getattr(config, name, None) not in (None, value)}


@contextmanager
def explained_failures() -> Iterator[None]:
    """Name the cause when `generate()` fails on a checkpoint's own settings, or for want of memory."""
    try:
        yield
    except (OSError, QBackendError):  # an OSError comes from stdout, not from the model
        raise
    except torch.OutOfMemoryError as error:
        raise PlacementError(f"Ran out of memory while generating: {first_line(error)}") from error
    except Exception as error:  # each setting fails in its own way
        raise CheckpointError(
            f"The model cannot generate, perhaps for a setting in its generation_config.json: {first_line(error)}"
        ) from error


def sampling_settings(temperature: float) -> dict[str, Any]:
    """The arguments for `generate()`. A temperature of 0 is greedy."""
    if not 0 <= temperature <= MAX_TEMPERATURE:
        raise OptionError(f"The temperature must be from 0 to {MAX_TEMPERATURE:,.0f}, not {temperature}.")
    if temperature < MIN_TEMPERATURE:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature}


def encode_prompt(skeleton: nn.Module, tokenizer: PreTrainedTokenizerBase, prompt: str) -> Tensor:
    """Tokenize a prompt, in the chat template if there is one, and check that it fits. The model needs no weights."""
    model = cast(PreTrainedModel, skeleton)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise OptionError(f"{type(model).__name__} does not generate text from text. Use qbackend.load from Python.")
    require_unicode(prompt, "The prompt")
    if tokenizer.chat_template:
        prompt = render_chat(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
    ids = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
    max_length = _max_seq_len(model) - 1
    if not 1 <= len(ids) <= max_length:
        raise OptionError(f"The prompt has {len(ids)} tokens, and this model takes from 1 to {max_length}.")
    vocabulary = vocabulary_size(model)
    if max(ids) >= vocabulary:
        raise CheckpointError(
            f"The tokenizer gives the id {max(ids)}, and the model has only {vocabulary} tokens. "
            "They are not of the same model."
        )
    return torch.tensor([ids])


def _max_seq_len(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Tensor,
    max_new_tokens: int,
    sampling: dict[str, Any],
    stream: bool,
) -> list[int]:
    """Generate from the prompt's ids, printing the text as it comes if `stream`. Returns the new tokens' ids."""
    ids = prompt.to(model.device)
    start = 1 if model.config.is_encoder_decoder else ids.shape[1]
    settings = sampling | overrides(model, ONE_STREAM)
    if stream:
        settings["streamer"] = _Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    if model.generation_config.stop_strings:
        settings["tokenizer"] = tokenizer
    count = min(max_new_tokens, _max_seq_len(model) - start)
    with explained_failures():
        output = generate(model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings)
    return output[0, start:].tolist()
