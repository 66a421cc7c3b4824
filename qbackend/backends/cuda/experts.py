"""Launches a mixture of experts: `programs.routing`, and then `programs.experts` around the grouped matmuls."""

import torch
from torch import Tensor

from qbackend.backends.cuda import matmul
from qbackend.backends.cuda.grouping import group_by_expert
from qbackend.backends.cuda.launch import launch, next_power_of_2
from qbackend.backends.cuda.operands import Operand, operand
from qbackend.backends.cuda.programs import experts as kernels
from qbackend.backends.cuda.programs import routing
from qbackend.plugin import ExpertGroups, MoE, SharedOutput, Stack, ceil_div

ROUTER_TILE_TOKENS = 16
ROUTER_TILE_WEIGHTS = 16384  # which stay in registers
MAX_RANKED_LOGITS = 4096  # a sort key has 12 bits for the index
ROW_BLOCK = 512


def stack_operand(stack: Stack) -> tuple[Operand, int]:
    """The operand for a stack of experts, and its in_features."""
    return operand(stack.packed, stack.spec, None), stack.spec.columns


def float32_logits(x: Tensor, weight: Tensor, *, overlap: bool) -> Tensor:
    """`x @ weight.T`, with the same bits for a token in any batch."""
    num_experts, width = weight.shape
    logits = x.new_empty((len(x), num_experts), dtype=torch.float32)
    block = next_power_of_2(width)
    tile_experts = max(1, min(4, ROUTER_TILE_WEIGHTS // block))
    launch(
        routing.float32_logits, (ceil_div(len(x), ROUTER_TILE_TOKENS), ceil_div(num_experts, tile_experts)),
        x, weight, logits, len(x),
        EXPERTS=num_experts, WIDTH=width, TILE_TOKENS=ROUTER_TILE_TOKENS, TILE_EXPERTS=tile_experts, BLOCK=block,
        OVERLAP=overlap, num_warps=8,
    )  # fmt: skip
    return logits


def route(logits: Tensor, moe: MoE, *, overlap: bool) -> tuple[Tensor, Tensor]:
    """`Operations.route`."""
    num_tokens, num_experts = logits.shape
    expert_ids = logits.new_empty((num_tokens, moe.top_k), dtype=torch.int64)
    weights = logits.new_empty((num_tokens, moe.top_k), dtype=torch.float32)
    groups = moe.groups or ExpertGroups(size=num_experts, top_k=1, summed=1)
    num_groups = num_experts // groups.size
    follows_logits = moe.selection_bias is None and moe.groups is None and moe.logit_scale > 0
    launch(
        routing.route, (num_tokens,),
        logits, logits.stride(0), float(moe.logit_scale), moe.selection_bias, moe.expert_scales,
        float(moe.weight_scale), expert_ids, weights,
        TOP_K=moe.top_k, NORMALIZE=moe.normalizes, SCORING=moe.scoring,
        RANK_LOGITS=follows_logits and logits.itemsize == 2 and num_experts <= MAX_RANKED_LOGITS,
        GROUPS=num_groups, GROUP_SIZE=groups.size, TOP_GROUPS=groups.top_k, SUMMED=groups.summed,
        BLOCK_GROUPS=next_power_of_2(num_groups), BLOCK_SIZE=next_power_of_2(groups.size),
        OVERLAP=overlap, num_warps=1,
    )  # fmt: skip
    return expert_ids, weights


def run_experts(
    x: Tensor,
    moe: MoE,
    chosen: Tensor,
    weights: Tensor,
    residual: Tensor | None,
    shared: SharedOutput | None,
    *,
    batch_invariant: bool,
    overlap: bool,
) -> Tensor:
    """`Operations.experts`."""
    num_tokens, width = x.shape
    stacks = [stack_operand(stack) for stack in moe.stacks]
    gate, up, down = (stack for stack, _ in stacks)
    grouping = group_by_expert(chosen, stacks, x.dtype, batch_invariant=batch_invariant, overlap=overlap)
    if moe.clamp is None and moe.gate_up_bias is None:
        hidden = matmul.multiply(
            x, [gate, up], activation=moe.activation, gated=True, overlap=overlap, grouping=grouping
        )
    else:
        hidden = _gate(matmul.multiply(x, [gate, up], overlap=overlap, grouping=grouping), moe, chosen, overlap)
    expert_outputs = matmul.multiply(hidden, [down], overlap=overlap, grouping=grouping._replace(is_written=True))

    out = torch.empty_like(x)
    shared_arguments = (None, None, None) if shared is None else (*shared, shared.gate.stride(0))
    launch(
        kernels.weighted_sum, (num_tokens, ceil_div(width, ROW_BLOCK)),
        expert_outputs, chosen, weights, moe.down_bias, residual, *shared_arguments, out,
        WIDTH=width, TOP_K=moe.top_k, BLOCK=ROW_BLOCK, OVERLAP=overlap,
    )  # fmt: skip
    return out


def _gate(outputs: Tensor, moe: MoE, chosen: Tensor, overlap: bool) -> Tensor:
    """The down projection's input, for gating that a matmul does not apply itself."""
    width = moe.up.spec.rows
    hidden = outputs.new_empty((len(outputs), width))
    limit, alpha = (None, None) if moe.clamp is None else map(float, moe.clamp)
    launch(
        kernels.gate, (len(outputs), ceil_div(width, ROW_BLOCK)),
        outputs, chosen, moe.gate_up_bias, limit, alpha, hidden,
        WIDTH=width, ACTIVATION=moe.activation, BLOCK=ROW_BLOCK, OVERLAP=overlap,
    )  # fmt: skip
    return hidden
