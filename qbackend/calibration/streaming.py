"""Runs a model whose linear layers hand their work to a function, so that dense weights can come one at a time."""

from collections.abc import Callable, Collection
from typing import cast

import torch
from torch import Tensor, nn

from qbackend.nn.expert_layout import Projection, stacked_projections
from qbackend.nn.experts import set_stacks
from qbackend.nn.tree import dense_weight, replace_modules

LayerFunction = Callable[[str, Tensor, Tensor | None], Tensor]  # from a layer's name, input and bias to its output


class _StreamedLinear(nn.Module):
    """Takes a linear layer's place, and calls `multiply`. Models that read `.weight` or `.bias` still find them."""

    def __init__(self, name: str, layer: nn.Linear, dtype: torch.dtype, multiply: LayerFunction) -> None:
        super().__init__()
        self.name = name
        self.dtype = dtype
        self.multiply = multiply
        self._original = (layer,)  # in a tuple, so that it is not registered as a child

    @property
    def weight(self) -> Tensor:
        return dense_weight(self._original[0]).to(self.dtype)

    @property
    def bias(self) -> Tensor | None:
        return self._original[0].bias

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:  # an expert that no token chose
            return x.new_empty((*x.shape[:-1], len(self.weight)))
        bias = None if self.bias is None else self.bias.to(x)
        return self.multiply(self.name, x, bias)


class _StreamedStack(nn.Module):
    """Takes the place of a stack of experts. It is called for one expert at a time, and calls `multiply` for it."""

    def __init__(
        self, projection: Projection, device: torch.device, dtype: torch.dtype, multiply: LayerFunction
    ) -> None:
        super().__init__()
        self.name = projection.name
        self.shape = projection.shape
        self.device = device
        self.dtype = dtype
        self.multiply = multiply

    def forward(self, x: Tensor, groups: Tensor) -> Tensor:
        return self.multiply(f"{self.name}.{int(groups[0])}", x, None)


def stream_layers(
    model: nn.Module, names: Collection[str], device: torch.device, dtype: torch.dtype, multiply: LayerFunction
) -> None:
    """Replace the named linear layers and stacks of experts, in place, with modules that call `multiply`."""
    stacks = stacked_projections(model, names)
    replacements: dict[nn.Module, nn.Module] = {}
    for name in names:
        if name not in stacks:
            layer = cast(nn.Linear, model.get_submodule(name))
            replacements[layer] = _StreamedLinear(name, layer, dtype, multiply)
    replace_modules(model, replacements)
    streamed = {name: _StreamedStack(projection, device, dtype, multiply) for name, projection in stacks.items()}
    set_stacks(model, streamed, one_by_one=True)
