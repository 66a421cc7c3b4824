"""Finds the group of a compressed-tensors config whose scheme a layer has."""

import re
from enum import IntEnum

from qbackend.plugin import CheckpointError, Config, LayerTensors


class _Match(IntEnum):
    """How closely a config group's target names a layer. The closest wins."""

    NONE = 0
    CLASS = 1
    PATTERN = 2
    NAME = 3


def config_groups(config: Config) -> list[Config]:
    """The config groups that quantize weights."""
    groups = config.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise CheckpointError("Its quantization config has no valid config_groups.")
    return [group for group in groups.values() if isinstance(group.get("weights"), dict)]


def _match(target: str, name: str) -> _Match:
    if target.startswith("re:"):
        return _Match.PATTERN if re.match(target.removeprefix("re:"), name) else _Match.NONE
    if target == name:
        return _Match.NAME
    return _Match.NONE if "." in target else _Match.CLASS


def _best_match(group: Config, name: str) -> _Match:
    targets = group.get("targets") or ()
    return max((_match(target, name) for target in targets), default=_Match.NONE)


def group_for(config: Config, layer: LayerTensors) -> Config:
    """The config group that targets a layer most closely.

    The library matches targets against names in memory, but the writer's may have been those on disk. Both count,
    and the name in memory breaks a tie.
    """

    def rank(group: Config) -> tuple[_Match, _Match]:
        in_memory = _best_match(group, layer.module_name)
        on_disk = _best_match(group, layer.name)
        return max(in_memory, on_disk), in_memory

    group = max(config_groups(config), key=rank)
    if max(rank(group)) == _Match.NONE:
        raise ValueError("none targets it")
    return group
