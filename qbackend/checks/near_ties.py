"""Keeps two runs of a model on the same side of each near-tie.

A model makes two kinds of discrete choice: a router picks experts, and an FP8 layer rounds its input to a coarse grid.
Rounding can tip either choice. That is no fault, but it moves a token far more than rounding does, so these hooks
give one run the choices of the other before the two are compared.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

from qbackend.checks.tolerances import token_errors
from qbackend.nn.private_copy import fp8_input_layers
from qbackend.nn.tree import routers

Routes = dict[str, list[Tensor]]  # each router's outputs, by its name


def tie_margins(scores: Tensor, limit: float) -> Tensor:
    """For each row, the gap between two scores that rounding explains: each may move by `limit` of a typical one."""
    return 2 * limit * scores.square().mean(-1).sqrt()


def pin_routes(model: nn.Module, routes: Mapping[str, object]) -> None:
    """Make each router return what it returned in another run, whatever its own scores are."""
    for name, route in routes.items():
        model.get_submodule(name).register_forward_hook(partial(_repeat_route, route))


def follow_routes(model: nn.Module, routes: Routes, limit: float) -> None:
    """Make each router take another run's experts, but only for the tokens at which they are a near-tie."""
    for name, router in routers(model).items():
        if name in routes:
            router.register_forward_hook(partial(_follow_route, routes[name], limit))


def follow_fp8_inputs(model: nn.Module, layer_inputs: Mapping[str, Tensor], limit: float) -> None:
    """Apply `follow_input` to each layer that rounds its input to FP8."""
    for name, layer in fp8_input_layers(model).items():
        if name in layer_inputs:
            layer.register_forward_pre_hook(partial(follow_input, layer_inputs[name], limit))


def follow_input(theirs: Tensor, limit: float, _layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A pre-hook that gives a layer another run's input, for each token at which the two agree within `limit`."""
    ours, *others = args
    if ours.shape != theirs.shape:
        return args
    return _take_tokens(token_errors(theirs, ours) <= limit, theirs, ours), *others


def _take_tokens(follows: Tensor, theirs: Tensor, ours: Tensor) -> Tensor:
    """`theirs` for the tokens at which `follows` is set, and `ours` for the rest."""
    return torch.where(follows[..., None].to(ours.device), theirs.to(ours), ours)


def _repeat_route(route: object, _router: nn.Module, _args: object, output: object) -> object:
    leaves = [
        theirs.to(ours, copy=True) if isinstance(theirs, Tensor) else theirs
        for ours, theirs in zip(tree_leaves(output), tree_leaves(route), strict=True)
    ]
    return tree_unflatten(leaves, tree_structure(output))


def _follow_route(theirs: list[Tensor], limit: float, _router: nn.Module, _args: object, output: object) -> object:
    """A router returns either its scores alone, or (scores, weights, expert ids). Any other output is left as it is."""
    ours = tree_leaves(output)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return output
    scores = ours[0].cpu().float()
    if isinstance(output, Tensor):
        gaps = (scores - theirs[0]).abs().amax(-1)
        return _take_tokens(gaps <= tie_margins(scores, limit), theirs[0], output)
    if [x.is_floating_point() for x in ours] != [True, True, False]:
        return output

    our_scores, our_weights, our_experts = ours
    _, their_weights, their_experts = theirs
    our_ids = our_experts.cpu().long()
    their_ids = their_experts.long()
    differ = (our_ids.sort().values != their_ids.sort().values).any(-1)
    gaps = (_sorted_scores(scores, our_ids) - _sorted_scores(scores, their_ids)).abs().amax(-1)
    follows = differ & (gaps <= tie_margins(scores, limit))
    weights = _take_tokens(follows, their_weights, our_weights)
    experts = _take_tokens(follows, their_experts, our_experts)
    return our_scores, weights, experts


def _sorted_scores(scores: Tensor, expert_ids: Tensor) -> Tensor:
    return scores.gather(-1, expert_ids.clamp(0, scores.shape[-1] - 1)).sort().values
