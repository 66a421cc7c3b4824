"""Lets PEFT's `modules_to_save` train a layer that is quantized.

PEFT trains a deep copy of each such module. A copy of a quantized layer has no weight to train, so it is made dense.
"""

from collections.abc import Mapping

from torch import nn

from qbackend.errors import OptionError
from qbackend.nn.embedding import QuantizedEmbedding
from qbackend.nn.experts import StackedExperts
from qbackend.nn.linear import QuantizedLinear, linear_from_weight
from qbackend.nn.tree import replace_modules

COPIES = ".modules_to_save."  # a copy is named LAYER.modules_to_save.ADAPTER

Quantized = QuantizedEmbedding | QuantizedLinear | StackedExperts


def _quantized_copies(model: nn.Module) -> dict[str, Quantized]:
    copies: dict[str, Quantized] = {}
    for name, module in model.named_modules():
        if COPIES not in name:
            continue
        if isinstance(module, Quantized) and (not isinstance(module, StackedExperts) or module.stacks()):
            copies[name] = module
    return copies


def _dense_copy(layer: Quantized) -> nn.Module:
    if isinstance(layer, QuantizedEmbedding | StackedExperts):
        return layer.dense_copy()
    dense = linear_from_weight(layer.weight.clone())
    dense.bias = layer.bias
    return dense


def dequantize_trainable_copies(model: nn.Module, peft_configs: Mapping[str, object]) -> None:
    """Replace each quantized layer that PEFT has copied for training by a dense one with the same weight."""
    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in _quantized_copies(model).items():
        adapter = name.partition(COPIES)[2].partition(".")[0]
        dense = _dense_copy(layer)
        is_frozen = getattr(peft_configs.get(adapter), "inference_mode", False)
        dense.requires_grad_(not is_frozen)
        replacements[layer] = dense.train(layer.training)
    replace_modules(model, replacements)


def refuse_untrainable_copies(model: nn.Module) -> None:
    """Raise if one of PEFT's copies is still quantized, as after `PeftModel.add_adapter`, which calls no hook."""
    if "peft_config" not in vars(model):
        return
    if copies := _quantized_copies(model):
        raise OptionError(
            f"{min(copies)} is quantized, so an adapter that was added later cannot train it. "
            "Leave that layer dense, with skip= when you load the model."
        )
