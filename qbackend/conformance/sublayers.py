"""The cases that hold a backend's fused operations to the portable ones, sublayer by sublayer."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.checks.blocks import worst_token_error
from qbackend.checks.fp8_cache import Fp8CacheReference
from qbackend.checks.fp8_inputs import following_inputs, noting_inputs
from qbackend.checks.kernels import KernelChecker
from qbackend.checks.tolerances import tolerance
from qbackend.conformance.case import NotRunError, require
from qbackend.conformance.kernels import same_bits
from qbackend.conformance.samples import ENCODINGS, random_weight
from qbackend.core.fused_ops import NotCoveredError, Operations, TokenBatch
from qbackend.core.kernel import Stack
from qbackend.core.kv_cache import KVCache
from qbackend.core.model_spec import (
    MLP,
    Activation,
    Adapter,
    Attention,
    Clamp,
    Convolution,
    DenseLinear,
    ExpertGroups,
    GatedDeltaNet,
    Latent,
    Linear,
    MoE,
    Norm,
    PackedLinear,
    PerLayerInput,
    Rotary,
    ShortConvolution,
    Sublayer,
)
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight
from qbackend.generation.fused_step import backend_operations
from qbackend.generation.states import LayerState, new_state, poison
from qbackend.generation.sublayers import (
    StepInputs,
    projected_width,
    rotary_rows,
    run_sublayer,
    sublayer_refusal,
)
from qbackend.nn.portable_ops import PortableOperations

HIDDEN = 128
PER_LAYER_SIZE = 64
PADDING = (0, 75, 3)  # at the start of each sequence
# Each step's tokens for each sequence, and then its filler. They pass a window, wrap its ring and cross tile edges.
STEPS = (
    (70, 70, 70, 0),
    (1, 1, 1, 0),
    (61, 0, 5, 9),
    (70, 66, 1, 0),
    (1, 0, 1, 2),
    (3, 70, 60, 0),
    (66, 64, 69, 0),
    (0, 1, 65, 0),
    (2, 2, 2, 0),
    (1, 1, 1, 0),
)
LENGTH = 275
PAGE_SIZE = 32
PAGED = "KVCache.block_table"
FP8 = "KVCache.scales"


@dataclass
class Parts:
    """Makes the random parts of a sublayer on a device."""

    device: torch.device
    dtype: torch.dtype

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.dtype).to(self.device)

    def norm(self, width: int = HIDDEN, **fields: Any) -> Norm:
        return Norm(**{"eps": 1e-3, "weight": 1 + self.normal(width) / 4, **fields})

    def linear(self, out_features: int, in_features: int = HIDDEN, has_bias: bool = False) -> PackedLinear:
        """An NF4 layer whose outputs are about as large as its inputs."""
        weight = random_weight(ENCODINGS["nf4"](out_features, in_features))
        return self._packed(replace(weight, scales=weight.scales * (18 / in_features**0.5)), has_bias)

    def fp8_linear(self, out_features: int, in_features: int = HIDDEN, has_bias: bool = False) -> PackedLinear:
        """A layer that rounds its inputs to FP8, with a scale for each row."""
        spec = replace(ENCODINGS["fp8-channel"](out_features, in_features), fp8_inputs=True)
        weight = random_weight(spec)
        return self._packed(replace(weight, scales=weight.scales * (45 / in_features**0.5)), has_bias)

    def _packed(self, weight: QuantizedWeight, has_bias: bool) -> PackedLinear:
        choice, packed = KernelChecker(None).select_kernel("layer", weight, None, self.device, self.dtype)
        bias = self.normal(weight.spec.rows) if has_bias else None
        return PackedLinear("layer", choice.kernel, packed, weight.spec, bias)

    def adapted(self, layer: Linear, dtype: torch.dtype, *ranks: int) -> Linear:
        """The layer with an adapter of each rank, whose outputs are about as large as the layer's."""
        adapters = []
        for rank in ranks:
            down = torch.randn(rank, layer.in_features) / layer.in_features**0.5
            up = torch.randn(layer.out_features, rank) / rank**0.5
            adapters.append(Adapter(down.to(self.device, dtype), up.to(self.device, dtype), 0.7))
        return replace(layer, adapters=tuple(adapters))

    def adapted_mlp(self, dtype: torch.dtype, gate: tuple[int, ...], up: tuple[int, ...], down: int) -> Sublayer:
        """With adapters of these ranks on each layer."""
        first = (self.adapted(self.linear(192), dtype, *gate), self.adapted(self.linear(192), dtype, *up))
        dense = DenseLinear("layer", self.normal(HIDDEN, 192) / 14, self.normal(HIDDEN))
        return Sublayer(self.norm(), MLP(first, self.adapted(dense, dtype, down), "silu", gated=True))

    def fp8_mlp(self, *ranks: int) -> Sublayer:
        """With FP8 inputs, and with adapters of these ranks, whose own inputs are not rounded."""
        layers = self.fp8_linear(192), self.fp8_linear(192), self.fp8_linear(HIDDEN, 192, has_bias=True)
        gate, up, down = (self.adapted(layer, torch.float32, *ranks) for layer in layers)
        return Sublayer(self.norm(), MLP((gate, up), down, "silu", gated=True))

    def rotary(self, size: int, **fields: Any) -> Rotary:
        return Rotary(1000 ** -torch.linspace(0, 1, size // 2), **fields)

    def attention(self, head_size: int = 64, heads: int = 4, kv_heads: int = 2, **fields: Any) -> Sublayer:
        out = self.linear(HIDDEN, heads * head_size)
        fields = {"rotary": self.rotary(head_size), **fields}
        mixer = Attention((), out, heads, kv_heads, head_size, head_size**-0.5, **fields)
        return Sublayer(self.norm(), replace(mixer, qkv=(self.linear(projected_width(mixer), has_bias=True),)))

    def mlp(self, activation: Activation, gated: bool, **fields: Any) -> Sublayer:
        up = (self.linear(192), self.linear(192)) if gated else (self.linear(192, has_bias=True),)
        return Sublayer(**{"norm": self.norm(), **fields}, mixer=MLP(up, self.linear(HIDDEN, 192), activation, gated))

    def latent_attention(self, heads: int, rank: int, sizes: tuple[int, int, int], has_query_latent: bool) -> Sublayer:
        """`sizes` are those of a key without its rotary features, of those, and of a value."""
        key_size, rotary_size, value_size = sizes
        latent = Latent(self.norm(rank), self.normal(heads, key_size + value_size, rank) / rank**0.5, key_size)
        query_width = heads * (key_size + rotary_size)
        if has_query_latent:
            latent = replace(latent, query_norm=self.norm(64), query_up=self.linear(query_width, 64))
        mixer = Attention(
            qkv=(self.linear(64 if has_query_latent else query_width), self.linear(rank + rotary_size)),
            out=self.linear(HIDDEN, heads * value_size),
            heads=heads,
            kv_heads=1,
            head_size=rotary_size + rank,
            scale=(key_size + rotary_size) ** -0.5,
            rotary=self.rotary(rotary_size, interleaved=not has_query_latent),
            latent=latent,
        )
        return Sublayer(self.norm(), mixer)

    def moe(self, num_experts: int = 4, **fields: Any) -> MoE:
        """Unless `fields` say otherwise, every expert is chosen, so that rounding cannot tip the router."""

        def stack(out_features: int, in_features: int) -> Stack:
            layers = [self.linear(out_features, in_features) for _ in range(num_experts)]
            packed = {name: torch.stack([layer.packed[name] for layer in layers]) for name in layers[0].packed}
            return Stack(layers[0].kernel, packed, layers[0].spec)

        stacks = stack(64, HIDDEN), stack(64, HIDDEN), stack(HIDDEN, 64)
        return replace(MoE(self.linear(num_experts), *stacks, top_k=num_experts, normalizes=True), **fields)

    def grouped_moe(self, router_dtype: torch.dtype, groups: ExpertGroups, **fields: Any) -> Sublayer:
        """Few experts are chosen. With no norm and float32 logits, nothing is rounded that could tip the router."""
        num_experts = 5 * groups.size
        weight = torch.randn(num_experts, HIDDEN) / HIDDEN**0.5
        router = DenseLinear("router", weight.to(self.device, router_dtype), None)
        mixer = self.moe(num_experts, router=router, float32_logits=True, top_k=3, groups=groups, **fields)
        return Sublayer(None, mixer)

    def shared_expert(self) -> MLP:
        return MLP((self.linear(192), self.linear(192)), self.linear(HIDDEN, 192), "silu", gated=True)

    def delta_net(self, key_heads: int, value_heads: int, key_size: int, value_size: int) -> Sublayer:
        value_width = value_heads * value_size
        channels = 2 * key_heads * key_size + value_width
        mixer = GatedDeltaNet(
            projections=tuple(map(self.linear, (channels, value_width, value_heads, value_heads))),
            conv=Convolution(self.normal(channels, 4) / 2, None, "silu"),
            out=self.linear(HIDDEN, value_width),
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=key_size,
            value_size=value_size,
            log_decay=self.normal(value_heads) - 2,
            decay_bias=self.normal(value_heads),
            norm=self.norm(value_size),
        )
        return Sublayer(self.norm(weight_offset=1.0), mixer)

    def short_convolution(self) -> Sublayer:
        conv = Convolution(self.normal(HIDDEN, 3), self.normal(HIDDEN), "identity")
        return Sublayer(
            self.norm(), ShortConvolution(self.linear(3 * HIDDEN, has_bias=True), conv, self.linear(HIDDEN))
        )


SUBLAYERS: dict[str, Callable[[Parts], Sublayer]] = {
    "attention": lambda p: p.attention(),
    "attention_without_rotary": lambda p: p.attention(rotary=None, kv_heads=4, layout="per_head"),
    "attention_odd_sizes": lambda p: p.attention(80, heads=12, kv_heads=2, rotary=p.rotary(20), clip=1.5),
    "attention_sliding": lambda p: p.attention(sliding_window=59, softcap=2.0, sinks=p.normal(4) + 2),
    "attention_interleaved": lambda p: p.attention(
        rotary=p.rotary(32, interleaved=True, query_temperature=(0.5, 50)), gate="per_head"
    ),
    "attention_head_256": lambda p: p.attention(
        256,
        rotary=p.rotary(64),
        gate="per_feature",
        query_norm=p.norm(256, weight_offset=1.0),
        key_norm=p.norm(256, weight_offset=1.0),
    ),
    "attention_head_512": lambda p: p.attention(
        512, heads=8, kv_heads=1, value_is_key=True, key_norm=p.norm(512), value_norm=p.norm(weight=None)
    ),
    "attention_norm_after_rotary": lambda p: p.attention(
        query_norm=p.norm(64), key_norm=p.norm(64), norm_after_rotary=True
    ),
    "attention_full_norms": lambda p: p.attention(
        full_query_norm=p.norm(256), full_key_norm=p.norm(128), out_norm=p.norm(256)
    ),
    "attention_shared_kv": lambda p: p.attention(shares_kv_of=0, sliding_window=37, query_norm=p.norm(64)),
    "attention_latent": lambda p: p.latent_attention(16, 512, (32, 64, 16), has_query_latent=False),
    "attention_latent_odd_sizes": lambda p: p.latent_attention(40, 72, (20, 12, 8), has_query_latent=True),
    "mlp_swiglu": lambda p: p.mlp("silu", True),
    "mlp_geglu": lambda p: p.mlp(
        "gelu_tanh", True, post_norm=p.norm(weight_offset=1.0), output_scale=p.normal(1) / 4 + 2
    ),
    "mlp_gelu": lambda p: p.mlp("gelu", False, norm=p.norm(centered=True, bias=p.normal(HIDDEN))),
    "mlp_relu": lambda p: p.mlp("relu", False, norm=p.norm(centered=True, weight=None), branch_scale=0.5),
    "mlp_relu2": lambda p: p.mlp("relu2", True, norm=None, post_norm=p.norm(centered=True)),
    "mlp_adapters": lambda p: p.adapted_mlp(torch.float32, gate=(16,), up=(16,), down=16),
    "mlp_adapters_of_odd_ranks": lambda p: p.adapted_mlp(torch.bfloat16, gate=(), up=(1, 70), down=3),
    "moe": lambda p: Sublayer(p.norm(), p.moe()),
    "moe_scaled": lambda p: Sublayer(p.norm(), p.moe(normalizes=False), branch_scale=2.0),
    "moe_gated_shared": lambda p: Sublayer(p.norm(), p.moe(shared=p.shared_expert(), shared_gate=p.linear(1))),
    "moe_clamped": lambda p: Sublayer(
        p.norm(), p.moe(clamp=Clamp(1.2, 1.7), gate_up_bias=p.normal(4, 64, 2), down_bias=p.normal(4, HIDDEN))
    ),
    "moe_with_norms": lambda p: Sublayer(
        None,
        p.moe(
            logit_scale=0.3,
            expert_scales=p.normal(4) + 2,
            activation="relu2",
            shared=p.shared_expert(),
            router_norm=p.norm(),
            routed_norms=(p.norm(), p.norm()),
            shared_norms=(p.norm(), p.norm()),
        ),
        p.norm(),
    ),
    "moe_grouped_softmax": lambda p: p.grouped_moe(p.dtype, ExpertGroups(2, 2, 1), normalizes=False, weight_scale=6.0),
    "moe_grouped_sigmoid": lambda p: p.grouped_moe(
        torch.float32,
        ExpertGroups(3, 2, 2),
        scoring="sigmoid",
        selection_bias=p.normal(15).float() / 4,
        weight_scale=2.5,
        shared=p.shared_expert(),
    ),
    "delta_net": lambda p: p.delta_net(1, 2, 128, 128),
    "delta_net_odd_sizes": lambda p: p.delta_net(4, 4, 24, 48),
    "short_convolution": lambda p: p.short_convolution(),
    "per_layer_input": lambda p: Sublayer(
        None, PerLayerInput(p.linear(PER_LAYER_SIZE), p.linear(HIDDEN, PER_LAYER_SIZE), "gelu_tanh"), p.norm()
    ),
}
# Cases that run one of the sublayers above on another kind of KV cache.
OTHER_CACHES: dict[str, tuple[str, set[str]]] = {
    "attention_paged": ("attention", {PAGED}),
    "attention_sliding_paged": ("attention_sliding", {PAGED}),
    "attention_latent_paged": ("attention_latent_odd_sizes", {PAGED}),
    "attention_fp8": ("attention", {FP8}),
    "attention_odd_sizes_fp8": ("attention_odd_sizes", {FP8}),
    "attention_head_256_fp8": ("attention_head_256", {FP8}),
    "attention_sliding_paged_fp8": ("attention_sliding", {PAGED, FP8}),
}
# Cases in which rounding can tip an input to the next FP8 value, so that the reference must follow the backend.
FP8_INPUTS: dict[str, Callable[[Parts], Sublayer]] = {
    "mlp_fp8_inputs": lambda p: p.fp8_mlp(),
    "mlp_fp8_inputs_and_adapters": lambda p: p.fp8_mlp(8),
}
NAMES = (*SUBLAYERS, *OTHER_CACHES, *FP8_INPUTS)


class _Run:
    """Some padded sequences going through one sublayer, a step at a time."""

    def __init__(self, sublayer: Sublayer, parts: Parts, cache_features: Collection[str]) -> None:
        self.sublayer = sublayer
        self.is_paged = PAGED in cache_features
        self.is_fp8 = FP8 in cache_features
        self.device = parts.device
        self.x = parts.normal(len(PADDING), LENGTH, HIDDEN)
        # Strided, as the step's own is.
        self.per_layer_input = parts.normal(len(PADDING), LENGTH, 2 * PER_LAYER_SIZE)
        self.context_lens = (torch.arange(1, LENGTH + 1) - torch.tensor(PADDING)[:, None]).clamp(min=0)
        rotary = getattr(sublayer.mixer, "rotary", None)
        self.rotary = {rotary: rotary_rows(rotary, torch.arange(LENGTH)).to(parts.device)} if rotary else {}
        self._shared_entries = parts.normal(2, 1, 1, 2, 64) + parts.normal(2, 1, LENGTH, 2, 64)

    def state(self, sequences: int, chunk: int, is_paged: bool) -> LayerState:
        mixer = self.sublayer.mixer
        is_shared = getattr(mixer, "shares_kv_of", None) is not None
        state = new_state(mixer, sequences, LENGTH, LENGTH if is_shared else chunk, self.x, self.is_fp8)
        if state.kv_cache is not None and is_paged:
            state = replace(state, kv_cache=_paged(state.kv_cache))
        poison(state)
        if state.kv_cache is not None and is_shared:
            every_sequence = torch.arange(sequences, device=self.device)[:, None]
            slots = torch.arange(LENGTH, device=self.device)[None]
            state.kv_cache.write(every_sequence, slots, self._shared_entries)
        return state

    def step(self, state: LayerState, spans: dict[int, range], filler: int = 0) -> Callable[[Operations], Tensor]:
        """A step on these tokens of these sequences, and then on `filler` tokens that belong to none."""
        counts = torch.tensor([len(span) for span in spans.values()])
        rows = torch.tensor([row for row, span in spans.items() for _ in span] + [0] * filler)
        columns = torch.tensor([column for span in spans.values() for column in span] + [0] * filler)
        context_lens = self.context_lens[rows, columns]
        context_lens[counts.sum() :] = 0
        slots = context_lens - 1
        sequences = F.pad(torch.arange(len(spans)).repeat_interleave(counts), (0, filler))
        starts = F.pad(counts.cumsum(0), (1, 0))
        fields = (torch.zeros_like(slots), slots.clamp(min=0), slots, context_lens, sequences, starts)
        batch = TokenBatch._make([*(field.to(self.device) for field in fields), int(counts.max()) + filler])
        x = self.x[rows, columns]
        inputs = StepInputs(batch, self.rotary, state, self.per_layer_input[rows, columns][:, PER_LAYER_SIZE:])
        return lambda ops: run_sublayer(ops, self.sublayer, x, x, inputs)

    def outputs(self, ops: Operations, rerun: Operations | None = None) -> Tensor:
        """`[sequences, tokens, hidden]`. The last step is recorded, and its recording is what runs.

        With `rerun`, they are the outputs of those operations, on the state that `ops` leaves after each step.
        """
        # A window of 59 then gets the smallest ring that `KVCache` allows.
        state = self.state(len(PADDING), max(map(max, STEPS)) - 1, self.is_paged)
        outputs = torch.empty_like(self.x)
        done = [0] * len(PADDING)
        for *counts, filler in STEPS:
            spans = {row: range(done[row], done[row] + count) for row, count in enumerate(counts)}
            done = [span.stop for span in spans.values()]
            step = self.step(state, spans, filler)
            work: Callable[[], Tensor] = partial(step, ops)
            if min(done) == LENGTH:
                before = [tensor.clone() for tensor in state.running_tensors()]
                work = ops.record(work)
                for tensor, saved in zip(state.running_tensors(), before, strict=True):
                    tensor.copy_(saved)
            output = work()
            if rerun is not None:
                output = step(rerun)
            for (row, span), part in zip(spans.items(), output[: sum(counts)].split(counts), strict=True):
                outputs[row, span.start : span.stop] = part
        return outputs


def _paged(cache: KVCache) -> KVCache:
    """As much room in shuffled pages, laid out as transformers' continuous batching has them."""
    sequences, heads, capacity, size = cache.keys.shape
    pages = sequences * capacity // PAGE_SIZE
    keys, values = cache.keys.new_empty((pages, PAGE_SIZE, 2, heads, size)).permute(2, 0, 3, 1, 4)
    block_table = torch.randperm(pages, dtype=torch.int32).view(sequences, -1).to(keys.device)
    scales = None if cache.scales is None else cache.scales.new_empty((2, pages, heads, PAGE_SIZE))
    return KVCache(keys, values, block_table, scales)


def _operations(device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
    try:
        return backend_operations(device, dtype, batch_invariant)
    except NotCoveredError as reason:
        raise NotRunError(str(reason)) from reason


def _prepare(name: str, ops: Operations, parts: Parts) -> _Run:
    name, cache_features = OTHER_CACHES.get(name, (name, set()))
    sublayer = (SUBLAYERS | FP8_INPUTS)[name](parts)
    if reason := sublayer_refusal(ops, sublayer, cache_features):
        raise NotRunError(reason)
    return _Run(sublayer, parts, cache_features)


def matches_portable(name: str, device: torch.device, dtype: torch.dtype) -> None:
    ops = _operations(device, dtype, batch_invariant=False)
    with registry().backend(device.type).guard(device):
        run = _prepare(name, ops, Parts(device, dtype))
        actual = run.outputs(ops).cpu()
        if run.is_fp8:
            expected = run.outputs(ops, Fp8CacheReference())
        elif name in FP8_INPUTS:
            inputs: dict[PackedLinear, Tensor] = {}
            reference = following_inputs(PortableOperations(), inputs.__getitem__)
            expected = run.outputs(noting_inputs(ops, inputs), reference)
        else:
            expected = run.outputs(PortableOperations())
    require(actual.isfinite().all(), "an output is not finite")
    is_real = run.context_lens > 0
    error = worst_token_error(actual[is_real], expected.cpu()[is_real])
    limit = tolerance("block", dtype)
    require(error <= limit, f"the error is {error:.3g}, and the limit is {limit:g}")


def batch_invariance(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """One sequence alone, unpadded, in one step and with a plain cache that never wraps, against the batch."""
    ops = _operations(device, dtype, batch_invariant=True)
    if not ops.batch_invariant:
        raise NotRunError("the operations do not claim it")
    with registry().backend(device.type).guard(device):
        run = _prepare(name, ops, Parts(device, dtype))
        last = len(PADDING) - 1
        alone = run.step(run.state(1, LENGTH, is_paged=False), {last: range(PADDING[last], LENGTH)})(ops)
        require(same_bits(alone, run.outputs(ops)[last, PADDING[last] :]), "a token's bits differ in a batch")


def embedding_and_logits(device: torch.device, dtype: torch.dtype) -> None:
    ops = _operations(device, dtype, batch_invariant=False)
    parts = Parts(device, dtype)
    if reason := ops.linear_refusal(parts.linear(HIDDEN)):
        raise NotRunError(reason)
    table = parts.normal(50, HIDDEN)
    indices = torch.randint(50, (3, 5)).to(device)
    add = parts.normal(15, HIDDEN)
    logits = 10 * parts.normal(3, 1003)
    calls: list[Callable[[Operations], Tensor]] = [
        lambda one: one.embedding(table, indices),
        lambda one: one.embedding(table, indices, 2.5, add),
    ]
    if "scale_logits" in ops.features or isinstance(ops, PortableOperations):
        calls += [lambda one: one.scale_logits(logits, 0.3, None), lambda one: one.scale_logits(logits, 1.0, 7.0)]
    with registry().backend(device.type).guard(device):
        error = max(worst_token_error(call(ops), call(PortableOperations())) for call in calls)
    limit = tolerance("kernel", dtype)
    require(error <= limit, f"the error is {error:.3g}, and the limit is {limit:g}")
