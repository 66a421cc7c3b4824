"""Checks the fused attention where the short probe does not reach: far along a sequence."""

import itertools

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.checks.fp8_cache import Fp8CacheReference
from qbackend.core.fused_ops import Operations
from qbackend.core.model_spec import Attention, Latent, Layer
from qbackend.generation.batches import PaddedBatch
from qbackend.generation.cache_bridge import CacheBridge
from qbackend.generation.fused_step import PORTABLE, FusedStep
from qbackend.generation.segments import kv_source
from qbackend.generation.sharding import output_width
from qbackend.generation.states import LayerState, poison
from qbackend.generation.sublayers import StepInputs, attention_heads, latent_projections, projected_width, rotary_rows
from qbackend.generation.verify.common import (
    declared_sliding_window,
    first_of_each_kind,
    require_close,
    run_only,
    seeded_normal,
)
from qbackend.nn.private_copy import private_copy
from qbackend.utils import compat

SHORTEST_LONG_CACHE = 1024
SHORT_PROMPT = 70  # more tokens than a backend would treat as a decode step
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
    firsts = first_of_each_kind(model, [_kind(step, layer) for layer in layers])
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
            _bridge(step, past).write({index: step.new_state(layer, 1, past, past)}, cache, past=0)
            continue
        projected, keys, values = _random_attention_inputs(step, layer, past)
        fused[index] = _attend(step, layer, projected, _state_after(step, layer, keys, values), past, positions - 1)
        layout = step.cache_spec(layer).latent
        stock_keys, stock_values = (keys, values) if layout is None else layout.split(keys)
        cache.update(stock_keys, stock_values, index)
        projections = projected[None].split(list(map(output_width, attention.qkv)), dim=-1)
        for linear, projection in zip(attention.qkv, projections, strict=True):
            clone.get_submodule(linear.name).register_forward_hook(lambda *_, output=projection: output.contiguous())
        out = clone.get_submodule(attention.out.name)
        out.register_forward_pre_hook(lambda _, args, index=index: stock.update({index: args[0]}), prepend=True)
    clone(torch.zeros_like(position), position_ids=position, use_cache=True, **{compat.CACHE: cache})

    subject = f"The fused attention of block {{}}, at position {positions - 1} after {past} tokens,"
    return max(
        (require_close(subject.format(index), fused[index], stock[index], step.dtype) for index in fused), default=0
    )


def check_fp8_cache(step: FusedStep) -> float:
    """Each kind of attention over a long FP8 cache against its reference, for a decode step and for a short prompt."""
    past = SHORTEST_LONG_CACHE
    owners = [layer for layer in step.spec.layers if isinstance(layer.token_mixer, Attention)]
    kinds = {_kind(step, layer): layer for layer in owners if kv_source(layer) is None}
    errors = []
    for layer, count in itertools.product(kinds.values(), (1, SHORT_PROMPT)):
        projected, keys, values = _random_attention_inputs(step, layer, past, count)
        state = _state_after(step, layer, keys, values)
        actual = _attend(step, layer, projected, state, past, past)
        expected = _attend(step, layer, projected, state, past, past, Fp8CacheReference())
        errors.append(require_close(f"The attention of {layer.name!r} over an FP8 cache", actual, expected, step.dtype))
    return max(errors, default=0)


def _kind(step: FusedStep, layer: Layer) -> object:
    mixer = layer.token_mixer
    return (step.cache_spec(layer), mixer.rotary) if isinstance(mixer, Attention) else type(mixer)


def _bridge(step: FusedStep, length: int) -> CacheBridge:
    return CacheBridge(np.ones((1, length), dtype=np.bool_), step.dtype)


def _random_attention_inputs(step: FusedStep, layer: Layer, past: int, count: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Some tokens' projections, and the keys and values before them, with scores of about unit variance."""
    attention = layer.token_mixer
    assert isinstance(attention, Attention)
    like = torch.empty(0, dtype=step.dtype, device=step.segment_of(layer).device)
    # A model that leaves its scores unscaled would put all the weight on one key, and magnify rounding.
    excess = max(1.0, attention.scale * attention.head_size**0.5)
    projected = seeded_normal((count, projected_width(attention)), 0, like)
    rows = seeded_normal((2, 1, attention.kv_heads, DISTINCT_KEYS, attention.head_size), 1, like)
    slots = torch.arange(past, device=like.device)
    keys, values = rows[:, :, :, slots % DISTINCT_KEYS]
    values += (4 * slots[:, None] / past - 2).to(like)  # a drift, so that no span equals another
    if attention.latent is not None:
        latents = values / max(1.0, _latent_score_size(attention, attention.latent, projected))
        return projected, latents, latents
    norm = attention.query_norm or attention.full_query_norm
    if norm is None:
        return projected / excess**0.5, keys / excess**0.5, values
    gain = 1.0 if norm.weight is None else (norm.weight.float() + norm.weight_offset).square().mean().sqrt().item()
    return projected, keys / max(1.0, gain * excess), values


def _latent_score_size(attention: Attention, latent: Latent, projected: Tensor) -> float:
    """About how large the scores are against cached features of unit size."""
    query = latent_projections(PORTABLE, attention, latent, projected).query
    key_squares = latent.expansion[:, : latent.key_size].float().square().sum().item() / attention.heads
    rotary_size = attention.head_size - latent.rank
    return attention.scale * (query.float().square().mean().item() * (key_squares + rotary_size)) ** 0.5


def _state_after(step: FusedStep, layer: Layer, keys: Tensor, values: Tensor) -> LayerState:
    """A state that holds these keys and values, and has room for a short prompt."""
    past = keys.shape[2]
    state = step.new_state(layer, 1, past + SHORT_PROMPT, SHORT_PROMPT)
    assert state.kv_cache is not None
    poison(state)
    _bridge(step, past).fill(state.kv_cache, keys, values)
    return state


def _attend(
    step: FusedStep,
    layer: Layer,
    projected: Tensor,
    state: LayerState,
    past: int,
    first_position: int,
    ops: Operations | None = None,
) -> Tensor:
    """The attention of some tokens after `past` others, on the layer's own operations unless others are given."""
    attention = layer.token_mixer
    assert isinstance(attention, Attention)
    segment = step.segment_of(layer)
    offsets = np.arange(len(projected))
    fields = np.stack([0 * offsets, offsets, past + offsets, past + offsets + 1])[:, None]
    batch = PaddedBatch(fields, np.ones((1, past + len(offsets)), dtype=np.bool_), span=len(offsets))
    tables = {}
    if attention.rotary is not None:  # of only the rows that are needed
        positions = torch.from_numpy(first_position + offsets)
        is_long = step.is_long(first_position + len(offsets))
        tables[attention.rotary] = rotary_rows(attention.rotary, positions, is_long).to(segment.device)
    ops = ops or (PORTABLE if layer.sublayers[0] in step.portable else segment.operations)
    with segment.guard():
        return attention_heads(ops, attention, projected.clone(), StepInputs(batch.flat(segment.device), tables, state))
