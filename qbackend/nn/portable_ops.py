"""The fused step's operations in plain torch, at static shapes and with no wait for the host.

They are the reference for a backend's own, and they run any sublayer that a backend refuses. Each works in float32
and rounds its result once.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import Operations, Projections, SharedOutput, TokenBatch
from qbackend.core.kv_cache import KVCache
from qbackend.core.model_spec import (
    Activation,
    Attention,
    Convolution,
    DenseLinear,
    GatedDeltaNet,
    Linear,
    MoE,
    Norm,
    Rotary,
)
from qbackend.core.registry import registry
from qbackend.nn.functional import multiply, multiply_groups
from qbackend.nn.narrow_matmul import multiply_in_runs
from qbackend.nn.portable_recurrence import DeltaInputs, run_in_chunks, run_in_order
from qbackend.nn.portable_routing import choose_experts, expert_scores, expert_weights, selection_scores

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}
QUERY_CHUNK = 256  # tokens whose scores are held at once
UNIT_LENGTH_EPS = 1e-6

Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.float()
    if norm is None:
        return x
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    if norm.weight is not None:
        x = x * (norm.weight.float() + norm.weight_offset)
    return x if norm.bias is None else x + norm.bias


def _rotate(x: Tensor, rotary: Rotary, angles: Tensor) -> Tensor:
    """`x` is `[tokens, heads, features]`, and `angles` has each token's row of the rotary table."""
    size = rotary.size
    cos, sin = angles[:, None, :size].chunk(2, dim=-1)
    if rotary.interleaved:
        first, second = x[..., :size].unflatten(-1, (-1, 2)).unbind(-1)
    else:
        first, second = x[..., :size].chunk(2, dim=-1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    rotated = torch.stack(pair, dim=-1).flatten(-2) if rotary.interleaved else torch.cat(pair, dim=-1)
    return torch.cat([rotated, x[..., size:]], dim=-1)


def _prepare_heads(x: Tensor, attention: Attention, norm: Norm | None, angles: Tensor | None) -> Tensor:
    """Clip, normalize and rotate queries, keys or values. Without angles, nothing is rotated."""
    x = x.float()
    if attention.clip is not None:
        x = x.clamp(-attention.clip, attention.clip)
    if attention.rotary is None or angles is None:
        return _normalize(x, norm)
    if attention.norm_after_rotary:
        return _normalize(_rotate(x, attention.rotary, angles), norm)
    return _rotate(_normalize(x, norm), attention.rotary, angles)


def new_cache_entries(inputs: Projections, attention: Attention, rotary: Tensor | None, batch: TokenBatch) -> Tensor:
    """The float32 `[2, tokens, kv_heads, head_size]` keys and values that a step stores."""
    assert inputs.key is not None and inputs.value is not None
    angles = None if rotary is None else rotary.index_select(0, batch.positions)
    keys = _prepare_heads(inputs.key, attention, attention.key_norm, angles)
    values = _prepare_heads(inputs.value, attention, attention.value_norm, None)
    return torch.stack([keys, values])


def _by_sequence(x: Tensor, batch: TokenBatch, fill: float) -> Tensor:
    """`[sequences, longest, ...]` from a flat list of tokens. Shorter sequences get `fill` on the right."""
    rows = batch.starts[:-1, None] + torch.arange(batch.longest, device=x.device)
    is_past_end = rows >= batch.starts[1:, None]
    gathered = x[rows.clamp(max=len(x) - 1)]
    return gathered.masked_fill(is_past_end.view(*rows.shape, *[1] * (x.ndim - 1)), fill)


def _flat(x: Tensor, batch: TokenBatch) -> Tensor:
    """The inverse of `_by_sequence`."""
    offsets = torch.arange(len(batch.tokens), device=x.device) - batch.starts[batch.sequences]
    return x[batch.sequences, offsets.clamp(0, batch.longest - 1)]


def _store(cache: KVCache, entries: Tensor, batch: TokenBatch) -> None:
    """Shapes must not depend on the padding, so it repeats a real token's write, or rewrites what is there."""
    is_real = batch.slots >= 0
    rows = torch.arange(len(is_real), device=is_real.device)
    sources = torch.where(is_real, rows, is_real.long().argmax())
    sequences = batch.sequences[sources]
    slots = batch.slots[sources]
    entries = torch.where(is_real.any(), entries.index_select(1, sources), cache.read(sequences, slots, entries.dtype))
    cache.write(sequences, slots, entries)


def _attend(query: Tensor, attention: Attention, cache: KVCache, batch: TokenBatch) -> Tensor:
    """`query` is `[tokens, heads, head_size]`, and so is the result."""
    grouped = _by_sequence(query, batch, 0).unflatten(2, (attention.kv_heads, -1)).permute(0, 2, 3, 1, 4)
    return _flat(_attend_groups(grouped, attention, cache, batch).permute(0, 3, 1, 2, 4), batch).flatten(1, 2)


def _whole_rings(cache: KVCache, num_sequences: int, places: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 `[sequences, kv_heads, capacity, head_size]` keys and values."""
    if not cache.features:
        return cache.keys[:num_sequences].float(), cache.values[:num_sequences].float()
    sequences = torch.arange(num_sequences, device=places.device)[:, None]
    keys, values = cache.read(sequences, places[None], torch.float32).transpose(2, 3)
    return keys, values


def _attend_groups(query: Tensor, attention: Attention, cache: KVCache, batch: TokenBatch) -> Tensor:
    """`query` is `[sequences, kv_heads, group, tokens, head_size]`, and so is the result."""
    context_lens = _by_sequence(batch.context_lens, batch, 0)
    latest = context_lens.amax(1, keepdim=True) - 1
    places = torch.arange(cache.capacity, device=query.device)
    # The slot of the token that each place in the ring holds, which is negative for a place never written.
    held = latest - (latest - places) % cache.capacity
    is_needed = held >= 0
    if attention.sliding_window is not None:
        is_needed &= held >= context_lens[:, :1] - attention.sliding_window
    keys, values = _whole_rings(cache, batch.num_sequences, places)
    values = values.masked_fill(~is_needed[:, None, :, None], 0)  # a weight of zero does not hide a NaN
    outputs = []
    for chunk, lengths in zip(query.split(QUERY_CHUNK, 3), context_lens.split(QUERY_CHUNK, 1), strict=True):
        # A group's heads are rows of one matmul, since broadcasting would copy the cache for each.
        scores = (chunk.flatten(2, 3) @ keys.mT).view(*chunk.shape[:4], -1) * attention.scale
        if attention.softcap is not None:
            scores = attention.softcap * torch.tanh(scores / attention.softcap)
        age = lengths[:, :, None] - 1 - held[:, None]
        is_visible = (held[:, None] >= 0) & (age >= 0)
        if attention.sliding_window is not None:
            is_visible &= age < attention.sliding_window
        scores = scores.masked_fill(~is_visible[:, None, None], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if attention.sinks is not None:
            total = torch.logaddexp(total, attention.sinks.float().view(attention.kv_heads, -1, 1, 1))
        probs = (scores - total).exp().masked_fill(~is_visible[:, None, None], 0)
        outputs.append((probs.flatten(2, 3) @ values).view(*chunk.shape[:4], -1))
    return torch.cat(outputs, dim=3)


def _linear(x: Tensor, layer: Linear) -> Tensor:
    if isinstance(layer, DenseLinear) and layer.is_narrow:
        output = multiply_in_runs(x, layer.weight)
        if layer.bias is not None:
            output += layer.bias
    elif isinstance(layer, DenseLinear):
        output = F.linear(x, layer.weight, layer.bias)
    else:
        output = multiply(layer.kernel, layer.packed, layer.spec, x, layer.bias)
    for adapter in layer.adapters:
        low_rank = F.linear(x.float(), adapter.down.float())
        output = output + adapter.scale * F.linear(low_rank, adapter.up.float())
    return output.to(x.dtype)


def _gate_experts(gate: Tensor, up: Tensor, moe: MoE, experts: Tensor) -> Tensor:
    """The input of the down projection, for rows that went to these experts."""
    gate = gate.float()
    up = up.float()
    if moe.gate_up_bias is not None:
        gate_bias, up_bias = moe.gate_up_bias[experts].unbind(2)
        gate = gate + gate_bias
        up = up + up_bias
    if moe.clamp is None:
        return ACTIVATIONS[moe.activation](gate) * up
    limit, alpha = moe.clamp
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS)


class PortableOperations(Operations):
    """They give any backend the fused step. It can then subclass them, and replace one method at a time."""

    _capture: Capture | None = None

    def __init__(self, capture: Capture | None = None) -> None:
        """`capture` records a step, as `Backend.capture` does for one device."""
        self._capture = capture

    def feature_refusal(self, needed: Collection[str]) -> str | None:
        return None

    def linear_refusal(self, layer: Linear) -> None:
        return None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return step if self._capture is None else self._capture(step)

    def embedding(self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        rows = table.index_select(0, indices.flatten())
        if scale != 1:
            rows = rows * scale
        return rows if add is None else rows + add

    def float32_embedding(
        self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None
    ) -> Tensor:
        rows = table.index_select(0, indices.flatten()).float() * scale
        return rows if add is None else rows + add

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalize(x, norm).to(x.dtype).contiguous()

    def linear(self, x: Tensor, layers: Sequence[Linear], add: Tensor | None = None) -> Tensor:
        output = torch.cat([_linear(x, layer) for layer in layers], dim=1)
        return output if add is None else output + add

    def activated(self, x: Tensor, layers: Sequence[Linear], activation: Activation, gated: bool) -> Tensor:
        up = self.linear(x, layers)
        if not gated:
            return ACTIVATIONS[activation](up.float()).to(x.dtype)
        gate, value = up.chunk(2, dim=1)
        return self.gate(value, gate, activation)

    def residual(
        self, stream: Tensor, branch: Tensor, norm: Norm | None, branch_scale: float, output_scale: Tensor | None
    ) -> Tensor:
        total = stream + branch_scale * _normalize(branch, norm)
        if output_scale is not None:
            total = total * output_scale
        return total.to(stream.dtype)

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return (x * ACTIVATIONS[activation](gate.float())).to(x.dtype).contiguous()

    def scale_logits(self, logits: Tensor, scale: float, softcap: float | None) -> Tensor:
        scaled = logits.float() * scale
        if softcap is not None:
            scaled = softcap * torch.tanh(scaled / softcap)
        return scaled.to(logits.dtype)

    def attend(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor | None, batch: TokenBatch
    ) -> Tensor:
        angles = None if rotary is None else rotary.index_select(0, batch.positions)
        query = _prepare_heads(inputs.query, attention, attention.query_norm, angles)
        if angles is not None and attention.rotary is not None and attention.rotary.query_temperature is not None:
            query = query * angles[:, None, -1:]
        if inputs.key is not None:
            _store(cache, new_cache_entries(inputs, attention, rotary, batch), batch)
        output = _attend(query, attention, cache, batch)
        if inputs.gate is not None:
            output = output * inputs.gate.float().sigmoid()
        return output.flatten(1).to(inputs.query.dtype).contiguous()

    def attend_latent(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor, batch: TokenBatch
    ) -> Tensor:
        latent = attention.latent
        assert latent is not None and inputs.key is not None and inputs.value is not None
        angles = rotary.index_select(0, batch.positions)
        cache = replace(cache, values=cache.keys)
        rotary_key = _prepare_heads(inputs.key, attention, None, angles)
        entry = torch.cat([rotary_key, _normalize(inputs.value, latent.norm)], dim=-1)
        _store(cache, torch.stack([entry, entry]), batch)

        to_keys, to_values = latent.expansion.float().split([latent.key_size, latent.value_size], dim=1)
        absorbed = torch.einsum("thk,hkr->thr", inputs.query[..., : latent.key_size].float(), to_keys)
        rotary_query = _prepare_heads(inputs.query[..., latent.key_size :], attention, None, angles)
        mixed = _attend(torch.cat([rotary_query, absorbed], dim=-1), attention, cache, batch)
        output = torch.einsum("thr,hvr->thv", mixed[..., -latent.rank :], to_values)
        return output.flatten(1).to(inputs.query.dtype).contiguous()

    def convolve(self, x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch) -> Tensor:
        count = batch.longest
        tokens = _by_sequence(x.masked_fill(batch.slots[:, None] < 0, 0), batch, 0)
        history = torch.cat([state, tokens], dim=1)
        latest = batch.starts.diff()[:, None] + torch.arange(state.shape[1], device=x.device)
        state.copy_(history.take_along_dim(latest[:, :, None], dim=1))
        output = torch.zeros_like(tokens, dtype=torch.float32)
        for tap, weights in enumerate(conv.weight.float().T):
            output += history[:, tap : tap + count] * weights
        if conv.bias is not None:
            output += conv.bias
        return _flat(ACTIVATIONS[conv.activation](output), batch).to(x.dtype)

    def delta_rule(self, qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch) -> Tensor:
        heads = mixer.value_heads
        key_width = mixer.key_heads * mixer.key_size
        value_width = heads * mixer.value_size

        def by_head(x: Tensor, size: int) -> Tensor:
            x = _by_sequence(x.float(), batch, 0).unflatten(2, (-1, size))
            return x.repeat_interleave(heads // x.shape[2], dim=2)

        query, key, value = qkv.split([key_width, key_width, value_width], dim=1)
        z, b, a = gates.split([value_width, heads, heads], dim=1)
        query = _unit_length(by_head(query, mixer.key_size)) * mixer.key_size**-0.5
        key = _unit_length(by_head(key, mixer.key_size))
        value = by_head(value, mixer.value_size)
        rate = mixer.log_decay.float().exp() * F.softplus(a.float() + mixer.decay_bias)
        # Padding neither decays the state nor writes to it.
        is_padding = batch.slots[:, None] < 0
        rate = by_head(rate.masked_fill(is_padding, 0), 1)
        strength = by_head(b.float().sigmoid().masked_fill(is_padding, 0), 1)
        # Where these operations are only the reference for a backend's own, they keep to the definition.
        is_chunked = batch.longest > 1 and registry().backend(state.device.type).static_shapes
        output = (run_in_chunks if is_chunked else run_in_order)(DeltaInputs(query, key, value, rate, strength), state)
        output = _normalize(output, mixer.norm) * F.silu(by_head(z, mixer.value_size))
        return _flat(output, batch).flatten(1).to(qkv.dtype)

    def float32_linear(self, x: Tensor, layer: DenseLinear) -> Tensor:
        return F.linear(x.float(), layer.weight.float())

    def route(self, logits: Tensor, moe: MoE) -> tuple[Tensor, Tensor]:
        scores = expert_scores(logits, moe)
        chosen = choose_experts(selection_scores(scores, moe), moe)
        return chosen, expert_weights(scores, chosen, moe)

    def experts(
        self, x: Tensor, moe: MoE, chosen: Tensor, weights: Tensor, add: Tensor | None, shared: SharedOutput | None
    ) -> Tensor:
        groups = chosen.flatten()
        copies = x.repeat_interleave(moe.top_k, dim=0)
        gate, up = (multiply_groups(stack, copies, groups) for stack in (moe.gate, moe.up))
        inner = _gate_experts(gate, up, moe, groups).to(x.dtype)
        outputs = multiply_groups(moe.down, inner, groups).float().unflatten(0, chosen.shape)
        if moe.down_bias is not None:
            outputs = outputs + moe.down_bias[chosen]
        total = (outputs * weights[:, :, None]).sum(1)
        if shared is not None:
            total = total + shared.values * shared.gate.float().sigmoid()
        return (total if add is None else total + add).to(x.dtype)
