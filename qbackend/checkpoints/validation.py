"""Checks that a checkpoint's tensors are those of the model that its config describes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from qbackend.checkpoints.config_limits import largest_setting, layer_configs
from qbackend.checkpoints.contents import NO_PLACE, Contents, leaf_name
from qbackend.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

LoadingInfo = dict[str, Any]  # from `from_pretrained(output_loading_info=True)`

# Constants that older releases of transformers saved, and that models now compute.
STALE_BUFFERS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias", ".causal_mask", ".position_ids")
PREDICTION_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")
SIZE_ALLOWANCE = 2**26  # weights


def check_dtypes(contents: Contents, skeleton: nn.Module) -> None:
    """Raise if a floating-point parameter is stored as integers or FP8, which transformers would simply cast."""
    float_names = {leaf_name(name) for name, parameter in skeleton.named_parameters() if parameter.is_floating_point()}
    for key, tensor in contents.dense.items():
        is_float_parameter = leaf_name(key) in float_names and not key.endswith(STALE_BUFFERS)
        looks_quantized = not tensor.is_floating_point() or tensor.itemsize == 1
        if is_float_parameter and looks_quantized:
            raise contents.fault(key, f"is {tensor.dtype}, and the config names no quantization that explains it")


def check_size(contents: Contents, skeleton: nn.Module) -> None:
    """Raise if the model is far larger than its files. transformers would allocate and fill it before saying so."""
    in_files = sum(tensor.numel() for tensor in contents.dense.values())
    in_files += sum(weight.spec.rows * weight.spec.columns for weight in contents.quantized.values())
    in_model = sum(parameter.numel() for parameter in skeleton.parameters())
    if in_model > 2 * in_files + SIZE_ALLOWANCE:
        raise CheckpointError(
            f"The config of {contents.files.name!r} describes {in_model} weights, and its files hold {in_files}."
        )


def check_loading_info(contents: Contents, model: PreTrainedModel, info: LoadingInfo) -> list[str]:
    """Raise for the missing, misshapen and misplaced tensors that transformers only logs.

    Returns the keys that went unused and are harmless, such as those of a head that this class does not have.
    """
    if info["mismatched_keys"]:
        entry = min(info["mismatched_keys"])
        key = entry if isinstance(entry, str) else entry[0]  # some releases give the shapes too
        raise contents.wrong_shape(key, model.state_dict()[key].shape)
    missing = info["missing_keys"]
    if missing:
        raise CheckpointError(f"{contents.files.name!r} lacks tensor {min(missing)!r} ({len(missing)} missing in all).")

    unused = [
        key
        for key in sorted(info["unexpected_keys"])
        if not contents.is_zero_bias(key) and not key.endswith(STALE_BUFFERS)
    ]
    strict_prefixes = _strict_prefixes(model)
    prediction_layers = _prediction_layers(model.config)
    for key in unused:
        is_in_prediction_layer = any(layer in f".{key}" for layer in prediction_layers)
        if key.startswith(strict_prefixes) and not is_in_prediction_layer:
            raise contents.fault(key, NO_PLACE)
    return unused


def _strict_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """The key prefixes under which an unused tensor is an error: those of linear layers and of lists of modules."""
    prefixes = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D | nn.ModuleList):
            name_in_base_model = name.removeprefix(f"{model.base_model_prefix}.")
            prefixes += [f"{name}.", f"{name_in_base_model}."]
    return tuple(prefixes)


def _prediction_layers(config: PretrainedConfig) -> list[str]:
    """Parts of the keys of multi-token prediction layers, which are stored after the last block and never built."""
    configs = layer_configs(config.get_text_config(decoder=True))
    num_layers = largest_setting(configs, "num_hidden_layers")
    count = max(largest_setting(configs, name) for name in PREDICTION_LAYER_COUNTS)
    return [f".layers.{index}." for index in range(num_layers, num_layers + count)]
