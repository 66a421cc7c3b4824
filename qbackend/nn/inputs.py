"""Calling any model on a batch of inputs."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from qbackend.utils.compat import forward_parameters

Batch = dict[str, Tensor]  # the arguments of one forward, by name
POSITIONAL = ""  # the key of an input that is passed by position


def _caches_by_default(model: nn.Module) -> bool:
    """Whether a model makes a cache unless told not to. Some take `use_cache` only through their `**kwargs`."""
    config = getattr(model, "config", None)
    if not isinstance(config, PretrainedConfig) or not getattr(config.get_text_config(), "use_cache", False):
        return False
    parameters = inspect.signature(model.forward).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _decoder_input_ids(model: nn.Module, batch: Batch) -> Tensor:
    """For an encoder-decoder: the input text shifted right behind the start token, or that token if there is none."""
    start_token = getattr(model.config, "decoder_start_token_id", None) or 0
    any_input = next(iter(batch.values()))
    no_text = any_input.new_zeros((len(any_input), 1), dtype=torch.int64)
    input_ids = batch.get("input_ids", no_text)
    return F.pad(input_ids[:, :-1], (1, 0), value=start_token)


def run_inputs(model: nn.Module, batch: Batch) -> Any:
    """Call a model on a batch, without a KV cache. An encoder-decoder is given decoder inputs if it has none."""
    inputs: dict[str, Tensor | bool] = dict(batch)
    accepted = forward_parameters(model)
    if "use_cache" in accepted or _caches_by_default(model):
        inputs["use_cache"] = False
    if "decoder_input_ids" in accepted and "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = _decoder_input_ids(model, batch)
    positional = [inputs.pop(POSITIONAL)] if POSITIONAL in inputs else []
    return model(*positional, **inputs)


def is_text_model(model: nn.Module) -> bool:
    """Whether the model's main input is token ids."""
    return getattr(model, "main_input_name", None) == "input_ids"
