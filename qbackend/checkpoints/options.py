"""The options of `from_pretrained` that a load passes to its source."""

import os
from collections.abc import Collection
from types import UnionType
from typing import Any

from transformers import PretrainedConfig

from qbackend.checkpoints.files import HUB_OPTIONS, Files
from qbackend.errors import OptionError

BUILD_OPTIONS = ("attn_implementation", "experts_implementation", "key_mapping")
# Options of `from_pretrained`, each with the option of qbackend that takes its place.
REPLACED_OPTIONS = {
    "quantization_config": "quant",
    "load_in_4bit": "quant",
    "load_in_8bit": "quant",
    "use_auth_token": "token",
}
# Each option's type, and that type in the words of an error message.
OPTION_TYPES: dict[str, tuple[type | UnionType, str]] = {
    "adapter": (bool | str | os.PathLike | Files, "a folder, a hub id, True or False"),
    "cache_dir": (str | os.PathLike, "a folder"),
    "code_revision": (str, "a branch, tag or commit"),
    "config": (PretrainedConfig | str | os.PathLike, "a transformers config, or where to find one"),
    "force_download": (bool, "True or False"),
    "gguf_file": (str, "a file's name"),
    "key_mapping": (dict, "a dict from patterns to their replacements"),
    "local_files_only": (bool, "True or False"),
    "revision": (str, "a branch, tag or commit"),
    "subfolder": (str, "a folder's name"),
    "token": (str | bool, "a token, True or False"),
    "trust_remote_code": (bool, "True or False"),
    "use_safetensors": (bool, "True or False"),
    "variant": (str, "a name such as 'fp16'"),
}
LOADING_OPTIONS = {*HUB_OPTIONS, *BUILD_OPTIONS, *OPTION_TYPES}


def without_unset(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the loading options that are None. An override of a config field stays, since there None is a value."""
    optional = {*LOADING_OPTIONS, *REPLACED_OPTIONS}
    return {name: value for name, value in options.items() if value is not None or name not in optional}


def check_options(options: dict[str, Any]) -> None:
    """Raise for an option that qbackend does not take, or that has the wrong type."""
    for name, value in options.items():
        if name in REPLACED_OPTIONS:
            raise OptionError(f"qbackend does not take {name}=. Use {REPLACED_OPTIONS[name]}= instead.")
        if name in OPTION_TYPES:
            expected_type, description = OPTION_TYPES[name]
            if not isinstance(value, expected_type):
                raise OptionError(f"{name} must be {description}, not {type(value).__name__}.")


def pop_options(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Remove and return those of the named options that were given."""
    return {name: options.pop(name) for name in names if name in options}
