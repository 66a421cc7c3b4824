"""Checks the fused attention where the short probe does not reach: far along a sequence."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.core.fused_ops import TokenBatch
from qbackend.core.model_spec import Attention, Layer
from qbackend.generation.cache_bridge import CacheBridge
from qbackend.generation.fused_step import PORTABLE, FusedStep, kv_source
from qbackend.generation.sublayers import StepInputs, attention_heads, projected_width, rotary_rows
from qbackend.generation.verify_common import (
    declared_sliding_window,
    first_of_each_kind,
    require_close,
    run_only,
    seeded_normal,
)
from qbackend.nn.private_copy import private_copy
from qbackend.utils import compat

SHORTEST_LONG_CACHE = 1024
DISTINCT_KEYS = 251  # a prime number of them, repeated, saves drawing millions


def check_far_attention(model: PreTrainedModel, step: FusedStep) -> float:
    """Each kind of fused attention against the modules, for a token at the highest position after a long cache.

    Both sides get the same random queries, keys and values. Their scores are then spread so that the output
    shows a wrong rotation or a missing window, whatever the model's own weights are.
    """
    layers = step.spec.layers
    config = model.config.get_text_config()
    positions = min(step.max_seq_len, getattr(config, "max_position_embeddings", None) or step.max_seq_len)
    past = min(positions - 1, max(SHORTEST_LONG_CACHE, declared_sliding_window(model) * 5 // 4))
    position = torch.tensor([[positions - 1]], device=step.device)
    firsts = first_of_each_kind(model, [_kind(layer) for layer in layers])
    chosen = [index for index in firsts if kv_source(layers[index]) is None]

    clone = private_copy(model)
    run_only([clone.get_submodule(layer.name) for layer in layers], chosen)
    cache = compat.new_cache(config)
    fused: dict[int, Tensor] = {}
    stock: dict[int, Tensor] = {}
    for index in chosen:
        layer = layers[index]
        attention = layer.token_mixer
        if not isinstance(attention, Attention):  # a recurrent layer, which counts the tokens for transformers' masks
            CacheBridge(None, 0, past, step.device).write(layer, step.new_state(layer, 1, past, past), cache, index)
            continue
        projected, keys, values = _random_attention_inputs(step, attention, past)
        fused[index] = _attend_after(step, layer, projected.clone(), keys, values, position)
        cache.update(keys, values, index)
        projections = projected[None].split([linear.out_features for linear in attention.qkv], dim=-1)
        for linear, projection in zip(attention.qkv, projections, strict=True):
            clone.get_submodule(linear.name).register_forward_hook(lambda *_, output=projection: output.contiguous())
        out = clone.get_submodule(attention.out.name)
        out.register_forward_pre_hook(lambda _, args, index=index: stock.update({index: args[0]}))
    clone(torch.zeros_like(position), position_ids=position, use_cache=True, **{compat.CACHE: cache})

    subject = f"The fused attention of block {{}}, at position {positions - 1} after {past} tokens,"
    return max(
        (require_close(subject.format(index), fused[index], stock[index], step.dtype) for index in fused), default=0
    )


def _kind(layer: Layer) -> object:
    mixer = layer.token_mixer
    return (mixer.sliding_window, mixer.rotary) if isinstance(mixer, Attention) else type(mixer)


def _random_attention_inputs(step: FusedStep, attention: Attention, past: int) -> tuple[Tensor, Tensor, Tensor]:
    """One token's projections, and the keys and values before it, with scores of about unit variance."""
    like = step.spec.embedding
    # A model that leaves its scores unscaled would put all the weight on one key, and magnify rounding.
    excess = max(1.0, attention.scale * attention.head_size**0.5)
    projected = seeded_normal((1, projected_width(attention)), 0, like)
    rows = seeded_normal((2, 1, attention.kv_heads, DISTINCT_KEYS, attention.head_size), 1, like)
    slots = torch.arange(past, device=like.device)
    keys, values = rows[:, :, :, slots % DISTINCT_KEYS]
    values += (4 * slots[:, None] / past - 2).to(like)  # a drift, so that no span equals another
    norm = attention.query_norm or attention.full_query_norm
    if norm is None:
        return projected / excess**0.5, keys / excess**0.5, values
    gain = 1.0 if norm.weight is None else (norm.weight.float() + norm.weight_offset).square().mean().sqrt().item()
    return projected, keys / max(1.0, gain * excess), values


def _attend_after(
    step: FusedStep, layer: Layer, projected: Tensor, keys: Tensor, values: Tensor, position: Tensor
) -> Tensor:
    """The fused attention of one token at `position`, after the given keys and values."""
    attention = layer.token_mixer
    past = keys.shape[2]
    state = step.new_state(layer, 1, past + 1, 1)
    assert isinstance(attention, Attention) and state.kv_cache is not None
    CacheBridge(None, past, 1, step.device).fill(attention, state.kv_cache.fill_(torch.nan), keys, values)
    zero = torch.zeros_like(position)
    batch = TokenBatch(tokens=zero, positions=zero, slots=zero + past, context_lens=zero + past + 1)
    tables = {}
    if attention.rotary is not None:  # of the one row that is needed
        is_long = step.is_long(int(position) + 1)
        tables[attention.rotary] = rotary_rows(attention.rotary, position[0].cpu(), is_long).to(step.device)
    ops = PORTABLE if layer.sublayers[0] in step.portable else step.operations
    return attention_heads(ops, attention, projected, StepInputs(batch, tables, state))
