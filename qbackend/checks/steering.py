"""Hooks that steer a private run of a model: along another run's path, or off its own by as much as rounding does."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure, tree_unflatten

from qbackend.checks.blocks import first_tensor, follow_input
from qbackend.nn.private_copy import fp8_input_layers
from qbackend.nn.tree import routers

Routes = dict[str, list[Tensor]]  # what each router gave


def replace_first_tensor(values: Any, change: Callable[[Tensor], Tensor]) -> Any:
    first = first_tensor(values)
    return tree_map_only(Tensor, lambda x: change(x) if x is first else x, values)


def jitter(x: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Each number moved at random, by about `size` of itself."""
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

    def feed(name: str, _: nn.Module, __: Any, output: Any) -> Any:
        remaining[name] -= 1
        if remaining[name] > 0:
            return output
        return replace_first_tensor(output, lambda own: outputs[name].to(own, copy=True))

    for name in outputs:
        model.get_submodule(name).register_forward_hook(partial(feed, name), prepend=True)


def tie_margins(scores: Tensor, limit: float) -> Tensor:
    """Each row's gap that rounding explains: two scores may each move by the limit's share of a typical one."""
    return 2 * limit * scores.square().mean(-1).sqrt()


def _follow_near_ties(theirs: list[Tensor], limit: float, _: nn.Module, __: Any, output: Any) -> Any:
    """Rounding can tip a router to another expert, which is no fault, but moves a token far more than rounding.

    A router gives its scores alone, or scores, weights and choices.
    """
    ours = tree_leaves(output)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return output
    scores = ours[0].cpu().float()
    if isinstance(output, Tensor):
        follows = (scores - theirs[0]).abs().amax(-1) <= tie_margins(scores, limit)
        return theirs[0].to(output).where(follows[..., None].to(output.device), output)
    if [x.is_floating_point() for x in ours] != [True, True, False]:
        return output
    choices = torch.stack([ours[2].cpu(), theirs[2]]).long()
    chosen = scores.expand(2, *scores.shape).gather(-1, choices.clamp(0, scores.shape[-1] - 1))
    gaps = chosen.sort().values.diff(dim=0)[0].abs().amax(-1)
    differ = choices.sort().values.diff(dim=0)[0].any(-1)
    follows = (differ & (gaps <= tie_margins(scores, limit)))[..., None].to(ours[0].device)
    return ours[0], *(other.to(own).where(follows, own) for own, other in zip(ours[1:], theirs[1:], strict=True))


def follow_near_ties(model: nn.Module, routes: Routes, layer_inputs: dict[str, Tensor], limit: float) -> None:
    """Take another run's experts and FP8 activations, wherever rounding alone could have tipped them."""
    for name, router in routers(model).items():
        if name in routes:
            router.register_forward_hook(partial(_follow_near_ties, routes[name], limit))
    for name, layer in fp8_input_layers(model).items():
        if name in layer_inputs:
            layer.register_forward_pre_hook(partial(follow_input, layer_inputs[name], limit))


def pin_routes(model: nn.Module, routes: Routes) -> None:
    """Make each router give what it gave in another run of the same model."""

    def repeat(route: list[Tensor], _: nn.Module, __: Any, output: Any) -> Any:
        leaves = [theirs.to(own, copy=True) for own, theirs in zip(tree_leaves(output), route, strict=True)]
        return tree_unflatten(leaves, tree_structure(output))

    for name, route in routes.items():
        model.get_submodule(name).register_forward_hook(partial(repeat, route))
