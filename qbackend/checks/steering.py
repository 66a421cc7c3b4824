"""Hooks that steer a private run of a model: along another run's path, or off its own by as much as rounding does."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qbackend.checks.blocks import first_tensor


def replace_first_tensor(values: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of nested `values` with `change` applied to the first floating-point tensor: the hidden states."""
    hidden_states = first_tensor(values)
    return tree_map_only(Tensor, lambda x: change(x) if x is hidden_states else x, values)


def jitter(x: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Move each number at random, by about `size` of itself."""
    factors = 1 + size * torch.randn(x.shape, generator=generator, dtype=torch.float32, device="cpu")
    return (x * factors.to(x.device)).to(x.dtype)


def jitter_blocks(model: nn.Module, names: list[str], size: float, seed: int) -> None:
    """Jitter the output of each of these blocks."""
    change = partial(jitter, size=size, generator=torch.Generator().manual_seed(seed))
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, __, output: replace_first_tensor(output, change))


def feed_blocks(model: nn.Module, outputs: dict[str, Tensor], calls: Counter[str]) -> None:
    """Put these outputs in place of the blocks' own, so that what follows each gets another run's input.

    They are those of each block's last call, and `calls` says how many calls each block gets.
    """
    remaining = calls.copy()

    def feed(name: str, _block: nn.Module, _args: object, output: object) -> object:
        remaining[name] -= 1
        if remaining[name] > 0:
            return output
        return replace_first_tensor(output, lambda ours: outputs[name].to(ours, copy=True))

    for name in outputs:
        model.get_submodule(name).register_forward_hook(partial(feed, name), prepend=True)
