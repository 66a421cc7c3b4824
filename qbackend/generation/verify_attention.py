"""Checks the fused attention where the short probe does not reach: far along a sequence."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.core.fused_ops import Block, Rows
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.verify_common import (
    declared_sliding_window,
    first_of_each_kind,
    require_close,
    run_only,
    seeded_normal,
)
from qbackend.nn.private_copy import private_copy
from qbackend.nn.tree import block_lists
from qbackend.utils import compat

SHORTEST_LONG_CACHE = 1024
DISTINCT_KEYS = 251  # a prime number of them, repeated, saves drawing millions


def check_far_attention(model: PreTrainedModel, step: FusedStep) -> float:
    """Each kind of fused attention against the modules, for a token at the highest position after a long cache.

    Both sides get the same random queries, keys and values. Their scores are then spread so that the output
    shows a wrong rotation or a missing window, whatever the model's own weights are.
    """
    blocks = step.decoder.blocks
    positions = min(step.max_seq_len, getattr(model.config, "max_position_embeddings", None) or step.max_seq_len)
    past = min(positions - 1, max(SHORTEST_LONG_CACHE, declared_sliding_window(model) * 5 // 4))
    position = torch.tensor([[positions - 1]], device=step.device)
    chosen = first_of_each_kind(model, [block.attention.window for block in blocks])

    clone = private_copy(model)
    clone_of = dict(zip(model.modules(), clone.modules(), strict=True))
    run_only(list(block_lists(clone)[-1].values()), chosen)
    cache = compat.new_cache(model.config)
    fused: dict[int, Tensor] = {}
    stock: dict[int, Tensor] = {}
    for index in chosen:
        block = blocks[index]
        qkv, keys, values = _random_attention_inputs(step, block, past)
        fused[index] = _attend_after(step, block, qkv.clone(), keys, values, position)
        cache.update(keys, values, index)
        projections = qkv[None].split([layer.out_features for layer in block.qkv], dim=-1)
        for layer, projection in zip(block.qkv, projections, strict=True):
            clone_of[layer].register_forward_hook(lambda *_, output=projection: output.contiguous())
        clone_of[block.out].register_forward_pre_hook(lambda _, args, index=index: stock.update({index: args[0]}))
    clone(torch.zeros_like(position), position_ids=position, use_cache=True, **{compat.CACHE: cache})

    subject = f"The fused attention of block {{}}, at position {positions - 1} after {past} tokens,"
    return max(require_close(subject.format(index), fused[index], stock[index], step.dtype) for index in chosen)


def _random_attention_inputs(step: FusedStep, block: Block, past: int) -> tuple[Tensor, Tensor, Tensor]:
    """One token's projections, and the keys and values before it, with scores of about unit variance."""
    attention = block.attention
    like = step.decoder.embedding
    qkv = seeded_normal((1, (attention.heads + 2 * attention.kv_heads) * attention.head_size), 0, like)
    qkv[:, : attention.heads * attention.head_size] /= attention.scale * attention.head_size**0.5
    rows = seeded_normal((2, 1, attention.kv_heads, DISTINCT_KEYS, attention.head_size), 1, like)
    slots = torch.arange(past, device=like.device)
    keys, values = rows[:, :, :, slots % DISTINCT_KEYS]
    values += (4 * slots[:, None] / past - 2).to(like)  # a drift, so that no span equals another
    if attention.query_norm is not None:
        keys /= attention.query_norm.weight.float().square().mean().sqrt().clamp(min=1).to(like)
    return qkv, keys, values


def _attend_after(step: FusedStep, block: Block, qkv: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    """The fused attention of one token at `position`, after the given keys and values."""
    past = keys.shape[2]
    cache = step.new_cache(1, past + 1).fill_(torch.nan)
    cache[0, :, :, :past] = keys
    cache[1, :, :, :past] = values
    zero = torch.zeros_like(position)
    rows = Rows(tokens=zero, positions=zero, slots=zero + past, visible=zero + past + 1)
    return step.operations.attend(qkv, block.attention, cache, step.rotary_rows(position[0].cpu()), rows)
