"""Checks that the weights in a model's description fit together.

A backend's operations index by these shapes without bounds checks, and users can edit a model after loading it.
"""

from torch import nn

from qbackend.core.fused_ops import Block, Decoder, Norm, Routed


def shapes_agree(decoder: Decoder) -> bool:
    """Whether every weight has the shape that the embedding's width and the numbers of heads imply."""
    hidden_size = decoder.embedding.shape[1]
    if decoder.position_embedding is not None and decoder.position_embedding.shape[1] != hidden_size:
        return False
    return (
        _norm_fits(decoder.norm, hidden_size)
        and _linear_fits(decoder.head, hidden_size)
        and len(decoder.blocks) > 0
        and all(_attention_fits(block, hidden_size) and _mlp_fits(block, hidden_size) for block in decoder.blocks)
    )


def _attention_fits(block: Block, hidden_size: int) -> bool:
    attention = block.attention
    query_size = attention.heads * attention.head_size
    kv_size = attention.kv_heads * attention.head_size
    return (
        attention.heads % attention.kv_heads == 0
        and _norm_fits(block.attention_norm, hidden_size)
        and _norm_fits(attention.query_norm, attention.head_size)
        and _norm_fits(attention.key_norm, attention.head_size)
        and _layers_fit(block.qkv, hidden_size, query_size + 2 * kv_size)
        and _layers_fit((block.out,), query_size, hidden_size)
    )


def _mlp_fits(block: Block, hidden_size: int) -> bool:
    if not _norm_fits(block.mlp_norm, hidden_size):
        return False
    if isinstance(block.down, Routed):
        return _layers_fit(block.up, hidden_size, block.down.down.count) and _experts_fit(block.down, hidden_size)
    intermediate_size = block.down.in_features
    up_size = 2 * intermediate_size if block.activation == "swiglu" else intermediate_size
    return (
        _layers_fit(block.up, hidden_size, up_size)
        and len({layer.out_features for layer in block.up}) == 1
        and _layers_fit((block.down,), intermediate_size, hidden_size)
    )


def _experts_fit(routed: Routed, hidden_size: int) -> bool:
    intermediate_size = routed.down.spec.columns
    gate_shape, up_shape, down_shape = [(stack.spec.rows, stack.spec.columns) for stack in routed.stacks]
    return (
        gate_shape == up_shape == (intermediate_size, hidden_size)
        and down_shape == (hidden_size, intermediate_size)
        and 0 < routed.choices <= routed.down.count
    )


def _layers_fit(layers: tuple[nn.Linear, ...], in_features: int, out_features: int) -> bool:
    """Whether each layer takes `in_features`, and together they give `out_features`."""
    total = sum(layer.out_features for layer in layers)
    return total == out_features and all(_linear_fits(layer, in_features) for layer in layers)


def _linear_fits(layer: nn.Linear, in_features: int) -> bool:
    return (
        layer.in_features == in_features
        and layer.weight.shape == (layer.out_features, in_features)
        and (layer.bias is None or layer.bias.shape == (layer.out_features,))
    )


def _norm_fits(norm: Norm | None, size: int) -> bool:
    if norm is None:
        return True
    return all(tensor is None or tensor.shape == (size,) for tensor in (norm.weight, norm.bias))
