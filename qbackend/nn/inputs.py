"""Calling any model on a batch of inputs."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from qbackend.utils.compat import forward_parameters

Batch = dict[str, Tensor]
POSITIONAL = ""  # the key of an input that has no name


def _caches_by_default(model: nn.Module) -> bool:
    """Whether a model makes a cache unless told not to. Some take `use_cache` only through their `**kwargs`."""
    config = getattr(model, "config", None)
    if not isinstance(config, PretrainedConfig) or not getattr(config.get_text_config(), "use_cache", False):
        return False
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values())


def run_inputs(model: nn.Module, batch: Batch) -> Any:
    """Call a model on a batch, with no cache, and with the decoder's inputs if it has a decoder."""
    inputs: dict[str, Any] = dict(batch)
    accepted = forward_parameters(model)
    if "use_cache" in accepted or _caches_by_default(model):
        inputs["use_cache"] = False
    if "decoder_input_ids" in accepted and "decoder_input_ids" not in inputs:
        config: Any = model.config
        start = getattr(config, "decoder_start_token_id", None) or 0
        first = next(iter(batch.values()))
        text = batch.get("input_ids", first.new_zeros((len(first), 1), dtype=torch.int64))
        inputs["decoder_input_ids"] = F.pad(text[:, :-1], (1, 0), value=start)
    positional = [inputs.pop(POSITIONAL)] if POSITIONAL in inputs else []
    return model(*positional, **inputs)


def is_text_model(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"
