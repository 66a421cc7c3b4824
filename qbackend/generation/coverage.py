"""Recognizes the models that the fused step computes exactly as their modules do."""

import inspect
import sys
from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from qbackend.core.fused_ops import Decoder, NotCoveredError
from qbackend.generation.architectures import DESCRIBERS
from qbackend.generation.shapes import shapes_agree
from qbackend.nn.changes import is_stock
from qbackend.nn.experts import Experts, outside_experts
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.tree import quantized_layers
from qbackend.utils import compat

PLAIN_MODULES = (
    QuantizedLinear,
    Experts,
    nn.Linear,
    nn.Embedding,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Dropout,
    nn.LayerNorm,
    nn.SiLU,
)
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
    """Raise `NotCoveredError` unless the fused step has a description for the model's class."""
    if not in_family(model):
        raise NotCoveredError(f"the fused step does not support {type(model).__name__}")


def describe(model: PreTrainedModel) -> Decoder:
    """Describe a model to the fused step. Raises `NotCoveredError` unless that computes what the modules do."""
    require_family(model)
    _require_stock_modules(model)
    _require_stock_code(model)
    _require_uniform_weights(model)
    if any(layer.spec.fp8_inputs for layer in quantized_layers(model).values()):
        raise NotCoveredError("the fused step does not support FP8 activations")
    if any(getattr(owner, "is_causal", True) is False for owner in (model.config, *outside_experts(model))):
        raise NotCoveredError("the fused step supports only causal attention")
    try:
        decoder = DESCRIBERS[type(model).__name__](model)
    except AttributeError as error:
        raise NotCoveredError(f"a module was taken out or replaced ({error})") from error
    if not shapes_agree(decoder):
        raise NotCoveredError("the shapes of the model's weights are not those that its config implies")
    return decoder


def require_known_edits(loaded: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Raise `NotCoveredError` if a setting that the description does not read has changed since the load."""
    for name in sorted(loaded.keys() & current.keys()):
        if loaded[name] != current[name] and name.rpartition(".")[2] not in FOLLOWED_SETTINGS:
            raise NotCoveredError(f"{name} was changed after loading")


def _require_uniform_weights(model: PreTrainedModel) -> None:
    parameters = list(model.parameters())
    placements = {(tensor.device, tensor.dtype) for tensor in parameters}
    placements |= {(layer.device, layer.dtype) for layer in quantized_layers(model).values()}
    if placements != {(model.device, model.dtype)} or not all(tensor.is_contiguous() for tensor in parameters):
        raise NotCoveredError("the weights are not all contiguous, of one dtype, and on one device")


def _require_stock_modules(model: PreTrainedModel) -> None:
    for name, module in model.named_modules():
        kind = type(module)
        if kind not in PLAIN_MODULES and kind.__module__ not in (type(model).__module__, "transformers.activations"):
            raise NotCoveredError(
                f"{name} is a {kind.__module__}.{kind.__name__}, which the fused step does not support"
            )
        if isinstance(module, nn.Embedding) and module.max_norm is not None:
            raise NotCoveredError(f"{name} has a max_norm, which the fused step does not support")


def _require_stock_code(model: PreTrainedModel) -> None:
    """Libraries patch transformers' classes, and the functions beside them, for the whole process."""
    classes: set[type[nn.Module]] = {type(module) for module in model.modules()}
    classes.add(type(model).__mro__[1])  # transformers' class, of which a loaded model's is a subclass
    for kind in classes:
        if "forward" in vars(kind) and not is_stock(kind.forward):
            raise NotCoveredError(f"{kind.__name__}.forward is patched")
    for name, value in list(vars(sys.modules[type(model).__module__]).items()):
        if inspect.isfunction(value) and not is_stock(value):
            raise NotCoveredError(f"{type(model).__module__}.{name} is patched")
