"""The reference for how an `MoE` chooses and weighs its experts. Every tensor is `[tokens, ...]`, in float32."""

import torch
from torch import Tensor

from qbackend.core.model_spec import ExpertGroups, MoE

NORMALIZING_EPS = 1e-20  # sigmoids can all be zero


def expert_scores(logits: Tensor, moe: MoE) -> Tensor:
    scaled = logits.float() * moe.logit_scale
    return scaled.sigmoid() if moe.scoring == "sigmoid" else scaled.softmax(-1)


def selection_scores(scores: Tensor, moe: MoE) -> Tensor:
    """What experts and groups are ranked by."""
    return scores if moe.selection_bias is None else scores + moe.selection_bias.float()


def group_scores(selection: Tensor, groups: ExpertGroups) -> Tensor:
    return selection.unflatten(1, (-1, groups.size)).topk(groups.summed).values.sum(-1)


def choose_experts(selection: Tensor, moe: MoE) -> Tensor:
    """The `top_k` with the highest selection scores, within the best groups."""
    if (groups := moe.groups) is not None:
        by_group = group_scores(selection, groups)
        best = by_group.topk(groups.top_k).indices
        is_dropped = torch.ones_like(by_group, dtype=torch.bool).scatter(1, best, False)
        selection = selection.masked_fill(is_dropped.repeat_interleave(groups.size, dim=1), -torch.inf)
    return selection.topk(moe.top_k).indices


def expert_weights(scores: Tensor, chosen: Tensor, moe: MoE) -> Tensor:
    weights = scores.gather(1, chosen)
    if moe.normalizes:
        weights = weights / (weights.sum(-1, keepdim=True) + NORMALIZING_EPS)
    if moe.expert_scales is not None:
        weights = weights * moe.expert_scales[chosen]
    return weights * moe.weight_scale
