"""Runs one sublayer, written once over the operations that a backend supplies."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qbackend.core.fused_ops import Operations, Projections, SharedOutput, TokenBatch
from qbackend.core.model_spec import (
    MLP,
    Attention,
    DenseLinear,
    GatedDeltaNet,
    Latent,
    Mixer,
    MoE,
    PackedLinear,
    PerLayerInput,
    Rotary,
    ShortConvolution,
    Sublayer,
    parts_of,
)
from qbackend.generation.sharding import activated, experts, linear
from qbackend.generation.states import LayerState

RotaryTables = Mapping[Rotary, Tensor]
Reroute = Callable[[MoE, Tensor, Tensor], tuple[Tensor, Tensor]]  # from an MoE's input and logits to its choices


@dataclass(frozen=True)
class StepInputs:
    """What the sublayers of a step read besides the residual stream."""

    batch: TokenBatch
    rotary: RotaryTables
    state: LayerState
    per_layer_input: Tensor | None = None
    reroute: Reroute | None = None  # lets the load check replace a router's choices


def sublayer_refusal(ops: Operations, sublayer: Sublayer, cache_features: Collection[str] = ()) -> str | None:
    """Why the operations cannot run a sublayer, its linear layers or its kind of KV cache, or None if they can."""
    if isinstance(sublayer.mixer, Attention) and (reason := ops.feature_refusal(cache_features)):
        return reason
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
            return linear(ops, attention_heads(ops, mixer, linear(ops, x, mixer.qkv), inputs), [mixer.out], add)
        case MLP():
            inner = activated(ops, x, mixer)
            if mixer.inner_norm is not None:
                inner = ops.norm(inner, mixer.inner_norm)
            return linear(ops, inner, [mixer.down], add)
        case MoE():
            return _mix_experts(ops, mixer, x, inputs, add)
        case GatedDeltaNet():
            assert inputs.state.conv is not None and inputs.state.recurrent is not None
            projected = linear(ops, x, mixer.projections)
            channels = len(mixer.conv.weight)
            qkv = ops.convolve(projected[:, :channels], mixer.conv, inputs.state.conv, inputs.batch)
            heads = ops.delta_rule(qkv, projected[:, channels:], mixer, inputs.state.recurrent, inputs.batch)
            return linear(ops, heads, [mixer.out], add)
        case ShortConvolution():
            assert inputs.state.conv is not None
            input_gate, output_gate, values = linear(ops, x, [mixer.projection]).chunk(3, dim=1)
            gated = ops.gate(values, input_gate, "identity")
            convolved = ops.convolve(gated, mixer.conv, inputs.state.conv, inputs.batch)
            return linear(ops, ops.gate(convolved, output_gate, "identity"), [mixer.out], add)
        case PerLayerInput():
            assert inputs.per_layer_input is not None
            gated = ops.gate(inputs.per_layer_input, linear(ops, x, [mixer.gate]), mixer.activation)
            return linear(ops, gated, [mixer.out], add)


def _mix_experts(ops: Operations, moe: MoE, x: Tensor, inputs: StepInputs, add: Tensor | None) -> Tensor:
    logits, shared_gate = _router_outputs(ops, moe, x)
    chosen, weights = inputs.reroute(moe, x, logits) if inputs.reroute else ops.route(logits, moe)
    if moe.cache is not None:
        chosen = ops.run_torch(partial(moe.cache.fetch, chosen))
    if moe.shared is None:
        return experts(ops, x, moe, chosen, weights, add, shared=None)
    if shared_gate is not None:
        shared_output = SharedOutput(_mix(ops, moe.shared, x, inputs, add=None), shared_gate)
        return experts(ops, x, moe, chosen, weights, add, shared_output)
    if moe.shared_norms is None or moe.routed_norms is None:
        return experts(ops, x, moe, chosen, weights, _mix(ops, moe.shared, x, inputs, add), shared=None)

    before_shared, after_shared = moe.shared_norms
    before_routed, after_routed = moe.routed_norms
    shared = _mix(ops, moe.shared, ops.norm(x, before_shared), inputs, add=None)
    routed = experts(ops, ops.norm(x, before_routed), moe, chosen, weights, add=None, shared=None)
    total = ops.norm(shared, after_shared) if add is None else ops.residual(add, shared, after_shared, 1.0, None)
    return ops.residual(total, routed, after_routed, 1.0, None)


def _router_outputs(ops: Operations, moe: MoE, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The router's logits, and the shared expert's gate if it has one."""
    if moe.router_norm is not None:
        x = ops.norm(x, moe.router_norm)
    if moe.float32_logits:
        assert isinstance(moe.router, DenseLinear) and moe.shared_gate is None
        return ops.float32_linear(x, moe.router), None
    if moe.shared_gate is None:
        return linear(ops, x, [moe.router]), None
    both = linear(ops, x, [moe.router, moe.shared_gate])
    return both[:, :-1], both[:, -1:]


def attention_heads(ops: Operations, attention: Attention, projected: Tensor, inputs: StepInputs) -> Tensor:
    """The input of attention's output layer, from the outputs of its `qkv` layers."""
    assert inputs.state.kv_cache is not None
    if attention.latent is not None:
        assert attention.rotary is not None
        views = latent_projections(ops, attention, attention.latent, projected)
        return ops.attend_latent(views, attention, inputs.state.kv_cache, inputs.rotary[attention.rotary], inputs.batch)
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


def latent_projections(ops: Operations, attention: Attention, latent: Latent, projected: Tensor) -> Projections:
    """The inputs of `Operations.attend_latent`, from the outputs of the `qkv` layers."""
    query, entry = projected.split([projected.shape[1] - attention.head_size, attention.head_size], dim=1)
    if latent.query_norm is not None and latent.query_up is not None:
        query = linear(ops, ops.norm(query, latent.query_norm), [latent.query_up])
    entry = entry[:, None]
    heads = query.unflatten(1, (attention.heads, -1))
    return Projections(heads, key=entry[..., latent.rank :], value=entry[..., : latent.rank], gate=None)


def projected_width(attention: Attention) -> int:
    """The number of outputs that attention's `qkv` layers must have together."""
    if (latent := attention.latent) is not None:
        query = attention.heads * (latent.key_size + attention.head_size - latent.rank)
        return attention.head_size + (query if latent.query_up is None else latent.query_up.in_features)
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
