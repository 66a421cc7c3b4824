"""Runs one sublayer, written once over the operations that a backend supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qbackend.core.fused_ops import CAPACITY_STEP, Operations, Projections, TokenBatch
from qbackend.core.model_spec import (
    MLP,
    Attention,
    Convolution,
    DenseLinear,
    GatedDeltaNet,
    Mixer,
    MoE,
    PackedLinear,
    PerLayerInput,
    Rotary,
    ShortConvolution,
    Sublayer,
    parts_of,
)
from qbackend.core.weights import ceil_div

RotaryTables = Mapping[Rotary, Tensor]
Reroute = Callable[[MoE, Tensor, Tensor], tuple[Tensor, Tensor]]  # from a router's input and logits to its choices


@dataclass(frozen=True)
class LayerState:
    """What a layer remembers of each sequence, in the layouts that `Operations` describes."""

    kv_cache: Tensor | None = None
    conv: Tensor | None = None
    recurrent: Tensor | None = None

    def running_tensors(self) -> list[Tensor]:
        """Those that each token changes, and that start at zero. A KV cache is only added to."""
        return [tensor for tensor in (self.conv, self.recurrent) if tensor is not None]


@dataclass(frozen=True)
class StepInputs:
    """What the sublayers of a step read besides the residual stream."""

    batch: TokenBatch
    rotary: RotaryTables
    state: LayerState
    per_layer_input: Tensor | None = None
    reroute: Reroute | None = None  # lets the load check replace a router's choices


def kv_capacity(attention: Attention, length: int, chunk: int) -> int:
    """Places in the KV cache for sequences of up to `length` tokens, that come at most `chunk` at a time."""
    if attention.sliding_window is not None:
        length = min(length, attention.sliding_window + chunk)
    return ceil_div(length, CAPACITY_STEP) * CAPACITY_STEP


def new_state(mixer: Mixer, sequences: int, length: int, chunk: int, like: Tensor) -> LayerState:
    """An empty state with the dtype and device of `like`. `length` and `chunk` are as for `kv_capacity`."""

    def conv_state(conv: Convolution) -> Tensor:
        channels, taps = conv.weight.shape
        return like.new_zeros((sequences, taps - 1, channels))

    if isinstance(mixer, Attention):
        shape = (2, sequences, mixer.kv_heads, kv_capacity(mixer, length, chunk), mixer.head_size)
        return LayerState(kv_cache=like.new_empty(shape))
    if isinstance(mixer, GatedDeltaNet):
        recurrent = like.new_zeros(
            (sequences, mixer.value_heads, mixer.key_size, mixer.value_size), dtype=torch.float32
        )
        return LayerState(conv=conv_state(mixer.conv), recurrent=recurrent)
    if isinstance(mixer, ShortConvolution):
        return LayerState(conv=conv_state(mixer.conv))
    return LayerState()


def sublayer_refusal(ops: Operations, sublayer: Sublayer) -> str | None:
    """Why the operations cannot run a sublayer or one of its linear layers, or None if they can."""
    layers = [part for part in parts_of(sublayer) if isinstance(part, DenseLinear | PackedLinear)]
    return ops.refusal(sublayer) or next(filter(None, map(ops.linear_refusal, layers)), None)


def run_sublayer(ops: Operations, sublayer: Sublayer, source: Tensor, stream: Tensor, inputs: StepInputs) -> Tensor:
    """The residual stream after a sublayer that reads `source`."""
    x = source if sublayer.norm is None else ops.norm(source, sublayer.norm)
    if sublayer.post_norm is None and sublayer.branch_scale == 1 and sublayer.output_scale is None:
        return _mix(ops, sublayer.mixer, x, inputs, add=stream)  # the last matmul adds as it stores
    branch = _mix(ops, sublayer.mixer, x, inputs, add=None)
    return ops.residual(stream, branch, sublayer.post_norm, sublayer.branch_scale, sublayer.output_scale)


def _mix(ops: Operations, mixer: Mixer, x: Tensor, inputs: StepInputs, add: Tensor | None) -> Tensor:
    match mixer:
        case Attention():
            return ops.linear(attention_heads(ops, mixer, ops.linear(x, mixer.qkv), inputs), [mixer.out], add)
        case MLP():
            inner = ops.activated(x, mixer.up, mixer.activation, mixer.gated)
            if mixer.inner_norm is not None:
                inner = ops.norm(inner, mixer.inner_norm)
            return ops.linear(inner, [mixer.down], add)
        case MoE():
            logits = ops.linear(x, [mixer.router])
            chosen, weights = inputs.reroute(mixer, x, logits) if inputs.reroute else ops.route(logits, mixer)
            return ops.experts(x, mixer, chosen, weights, add)
        case GatedDeltaNet():
            assert inputs.state.conv is not None and inputs.state.recurrent is not None
            projected = ops.linear(x, mixer.projections)
            channels = len(mixer.conv.weight)
            qkv = ops.convolve(projected[:, :channels], mixer.conv, inputs.state.conv, inputs.batch)
            heads = ops.delta_rule(qkv, projected[:, channels:], mixer, inputs.state.recurrent, inputs.batch)
            return ops.linear(heads, [mixer.out], add)
        case ShortConvolution():
            assert inputs.state.conv is not None
            input_gate, output_gate, values = ops.linear(x, [mixer.projection]).chunk(3, dim=1)
            gated = ops.gate(values, input_gate, "identity")
            convolved = ops.convolve(gated, mixer.conv, inputs.state.conv, inputs.batch)
            return ops.linear(ops.gate(convolved, output_gate, "identity"), [mixer.out], add)
        case PerLayerInput():
            assert inputs.per_layer_input is not None
            gated = ops.gate(inputs.per_layer_input, ops.linear(x, [mixer.gate]), mixer.activation)
            return ops.linear(gated, [mixer.out], add)


def attention_heads(ops: Operations, attention: Attention, projected: Tensor, inputs: StepInputs) -> Tensor:
    """The input of attention's output layer, from the outputs of its `qkv` layers."""
    assert inputs.state.kv_cache is not None
    views = _split_heads(attention, projected)
    if attention.full_query_norm is not None:
        query = ops.norm(views.query.flatten(1), attention.full_query_norm)
        views = views._replace(query=query.view_as(views.query))
    if attention.full_key_norm is not None and views.key is not None:
        key = ops.norm(views.key.flatten(1), attention.full_key_norm)
        views = views._replace(key=key.view_as(views.key))
    table = None if attention.rotary is None else inputs.rotary[attention.rotary]
    heads = ops.attend(views, attention, inputs.state.kv_cache, table, inputs.batch)
    return heads if attention.out_norm is None else ops.norm(heads, attention.out_norm)


def projected_width(attention: Attention) -> int:
    """The number of outputs that attention's `qkv` layers must have together."""
    query = attention.heads * attention.head_size
    gate = {None: 0, "per_feature": query, "per_head": attention.heads}[attention.gate]
    if attention.shares_kv_of is not None:
        return query + gate
    key = attention.kv_heads * attention.head_size
    return query + gate + (key if attention.value_is_key else 2 * key)


def _split_heads(attention: Attention, projected: Tensor) -> Projections:
    """Views of the projections' outputs, which copy nothing."""
    heads = attention.heads
    size = attention.head_size
    if attention.layout == "per_head":
        query, key, value = projected.view(-1, heads, 3, size).unbind(2)
        return Projections(query, key, value, gate=None)

    gate = None
    if attention.gate == "per_feature":
        start = 2 * heads * size
        query, gate = projected[:, :start].unflatten(1, (heads, 2, size)).unbind(2)
    else:
        start = heads * size
        query = projected[:, :start].unflatten(1, (heads, size))
    if attention.gate == "per_head":
        gate = projected[:, -heads:, None]
    if attention.shares_kv_of is not None:
        return Projections(query, key=None, value=None, gate=gate)
    width = attention.kv_heads * size
    key = projected[:, start : start + width].unflatten(1, (-1, size))
    value = key if attention.value_is_key else projected[:, start + width : start + 2 * width].unflatten(1, (-1, size))
    return Projections(query, key, value, gate)


def rotary_rows(rotary: Rotary, positions: Tensor, is_long: bool = False) -> Tensor:
    """Rows of the table that `Rotary` describes, on the host. `is_long` takes LongRoPE's long frequencies."""
    frequencies = rotary.long_frequencies if is_long and rotary.long_frequencies is not None else rotary.frequencies
    # Float32 angles as in the modules; float64 functions, so that the table's length cannot show in its bits.
    angles = (positions[:, None].float() * frequencies.float().cpu()).double()
    columns = [angles.cos() * rotary.scale, angles.sin() * rotary.scale]
    if rotary.query_temperature is not None:
        strength, period = rotary.query_temperature
        columns.append(1 + strength * (positions[:, None] // period).double().log1p())
    return torch.cat(columns, dim=1).float()
