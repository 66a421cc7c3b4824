"""Runs a model whose linear layers hand their work to a function, so that dense weights can come one at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qbackend.nn.tree import dense_weight, replace_modules

LayerFunction = Callable[[str, Tensor, Tensor | None], Tensor]  # from a layer's name, input and bias to its output


class _Tap(nn.Module):
    def __init__(self, name: str, layer: nn.Module, dtype: torch.dtype, multiply: LayerFunction) -> None:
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


def stream_layers(model: nn.Module, names: Iterable[str], dtype: torch.dtype, multiply: LayerFunction) -> None:
    layers = {name: model.get_submodule(name) for name in names}
    replace_modules(model, {layer: _Tap(name, layer, dtype, multiply) for name, layer in layers.items()})
