"""A causal language model as the fused step sees it: layers made of sublayers, over the modules' own weights.

A sublayer is a norm, a mixer and a residual rule:

    stream = (stream + branch_scale * post_norm(mixer(norm(stream)))) * output_scale

Every field that has a default is a feature, which a backend must name before it is given a sublayer that uses it.
Fields marked `BY_STEP` are the exception: the step applies them itself, through the backend's other operations.
"""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qbackend.core.collectives import Collective, Collectives
from qbackend.core.expert_cache import ExpertCache
from qbackend.core.kernel import Kernel, Packed, Stack
from qbackend.core.weights import WeightSpec

# "gelu" is the exact form, and "relu2" the square of ReLU.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity"]

BY_STEP = {"by_step": True}
NARROW_WEIGHTS = "narrow_weights"  # the feature of 16-bit tables and dense weights in a model that computes in float32


@dataclass(frozen=True, eq=False)
class Adapter:
    """LoRA: `scale * (x @ down.T) @ up.T` is added to a layer's output. `x` is in the model's own column order.

    The matrices are contiguous, and both float32, float16 or bfloat16, whatever the compute dtype. Training changes
    them in place, so a backend must keep no copy.
    """

    down: Tensor  # `[rank, in_features]`
    up: Tensor  # `[out_features, rank]`
    scale: float


@dataclass(frozen=True, eq=False)
class DenseLinear:
    name: str  # of its module
    weight: Tensor  # contiguous `[out_features, in_features]`
    bias: Tensor | None
    adapters: tuple[Adapter, ...] = ()
    collective: Collective | None = field(default=None, metadata=BY_STEP)  # for one rank's shard
    is_narrow: bool = False  # the weight is bfloat16 or float16, and the compute dtype is float32

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]


@dataclass(frozen=True, eq=False)
class PackedLinear:
    name: str  # of its module
    kernel: Kernel
    packed: Packed  # as the kernel prepared it, and under "order" the column order, if there is one
    spec: WeightSpec
    bias: Tensor | None
    adapters: tuple[Adapter, ...] = ()
    collective: Collective | None = field(default=None, metadata=BY_STEP)  # for one rank's shard

    @property
    def out_features(self) -> int:
        return self.spec.rows

    @property
    def in_features(self) -> int:
        return self.spec.columns

    @property
    def order(self) -> Tensor | None:
        """The input features to gather before the kernel multiplies, if not all in turn."""
        return self.packed.get("order")


Linear = DenseLinear | PackedLinear


@dataclass(frozen=True, eq=False)
class PackedEmbedding:
    """A quantized table, whose rows its kernel looks up. A tied head may have the very same tensors."""

    kernel: Kernel
    packed: Packed
    spec: WeightSpec
    dtype: torch.dtype  # the compute dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.spec.rows, self.spec.columns

    def __len__(self) -> int:
        return self.spec.rows


@dataclass(frozen=True, eq=False)
class Norm:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset) + bias` along the last axis, in float32."""

    eps: float
    weight: Tensor | None  # None leaves the normalized values as they are
    bias: Tensor | None = None
    centered: bool = False  # subtract the mean first, as LayerNorm does
    weight_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotates the first `size` features of each query and key head in pairs, by angles that grow with position.

    Backends read the angles from a float32 table with a row for each position: `size / 2` cosines, then as many
    sines, and with `query_temperature` one last column, by which the whole query is multiplied.
    """

    frequencies: Tensor  # radians for each position, one for each pair
    interleaved: bool = False  # pair feature 2i with 2i + 1, and not i with i + size / 2
    query_temperature: tuple[float, int] | None = None  # (a, n) for 1 + a * log(1 + position // n)
    scale: float = field(default=1.0, metadata=BY_STEP)  # of the cosines and sines
    long_frequencies: Tensor | None = field(default=None, metadata=BY_STEP)  # LongRoPE's, past the model's switch

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, eq=False)
class Latent:
    """Multi-head latent attention, in which all heads make their keys and values from one latent for each token:

        key, value = expansion[head] @ norm(latent), and the token's one rotary key is appended to the key

    Neither is ever made. A query is multiplied by the keys' half of `expansion` instead, and the values' half is
    applied after the softmax. So the `Attention` has one KV head, which is the rotary key and then the normalized
    latent. Its `qkv` layers give the queries, each with its rotary features last, the latent and the rotary key.
    """

    norm: Norm  # an RMS norm with no bias
    expansion: Tensor  # contiguous `[heads, key_size + value_size, rank]`
    key_size: int  # without the rotary features
    # The layer whose weight `expansion` is, which is a copy if that is quantized.
    source: Linear | None = field(default=None, metadata=BY_STEP)
    # With these two, `qkv` gives the queries' own latent, and they are `query_up(query_norm(latent))`.
    query_norm: Norm | None = field(default=None, metadata=BY_STEP)
    query_up: Linear | None = field(default=None, metadata=BY_STEP)
    # Whether transformers' cache holds the first feature of each rotary pair, and then the second of each.
    caches_halves: bool = field(default=False, metadata=BY_STEP)

    @property
    def rank(self) -> int:
        return self.expansion.shape[2]

    @property
    def value_size(self) -> int:
        return self.expansion.shape[1] - self.key_size


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal grouped-query attention. In order: clip, per-head norms, rotation, softmax, gate."""

    qkv: tuple[Linear, ...]  # they read one input, and their outputs lie side by side as `layout` says
    out: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rotary: Rotary | None = None
    sliding_window: int | None = None  # a token sees so many tokens, itself included
    query_norm: Norm | None = None  # these three are RMS norms over one head, with no bias
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    norm_after_rotary: bool = False  # for the queries' and keys' norms
    clip: float | None = None  # queries, keys and values are clamped to this size
    softcap: float | None = None  # scaled scores become `softcap * tanh(scores / softcap)`
    sinks: Tensor | None = None  # for each head, the score of one more key, whose value is zero
    gate: Literal["per_feature", "per_head"] | None = None  # the output is multiplied by a projection's sigmoid
    shares_kv_of: int | None = None  # the layer whose KV cache it reads; then it projects only queries
    latent: Latent | None = None  # then it has a `rotary`, and every other field is at its default
    # "blocks" is all queries, all keys, all values. "per_head" is one head's query, key and value, then the next's.
    # A per-feature gate follows each head's query, and a per-head gate follows the values.
    layout: Literal["blocks", "per_head"] = field(default="blocks", metadata=BY_STEP)
    value_is_key: bool = field(default=False, metadata=BY_STEP)  # one projection gives both, before their norms
    full_query_norm: Norm | None = field(default=None, metadata=BY_STEP)  # over all heads, before anything else
    full_key_norm: Norm | None = field(default=None, metadata=BY_STEP)
    out_norm: Norm | None = field(default=None, metadata=BY_STEP)  # just before `out`


@dataclass(frozen=True, eq=False)
class MLP:
    """`down(activation(up(x)))`. If gated, `up` is twice as wide, and its first half's activation scales the rest."""

    up: tuple[Linear, ...]
    down: Linear
    activation: Activation
    gated: bool
    inner_norm: Norm | None = field(default=None, metadata=BY_STEP)  # just before `down`


class ExpertGroups(NamedTuple):
    """Consecutive experts form groups, and a token may choose only within its `top_k` best groups."""

    size: int
    top_k: int
    summed: int  # a group's score is the sum of so many of its highest selection scores


class Clamp(NamedTuple):
    """GPT-OSS's gating: `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`, for `g = min(gate, limit)`."""

    limit: float
    alpha: float


@dataclass(frozen=True, eq=False)
class MoE:
    """Gated experts. Each token goes to the `top_k` with the highest selection scores:

    scores = scoring(router(x) * logit_scale)
    selection scores = scores + selection_bias
    weights = scores of the chosen, normalized, times weight_scale and their expert_scales
    """

    router: Linear
    gate: Stack
    up: Stack
    down: Stack
    top_k: int
    normalizes: bool  # whether the chosen experts' scores are divided by their sum
    float32_logits: bool = False  # then the router has only a dense weight, in float32 or the compute dtype
    logit_scale: float = 1.0
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: Tensor | None = None  # `[experts]`, in float32 or the compute dtype
    groups: ExpertGroups | None = None
    weight_scale: float = 1.0
    expert_scales: Tensor | None = None  # `[experts]`
    activation: Activation = "silu"
    clamp: Clamp | None = None  # in place of the activation
    gate_up_bias: Tensor | None = None  # contiguous `[experts, features, 2]`: the gate's, then the up projection's
    down_bias: Tensor | None = None  # contiguous `[experts, features]`
    shared: MLP | None = field(default=None, metadata=BY_STEP)  # an expert for every token, whose output is added
    shared_gate: Linear | None = None  # the sigmoid of its one output multiplies the shared expert's
    # Gemma 4 has a norm before the router, and on either side of the routed experts and of the shared one.
    router_norm: Norm | None = field(default=None, metadata=BY_STEP)
    routed_norms: tuple[Norm, Norm] | None = field(default=None, metadata=BY_STEP)
    shared_norms: tuple[Norm, Norm] | None = field(default=None, metadata=BY_STEP)
    collective: Collective | None = field(default=None, metadata=BY_STEP)  # for one rank's shard
    # If the experts are in host memory, this stages the chosen ones in the stacks. The others' bytes may be anything.
    cache: ExpertCache | None = field(default=None, metadata=BY_STEP)

    @property
    def stacks(self) -> tuple[Stack, Stack, Stack]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal depthwise convolution over tokens. The last tap meets the current token."""

    weight: Tensor  # contiguous `[channels, taps]`
    bias: Tensor | None
    activation: Activation


@dataclass(frozen=True, eq=False)
class GatedDeltaNet:
    """Linear attention with a `[key_size, value_size]` float32 state S for each value head. For each token:

        q, k, v = conv(qkv), with q and k scaled to unit length, and q then by key_size ** -0.5
        S *= exp(-exp(log_decay) * softplus(a + decay_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        output = norm(q @ S) * silu(z)

    Value head h reads key head `h // (value_heads // key_heads)`.
    """

    projections: tuple[Linear, ...]  # side by side they give q, k, v, z, b and a
    conv: Convolution
    out: Linear
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    log_decay: Tensor  # `[value_heads]`
    decay_bias: Tensor  # `[value_heads]`
    norm: Norm  # an RMS norm over one value head


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """`out(c * conv(b * x))`, where `projection` gives b, c and x."""

    projection: Linear
    conv: Convolution
    out: Linear


@dataclass(frozen=True, eq=False)
class PerLayerInput:
    """`out(activation(gate(x)) * e)`, where e is this layer's part of the token's per-layer embedding."""

    gate: Linear
    out: Linear
    activation: Activation


Mixer = Attention | MLP | MoE | GatedDeltaNet | ShortConvolution | PerLayerInput


@dataclass(frozen=True, eq=False)
class Sublayer:
    norm: Norm | None
    mixer: Mixer
    post_norm: Norm | None = None
    branch_scale: float = 1.0
    output_scale: Tensor | None = None  # one number
    parallel: bool = field(default=False, metadata=BY_STEP)  # it reads the stream that the sublayer before it read


@dataclass(frozen=True, eq=False)
class Layer:
    """One decoder block. Its first sublayer is the one that may keep state."""

    name: str  # of its module
    sublayers: tuple[Sublayer, ...]

    @property
    def token_mixer(self) -> Mixer:
        return self.sublayers[0].mixer


@dataclass(frozen=True, eq=False)
class PerLayerEmbedding:
    """`(norm(projection(x)) + table[token] * table_scale) * output_scale`, with one part for each layer."""

    table: Tensor
    table_scale: float
    projection: Linear
    norm: Norm  # over one layer's part
    output_scale: Tensor
    size: int  # of one layer's part


@dataclass(frozen=True, eq=False)
class ModelSpec:
    embedding: Tensor | PackedEmbedding
    layers: tuple[Layer, ...]
    final_norm: Norm
    lm_head: Linear
    dtype: torch.dtype  # the compute dtype. If it is float32, the tables of embeddings may have 16 bits
    embedding_scale: float = 1.0
    embedding_adapters: tuple[Adapter, ...] = ()  # their input is a token as a one-hot vector
    position_embedding: Tensor | None = None
    embedding_norm: Norm | None = None
    per_layer_embedding: PerLayerEmbedding | None = None
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    max_seq_len: int | None = None  # the most tokens for which this description holds
    rope_switch: int | None = None  # a call that spans more positions than this uses `long_frequencies`
    ranks: Collectives | None = None  # set if the model is one rank's shard


def parts_of(part: object) -> Iterator[object]:
    """A part of a description, and all the parts inside it, down to linear layers and stacks of experts."""
    if isinstance(part, tuple):
        for item in part:
            yield from parts_of(item)
    elif is_dataclass(part):
        yield part
        if not isinstance(part, DenseLinear | PackedLinear | Stack):
            for member in fields(part):
                yield from parts_of(getattr(part, member.name))


def features_of(part: object) -> set[str]:
    """What a backend must know of to run a part: names such as "Attention", "Attention.softcap" and "gelu"."""
    features = set()
    for inner in parts_of(part):
        if isinstance(inner, DenseLinear | PackedLinear) and inner.adapters:
            features.add("Adapter")
        if isinstance(inner, DenseLinear) and inner.is_narrow:
            features.add(NARROW_WEIGHTS)
        if isinstance(inner, PackedLinear | Stack):
            features |= inner.spec.features
            if inner.spec.fp8_inputs:
                features.add("fp8_inputs")
        if isinstance(inner, DenseLinear | PackedLinear | Stack):
            continue
        kind = type(inner).__name__
        features.add(kind)
        for member in fields(inner):  # type: ignore[arg-type]
            value = getattr(inner, member.name)
            if member.name == "activation":
                features.add(value)
            if member.default is not MISSING and member.metadata != BY_STEP:
                is_default = not isinstance(value, Tensor) and value == member.default
                if not is_default:
                    features.add(f"{kind}.{member.name}")
    return features
