"""Recognizes the models that the fused step computes exactly as their modules do."""

from typing import Any

from torch import nn

from qbackend.decoding.architectures import DESCRIBERS, NotCoveredError
from qbackend.decoding.operations import Block, Decoder, Norm, Routed
from qbackend.experts import Experts
from qbackend.layer import QuantizedLinear

PLAIN_MODULES = (
    QuantizedLinear, Experts, nn.Linear, nn.Embedding, nn.ModuleList, nn.ModuleDict, nn.Dropout, nn.LayerNorm, nn.SiLU,
)  # fmt: skip


def in_family(model: nn.Module) -> bool:
    return type(model).__name__ in DESCRIBERS and type(model).__module__.startswith("transformers.models.")


def describe(model: Any) -> Decoder:
    """Raises `NotCoveredError`, with the reason, unless the fused step computes what the modules do."""
    if not in_family(model):
        raise NotCoveredError(f"it does not cover {type(model).__name__}")
    for name, module in model.named_modules():
        kind = type(module)
        if kind not in PLAIN_MODULES and kind.__module__ not in (type(model).__module__, "transformers.activations"):
            raise NotCoveredError(f"{name} is a {kind.__module__}.{kind.__name__}")
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    places = {(tensor.device, tensor.dtype, tensor.is_contiguous()) for tensor in model.parameters()}
    if places | {(layer.device, layer.dtype, True) for layer in layers} != {(model.device, model.dtype, True)}:
        raise NotCoveredError("the weights are not all contiguous, of one dtype, and on one device")
    if any(layer.spec.fp8_inputs for layer in layers) or not getattr(model.config, "is_causal", True):
        raise NotCoveredError("it covers causal attention, and activations that are not rounded to FP8")
    try:
        if _shapes_agree(decoder := DESCRIBERS[type(model).__name__](model)):
            return decoder
    except AttributeError:  # a module was taken out, or replaced by another kind
        pass
    raise NotCoveredError("the model's parts are not the ones that its config implies")


def _shapes_agree(decoder: Decoder) -> bool:
    """The operations index by these shapes without looking, and users can edit a model after loading it."""
    hidden, positions = decoder.embedding.shape[1], decoder.position_embedding

    def takes(layers: tuple[nn.Linear, ...], inputs: int, outputs: int) -> bool:
        return sum(layer.out_features for layer in layers) == outputs and all(
            layer.weight.shape == (layer.out_features, inputs)
            and layer.in_features == inputs
            and (layer.bias is None or layer.bias.shape == (layer.out_features,))
            for layer in layers
        )

    def spans(width: int, *norms: Norm | None) -> bool:
        return all(
            part.shape == (width,) for norm in norms if norm for part in (norm.weight, norm.bias) if part is not None
        )

    def mlp_agrees(block: Block) -> bool:
        if isinstance(routed := block.down, Routed):
            inner, count = routed.down.spec.columns, routed.down.count
            shapes = [(stack.spec.rows, stack.spec.columns) for stack in routed.stacks]
            fits = shapes == [(inner, hidden), (inner, hidden), (hidden, inner)]
            return fits and takes(block.up, hidden, count) and 0 < routed.choices <= count
        inner = routed.in_features
        return (
            takes(block.up, hidden, 2 * inner if block.activation == "swiglu" else inner)
            and len({layer.out_features for layer in block.up}) == 1
            and takes((routed,), inner, hidden)
        )

    def agrees(block: Block) -> bool:
        heads, kv_heads, size = block.attention.heads, block.attention.kv_heads, block.attention.head_size
        return (
            heads % kv_heads == 0
            and spans(size, block.attention.query_norm, block.attention.key_norm)
            and spans(hidden, block.attention_norm, block.mlp_norm)
            and takes(block.qkv, hidden, (heads + 2 * kv_heads) * size)
            and takes((block.out,), heads * size, hidden)
            and mlp_agrees(block)
        )

    ends_agree = spans(hidden, decoder.norm) and takes((decoder.head,), hidden, decoder.head.out_features)
    ends_agree = ends_agree and (positions is None or positions.shape[1] == hidden)
    return ends_agree and len(decoder.blocks) > 0 and all(map(agrees, decoder.blocks))
