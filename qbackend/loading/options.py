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

from qbackend.calibration.data import CalibrationData
from qbackend.core.devices import DeviceRequest
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.errors import OptionError, first_line, unknown_choice
from qbackend.loading.aliases import ALIASES, named_devices, with_aliases

Check = bool | Literal["full"]
MemoryLimits = Mapping[Any, int | str]  # by a device, its name, its type or its index
Preset = str | os.PathLike[str]
Quant = str | Quantizer | Mapping[str, object]  # the mapping has a "name", and that quantizer's settings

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
    """Every option of a load, with its default. `load` describes each."""

    quant: Quantizer | None = None
    device: DeviceRequest = "auto"
    fallback: Literal["cpu"] | None = None
    dtype: str | torch.dtype = "auto"
    check: Check = True
    calibration: CalibrationData | Literal[False] | None = None
    skip: Sequence[str] = ()
    quantize_head: bool = False
    max_memory: MemoryLimits | None = None
    context: int | None = None
    kv_cache: Literal["auto", "fp8"] = "auto"
    batch_invariant: bool = False
    speculate: bool = True
    parallel: Literal["tensor"] | None = None
    for_transformers: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        are_patterns = isinstance(self.skip, list | tuple) and all(isinstance(pattern, str) for pattern in self.skip)
        is_count = type(self.context) is int and 0 < self.context <= LONGEST_CONTEXT
        self._require("fallback", self.fallback in (None, "cpu"), "None or 'cpu'")
        self._require("check", isinstance(self.check, bool) or self.check == "full", "True, False or 'full'")
        self._require("skip", are_patterns, "a list of patterns")
        self._require("quantize_head", isinstance(self.quantize_head, bool), "True or False")
        self._require(
            "max_memory", isinstance(self.max_memory, Mapping | None), "a mapping such as {'cuda:0': '20GiB'}"
        )
        self._require("context", self.context is None or is_count, "a number of tokens from 1 to 2**40")
        self._require("kv_cache", self.kv_cache in ("auto", "fp8"), "'auto' or 'fp8'")
        self._require("batch_invariant", isinstance(self.batch_invariant, bool), "True or False")
        self._require("speculate", isinstance(self.speculate, bool), "True or False")
        self._require("parallel", self.parallel in (None, "tensor"), "None or 'tensor'")

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise OptionError(f"{name} must be {expected}, not {reprlib.repr(getattr(self, name))}.")


NAMES = tuple(option.name for option in fields(Options) if option.name != "for_transformers")


def gather_options(arguments: Mapping[str, Any]) -> Options:
    """The options of one call of `load` or `plan`, from all of its arguments by name."""
    kwargs = arguments["kwargs"]
    given = with_aliases({name: arguments[name] for name in NAMES}, kwargs)
    values = with_preset(arguments["preset"], given)
    if "device" in values:
        values["device"] = named_devices(values["device"])
    if isinstance(values.get("skip"), str):
        values["skip"] = [values["skip"]]
    if values.get("quant") is not None:
        values["quant"] = _quantizer(values["quant"])
    return Options(**values, for_transformers={name: kwargs[name] for name in kwargs if name not in ALIASES})


def check_named_options(options: Mapping[str, Any]) -> None:
    """Raise unless these are options of `load`, other than those for transformers, with values that it takes."""
    known = (*NAMES, "preset")
    if unknown := options.keys() - known:
        raise unknown_choice("option", min(unknown), known)
    gather_options({**dict.fromkeys(known), **options, "kwargs": {}})


def with_preset(preset: Preset | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The preset's options, overridden by those of `given` that are not None."""
    return _read_preset(preset) | {name: value for name, value in given.items() if value is not None}


def _quantizer(quant: Quant) -> Quantizer:
    if not isinstance(quant, Mapping):
        return registry().quantizer(quant)
    settings: dict[str, Any] = dict(quant)
    quantizer = registry().quantizer(settings.pop("name", None))
    if not settings:
        return quantizer
    if not is_dataclass(quantizer):
        raise OptionError(f"Quantizer {quantizer.name!r} does not take {settings}: it has no settings.")
    for setting in fields(quantizer):
        if setting.name in settings:
            _check_type(quantizer, setting.name, setting.type, settings[setting.name])
    try:
        return replace(quantizer, **settings)
    except TypeError as error:
        raise OptionError(f"Quantizer {quantizer.name!r} does not take {settings}: {first_line(error)}") from error


def _check_type(quantizer: Quantizer, name: str, annotation: object, value: object) -> None:
    """Refuse a setting of the wrong type. A quoted "false" is true to Python, and a plugin may not look."""
    type_name = getattr(annotation, "__name__", str(annotation))
    if type_name not in SETTING_TYPES:
        return
    allowed_types, expected = SETTING_TYPES[type_name]
    if type(value) not in allowed_types:
        raise OptionError(f"{name} of quantizer {quantizer.name!r} must be {expected}, not {value!r}.")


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
    return _read_preset_file(path)


def _read_preset_file(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:  # a ValueError is an impossible date
        raise OptionError(f"Cannot read the preset {path}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise OptionError(f"The preset {path} must map option names to values.")
    # transformers' options are not allowed, or a file from elsewhere could switch remote code on.
    unknown = [name for name in settings if name not in NAMES]
    if unknown:
        raise unknown_choice(f"option in {path}:", unknown[0], NAMES)
    return settings
