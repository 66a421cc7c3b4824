"""The arguments of `load` and `plan`, merged with a preset and validated in one place."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import torch
import yaml

from qbackend.core.devices import DeviceRequest
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.errors import OptionError, first_line, unknown_choice

MemoryLimits = Mapping[str | int | torch.device, int | str]
Preset = str | os.PathLike[str]
LONGEST_CONTEXT = 2**40
# What a quantizer's setting may be, by its annotation, which a module may have left as a string.
SETTING_TYPES = {
    "bool": ((bool,), "True or False"),
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "str": ((str,), "a string"),
}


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
        is_count = type(self.context) is int and 0 < self.context <= LONGEST_CONTEXT
        rules = {
            "fallback": (self.fallback in (None, "cpu"), "None or 'cpu'"),
            "check": (isinstance(self.check, bool) or self.check == "full", "True, False or 'full'"),
            "skip": (
                isinstance(self.skip, list | tuple) and all(isinstance(x, str) for x in self.skip),
                "a list of patterns",
            ),
            "quantize_head": (isinstance(self.quantize_head, bool), "True or False"),
            "max_memory": (isinstance(self.max_memory, Mapping | None), "a mapping such as {'cuda:0': '20GiB'}"),
            "context": (self.context is None or is_count, "a number of tokens from 1 to 2**40"),
            "batch_invariant": (isinstance(self.batch_invariant, bool), "True or False"),
            "parallel": (self.parallel in (None, "tensor"), "None or 'tensor'"),
        }
        for name, (is_valid, wanted) in rules.items():
            if not is_valid:
                raise OptionError(f"{name} must be {wanted}, not {reprlib.repr(getattr(self, name))}.")


NAMES = tuple(option.name for option in fields(Options))[:-1]


def with_preset(preset: Preset | None, given: dict[str, Any]) -> dict[str, Any]:
    """An argument that is given wins over the preset. None leaves one of qbackend's own unset."""
    chosen = {name: value for name, value in given.items() if value is not None or name not in NAMES}
    return _read_preset(preset) | chosen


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
    _check_types(named, settings)
    try:
        return replace(named, **settings) if settings else named
    except TypeError as error:
        raise OptionError(f"Quantizer {named.name!r} does not take {settings}: {first_line(error)}") from error


def _check_types(quantizer: Any, settings: dict[str, Any]) -> None:
    """A quoted "false" is true to Python, and a plugin's quantizer may not look."""
    for setting in fields(quantizer) if is_dataclass(quantizer) else ():
        annotation = getattr(setting.type, "__name__", str(setting.type))
        if setting.name in settings and annotation in SETTING_TYPES:
            kinds, wanted = SETTING_TYPES[annotation]
            value = settings[setting.name]
            if type(value) not in kinds:
                raise OptionError(f"{setting.name} of quantizer {quantizer.name!r} must be {wanted}, not {value!r}.")


def _read_preset(preset: Preset | None) -> dict[str, Any]:
    if preset is None:
        return {}
    if not isinstance(preset, str | os.PathLike):
        raise OptionError(f"preset must be a name or a YAML file's path, not {type(preset).__name__}.")
    built_in = yaml.safe_load((files("qbackend.configs") / "presets.yaml").read_bytes())
    if preset in built_in:
        return built_in[preset]
    path = Path(os.path.expanduser(preset))
    if not os.path.isfile(path):
        raise unknown_choice("preset or file", os.fspath(preset), built_in)
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:  # a ValueError is an impossible date
        raise OptionError(f"Cannot read the preset {path}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise OptionError(f"The preset {path} must map option names to values.")
    # Not transformers' options, or a file from elsewhere could switch remote code on.
    for name in settings.keys() - NAMES:
        raise unknown_choice(f"option in {path}:", name, NAMES)
    return settings
