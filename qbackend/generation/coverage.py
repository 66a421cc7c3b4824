"""Recognizes the models that the fused step computes exactly as their modules do."""

import inspect
import sys
from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from qbackend.core.fused_ops import Block, Decoder, Norm, NotCoveredError, Routed
from qbackend.generation.architectures import DESCRIBERS
from qbackend.nn.changes import is_stock
from qbackend.nn.experts import Experts, outside_experts
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.tree import quantized_layers
from qbackend.utils import compat

PLAIN_MODULES = (
    QuantizedLinear, Experts, nn.Linear, nn.Embedding, nn.ModuleList, nn.ModuleDict, nn.Dropout, nn.LayerNorm, nn.SiLU,
)  # fmt: skip
# The settings that a description reads afresh, or that are checked on each call. Any other must stay as it loaded.
FOLLOWED_SETTINGS = frozenset(
    {
        "attention_scaling",
        "eps",
        "in_features",
        "inv_freq",
        "is_causal",
        "max_position_embeddings",
        "norm_topk_prob",
        "num_embeddings",
        "num_hidden_layers",
        "out_features",
        "scaling",
        "sliding_window",
        "top_k",
        "variance_epsilon",
        "vocab_size",
        compat.ATTENTION_SETTING,
    }
)


def in_family(model: nn.Module) -> bool:
    """Whether the fused step has a description for the model's class."""
    return type(model).__name__ in DESCRIBERS and type(model).__module__.startswith("transformers.models.")


def require_family(model: nn.Module) -> None:
    if not in_family(model):
        raise NotCoveredError(f"the fused step does not support {type(model).__name__}")


def describe(model: PreTrainedModel) -> Decoder:
    """Raises `NotCoveredError`, with the reason, unless the fused step computes what the modules do."""
    require_family(model)
    _require_stock_modules(model)
    _require_stock_code(model)
    layers = quantized_layers(model).values()
    places = {(tensor.device, tensor.dtype, tensor.is_contiguous()) for tensor in model.parameters()}
    places |= {(layer.device, layer.dtype, True) for layer in layers}
    if places != {(model.device, model.dtype, True)}:
        raise NotCoveredError("the weights are not all contiguous, of one dtype, and on one device")
    if any(layer.spec.fp8_inputs for layer in layers):
        raise NotCoveredError("the fused step does not support FP8 activations")
    if any(getattr(part, "is_causal", True) is False for part in (model.config, *outside_experts(model))):
        raise NotCoveredError("the fused step supports only causal attention")
    try:
        decoder = DESCRIBERS[type(model).__name__](model)
    except AttributeError as error:
        raise NotCoveredError(f"a module was taken out or replaced ({error})") from error
    if not _shapes_agree(decoder):
        raise NotCoveredError("the shapes of the model's weights are not those that its config implies")
    return decoder


def require_known_edits(loaded: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Raise `NotCoveredError` if a setting that the description does not read has changed since the load."""
    for name in sorted(loaded.keys() & current.keys()):
        if loaded[name] != current[name] and name.rpartition(".")[2] not in FOLLOWED_SETTINGS:
            raise NotCoveredError(f"{name} was changed after loading")


def _require_stock_modules(model: PreTrainedModel) -> None:
    for name, module in model.named_modules():
        kind = type(module)
        if kind not in PLAIN_MODULES and kind.__module__ not in (type(model).__module__, "transformers.activations"):
            raise NotCoveredError(f"{name} is a {kind.__module__}.{kind.__name__}")
        if isinstance(module, nn.Embedding) and module.max_norm is not None:
            raise NotCoveredError(f"{name} has a max_norm")


def _require_stock_code(model: PreTrainedModel) -> None:
    """Libraries patch transformers' classes, and the functions beside them, for the whole process."""
    for kind in {type(model).__mro__[1], *map(type, model.modules())}:
        if "forward" in vars(kind) and not is_stock(kind.forward):
            raise NotCoveredError(f"{kind.__name__}.forward is patched")
    for name, value in list(vars(sys.modules[type(model).__module__]).items()):
        if inspect.isfunction(value) and not is_stock(value):
            raise NotCoveredError(f"{type(model).__module__}.{name} is patched")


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
