"""The cases that hold a backend's fused operations to the portable ones, sublayer by sublayer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qbackend.checks.blocks import worst_token_error
from qbackend.checks.kernels import KernelChecker
from qbackend.checks.tolerances import tolerance
from qbackend.conformance.case import NotRunError, require
from qbackend.conformance.kernels import same_bits
from qbackend.conformance.samples import ENCODINGS, random_weight
from qbackend.core.fused_ops import NotCoveredError, Operations, TokenBatch
from qbackend.core.kernel import Stack
from qbackend.core.model_spec import (
    MLP,
    Activation,
    Attention,
    Convolution,
    GatedDeltaNet,
    MoE,
    Norm,
    PackedLinear,
    PerLayerInput,
    Rotary,
    ShortConvolution,
    Sublayer,
)
from qbackend.core.registry import registry
from qbackend.generation.fused_step import backend_operations
from qbackend.generation.sublayers import (
    LayerState,
    StepInputs,
    new_state,
    projected_width,
    rotary_rows,
    run_sublayer,
    sublayer_refusal,
)
from qbackend.nn.portable_ops import PortableOperations

HIDDEN = 128
PER_LAYER_SIZE = 64
# Each sequence's padding, and the tokens of each step. They pass a window, wrap its ring twice, and cross tile edges.
PADDING = (0, 75, 3)
STEPS = (70, 1, 61, 70, 70, 1, 1, 1)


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
        weight = replace(weight, scales=weight.scales * (18 / in_features**0.5))
        choice, packed = KernelChecker(None).select_kernel("layer", weight, None, self.device, self.dtype)
        return PackedLinear(
            "layer", choice.kernel, packed, weight.spec, self.normal(out_features) if has_bias else None
        )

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

    def moe(self, normalizes: bool, **fields: Any) -> Sublayer:
        def stack(out_features: int, in_features: int) -> Stack:
            layers = [self.linear(out_features, in_features) for _ in range(4)]
            packed = {name: torch.stack([layer.packed[name] for layer in layers]) for name in layers[0].packed}
            return Stack(layers[0].kernel, packed, layers[0].spec)

        # Every expert is chosen, so that rounding cannot tip the router.
        stacks = stack(64, HIDDEN), stack(64, HIDDEN), stack(HIDDEN, 64)
        return Sublayer(self.norm(), MoE(self.linear(4), *stacks, top_k=4, normalizes=normalizes), **fields)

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
    "attention_sliding": lambda p: p.attention(sliding_window=37, softcap=2.0, sinks=p.normal(4) + 2),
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
    "mlp_swiglu": lambda p: p.mlp("silu", True),
    "mlp_geglu": lambda p: p.mlp(
        "gelu_tanh", True, post_norm=p.norm(weight_offset=1.0), output_scale=p.normal(1) / 4 + 2
    ),
    "mlp_gelu": lambda p: p.mlp("gelu", False, norm=p.norm(centered=True, bias=p.normal(HIDDEN))),
    "mlp_relu": lambda p: p.mlp("relu", False, norm=p.norm(centered=True, weight=None), branch_scale=0.5),
    "mlp_relu2": lambda p: p.mlp("relu2", True, norm=None, post_norm=p.norm(centered=True)),
    "moe": lambda p: p.moe(True),
    "moe_scaled": lambda p: p.moe(False, branch_scale=2.0),
    "delta_net": lambda p: p.delta_net(1, 2, 128, 128),
    "delta_net_odd_sizes": lambda p: p.delta_net(4, 4, 24, 48),
    "short_convolution": lambda p: p.short_convolution(),
    "per_layer_input": lambda p: Sublayer(
        None, PerLayerInput(p.linear(PER_LAYER_SIZE), p.linear(HIDDEN, PER_LAYER_SIZE), "gelu_tanh"), p.norm()
    ),
}


class _Run:
    """Some padded sequences going through one sublayer, a step at a time."""

    def __init__(self, sublayer: Sublayer, parts: Parts) -> None:
        self.sublayer = sublayer
        length = sum(STEPS)
        self.x = parts.normal(len(PADDING), length, HIDDEN)
        # Strided, as the step's own is.
        self.per_layer_input = parts.normal(len(PADDING), length, 2 * PER_LAYER_SIZE)
        context_lens = (torch.arange(1, length + 1) - torch.tensor(PADDING)[:, None]).clamp(min=0)
        slots = context_lens - 1
        self.batch = torch.stack([torch.zeros_like(slots), slots.clamp(min=0), slots, context_lens]).to(parts.device)
        rotary = getattr(sublayer.mixer, "rotary", None)
        self.rotary = {rotary: rotary_rows(rotary, torch.arange(length)).to(parts.device)} if rotary else {}
        self._shared_entries = parts.normal(2, 1, 2, 1, 64) + parts.normal(2, 1, 2, length, 64)

    def state(self, sequences: int, chunk: int) -> LayerState:
        mixer = self.sublayer.mixer
        is_shared = getattr(mixer, "shares_kv_of", None) is not None
        state = new_state(mixer, sequences, sum(STEPS), sum(STEPS) if is_shared else chunk, self.x)
        if state.kv_cache is not None:
            state.kv_cache.fill_(torch.nan)
            if is_shared:
                state.kv_cache[:, :, :, : sum(STEPS)] = self._shared_entries
        return state

    def step(self, ops: Operations, state: LayerState, rows: slice, tokens: slice) -> Callable[[], Tensor]:
        x = self.x[rows, tokens].flatten(0, 1).contiguous()
        per_layer_input = self.per_layer_input[rows, tokens].flatten(0, 1).contiguous()[:, PER_LAYER_SIZE:]
        inputs = StepInputs(TokenBatch(*self.batch[:, rows, tokens].contiguous()), self.rotary, state, per_layer_input)
        return lambda: run_sublayer(ops, self.sublayer, x, x, inputs)

    def outputs(self, ops: Operations) -> Tensor:
        """`[sequences, tokens, hidden]`. The last step is recorded, and its recording is what runs."""
        state = self.state(len(PADDING), max(STEPS))
        outputs = []
        start = 0
        for count in STEPS:
            work = self.step(ops, state, slice(None), slice(start, start + count))
            start += count
            if start == sum(STEPS):
                before = [tensor.clone() for tensor in state.running_tensors()]
                work = ops.record(work)
                for tensor, saved in zip(state.running_tensors(), before, strict=True):
                    tensor.copy_(saved)
            outputs.append(work().view(len(PADDING), count, HIDDEN).clone())
        return torch.cat(outputs, dim=1)


def _operations(device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
    try:
        return backend_operations(device, dtype, batch_invariant)
    except NotCoveredError as reason:
        raise NotRunError(str(reason)) from reason


def _prepare(name: str, ops: Operations, parts: Parts) -> _Run:
    sublayer = SUBLAYERS[name](parts)
    if reason := sublayer_refusal(ops, sublayer):
        raise NotRunError(reason)
    return _Run(sublayer, parts)


def matches_portable(name: str, device: torch.device, dtype: torch.dtype) -> None:
    ops = _operations(device, dtype, batch_invariant=False)
    with registry().backend(device.type).guard(device):
        run = _prepare(name, ops, Parts(device, dtype))
        actual = run.outputs(ops).cpu()
        expected = run.outputs(PortableOperations()).cpu()
    require(actual.isfinite().all(), "an output is not finite")
    is_real = run.batch[2].cpu() >= 0
    error = worst_token_error(actual[is_real], expected[is_real])
    limit = tolerance("block", dtype)
    require(error <= limit, f"the error is {error:.3g}, and the limit is {limit:g}")


def batch_invariance(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """One sequence alone, unpadded, in one step and with a cache that never wraps, against the same in the batch."""
    ops = _operations(device, dtype, batch_invariant=True)
    if not ops.batch_invariant:
        raise NotRunError("the operations do not claim it")
    with registry().backend(device.type).guard(device):
        run = _prepare(name, ops, Parts(device, dtype))
        real_tokens = slice(PADDING[-1], None)
        alone = run.step(ops, run.state(1, sum(STEPS)), slice(-1, None), real_tokens)()
        require(same_bits(alone, run.outputs(ops)[-1, real_tokens]), "a token's bits differ in a batch")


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
