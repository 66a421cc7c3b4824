"""How a mixture of experts becomes tasks: those of `tasks/routing.py` and `tasks/experts.py`, and grouped matmuls."""

from typing import NamedTuple

import torch
from torch import Tensor

from qbackend.backends.cpu.arguments import count_small_items
from qbackend.backends.cpu.kernel import add_inputs, add_matmul, add_sort_by_expert
from qbackend.backends.cpu.program import Program, float_argument, get_task
from qbackend.plugin import ExpertGroups, MoE, SharedOutput


class RoutingConstants(NamedTuple):
    """What is compiled into the routing task."""

    num_experts: int
    top_k: int
    normalizes: bool
    scoring: str
    groups: ExpertGroups | None
    logit_dtype: torch.dtype
    bias_dtype: torch.dtype | None


def add_route(program: Program, logits: Tensor, moe: MoE, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Append `Operations.route` for a model that computes in `dtype`, and return the tensors that it fills."""
    address = program.address
    num_tokens, num_experts = logits.shape
    expert_ids = logits.new_empty((num_tokens, moe.top_k), dtype=torch.int64)
    weights = logits.new_empty((num_tokens, moe.top_k), dtype=torch.float32)
    bias_dtype = None if moe.selection_bias is None else moe.selection_bias.dtype
    constants = RoutingConstants(
        num_experts, moe.top_k, moe.normalizes, moe.scoring, moe.groups, logits.dtype, bias_dtype
    )
    program.add(
        get_task("routing.route", dtype, constants), count_small_items(program, logits.numel()),
        num_tokens, address(logits), logits.stride(0),
        *map(address, (moe.selection_bias, moe.expert_scales, expert_ids, weights)),
        float_argument(moe.logit_scale), float_argument(moe.weight_scale),
        scratch_bytes=4 * 4 * num_experts,
    )  # fmt: skip
    return expert_ids, weights


def add_experts(
    program: Program,
    x: Tensor,
    moe: MoE,
    chosen: Tensor,
    weights: Tensor,
    residual: Tensor | None,
    shared: SharedOutput | None,
) -> Tensor:
    """Append `Operations.experts`, and return the tensor that it fills."""
    address = program.address
    gate, up, down = moe.stacks
    num_rows = chosen.numel()  # one for each expert of each token
    gate_out, up_out, hidden = x.new_empty((3, num_rows, gate.spec.rows))
    grouping = add_sort_by_expert(program, chosen, up.count)
    gate_inputs = add_inputs(program, x, gate.kernel, gate.spec)
    up_inputs = add_inputs(program, x, up.kernel, up.spec, [gate_inputs])
    add_matmul(program, gate_inputs, gate.packed, gate.spec, gate_out, grouping=grouping)
    add_matmul(program, up_inputs, up.packed, up.spec, up_out, grouping=grouping, concurrent=True)
    program.add(
        get_task("experts.gate", x.dtype, moe.activation, moe.clamp is not None, moe.gate_up_bias is not None),
        count_small_items(program, hidden.numel()),
        *hidden.shape, *map(address, (hidden, gate_out, up_out, chosen, moe.gate_up_bias)),
        *map(float_argument, moe.clamp or (0.0, 0.0)),
    )  # fmt: skip

    expert_outputs = x.new_empty((num_rows, x.shape[1]))
    down_inputs = add_inputs(program, hidden, down.kernel, down.spec)
    add_matmul(program, down_inputs, down.packed, down.spec, expert_outputs, grouping=grouping)
    out = torch.empty_like(x)
    shared_arguments = (0, 0, 0) if shared is None else (*map(address, shared), shared.gate.stride(0))
    program.add(
        get_task("experts.combine", x.dtype), count_small_items(program, out.numel()),
        *out.shape, moe.top_k, *map(address, (out, expert_outputs, chosen, weights, moe.down_bias, residual)),
        *shared_arguments,
    )  # fmt: skip
    return out
