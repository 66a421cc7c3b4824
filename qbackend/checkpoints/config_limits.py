"""Refuses a config whose model would take hours to build, or could not run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from qbackend.errors import CheckpointError
from qbackend.nn.expert_layout import experts_modules, projections_of

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The names that architectures give to their numbers of layers and of experts.
LAYER_COUNT = re.compile(r"(\w+_)?(num|n)_(\w+_)?layers?|(\w+_)?((en|de)coder_layers|depths?)|(num|n)_blocks|layers")
EXPERT_COUNT = re.compile(r"(\w+_)?(num|n)_(\w+_)?experts")
MAX_MODULES = 2048
MAX_TOTAL_EXPERTS = 2**17
# Settings that are read only when the model runs, and that transformers does not always validate.
TOKEN_COUNTS = ("sliding_window", "attention_chunk_size", "max_position_embeddings")


def check_counts(name: str, settings: Mapping[str, Any]) -> None:
    """Raise if a config, or one nested in it, has too many layers or experts.

    It takes the config as JSON has it, since a config object may already make a list as long as its layers.
    """
    layers = _largest_count(name, settings, LAYER_COUNT)
    experts = _largest_count(name, settings, EXPERT_COUNT)
    if layers * experts > MAX_TOTAL_EXPERTS:
        raise CheckpointError(
            f"The config of {name!r} has {layers} layers of {experts} experts. "
            f"The limit is {MAX_TOTAL_EXPERTS} experts in all."
        )
    for value in settings.values():
        if isinstance(value, Mapping):
            check_counts(name, value)


def _largest_count(name: str, settings: Mapping[str, Any], pattern: re.Pattern[str]) -> int:
    """The largest of the settings whose names match `pattern`, or 0. Raises if one is over the limit."""
    largest = 0
    for key, value in settings.items():
        if not pattern.fullmatch(str(key)):
            continue
        for count in _integers(value):
            if count > MAX_MODULES:
                raise CheckpointError(f"The config of {name!r} has {key}={count}. The limit is {MAX_MODULES}.")
            largest = max(largest, count)
    return largest


def _integers(value: object) -> list[int]:
    """The integers in a setting, which may be one value or a list."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, int)]


def layer_configs(config: PretrainedConfig) -> list[PretrainedConfig]:
    """One config for each layer if they differ, as Gemma 4's do, and else the one that they share."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def largest_setting(configs: Sequence[PretrainedConfig], name: str) -> int:
    """The largest value that an integer setting has in any of the configs, or 0 if none has it."""
    values = []
    for config in configs:
        values += _integers(getattr(config, name, None))
    return max(values, default=0)


def check_settings(name: str, config: PretrainedConfig, skeleton: nn.Module) -> None:
    """Raise for settings with which a model can be built, but would fail when it runs."""
    configs = layer_configs(config.get_text_config(decoder=True))
    for key in TOKEN_COUNTS:
        for layer_config in configs:
            value = getattr(layer_config, key, None)
            if not isinstance(value, int | float | list | tuple | None):
                raise CheckpointError(f"The config of {name!r} has {key}={value!r}, which must be a number of tokens.")

    expert_lists = [getattr(module, "experts", None) for module in skeleton.modules()]
    expert_counts = [len(experts) for experts in expert_lists if isinstance(experts, nn.ModuleList)]
    for module in experts_modules(skeleton).values():
        expert_counts.append(projections_of(module, "")[0].shape[0])
    top_k = largest_setting(configs, "num_experts_per_tok")
    if expert_counts and top_k > max(expert_counts):
        raise CheckpointError(
            f"The config of {name!r} has num_experts_per_tok={top_k}, but {max(expert_counts)} experts."
        )
