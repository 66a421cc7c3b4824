"""The fused step's operations on CUDA, which `Operations` documents. A recorded step is a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from qbackend.backends.cuda import attention as attention_launches
from qbackend.backends.cuda import experts, latent, norms, recurrent
from qbackend.backends.cuda.activations import activate
from qbackend.backends.cuda.cards import card
from qbackend.backends.cuda.graphs import capture
from qbackend.backends.cuda.kernel import FP8MatmulKernel, TritonKernel
from qbackend.backends.cuda.launch import launch
from qbackend.backends.cuda.linear import apply_layers, layer_operand
from qbackend.backends.cuda.operands import Operand, suits_fragments, suits_gemv
from qbackend.backends.cuda.programs import rowwise
from qbackend.plugin import (
    WEIGHT_FEATURES,
    Activation,
    Attention,
    Convolution,
    DenseLinear,
    GatedDeltaNet,
    KVCache,
    Linear,
    MoE,
    Norm,
    Operations,
    PackedLinear,
    Projections,
    SharedOutput,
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
    "Attention.gate", "Attention.shares_kv_of", "Attention.latent", "Latent",
    "KVCache.block_table", "KVCache.scales",
    "MoE", "MoE.float32_logits", "MoE.logit_scale", "MoE.scoring", "MoE.selection_bias", "MoE.groups",
    "MoE.weight_scale", "MoE.expert_scales", "MoE.activation", "MoE.clamp", "MoE.gate_up_bias", "MoE.down_bias",
    "MoE.shared_gate",
    "MLP", "Convolution", "GatedDeltaNet", "ShortConvolution", "PerLayerInput",
    "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity",
    "Adapter", "fp8_inputs", "scale_logits", "narrow_weights", *WEIGHT_FEATURES,
})  # fmt: skip


class CudaOperations(Operations):
    """The fused step's operations, as Triton kernels."""

    features = FEATURES
    recorded_prompt_rows = 512

    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> None:
        self.device = device
        self.dtype = dtype
        self.batch_invariant = batch_invariant
        self._gpu = card(device)
        self._overlap = self._gpu.overlaps_launches
        self._apply_layers = partial(apply_layers, batch_invariant=batch_invariant, overlap=self._overlap)

    def refusal(self, sublayer: Sublayer) -> str | None:
        if reason := super().refusal(sublayer):
            return reason
        mixer = sublayer.mixer
        if isinstance(mixer, Attention) and mixer.latent is not None:
            return latent.refusal(mixer, mixer.latent, self._gpu)
        if isinstance(mixer, Attention):
            return attention_launches.refusal(mixer, self._gpu)
        if isinstance(mixer, GatedDeltaNet):
            return recurrent.refusal(mixer)
        if isinstance(mixer, MoE):
            return next(filter(None, map(self._stack_refusal, mixer.stacks)), None)
        return None

    def linear_refusal(self, layer: Linear) -> str | None:
        if self.dtype == torch.float32 and self._gpu.has_tensor_cores:  # on which attention would be in TF32
            return "the fused step on this GPU needs bfloat16 or float16"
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
        return self._invariance_refusal(*experts.stack_operand(stack))

    def _invariance_refusal(self, weight: Operand, in_features: int) -> str | None:
        has_kernel = suits_fragments(weight, in_features, self.dtype) or suits_gemv(weight, in_features, self.dtype)
        if self.batch_invariant and not has_kernel:
            return "batch invariance on CUDA needs every layer's in_features to be a multiple of 64, and groups of 16"
        return None

    def embedding(self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        rows = table.index_select(0, indices.flatten()).to(self.dtype)
        if scale != 1:
            rows = rows * scale
        return rows if add is None else rows + add

    def float32_embedding(
        self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None
    ) -> Tensor:
        return self.embedding(table, indices, scale, add)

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

    def attend_latent(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor, batch: TokenBatch
    ) -> Tensor:
        return latent.attend(
            inputs, attention, cache, rotary, batch, batch_invariant=self.batch_invariant, overlap=self._overlap
        )

    def convolve(self, x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch) -> Tensor:
        return recurrent.convolve(x, conv, state, batch, overlap=self._overlap)

    def delta_rule(self, qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch) -> Tensor:
        return recurrent.delta_rule(
            qkv, gates, mixer, state, batch, batch_invariant=self.batch_invariant, overlap=self._overlap
        )

    def float32_linear(self, x: Tensor, layer: DenseLinear) -> Tensor:
        return experts.float32_logits(x, layer.weight, overlap=self._overlap)

    def route(self, logits: Tensor, moe: MoE) -> tuple[Tensor, Tensor]:
        return experts.route(logits, moe, overlap=self._overlap)

    def experts(
        self, x: Tensor, moe: MoE, chosen: Tensor, weights: Tensor, add: Tensor | None, shared: SharedOutput | None
    ) -> Tensor:
        return experts.run_experts(
            x, moe, chosen, weights, add, shared, batch_invariant=self.batch_invariant, overlap=self._overlap
        )

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return capture(self.device, step)
