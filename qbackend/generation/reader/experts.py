"""Reads a mixture of experts: its router, its routed experts, and any shared one."""

from dataclasses import replace

import torch
from torch import Tensor

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.model_spec import MLP, Clamp, DenseLinear, ExpertGroups, MoE, Norm
from qbackend.generation.reader.expert_caches import ExpertCaches
from qbackend.generation.reader.parts import Module, PartReader, child
from qbackend.nn.experts import expert_stacks
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.shard_hooks import collective_of
from qbackend.utils import compat


class ExpertsReader:
    def __init__(self, parts: PartReader) -> None:
        self.parts = parts
        self.family = parts.family
        self.hidden = parts.hidden
        self._caches = ExpertCaches()

    def read(self, mlp: Module, shared: MLP | None) -> MoE:
        """The module that takes an MLP's place, given the description of its shared expert."""
        router = child(mlp, "gate", "router")
        moe = self._routed(mlp.experts, router, router.top_k)
        shared_gate = child(mlp, "shared_expert_gate")
        return replace(
            moe,
            normalizes=bool(getattr(router, "norm_topk_prob", self.family.normalizes_experts)),
            selection_bias=self._selection_bias(router, moe.down.count),
            groups=self._groups(router, moe),
            weight_scale=getattr(router, "routed_scaling_factor", 1.0),
            shared=shared,
            shared_gate=None if shared_gate is None else self.parts.linear(shared_gate, self.hidden, 1),
        )

    def read_beside_mlp(self, block: Module, mlp: MLP, mlp_norm: Norm | None) -> MoE:
        """Gemma 4's experts, whose router and norms are children of the block. Its MLP is their shared expert."""
        router = block.router
        moe = self._routed(block.experts, router.proj, router.config.top_k_experts)
        assert mlp_norm is not None
        before_routed = self._norm(block.pre_feedforward_layernorm_2)
        router_norm = replace(self._norm(router.norm), weight=self.parts.tensor(router, "scale", (self.hidden,)))
        return replace(
            moe,
            logit_scale=router.scalar_root_size,
            expert_scales=self.parts.tensor(router, "per_expert_scale", (moe.down.count,)),
            shared=mlp,
            router_norm=router_norm,
            routed_norms=(before_routed, self._norm(block.post_feedforward_layernorm_2)),
            shared_norms=(mlp_norm, self._norm(block.post_feedforward_layernorm_1)),
        )

    def _norm(self, module: Module) -> Norm:
        norm = self.parts.norm(module)
        assert norm is not None
        return norm

    def _routed(self, experts: Module, router: Module, top_k: int) -> MoE:
        """The routed experts, and the linear part of their router."""
        found = expert_stacks(experts)
        if found is None or any("order" in stack.packed or stack.spec.fp8_inputs for stack in found[:3]):
            raise NotCoveredError("the fused step needs experts that are quantized alike, with no column order")
        stacks = found.gate, found.up, found.down
        count = found.down.count
        inner = found.down.spec.columns
        shapes = [(stack.spec.rows, stack.spec.columns) for stack in stacks]
        if shapes != [(inner, self.hidden)] * 2 + [(self.hidden, inner)] or not 0 < top_k <= count:
            raise NotCoveredError(f"{self.parts.names[experts]} does not have the shapes that the fused step needs")
        self.parts.visited.update(experts.modules())
        moe = MoE(
            self._router(router, count),
            *stacks,
            top_k=top_k,
            normalizes=True,
            float32_logits=self.family.float32_router,
            scoring=self.family.scoring,
            collective=collective_of(experts),
        )
        down = experts.stacks()["down"]
        if down.num_cached is not None:
            moe = self._caches.cached(moe, down.device, down.num_cached)
        if experts.stock_class.__name__ == "GptOssExperts":
            return replace(
                moe,
                clamp=Clamp(experts.limit, experts.alpha),
                gate_up_bias=self.parts.tensor(experts, "gate_up_proj_bias", (count, 2 * inner)).view(count, inner, 2),
                down_bias=self.parts.tensor(experts, "down_proj_bias", (count, self.hidden)),
            )
        if found.gate_bias is not None or found.down_bias is not None or not compat.has_plain_gating(experts):
            raise NotCoveredError(f"the fused step does not support the gating of {self.parts.names[experts]}")
        return replace(moe, activation=self.parts.activation(experts.act_fn))

    def _router(self, module: Module, count: int) -> DenseLinear:
        name = self.parts.names[module]
        if isinstance(module, QuantizedLinear):
            raise NotCoveredError(f"the fused step needs the router {name} to be dense")
        shape = (count, self.hidden)
        if self.family.float32_router:
            return DenseLinear(name, self._maybe_float32(module, "weight", shape), bias=None)
        return DenseLinear(name, self.parts.tensor(module, "weight", shape), self.parts.bias(module, count))

    def _selection_bias(self, router: Module, count: int) -> Tensor | None:
        if self.family.scoring != "sigmoid":
            return None
        return self._maybe_float32(router, "e_score_correction_bias", (count,))

    def _maybe_float32(self, module: Module, name: str, shape: tuple[int, ...]) -> Tensor:
        """A tensor that some releases of transformers keep in float32, and others in the compute dtype."""
        is_float32 = getattr(module, name).dtype == torch.float32
        return self.parts.tensor(module, name, shape, torch.float32 if is_float32 else None)

    def _groups(self, router: Module, moe: MoE) -> ExpertGroups | None:
        """None unless some groups are dropped."""
        is_sigmoid = self.family.scoring == "sigmoid"
        is_grouped = is_sigmoid or getattr(router, "topk_method", None) == "group_limited_greedy"
        if not is_grouped or router.topk_group == router.num_group:
            return None
        size, left_over = divmod(moe.down.count, router.num_group)
        groups = ExpertGroups(size, router.topk_group, summed=2 if is_sigmoid else 1)
        if left_over or groups.top_k > router.num_group or size < groups.summed or size * groups.top_k < moe.top_k:
            raise NotCoveredError(f"the groups of {self.parts.names[router]} do not hold the experts that it chooses")
        return groups
