"""Checks the fused step's routing against the router module, on the same input and then on the same logits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qbackend.checks.tolerances import output_error, tolerance, worst_token_error
from qbackend.core.fused_ops import Operations
from qbackend.core.model_spec import DenseLinear, MoE
from qbackend.errors import ConsistencyError
from qbackend.nn.portable_ops import PortableOperations
from qbackend.nn.portable_routing import expert_scores, expert_weights, group_scores, selection_scores

TIE = 2.0**-18  # selection scores this near each other, relative to the largest, differ by float32's rounding


class Choices(NamedTuple):
    """Both are `[tokens, top_k]`."""

    experts: Tensor
    weights: Tensor

    @classmethod
    def of(cls, outputs: Sequence[Tensor]) -> "Choices":
        """From a router's outputs. Its logits or probabilities come first, unless its experts do, and then last."""
        (experts,) = (output for output in outputs if not output.is_floating_point())
        floats = [output for output in outputs if output.is_floating_point()]
        return cls(experts, floats[0] if outputs[0] is experts else floats[1])

    def by_expert(self) -> "Choices":
        experts, order = self.experts.sort()
        return Choices(experts, self.weights.gather(1, order))


class _GivenLogits(TorchFunctionMode):
    """Has a router go on from other logits than those that it computed, which are left in `own`."""

    own: Tensor | None = None

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self._logits = logits

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is not F.linear:
            return result
        self.own = result
        return self._logits


def check_routing(ops: Operations, moe: MoE, router: nn.Module, x: Tensor, logits: Tensor) -> None:
    """Raise `ConsistencyError` unless the step, which got `logits` for the MoE's input `x`, routes as `router` does."""
    scaled = logits.float() * moe.logit_scale
    with _GivenLogits(scaled) as mode:
        theirs = Choices.of(router(x))
    if mode.own is None or not _are_logits_right(moe, x, logits, mode.own):
        raise ConsistencyError(f"The fused router {moe.router.name!r} does not give the module's logits.")
    ours = Choices(*ops.route(logits, moe))
    if not _are_choices_right(moe, logits, ours.by_expert(), theirs.by_expert(), x.dtype):
        raise ConsistencyError(f"The fused router {moe.router.name!r} does not choose as the module does.")


def _are_logits_right(moe: MoE, x: Tensor, logits: Tensor, module_logits: Tensor) -> bool:
    """They must be the exact product but for their own dtype's rounding, and near the module's, which rounds more."""
    assert isinstance(moe.router, DenseLinear)
    inputs = x if moe.router_norm is None else PortableOperations().norm(x, moe.router_norm)
    inputs = inputs.cpu().double()
    weight = moe.router.weight.cpu().double()
    sizes = (inputs.square() @ weight.square().T, inputs.norm(dim=1, keepdim=True))
    exact_error = output_error(logits, inputs @ weight.T, *sizes, moe.router.bias)
    module_error = output_error(logits, module_logits.cpu().double() / moe.logit_scale, *sizes, None)
    return exact_error <= tolerance("kernel", module_logits.dtype) and module_error <= tolerance("block", x.dtype)


def _are_choices_right(moe: MoE, logits: Tensor, ours: Choices, theirs: Choices, dtype: torch.dtype) -> bool:
    """Both are sorted by expert. They may differ only where experts or groups tie."""
    if (ours.experts.diff() == 0).any():
        return False
    scores = expert_scores(logits, moe)
    selection = selection_scores(scores, moe)
    margins = TIE * selection.abs().amax(1)
    our_scores, their_scores = (selection.gather(1, one.experts).sort().values for one in (ours, theirs))
    is_explained = (our_scores - their_scores).abs().amax(1) <= margins
    if moe.groups is not None:
        last_kept, first_dropped = group_scores(selection, moe.groups).topk(moe.groups.top_k + 1).values[:, -2:].T
        is_explained |= last_kept - first_dropped <= margins

    is_same = (ours.experts == theirs.experts).all(1, keepdim=True)
    expected = torch.where(is_same, theirs.weights, expert_weights(scores, ours.experts, moe))
    return bool(is_explained.all()) and worst_token_error(ours.weights, expected) <= tolerance("kernel", dtype)
