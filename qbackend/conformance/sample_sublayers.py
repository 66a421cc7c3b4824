"""Random sublayers that between them use every feature of the fused step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qbackend.checks.kernels import KernelChecker
from qbackend.conformance.samples import COMPACT_ENCODINGS, ENCODINGS, random_weight
from qbackend.core.kernel import Stack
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
from qbackend.core.weights import QuantizedWeight
from qbackend.generation.sublayers import (
    projected_width,
)

HIDDEN = 128
PER_LAYER_SIZE = 64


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

    def compact_linear(self, encoding: str, out_features: int, in_features: int = HIDDEN) -> PackedLinear:
        """A layer in one of `COMPACT_ENCODINGS`."""
        return self._packed(random_weight(COMPACT_ENCODINGS[encoding](out_features, in_features)), has_bias=False)

    def mixed_mlp(self) -> Sublayer:
        """With another encoding in each layer, as GGUF files have."""
        first = (self.compact_linear("q4_k", 512), self.compact_linear("q5_0", 512))
        return Sublayer(self.norm(), MLP(first, self.compact_linear("q6_k", HIDDEN, 512), "silu", gated=True))

    def _packed(self, weight: QuantizedWeight, has_bias: bool) -> PackedLinear:
        choice, packed = KernelChecker(None).select_kernel("layer", weight, None, self.device, self.dtype)
        bias = self.normal(weight.spec.rows) if has_bias else None
        return PackedLinear("layer", choice.kernel, packed, choice.spec, bias)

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
    "mixed_encodings": lambda p: p.mixed_mlp(),
    "per_layer_input": lambda p: Sublayer(
        None, PerLayerInput(p.linear(PER_LAYER_SIZE), p.linear(HIDDEN, PER_LAYER_SIZE), "gelu_tanh"), p.norm()
    ),
}
