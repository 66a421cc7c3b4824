"""The fused step's operations on the CPU.

Each operation allocates its output and appends tasks to the current program, which `recording.py` runs or keeps.
Only what shapes a task's inner loops is compiled in. Other sizes and all floats are run-time arguments, so that
most tasks are compiled once for all models.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from qbackend.backends.cpu import recording
from qbackend.backends.cpu.adapters import add_downs, add_ups
from qbackend.backends.cpu.isa import MAX_LANES
from qbackend.backends.cpu.kernel import VectorKernel, add_matmul, add_sort_by_expert, count_items
from qbackend.backends.cpu.layout import K_STEP
from qbackend.backends.cpu.program import Program, float_argument, get_task
from qbackend.backends.cpu.recording import current_program
from qbackend.plugin import (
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
    Sublayer,
    TokenBatch,
    ceil_div,
)

MIN_PARALLEL_ELEMENTS = 2**14  # below this, a task that is not a matmul is quicker on one thread
MAX_HEADS_PER_PASS = 4  # query heads that attend together, reading their keys and values once
SUBJECT = "the cpu backend's fused step"

FEATURES = frozenset({
    "Sublayer", "Sublayer.post_norm", "Sublayer.branch_scale", "Sublayer.output_scale",
    "Norm", "Norm.bias", "Norm.centered", "Norm.weight_offset",
    "Rotary", "Rotary.interleaved", "Rotary.query_temperature",
    "Attention", "Attention.rotary", "Attention.sliding_window", "Attention.shares_kv_of",
    "Attention.query_norm", "Attention.key_norm", "Attention.value_norm", "Attention.norm_after_rotary",
    "Attention.clip", "Attention.softcap", "Attention.sinks", "Attention.gate",
    "Adapter",
    "MLP", "MoE", "Convolution", "GatedDeltaNet", "ShortConvolution", "PerLayerInput",
    "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity",
    "scale_logits",
})  # fmt: skip


def _count_small_items(program: Program, elements: int) -> int:
    """How many items to cut a task over so many elements into."""
    return 1 if elements < MIN_PARALLEL_ELEMENTS else program.threads


def _norm_arguments(program: Program, norm: Norm | None) -> tuple[int, ...]:
    """The task arguments that `tasks.norms.RowNorm` reads, in its order."""
    if norm is None:
        return (0,) * 6
    weight_offset = 0.0 if norm.weight is None else norm.weight_offset
    return (
        True,
        norm.centered,
        program.address(norm.weight),
        program.address(norm.bias),
        float_argument(norm.eps),
        float_argument(weight_offset),
    )


def _heads_per_pass(attention: Attention, num_tokens: int, threads: int) -> int:
    """The most query heads that can attend together and still leave work for every thread. No bit depends on it."""
    group = attention.heads // attention.kv_heads
    most = min(MAX_HEADS_PER_PASS, max(1, num_tokens * attention.heads // threads))
    return max(count for count in range(1, most + 1) if group % count == 0)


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
        program.add(task, _count_small_items(program, out.numel()), *shape, program.address(out), *arguments)
        return out

    def embedding(self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        shape = (indices.numel(), table.shape[1])
        with current_program() as program:
            addresses = map(program.address, (table, indices, add))
            return self._add_rowwise(program, "elementwise.embedding", shape, *addresses, float_argument(scale))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        with current_program() as program:
            arguments = (program.address(x), x.stride(0), *_norm_arguments(program, norm))
            return self._add_rowwise(program, "norms.norm", x.shape, *arguments)

    def residual(
        self, stream: Tensor, branch: Tensor, norm: Norm | None, branch_scale: float, output_scale: Tensor | None
    ) -> Tensor:
        with current_program() as program:
            addresses = map(program.address, (stream, branch, output_scale))
            arguments = (*addresses, float_argument(branch_scale), *_norm_arguments(program, norm))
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
            inputs = [self._in_stored_order(program, x, layer) for layer in layers]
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
                    self._add_dense_matmul(program, x, layer, outputs[index], residuals[index], concurrent)
            if low_ranks:
                add_ups(program, layers, low_ranks, outputs)
        return out

    def _in_stored_order(self, program: Program, x: Tensor, layer: Linear) -> Tensor:
        """`x`, permuted if the layer's columns are, as by GPTQ's `desc_act`."""
        order = layer.order if isinstance(layer, PackedLinear) else None
        if order is None:
            return x
        return self._add_rowwise(program, "elementwise.reorder", x.shape, program.address(x), program.address(order))

    def _add_dense_matmul(
        self, program: Program, x: Tensor, layer: DenseLinear, out: Tensor, residual: Tensor | None, concurrent: bool
    ) -> None:
        address = program.address
        num_tokens = x.shape[0]
        weight = layer.weight
        num_items = count_items(program, ceil_div(layer.out_features, MAX_LANES), work=num_tokens * weight.numel())
        program.add(
            get_task("dense.matmul", self.dtype, layer.in_features), num_items,
            address(x), num_tokens, address(weight), layer.out_features,
            address(layer.bias), address(residual), address(out), out.stride(0),
            scratch_bytes=4 * MAX_LANES, concurrent=concurrent, prefetch=weight,
        )  # fmt: skip

    def activated(self, x: Tensor, layers: Sequence[Linear], activation: Activation, gated: bool) -> Tensor:
        up = self.linear(x, layers)
        if not gated:
            return self.gate(None, up, activation)
        gate, value = up.chunk(2, dim=1)
        return self.gate(value, gate, activation)

    # Experts

    def route(self, logits: Tensor, moe: MoE) -> tuple[Tensor, Tensor]:
        num_tokens, num_experts = logits.shape
        expert_ids = logits.new_empty((num_tokens, moe.top_k), dtype=torch.int64)
        weights = logits.new_empty((num_tokens, moe.top_k), dtype=torch.float32)
        with current_program() as program:
            address = program.address
            task = get_task("experts.route", self.dtype, num_experts, moe.top_k, moe.normalizes)
            program.add(
                task, _count_small_items(program, logits.numel()),
                num_tokens, address(logits), address(expert_ids), address(weights),
                scratch_bytes=4 * num_experts,
            )  # fmt: skip
        return expert_ids, weights

    def experts(self, x: Tensor, moe: MoE, chosen: Tensor, weights: Tensor, add: Tensor | None) -> Tensor:
        gate, up, down = moe.stacks
        num_rows = chosen.numel()  # one for each expert of each token
        gate_out = x.new_empty((num_rows, gate.spec.rows))
        up_out = torch.empty_like(gate_out)
        expert_outputs = x.new_empty((num_rows, x.shape[1]))
        with current_program() as program:
            grouping = add_sort_by_expert(program, chosen, up.count)
            add_matmul(program, x, gate.packed, gate.spec, gate_out, grouping=grouping)
            add_matmul(program, x, up.packed, up.spec, up_out, grouping=grouping, concurrent=True)
        hidden = self.gate(up_out, gate_out, "silu")
        with current_program() as program:
            address = program.address
            add_matmul(program, hidden, down.packed, down.spec, expert_outputs, grouping=grouping)
            arguments = (address(expert_outputs), address(weights), moe.top_k, address(add))
            return self._add_rowwise(program, "experts.combine", x.shape, *arguments)

    # Attention

    def attend(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor | None, batch: TokenBatch
    ) -> Tensor:
        queries = inputs.query.new_empty(inputs.query.shape)
        keys, values = cache.keys, cache.values
        with current_program() as program:
            self._add_heads(program, inputs.query, queries, attention, attention.query_norm, rotary, batch)
            if inputs.key is not None and inputs.value is not None:
                self._add_heads(program, inputs.key, keys, attention, attention.key_norm, rotary, batch)
                self._add_heads(program, inputs.value, values, attention, attention.value_norm, None, batch)
            return self._add_attention(program, queries, inputs.gate, attention, cache, batch)

    def _add_heads(
        self,
        program: Program,
        source: Tensor,
        target: Tensor,
        attention: Attention,
        norm: Norm | None,
        table: Tensor | None,
        batch: TokenBatch,
    ) -> None:
        """Prepare queries for a `target` of their own shape, or after them, keys or values for their cache."""
        address = program.address
        num_tokens, heads, head_size = source.shape
        is_query = target.ndim == source.ndim
        capacity = 0 if is_query else target.shape[2]
        rotary = attention.rotary
        if rotary is None or table is None:
            rotation = (0, 0, 0, 0)
        else:
            has_temperature = is_query and rotary.query_temperature is not None
            rotation = (address(table), table.stride(0), rotary.size // 2, has_temperature)
        interleaved = rotary is not None and rotary.interleaved
        clip = math.inf if attention.clip is None else attention.clip
        program.add(
            get_task("heads.prepare", self.dtype, interleaved, attention.norm_after_rotary),
            _count_small_items(program, source.numel()),
            num_tokens, address(batch.sequences), heads, head_size, address(source), source.stride(0), source.stride(1),
            address(target), capacity, address(batch.slots), address(batch.positions), *rotation,
            *target.stride()[:3], float_argument(clip), *_norm_arguments(program, norm),
            scratch_bytes=4 * head_size, concurrent=not is_query,
        )  # fmt: skip

    def _add_attention(
        self,
        program: Program,
        queries: Tensor,
        gates: Tensor | None,
        attention: Attention,
        cache: KVCache,
        batch: TokenBatch,
    ) -> Tensor:
        address = program.address
        num_tokens, heads, head_size = queries.shape
        capacity = cache.capacity
        sliding_window = min(attention.sliding_window or capacity, capacity)
        # Scores come in whole vectors, which can stick out at both ends of the window.
        buffer_bytes = 4 * MAX_LANES * (ceil_div(sliding_window, MAX_LANES) + 1)
        gate_strides = (0, 0) if gates is None else gates.stride()[:2]
        heads_per_pass = _heads_per_pass(attention, num_tokens, program.threads)
        has_softcap = attention.softcap is not None
        out = queries.new_empty((num_tokens, heads * head_size))
        program.add(
            get_task("attention.attend", self.dtype, head_size, heads_per_pass, has_softcap, attention.gate),
            min(num_tokens * heads // heads_per_pass, 4 * program.threads),
            num_tokens, address(batch.sequences), heads, attention.kv_heads, address(queries), address(out),
            address(cache.keys), address(cache.values), capacity, address(batch.context_lens), sliding_window,
            address(attention.sinks), address(gates), *gate_strides, buffer_bytes,
            *(stride * self.dtype.itemsize for stride in cache.keys.stride()[:3]),
            float_argument(attention.scale), float_argument(attention.softcap or 0.0),
            scratch_bytes=heads_per_pass * buffer_bytes,
        )  # fmt: skip
        return out

    # Recurrent layers

    def convolve(self, x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch) -> Tensor:
        channels, taps = conv.weight.shape
        out = x.new_empty(x.shape)
        with current_program() as program:
            address = program.address
            program.add(
                get_task("convolution.convolve", self.dtype, taps, conv.activation),
                _count_small_items(program, x.numel() * taps),
                batch.num_sequences, address(batch.starts), channels, address(x), x.stride(0),
                address(conv.weight), address(conv.bias), address(state), address(batch.slots), address(out),
            )  # fmt: skip
        return out

    def delta_rule(self, qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch) -> Tensor:
        sequences = batch.num_sequences
        out = qkv.new_empty((qkv.shape[0], mixer.value_heads * mixer.value_size))
        with current_program() as program:
            address = program.address
            program.add(
                get_task("delta_rule.recur", self.dtype, mixer.value_size),
                count_items(program, sequences * mixer.value_heads, work=len(qkv) * state[0].numel()),
                sequences, address(batch.starts), mixer.key_heads, mixer.value_heads, mixer.key_size,
                address(qkv), address(gates), gates.stride(0), address(mixer.log_decay), address(mixer.decay_bias),
                address(state), address(batch.slots), address(out), *_norm_arguments(program, mixer.norm),
                scratch_bytes=4 * (3 * mixer.key_size + 2 * mixer.value_size), prefetch=state,
            )  # fmt: skip
        return out
