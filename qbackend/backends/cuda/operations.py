"""The fused step's operations on CUDA, which `Operations` documents. A recorded step is a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from triton import next_power_of_2

from qbackend.backends.cuda import attention as attention_launches
from qbackend.backends.cuda import matmul, norms, recurrent
from qbackend.backends.cuda.activations import activate
from qbackend.backends.cuda.graphs import capture
from qbackend.backends.cuda.grouping import group_by_expert
from qbackend.backends.cuda.kernel import FP8MatmulKernel, TritonKernel
from qbackend.backends.cuda.launch import card, launch
from qbackend.backends.cuda.linear import apply_layers, layer_operand
from qbackend.backends.cuda.operands import Operand, operand, suits_fragments
from qbackend.backends.cuda.programs import experts, rowwise
from qbackend.plugin import (
    Activation,
    Attention,
    Convolution,
    GatedDeltaNet,
    KVCache,
    Linear,
    MoE,
    Norm,
    Operations,
    PackedLinear,
    Projections,
    Stack,
    Sublayer,
    TokenBatch,
    ceil_div,
)

FEATURES = frozenset({
    "Sublayer", "Sublayer.post_norm", "Sublayer.branch_scale", "Sublayer.output_scale",
    "Norm", "Norm.bias", "Norm.centered", "Norm.weight_offset",
    "Rotary", "Rotary.interleaved", "Rotary.query_temperature",
    "Attention", "Attention.rotary", "Attention.sliding_window", "Attention.query_norm", "Attention.key_norm",
    "Attention.value_norm", "Attention.norm_after_rotary", "Attention.clip", "Attention.softcap", "Attention.sinks",
    "Attention.gate", "Attention.shares_kv_of",
    "KVCache.block_table", "KVCache.scales",
    "MLP", "MoE", "Convolution", "GatedDeltaNet", "ShortConvolution", "PerLayerInput",
    "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity",
    "Adapter", "fp8_inputs", "scale_logits",
})  # fmt: skip


def _stack_operand(stack: Stack) -> tuple[Operand, int]:
    """The operand for a stack of experts, and its in_features."""
    return operand(stack.packed, stack.spec, None), stack.spec.columns


class CudaOperations(Operations):
    """The fused step's operations, as Triton kernels."""

    features = FEATURES
    recorded_prompt_rows = 512

    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> None:
        self.device = device
        self.dtype = dtype
        self.batch_invariant = batch_invariant
        self._overlap = card(device).overlaps_launches
        self._apply_layers = partial(apply_layers, batch_invariant=batch_invariant, overlap=self._overlap)

    def refusal(self, sublayer: Sublayer) -> str | None:
        if reason := super().refusal(sublayer):
            return reason
        mixer = sublayer.mixer
        if isinstance(mixer, Attention):
            return attention_launches.refusal(mixer)
        if isinstance(mixer, GatedDeltaNet):
            return recurrent.refusal(mixer)
        if isinstance(mixer, MoE):
            return next(filter(None, map(self._stack_refusal, mixer.stacks)), None)
        return None

    def linear_refusal(self, layer: Linear) -> str | None:
        if self.dtype == torch.float32:
            return "the fused step on CUDA needs bfloat16 or float16"
        if isinstance(layer, PackedLinear) and not isinstance(layer.kernel, TritonKernel | FP8MatmulKernel):
            return (
                f"layer {layer.name!r} runs on the {layer.kernel.name!r} kernel, "
                f"and the fused step needs {TritonKernel.name!r}"
            )
        return self._invariance_refusal(layer_operand(layer), layer.in_features)

    def _stack_refusal(self, stack: Stack) -> str | None:
        if not isinstance(stack.kernel, TritonKernel):
            return f"the fused step needs the experts to run on the {TritonKernel.name!r} kernel"
        if stack.spec.fp8_inputs:
            return "the fused step on CUDA does not round experts' inputs to FP8"
        return self._invariance_refusal(*_stack_operand(stack))

    def _invariance_refusal(self, weight: Operand, in_features: int) -> str | None:
        if self.batch_invariant and not suits_fragments(weight, in_features, self.dtype):
            return "batch invariance on CUDA needs every layer's in_features and group size to be multiples of 64"
        return None

    def embedding(self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        rows = table.index_select(0, indices.flatten())
        if scale != 1:
            rows = rows * scale
        return rows if add is None else rows + add

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return norms.normalize(x, norm, overlap=self._overlap)

    def residual(
        self, stream: Tensor, branch: Tensor, norm: Norm | None, branch_scale: float, output_scale: Tensor | None
    ) -> Tensor:
        return norms.normalize(branch, norm, stream, branch_scale, output_scale, overlap=self._overlap)

    def linear(self, x: Tensor, layers: Sequence[Linear], add: Tensor | None = None) -> Tensor:
        return self._apply_layers(x, layers, add, "identity", gated=False)

    def activated(self, x: Tensor, layers: Sequence[Linear], activation: Activation, gated: bool) -> Tensor:
        return self._apply_layers(x, layers, None, activation, gated=gated)

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return activate(gate, activation, x, overlap=self._overlap)

    def scale_logits(self, logits: Tensor, scale: float, softcap: float | None) -> Tensor:
        num_tokens, width = logits.shape
        out = torch.empty_like(logits)
        launch(
            rowwise.scale_logits, (num_tokens, ceil_div(width, 1024)),
            logits, float(scale), None if softcap is None else float(softcap), out,
            WIDTH=width, BLOCK=1024, OVERLAP=self._overlap,
        )  # fmt: skip
        return out

    def attend(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor | None, batch: TokenBatch
    ) -> Tensor:
        queries = attention_launches.rope_and_cache(inputs, attention, cache, rotary, batch, overlap=self._overlap)
        return attention_launches.attend(
            queries, inputs.gate, attention, cache, batch, batch_invariant=self.batch_invariant, overlap=self._overlap
        )

    def convolve(self, x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch) -> Tensor:
        return recurrent.convolve(x, conv, state, batch, overlap=self._overlap)

    def delta_rule(self, qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch) -> Tensor:
        return recurrent.delta_rule(
            qkv, gates, mixer, state, batch, batch_invariant=self.batch_invariant, overlap=self._overlap
        )

    def route(self, logits: Tensor, moe: MoE) -> tuple[Tensor, Tensor]:
        num_tokens, num_experts = logits.shape
        expert_ids = logits.new_empty((num_tokens, moe.top_k), dtype=torch.int64)
        weights = logits.new_empty((num_tokens, moe.top_k), dtype=torch.float32)
        launch(
            experts.route, (num_tokens,),
            logits, expert_ids, weights,
            EXPERTS=num_experts, TOP_K=moe.top_k, NORMALIZE=moe.normalizes,
            BLOCK=next_power_of_2(num_experts), OVERLAP=self._overlap, num_warps=1,
        )  # fmt: skip
        return expert_ids, weights

    def experts(self, x: Tensor, moe: MoE, chosen: Tensor, weights: Tensor, add: Tensor | None) -> Tensor:
        num_tokens, width = x.shape
        out = torch.empty_like(x)
        stacks = [_stack_operand(stack) for stack in moe.stacks]
        gate, up, down = (stack for stack, _ in stacks)
        grouping = group_by_expert(
            chosen, stacks, self.dtype, batch_invariant=self.batch_invariant, overlap=self._overlap
        )
        hidden = matmul.multiply(x, [gate, up], activation="silu", gated=True, overlap=self._overlap, grouping=grouping)
        expert_outputs = matmul.multiply(hidden, [down], overlap=self._overlap, grouping=grouping)
        launch(
            experts.weighted_sum, (num_tokens, ceil_div(width, 512)),
            expert_outputs, weights, add, out,
            WIDTH=width, TOP_K=moe.top_k, BLOCK=512, OVERLAP=self._overlap,
        )  # fmt: skip
        return out

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return capture(self.device, step)
