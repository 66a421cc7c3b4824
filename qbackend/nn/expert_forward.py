"""The forward of a layer's experts over their stacks, for each way in which transformers calls them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qbackend.core.kernel import by_group
from qbackend.nn.expert_layout import STACK_SUFFIX, Call
from qbackend.nn.lazy import LazyParameter, LowRankUpdate
from qbackend.nn.stack_parts import multiply_dense
from qbackend.utils import compat

if TYPE_CHECKING:
    from qbackend.nn.experts import StackedExperts


def _project(module: StackedExperts, parameter: str, x: Tensor, groups: Tensor) -> Tensor:
    """Multiply each row by its expert's slice of a parameter, and add that expert's bias."""
    layout = module.layout
    stacks = [module._modules.get(role + STACK_SUFFIX) for role in layout.roles[parameter]]
    # A parametrization, such as PEFT's, takes the parameter out of the module and computes another.
    is_as_loaded = stacks[0] is not None and parameter in module._parameters
    weight = None if is_as_loaded else getattr(module, parameter)
    if weight is None or isinstance(weight, LazyParameter):
        out = layout.merge([stack(x, groups) for stack in stacks if stack is not None])
        if weight is not None and weight.update is not None:
            out = out + _multiply_update(weight.update, layout.is_transposed, x, groups).to(out.dtype)
    else:
        out = multiply_dense(layout.oriented(weight), x.to(weight.dtype), groups).to(x.dtype)
    bias = getattr(module, f"{parameter}_bias", None)
    return out if bias is None else out + bias[groups].to(out.dtype)


def _multiply_update(update: LowRankUpdate, is_transposed: bool, x: Tensor, groups: Tensor) -> Tensor:
    """Each row times its expert's update.

    The ranks are small, so all the experts' factors are applied in two dense matmuls, with the others masked between.
    """
    left, right, scale = update
    first, second = (left.mT, right) if is_transposed else (right, left.mT)  # each is [experts, rank, features]
    hidden = (x.to(first.dtype) @ first.flatten(0, 1).T).unflatten(1, first.shape[:2])
    is_chosen = groups[:, None] == torch.arange(len(first), device=groups.device)
    return (hidden * is_chosen[:, :, None]).flatten(1) @ second.flatten(0, 1) * scale


def _activate(module: StackedExperts, x: Tensor) -> Tensor:
    if module.layout.call == "interface":
        return compat.activate_experts(module, x)
    gate, up = module.layout.split(x, "gate_up_proj")
    if module.layout.call == "every_token":
        return up * module.act_fn(gate)
    gate = gate.clamp(max=module.limit)
    return (up.clamp(-module.limit, module.limit) + 1) * (gate * torch.sigmoid(gate * module.alpha))


def _run_together(module: StackedExperts, x: Tensor, groups: Tensor) -> Tensor:
    first, *later = module.layout.roles
    out = _project(module, first, x, groups)
    return _project(module, later[0], _activate(module, out), groups) if later else out


def _run(module: StackedExperts, x: Tensor, groups: Tensor) -> Tensor:
    """Pass each row of `x` through the expert that `groups` gives for it."""
    if not module.runs_one_by_one:
        return _run_together(module, x, groups)

    def run_expert(expert: int, rows: Tensor) -> Tensor:
        return _run_together(module, rows, groups.new_full((len(rows),), expert))

    return by_group(run_expert, x, groups, module.stack_shape()[1])


def routed_forward(module: StackedExperts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For each token, the weighted sum of the outputs of the `top_k` experts that the router chose."""
    num_tokens, top_k = top_k_index.shape
    num_experts = module.stack_shape()[0]
    # transformers marks a choice of no expert by an index past the last.
    groups = top_k_index.clamp(0, num_experts - 1).flatten().long()
    weights = top_k_weights * (top_k_index < num_experts)
    # One row for each pair of a token and a chosen expert.
    x = hidden_states[:, None].expand(-1, top_k, -1).flatten(0, 1)
    outputs = compat.norm_expert_outputs(module, _run(module, x, groups), groups)
    # Summed in the router's order, since the atomics of `index_add_` would not be deterministic.
    weighted = outputs.unflatten(0, (num_tokens, top_k)) * weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def _dense_scores_forward(
    module: StackedExperts, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
) -> Tensor:
    """GPT-OSS in transformers 4, whose router gives each token a weight for every expert."""
    x = hidden_states.flatten(0, -2)
    return routed_forward(module, x, router_indices, routing_weights.gather(1, router_indices)).view_as(hidden_states)


def _every_token_forward(module: StackedExperts, hidden_states: Tensor) -> Tensor:
    """Llama 4, which gives each expert all the tokens, with zeros for those that did not choose it."""
    num_experts = module.stack_shape()[0]
    x = hidden_states.flatten(0, -2)
    groups = torch.arange(num_experts, device=x.device)[:, None].expand(-1, len(x) // num_experts).flatten()
    is_chosen = (x != 0).any(dim=1)
    if module.runs_one_by_one:
        out = torch.zeros_like(x)
        out[is_chosen] = _run(module, x[is_chosen], groups[is_chosen])
        return out
    # Any expert turns zeros into zeros. They all go to the first, so that the others need not be read.
    return _run(module, x, groups * is_chosen)


def _sorted_tokens_forward(module: StackedExperts, inputs: Tensor, expert_size: Tensor | list[int]) -> Tensor:
    """One projection alone, of tokens that come sorted by expert, with the number for each."""
    groups = torch.repeat_interleave(torch.as_tensor(expert_size, device="cpu").long())
    return _run(module, inputs, groups.to(inputs.device))


FORWARDS: dict[Call, Callable[..., Tensor]] = {
    "dense_scores": _dense_scores_forward,
    "every_token": _every_token_forward,
    "sorted_tokens": _sorted_tokens_forward,
}
