"""Recognizes the models that the fused step computes exactly as their modules do."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.model_spec import ModelSpec
from qbackend.generation.families import family_of
from qbackend.generation.reader.adapters import is_wrapper
from qbackend.generation.reader.model import read_model
from qbackend.generation.reader.parts import PartReader, text_model
from qbackend.nn.changes import is_stock
from qbackend.nn.embedding import QuantizedEmbedding
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.stack import QuantizedStack
from qbackend.nn.state import stock_class
from qbackend.utils import compat

PLAIN_MODULES = (
    QuantizedEmbedding,
    QuantizedLinear,
    QuantizedStack,
    nn.Conv1d,
    nn.Dropout,
    nn.Embedding,
    nn.Identity,
    nn.LayerNorm,
    nn.Linear,
    nn.ModuleDict,
    nn.ModuleList,
    nn.ParameterDict,
    nn.ReLU,
    nn.SiLU,
)
IMPORTED_FUNCTIONS = frozenset({"add_hook_to_module"})  # that modeling files take from other libraries
# The settings that a description reads afresh, or that are checked on each call. Any other must stay as it loaded.
FOLLOWED_SETTINGS = frozenset(
    {
        "attention_scaling",
        "constants",
        "eps",
        "in_features",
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


def describe(model: PreTrainedModel) -> ModelSpec:
    """Describe a model to the fused step. Raises `NotCoveredError` unless that computes what the modules do."""
    family_of(model)
    body = text_model(model)
    if body is None:
        raise NotCoveredError("the model has no decoder where the fused step expects one")
    _require_stock_modules(model, body)
    _require_stock_code(model, body)
    return replace(read_model(model), embedding_adapters=PartReader(model).embedding_adapters)


def require_known_edits(loaded: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Raise `NotCoveredError` if a setting that the description does not read has changed since the load."""
    for name in sorted(loaded.keys() & current.keys()):
        if loaded[name] != current[name] and name.rpartition(".")[2] not in FOLLOWED_SETTINGS:
            raise NotCoveredError(f"{name} was changed after loading")


def _require_stock_modules(model: PreTrainedModel, body: nn.Module) -> None:
    decoder = set(body.modules())
    files = (type(body).__module__, "transformers.activations")
    for name, module in model.named_modules():
        kind = type(module)
        is_stock_class = kind in PLAIN_MODULES or (kind.__module__ in files and files[0].startswith("transformers."))
        if module in decoder and not is_stock_class and not is_wrapper(module):
            raise NotCoveredError(
                f"{name} is a {kind.__module__}.{kind.__name__}, which the fused step does not support"
            )


def _is_own_forward(forward: object) -> bool:
    return is_stock(forward) or getattr(forward, "__globals__", {}).get("__name__", "").startswith("peft.")


def _require_stock_code(model: PreTrainedModel, body: nn.Module) -> None:
    """Libraries patch transformers' classes, and the functions beside them, for the whole process."""
    modules = (*body.modules(), *model.children())
    for kind in {stock_class(model), *map(type, modules)}:
        if "forward" in vars(kind) and not _is_own_forward(vars(kind)["forward"]):
            raise NotCoveredError(f"{kind.__name__}.forward is patched")
    for file in {type(model).__module__, type(body).__module__}:
        for name, value in list(vars(sys.modules[file]).items()):
            if inspect.isfunction(value) and not is_stock(value) and name not in IMPORTED_FUNCTIONS:
                raise NotCoveredError(f"{file}.{name} is patched")
