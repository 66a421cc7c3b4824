"""`model.dequantize()`, which turns a loaded model into a dense one of its original class."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qbackend.errors import OptionError
from qbackend.nn.embedding import quantized_embeddings
from qbackend.nn.experts import StackedExperts
from qbackend.nn.linear import QuantizedLinear, linear_from_weight
from qbackend.nn.scaled_activation import ScaledActivation
from qbackend.nn.state import STATE_ATTRIBUTE, state_of, stock_class
from qbackend.nn.tree import replace_modules
from qbackend.utils import compat
from qbackend.utils.pretrained_compat import forget_tied_head


@torch.inference_mode(False)
@torch.no_grad()
def dequantize(model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedModel:
    """Make a model dense, in place. Its parameters are in `dtype`, or else stay in the compute dtype."""
    _refuse_impossible(model, dtype)
    engine = state_of(model).engine
    if engine is not None:
        engine.release()
    has_quantized_head = isinstance(model.get_output_embeddings(), QuantizedLinear)
    has_tied_table = any(each.owner is model.get_output_embeddings() for each in quantized_embeddings(model).values())
    replace_modules(model, _dense_modules(model))

    model.__class__ = stock_class(model)  # type: ignore[assignment]
    for name in (STATE_ATTRIBUTE, "is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(name, None)
    if has_quantized_head and not has_tied_table:
        forget_tied_head(model)
    for module in model.modules():
        if isinstance(getattr(module, "base_layer", None), Conv1D):  # PEFT's wrapper was made for a linear layer
            vars(module)["fan_in_fan_out"] = True
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype or parameter.dtype)  # which also widens a narrow weight
            if "peft_config" not in vars(model):
                parameter.requires_grad = True
    setattr(model.config, compat.DTYPE, model.dtype)
    return model


def _refuse_impossible(model: nn.Module, dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise OptionError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    if state_of(model).tensor_parallel:
        raise OptionError("Each rank holds only a shard of a tensor-parallel model. Dequantize in a single process.")
    if any(isinstance(module, ScaledActivation) for module in model.modules()):
        raise OptionError("This model has AWQ's activation scales, which a dense model has no place for.")
    for module in model.modules():
        has_experts = any(isinstance(child, StackedExperts) for child in module.children())
        if has_experts and len({parameter.device for parameter in module.parameters()}) > 1:
            raise OptionError(
                "This model's experts are in host memory, and dense ones cannot be. Call .to('cpu') first."
            )


def _dense_modules(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """A dense module for each quantized one. The model does not change, in case memory runs out."""
    dense: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            dense[module] = _dense_linear(module)
        elif isinstance(module, StackedExperts):
            dense[module] = module.dense_copy()
            dense[module].__class__ = module.stock_class
    for embedding in quantized_embeddings(model).values():
        dense[embedding] = embedding.dense_copy()
        if embedding.owner in dense:
            dense[embedding.owner].weight = dense[embedding].weight
    return {module: replacement.train(module.training) for module, replacement in dense.items()}


def _dense_linear(layer: QuantizedLinear) -> nn.Module:
    dense: nn.Module
    if layer.replaces_conv1d:
        with torch.device("meta"):
            dense = Conv1D(layer.out_features, layer.in_features)
        dense.weight = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
    else:
        dense = linear_from_weight(layer.weight.clone())
    dense.register_parameter("bias", layer.bias)
    return dense
