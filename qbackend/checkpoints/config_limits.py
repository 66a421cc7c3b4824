"""Refuses a config whose model would take hours to build, or could not run."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from qbackend.errors import CheckpointError

LAYER_COUNT = re.compile(r"(\w+_)?(num|n)_(\w+_)?layers?|(\w+_)?((en|de)coder_layers|depths?)|(num|n)_blocks|layers")
EXPERT_COUNT = re.compile(r"(\w+_)?(num|n)_(\w+_)?experts")
MOST_MODULES = 2048
MOST_EXPERTS_IN_ALL = 2**17
# Settings that are read only when the model runs, and that transformers does not always validate.
TOKEN_COUNTS = ("sliding_window", "attention_chunk_size", "max_position_embeddings")


def check_counts(name: str, settings: Mapping[str, Any]) -> None:
    """Takes the config as JSON has it, since a config object may already make a list as long as its layers."""
    layers = _largest_count(name, settings, LAYER_COUNT)
    experts = _largest_count(name, settings, EXPERT_COUNT)
    if layers * experts > MOST_EXPERTS_IN_ALL:
        raise CheckpointError(
            f"The config of {name!r} has {layers} layers of {experts} experts. "
            f"The limit is {MOST_EXPERTS_IN_ALL} experts in all."
        )
    for value in settings.values():
        if isinstance(value, Mapping):
            check_counts(name, value)


def _largest_count(name: str, settings: Mapping[str, Any], pattern: re.Pattern[str]) -> int:
    largest = 0
    for key in filter(pattern.fullmatch, map(str, settings)):
        for count in _integers(settings[key]):
            if count > MOST_MODULES:
                raise CheckpointError(f"The config of {name!r} has {key}={count}. The limit is {MOST_MODULES}.")
            largest = max(largest, count)
    return largest


def _integers(value: object) -> Iterator[int]:
    return (item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, int))


def layer_configs(config: Any) -> list[Any]:
    """One config for each layer if they differ, as Gemma 4's do, and else the one that they share."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def largest_setting(configs: list[Any], name: str) -> int:
    """Over all layers. 0 if there is no such number."""
    return max((value for config in configs for value in _integers(getattr(config, name, None))), default=0)


def check_settings(name: str, config: Any, skeleton: nn.Module) -> None:
    configs = layer_configs(config.get_text_config(decoder=True))
    for key in TOKEN_COUNTS:
        for value in (getattr(layer, key, None) for layer in configs):
            if not isinstance(value, int | float | list | tuple | None):
                raise CheckpointError(f"The config of {name!r} has {key}={value!r}, which must be a number of tokens.")
    lists = (getattr(module, "experts", None) for module in skeleton.modules())
    counts = [len(experts) for experts in lists if isinstance(experts, nn.ModuleList)]
    chosen = largest_setting(configs, "num_experts_per_tok")
    if counts and chosen > max(counts):
        raise CheckpointError(f"The config of {name!r} has num_experts_per_tok={chosen}, but {max(counts)} experts.")
