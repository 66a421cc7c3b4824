"""The fused step's matmuls, for layers of which this rank may hold only a shard.

Each collective is torch code within the step, so it splits a recording on the CPU and is captured in a CUDA graph.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from qbackend.core.collectives import Collectives
from qbackend.core.fused_ops import NotCoveredError, Operations, SharedOutput
from qbackend.core.model_spec import MLP, Attention, GatedDeltaNet, Linear, ModelSpec, MoE, parts_of
from qbackend.nn.portable_ops import PortableOperations


def output_width(layer: Linear) -> int:
    """The number of outputs that `linear` gives for a layer."""
    return layer.out_features * (1 if layer.collective is None else layer.collective.output_parts)


def linear(ops: Operations, x: Tensor, layers: Sequence[Linear], add: Tensor | None = None) -> Tensor:
    """`Operations.linear`, with the layers' collective."""
    if layers[0].collective is None:
        return ops.linear(x, layers, add)
    ranks, kind = layers[0].collective
    if kind == "split_and_sum":
        x = ops.run_torch(partial(ranks.local_chunk(x, 1).clone, memory_format=torch.contiguous_format))
    local = ops.linear(x, layers)
    if kind == "gather":
        return ops.run_torch(partial(_gather, ranks, local, [layer.out_features for layer in layers], add))
    return ops.run_torch(partial(ranks.all_reduce, local, add))


def _gather(ranks: Collectives, local: Tensor, widths: list[int], add: Tensor | None) -> Tensor:
    """Several layers' whole outputs side by side, with one collective."""
    output = ranks.all_gather(local)
    if len(widths) > 1:
        by_layer = output.unflatten(1, (ranks.count, -1)).split(widths, dim=2)
        output = torch.cat([part.flatten(1) for part in by_layer], dim=1)
    return output if add is None else output + add


def activated(ops: Operations, x: Tensor, mlp: MLP) -> Tensor:
    """`Operations.activated` for an MLP's first layers, with their collective."""
    if mlp.up[0].collective is None:
        return ops.activated(x, mlp.up, mlp.activation, mlp.gated)
    gate, value = linear(ops, x, mlp.up).chunk(2, dim=1)
    return ops.run_torch(partial(PortableOperations().gate, value, gate, mlp.activation))


def experts(
    ops: Operations,
    x: Tensor,
    moe: MoE,
    chosen: Tensor,
    weights: Tensor,
    add: Tensor | None,
    shared: SharedOutput | None,
) -> Tensor:
    """`Operations.experts`, summed over the ranks if each holds a shard of every expert."""
    if moe.collective is None:
        return ops.experts(x, moe, chosen, weights, add, shared)
    ranks = moe.collective.ranks
    local = ops.experts(x, moe, chosen, weights, None, shared if ranks.rank == 0 else None)
    return ops.run_torch(partial(ranks.all_reduce, local, add))


def require_usual_sharding(spec: ModelSpec) -> None:
    """Raise `NotCoveredError` for a tensor-parallel plan that the functions here do not follow."""
    for part in parts_of(spec):
        layers: Sequence[Linear] = ()
        if isinstance(part, Attention):
            layers = part.qkv
        elif isinstance(part, GatedDeltaNet):
            layers = part.projections
        elif isinstance(part, MLP):
            layers = part.up
        kinds = {layer.collective and layer.collective.kind for layer in layers}
        may_gather = not isinstance(part, MLP) or part.gated
        if kinds - {None} and not (may_gather and kinds == {"gather"}):
            raise NotCoveredError(f"the fused step does not support the way in which {layers[0].name} is sharded")
