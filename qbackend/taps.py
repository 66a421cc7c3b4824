"""Runs a model whose linear layers hand their work to a function, so that dense weights can come one at a time."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from qbackend.compat import forward_parameters
from qbackend.structure import dense_weight, replace_modules

Batch = dict[str, Tensor]
POSITIONAL = ""  # the key of an input that has no name
Multiply = Callable[[str, Tensor, Tensor | None], Tensor]  # from a layer's name, input and bias to its output


class _Tap(nn.Module):
    def __init__(self, name: str, layer: nn.Module, dtype: torch.dtype, multiply: Multiply) -> None:
        super().__init__()
        self.name, self.dtype, self.multiply, self._layer = name, dtype, multiply, (layer,)

    @property
    def weight(self) -> Tensor:
        return dense_weight(self._layer[0]).to(self.dtype)

    @property
    def bias(self) -> Any:
        return self._layer[0].bias

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:  # an expert that no token chose
            return x.new_empty((*x.shape[:-1], len(self.weight)))
        return self.multiply(self.name, x, None if self.bias is None else self.bias.to(x))


def tap_layers(model: nn.Module, names: Iterable[str], dtype: torch.dtype, multiply: Multiply) -> None:
    layers = {name: model.get_submodule(name) for name in names}
    replace_modules(model, {layer: _Tap(name, layer, dtype, multiply) for name, layer in layers.items()})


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
