"""Streams a model's answer to a prompt."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qbackend.errors import CheckpointError, PlacementError, QBackendError, first_line
from qbackend.tools.prompts import Inputs, max_seq_len
from qbackend.utils.tables import printable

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


def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Inputs,
    max_new_tokens: int,
    settings: Mapping[str, Any],
    stream: bool,
) -> list[int]:
    """Generate from a prompt, printing the text as it comes if `stream`. Returns the new tokens' ids."""
    inputs = {name: tensor.to(model.device) for name, tensor in prompt.items()}
    inputs |= {name: tensor.to(model.dtype) for name, tensor in inputs.items() if tensor.is_floating_point()}
    ids = inputs.pop("input_ids")
    inputs.setdefault("attention_mask", torch.ones_like(ids))
    start = 1 if model.config.is_encoder_decoder else ids.shape[1]
    arguments = {**inputs, **settings, **overrides(model, ONE_STREAM)}
    if stream:
        arguments["streamer"] = _Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    if model.generation_config.stop_strings:
        arguments["tokenizer"] = tokenizer
    with explained_failures():
        output = generate(model, ids, max_new_tokens=min(max_new_tokens, max_seq_len(model) - start), **arguments)
    return output[0, start:].tolist()
