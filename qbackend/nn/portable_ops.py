"""The fused step's operations in plain torch, at static shapes and with no wait for the host.

They are the reference for a backend's own, and they run any sublayer that a backend refuses. Each works in float32
and rounds its result once.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import Operations, Projections, TokenBatch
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
    Sublayer,
)
from qbackend.nn.functional import multiply, multiply_groups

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


def _store(cache: Tensor, keys: Tensor, values: Tensor, batch: TokenBatch) -> None:
    sequences, count = batch.slots.shape
    # Padding goes to the place after its sequence's last token, which nothing reads before it is written again.
    is_padding = batch.slots < 0
    places = torch.where(is_padding, batch.context_lens[:, -1:], batch.slots) % cache.shape[3]
    entries = torch.stack([keys, values]).unflatten(1, (sequences, count)).transpose(2, 3).to(cache.dtype)
    cache.scatter_(3, places[None, :, None, :, None].expand_as(entries), entries)


def _attend(query: Tensor, attention: Attention, cache: Tensor, batch: TokenBatch) -> Tensor:
    """`query` is `[sequences, kv_heads, group, tokens, head_size]`, and so is the result."""
    capacity = cache.shape[3]
    latest = batch.context_lens[:, -1:] - 1
    # The slot of the token that each place in the ring holds, which is negative for a place never written.
    held = latest - (latest - torch.arange(capacity, device=cache.device)) % capacity
    is_needed = held >= 0
    if attention.sliding_window is not None:
        is_needed &= held >= batch.context_lens[:, :1] - attention.sliding_window
    keys, values = cache.masked_fill(~is_needed[:, None, :, None], 0).float()[:, :, :, None]
    outputs = []
    for chunk, lengths in zip(query.split(QUERY_CHUNK, 3), batch.context_lens.split(QUERY_CHUNK, 1), strict=True):
        scores = chunk @ keys.transpose(-1, -2) * attention.scale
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
        outputs.append(probs @ values)
    return torch.cat(outputs, dim=3)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS)


class PortableOperations(Operations):
    """A backend can start from these, and override `record` to capture them."""

    def refusal(self, sublayer: Sublayer) -> None:
        return None

    def linear_refusal(self, layer: Linear) -> None:
        return None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return step

    def embedding(self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        rows = table.index_select(0, indices.flatten())
        if scale != 1:
            rows = rows * scale
        return rows if add is None else rows + add

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalize(x, norm).to(x.dtype).contiguous()

    def linear(self, x: Tensor, layers: Sequence[Linear], add: Tensor | None = None) -> Tensor:
        outputs = []
        for layer in layers:
            if isinstance(layer, DenseLinear):
                outputs.append(F.linear(x, layer.weight, layer.bias))
            else:
                outputs.append(multiply(layer.kernel, layer.packed, layer.spec, x, layer.bias))
        output = torch.cat(outputs, dim=1)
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
        self, inputs: Projections, attention: Attention, cache: Tensor, rotary: Tensor | None, batch: TokenBatch
    ) -> Tensor:
        sequences, count = batch.slots.shape
        angles = None if rotary is None else rotary.index_select(0, batch.positions.flatten())
        query = _prepare_heads(inputs.query, attention, attention.query_norm, angles)
        if angles is not None and attention.rotary is not None and attention.rotary.query_temperature is not None:
            query = query * angles[:, None, -1:]
        if inputs.key is not None and inputs.value is not None:
            keys = _prepare_heads(inputs.key, attention, attention.key_norm, angles)
            values = _prepare_heads(inputs.value, attention, attention.value_norm, None)
            _store(cache, keys, values, batch)
        grouped = query.reshape(sequences, count, attention.kv_heads, -1, attention.head_size).permute(0, 2, 3, 1, 4)
        output = _attend(grouped, attention, cache, batch).permute(0, 3, 1, 2, 4).reshape(query.shape)
        if inputs.gate is not None:
            output = output * inputs.gate.float().sigmoid()
        return output.flatten(1).to(inputs.query.dtype).contiguous()

    def convolve(self, x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch) -> Tensor:
        sequences, count = batch.slots.shape
        tokens = x.unflatten(0, (sequences, count)).masked_fill(batch.slots[:, :, None] < 0, 0)
        history = torch.cat([state, tokens], dim=1)
        state.copy_(history[:, count:])
        output = torch.zeros_like(tokens, dtype=torch.float32)
        for tap, weights in enumerate(conv.weight.float().T):
            output += history[:, tap : tap + count] * weights
        if conv.bias is not None:
            output += conv.bias
        return ACTIVATIONS[conv.activation](output).flatten(0, 1).to(x.dtype).contiguous()

    def delta_rule(self, qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch) -> Tensor:
        sequences, count = batch.slots.shape
        heads = mixer.value_heads
        key_width = mixer.key_heads * mixer.key_size
        value_width = heads * mixer.value_size

        def by_head(x: Tensor, size: int) -> Tensor:
            x = x.float().reshape(sequences, count, -1, size)
            return x.repeat_interleave(heads // x.shape[2], dim=2)

        query, key, value = qkv.split([key_width, key_width, value_width], dim=1)
        z, b, a = gates.split([value_width, heads, heads], dim=1)
        query = _unit_length(by_head(query, mixer.key_size)) * mixer.key_size**-0.5
        key = _unit_length(by_head(key, mixer.key_size))
        value = by_head(value, mixer.value_size)
        rate = mixer.log_decay.float().exp() * F.softplus(a.float() + mixer.decay_bias)
        decay = by_head(torch.exp(-rate), 1)
        # Padding writes nothing, so it leaves a state of zeros as it is.
        strength = by_head(b, 1).sigmoid() * (batch.slots >= 0)[:, :, None, None]
        outputs = []
        for token in range(count):
            state *= decay[:, token, :, :, None]
            recalled = (key[:, token, :, :, None] * state).sum(2)
            correction = strength[:, token] * (value[:, token] - recalled)
            state += key[:, token, :, :, None] * correction[:, :, None]
            outputs.append((query[:, token, :, :, None] * state).sum(2))
        output = _normalize(torch.stack(outputs, dim=1), mixer.norm) * F.silu(by_head(z, mixer.value_size))
        return output.reshape(len(qkv), value_width).to(qkv.dtype)

    def route(self, logits: Tensor, moe: MoE) -> tuple[Tensor, Tensor]:
        best, chosen = logits.float().topk(moe.top_k)
        weights = best.softmax(-1) if moe.normalizes else logits.float().softmax(-1).gather(1, chosen)
        return chosen, weights

    def experts(self, x: Tensor, moe: MoE, chosen: Tensor, weights: Tensor, add: Tensor | None) -> Tensor:
        groups = chosen.flatten()
        copies = x.repeat_interleave(moe.top_k, dim=0)
        inner = self.gate(multiply_groups(moe.up, copies, groups), multiply_groups(moe.gate, copies, groups), "silu")
        outputs = multiply_groups(moe.down, inner, groups).unflatten(0, chosen.shape)
        total = (outputs * weights[:, :, None]).sum(1)
        return (total if add is None else total + add).to(x.dtype)
