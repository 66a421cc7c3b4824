"""The fused step's operations on the CPU.

Each operation allocates its output and appends tasks to the current program, which `recording.py` runs or keeps.
Only what shapes a task's inner loops is compiled in. Other sizes and all floats are run-time arguments, so that
most tasks are compiled once for all models.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from qbackend.backends.cpu import recording
from qbackend.backends.cpu.adapters import add_downs, add_ups
from qbackend.backends.cpu.arguments import count_small_items, norm_arguments
from qbackend.backends.cpu.attention import add_attention, add_latent_attention
from qbackend.backends.cpu.dense import add_dense_matmul
from qbackend.backends.cpu.experts import add_experts, add_route
from qbackend.backends.cpu.kernel import Inputs, VectorKernel, add_inputs, add_look_up, add_matmul
from qbackend.backends.cpu.layout import K_STEP
from qbackend.backends.cpu.program import Program, float_argument, get_task
from qbackend.backends.cpu.recording import current_program
from qbackend.backends.cpu.recurrent import add_convolution, add_delta_rule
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
    PackedEmbedding,
    PackedLinear,
    Projections,
    SharedOutput,
    Sublayer,
    TokenBatch,
)

SUBJECT = "the cpu backend's fused step"

FEATURES = WEIGHT_FEATURES | frozenset({
    "Sublayer", "Sublayer.post_norm", "Sublayer.branch_scale", "Sublayer.output_scale",
    "Norm", "Norm.bias", "Norm.centered", "Norm.weight_offset",
    "Rotary", "Rotary.interleaved", "Rotary.query_temperature",
    "Attention", "Attention.rotary", "Attention.sliding_window", "Attention.shares_kv_of",
    "Attention.query_norm", "Attention.key_norm", "Attention.value_norm", "Attention.norm_after_rotary",
    "Attention.clip", "Attention.softcap", "Attention.sinks", "Attention.gate", "Attention.latent", "Latent",
    "KVCache.block_table", "KVCache.scales", "Adapter",
    "MoE", "MoE.float32_logits", "MoE.logit_scale", "MoE.scoring", "MoE.selection_bias", "MoE.groups",
    "MoE.weight_scale", "MoE.expert_scales", "MoE.activation", "MoE.clamp", "MoE.gate_up_bias", "MoE.down_bias",
    "MoE.shared_gate",
    "MLP", "Convolution", "GatedDeltaNet", "ShortConvolution", "PerLayerInput",
    "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity",
    "scale_logits", "narrow_weights",
})  # fmt: skip


class CpuOperations(Operations):
    """Runs the fused step with the tasks in `tasks/`."""

    features = FEATURES
    batch_invariant = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def refusal(self, sublayer: Sublayer) -> str | None:
        mixer = sublayer.mixer
        if isinstance(mixer, MoE):
            for experts in mixer.stacks:
                if not isinstance(experts.kernel, VectorKernel) or experts.spec.columns % K_STEP:
                    return (
                        f"{SUBJECT} needs experts on the {VectorKernel.name!r} kernel, "
                        f"with in_features a multiple of {K_STEP}"
                    )
        if isinstance(mixer, Attention) and (mixer.full_query_norm or mixer.full_key_norm):
            # The step would gather such heads with a torch copy, which a recording does not repeat.
            are_heads_apart = mixer.layout == "per_head" or mixer.gate == "per_feature"
            if are_heads_apart:
                return f"{SUBJECT} has no norm over heads that do not lie side by side"
        return super().refusal(sublayer)

    def linear_refusal(self, layer: Linear) -> str | None:
        if self.dtype == torch.float16:
            return f"{SUBJECT} needs bfloat16 or float32, not float16"
        if isinstance(layer, PackedLinear) and not isinstance(layer.kernel, VectorKernel):
            return (
                f"{SUBJECT} needs the {VectorKernel.name!r} kernel, "
                f"but layer {layer.name!r} runs on the {layer.kernel.name!r} kernel"
            )
        if layer.in_features % K_STEP:
            return f"{SUBJECT} needs in_features to be a multiple of {K_STEP}, not {layer.in_features}"
        return None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return recording.record(step)

    def run_torch(self, work: Callable[[], Tensor]) -> Tensor:
        return recording.run_torch(work)

    # Rows

    def _add_rowwise(
        self, program: Program, name: str, shape: Sequence[int], *arguments: int, constants: Sequence[Hashable] = ()
    ) -> Tensor:
        """Append a task that takes `(num_tokens, width, out, *arguments)`, and return its new `out` of that shape."""
        out = torch.empty(shape, dtype=self.dtype, device="cpu")
        task = get_task(name, self.dtype, *constants)
        program.add(task, count_small_items(program, out.numel()), *shape, program.address(out), *arguments)
        return out

    def embedding(self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        shape = (indices.numel(), table.shape[1])
        with current_program() as program:
            arguments = (*map(program.address, (table, indices, add)), float_argument(scale))
            return self._add_rowwise(program, "elementwise.embedding", shape, *arguments, constants=(table.dtype,))

    def float32_embedding(
        self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None
    ) -> Tensor:
        return self.embedding(table, indices, scale, add)

    def packed_embedding(
        self, table: PackedEmbedding, indices: Tensor, scale: float = 1.0, add: Tensor | None = None
    ) -> Tensor:
        if not isinstance(table.kernel, VectorKernel) or table.spec.columns % K_STEP:
            return super().packed_embedding(table, indices, scale, add)
        with current_program() as program:
            rows = add_look_up(program, indices.flatten(), table.packed, table.spec, self.dtype)
        return self.embedding(rows, torch.arange(len(rows), device="cpu"), scale, add)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        with current_program() as program:
            arguments = (program.address(x), x.stride(0), *norm_arguments(program, norm))
            return self._add_rowwise(program, "norms.norm", x.shape, *arguments)

    def residual(
        self, stream: Tensor, branch: Tensor, norm: Norm | None, branch_scale: float, output_scale: Tensor | None
    ) -> Tensor:
        with current_program() as program:
            addresses = map(program.address, (stream, branch, output_scale))
            arguments = (*addresses, float_argument(branch_scale), *norm_arguments(program, norm))
            return self._add_rowwise(program, "norms.residual", stream.shape, *arguments)

    def gate(self, x: Tensor | None, gate: Tensor, activation: Activation) -> Tensor:
        """Without `x`, this is the activation alone."""
        x_stride = 0 if x is None else x.stride(0)
        with current_program() as program:
            arguments = (program.address(x), x_stride, program.address(gate), gate.stride(0))
            return self._add_rowwise(program, "elementwise.gate", gate.shape, *arguments, constants=(activation,))

    def scale_logits(self, logits: Tensor, scale: float, softcap: float | None) -> Tensor:
        constants = (softcap is not None,)
        with current_program() as program:
            arguments = (program.address(logits), float_argument(scale), float_argument(softcap or 0.0))
            return self._add_rowwise(program, "elementwise.scale_logits", logits.shape, *arguments, constants=constants)

    # Matmuls

    def linear(self, x: Tensor, layers: Sequence[Linear], add: Tensor | None = None) -> Tensor:
        widths = [layer.out_features for layer in layers]
        out = x.new_empty((x.shape[0], sum(widths)))
        outputs = out.split_with_sizes(widths, 1)
        residuals = [None] * len(layers) if add is None else add.split_with_sizes(widths, 1)
        with current_program() as program:
            inputs: dict[int, Inputs] = {}
            for index, layer in enumerate(layers):
                if isinstance(layer, PackedLinear):
                    ordered = self._in_stored_order(program, x, layer)
                    inputs[index] = add_inputs(program, ordered, layer.kernel, layer.spec, inputs.values())
            # The layers write different columns, so none waits for another, nor for an adapter's first half.
            low_ranks = add_downs(program, x, layers)
            for index, layer in enumerate(layers):
                concurrent = index > 0 or bool(low_ranks)
                if isinstance(layer, PackedLinear):
                    add_matmul(
                        program,
                        inputs[index],
                        layer.packed,
                        layer.spec,
                        outputs[index],
                        bias=layer.bias,
                        residual=residuals[index],
                        concurrent=concurrent,
                    )
                else:
                    add_dense_matmul(
                        program,
                        x,
                        layer.weight,
                        outputs[index],
                        bias=layer.bias,
                        residual=residuals[index],
                        concurrent=concurrent,
                    )
            if low_ranks:
                add_ups(program, layers, low_ranks, outputs)
        return out

    def _in_stored_order(self, program: Program, x: Tensor, layer: PackedLinear) -> Tensor:
        """`x`, permuted if the layer's columns are, as by GPTQ's `desc_act`."""
        order = layer.order
        if order is None:
            return x
        return self._add_rowwise(program, "elementwise.reorder", x.shape, program.address(x), program.address(order))

    def activated(self, x: Tensor, layers: Sequence[Linear], activation: Activation, gated: bool) -> Tensor:
        up = self.linear(x, layers)
        if not gated:
            return self.gate(None, up, activation)
        gate, value = up.chunk(2, dim=1)
        return self.gate(value, gate, activation)

    # Experts

    def float32_linear(self, x: Tensor, layer: DenseLinear) -> Tensor:
        out = x.new_empty((len(x), layer.out_features), dtype=torch.float32)
        with current_program() as program:
            add_dense_matmul(program, x, layer.weight, out)
        return out

    def route(self, logits: Tensor, moe: MoE) -> tuple[Tensor, Tensor]:
        with current_program() as program:
            return add_route(program, logits, moe, self.dtype)

    def experts(
        self, x: Tensor, moe: MoE, chosen: Tensor, weights: Tensor, add: Tensor | None, shared: SharedOutput | None
    ) -> Tensor:
        with current_program() as program:
            return add_experts(program, x, moe, chosen, weights, add, shared)

    # Attention

    def attend(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor | None, batch: TokenBatch
    ) -> Tensor:
        with current_program() as program:
            return add_attention(program, inputs, attention, cache, rotary, batch)

    def attend_latent(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor, batch: TokenBatch
    ) -> Tensor:
        with current_program() as program:
            return add_latent_attention(program, inputs, attention, cache, rotary, batch)

    # Recurrent layers

    def convolve(self, x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch) -> Tensor:
        with current_program() as program:
            return add_convolution(program, x, conv, state, batch)

    def delta_rule(self, qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch) -> Tensor:
        with current_program() as program:
            return add_delta_rule(program, qkv, gates, mixer, state, batch)
