"""The arguments of `load` and `plan`, merged with a preset and validated in one place."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import torch
import yaml

from qbackend.contract import Quantizer
from qbackend.errors import OptionError, first_line, unknown_choice
from qbackend.hardware import DeviceRequest
from qbackend.registry import registry

MemoryLimits = Mapping[str | int | torch.device, int | str]
Preset = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    """docs/loading.md describes each."""

    quant: Quantizer | None = None
    device: DeviceRequest = "auto"
    fallback: Literal["cpu"] | None = None
    dtype: str | torch.dtype = "auto"
    check: bool | Literal["full"] = True
    calibration: Any = None
    skip: Sequence[str] = ()
    quantize_head: bool = False
    max_memory: MemoryLimits | None = None
    context: int | None = None
    batch_invariant: bool = False
    parallel: Literal["tensor"] | None = None
    for_transformers: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        is_count = type(self.context) is int and self.context > 0
        rules = {
            "fallback": (self.fallback in (None, "cpu"), "None or 'cpu'"),
            "check": (isinstance(self.check, bool) or self.check == "full", "True, False or 'full'"),
            "skip": (
                isinstance(self.skip, list | tuple) and all(isinstance(x, str) for x in self.skip),
                "a list of patterns",
            ),
            "quantize_head": (isinstance(self.quantize_head, bool), "True or False"),
            "max_memory": (isinstance(self.max_memory, Mapping | None), "a mapping such as {'cuda:0': '20GiB'}"),
            "context": (self.context is None or is_count, "a positive number of tokens"),
            "batch_invariant": (isinstance(self.batch_invariant, bool), "True or False"),
            "parallel": (self.parallel in (None, "tensor"), "None or 'tensor'"),
        }
        for name, (is_valid, wanted) in rules.items():
            if not is_valid:
                raise OptionError(f"{name} must be {wanted}, not {getattr(self, name)!r}.")


NAMES = tuple(option.name for option in fields(Options))[:-1]


def with_preset(preset: Preset | None, given: dict[str, Any]) -> dict[str, Any]:
    """An argument that is given, and not None, wins over the preset."""
    return _read_preset(preset) | {name: value for name, value in given.items() if value is not None}


def gather_options(preset: Preset | None, given: dict[str, Any]) -> Options:
    merged = with_preset(preset, given)
    own = {name: merged.pop(name) for name in NAMES if name in merged}
    if isinstance(own.get("skip"), str):
        own["skip"] = [own["skip"]]
    if own.get("quant") is not None:
        own["quant"] = _quantizer(own["quant"])
    return Options(**own, for_transformers=merged)


def _quantizer(quant: Any) -> Quantizer:
    if not isinstance(quant, Mapping):
        return registry().quantizer(quant)
    settings = dict(quant)
    named: Any = registry().quantizer(settings.pop("name", None))
    try:
        return replace(named, **settings)
    except TypeError as error:
        raise OptionError(f"Quantizer {named.name!r} does not take {settings}: {first_line(error)}") from error


def _read_preset(preset: Preset | None) -> dict[str, Any]:
    if preset is None:
        return {}
    built_in = yaml.safe_load((files("qbackend.configs") / "presets.yaml").read_bytes())
    if preset in built_in:
        return built_in[preset]
    if not (path := Path(preset).expanduser()).is_file():
        raise unknown_choice("preset or file", os.fspath(preset), built_in)
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise OptionError(f"Cannot read the preset {path}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise OptionError(f"The preset {path} must map option names to values.")
    # Not transformers' options, or a file from elsewhere could switch remote code on.
    for name in settings.keys() - NAMES:
        raise unknown_choice(f"option in {path}:", name, NAMES)
    return settings
