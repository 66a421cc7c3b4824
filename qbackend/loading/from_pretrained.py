"""Turns a call of transformers' `from_pretrained` into a call of `load`."""

import copy
import functools
import inspect
import logging
import os
import warnings
from contextlib import suppress
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from qbackend.checkpoints.files import HUB_OPTIONS, Files
from qbackend.checkpoints.options import pop_options
from qbackend.checkpoints.pretrained import Checkpoint, open_checkpoint
from qbackend.checkpoints.task import Task
from qbackend.errors import CheckpointError, OptionError
from qbackend.loading import bitsandbytes_config
from qbackend.loading.aliases import ALIASES, with_aliases
from qbackend.loading.bitsandbytes_config import asks_for_bitsandbytes, bitsandbytes_options
from qbackend.loading.load import load
from qbackend.loading.options import with_preset
from qbackend.loading.quantization_config import QBackendConfig
from qbackend.loading.report import report
from qbackend.nn.state import STOCK_CLASS_ATTRIBUTE
from qbackend.utils import compat, pretrained_compat
from qbackend.utils.tables import printable

Arguments = dict[str, Any]

# If a call and a quantized checkpoint differ in one of these, the checkpoint holds, as it does in transformers.
STORED_SETTINGS = ("bits", "group_size", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


def is_for_qbackend(name: object, arguments: Arguments, is_patched: bool) -> bool:
    """Whether a call has a `QBackendConfig`, or is a quantized one in a process that has opted in."""
    if isinstance(arguments.get("quantization_config"), QBackendConfig):
        return True
    if not is_patched:
        return False
    requested = _requested_settings(arguments)
    if asks_for_bitsandbytes(requested):
        return True
    wants_dense = requested.get("dequantize") or requested.get("run_compressed") is False
    if name is None or wants_dense or arguments.get("gguf_file"):
        return False
    return bool(_stored_settings(name, arguments))


def load_pretrained(
    model_class: type[PreTrainedModel], name: Any, positional: tuple[Any, ...], given: Arguments, for_process: Arguments
) -> PreTrainedModel:
    """Do what `model_class.from_pretrained(name, *positional, **given)` asks. `for_process` are the patch's options."""
    arguments = _supported_arguments(name, positional, given)
    config = arguments.pop("quantization_config", None)
    pop_options(arguments, bitsandbytes_config.DEFAULTS)
    generation_config = arguments.pop("generation_config", None)
    options = with_aliases(pop_options(arguments, ["max_memory"]), pop_options(arguments, ALIASES))
    options |= pop_options(arguments, ["dtype"])  # which wins over torch_dtype in transformers too
    source = _open(getattr(model_class, STOCK_CLASS_ATTRIBUTE, model_class), os.fspath(name), arguments, options)

    if isinstance(config, QBackendConfig):
        options = _joined(options, config.options)
    elif stored := _stored_settings(name, given):
        _compare_with_stored(_requested_settings(given), stored, source.name)
        options |= with_preset(for_process.get("preset"), for_process) | {"quant": None, "preset": None}
    else:
        chosen = with_preset(for_process.get("preset"), for_process)
        options |= bitsandbytes_options(_requested_settings(given), options.get("dtype"), chosen, source.skeleton)
        options |= chosen
    # As with bitsandbytes. "auto" could take another GPU than the one that the caller's inputs go to.
    if "device" not in with_preset(options.get("preset"), options) and torch.cuda.is_available():
        options["device"] = torch.cuda.current_device()

    model = load(source, **options)
    if generation_config is not None:
        model.generation_config = copy.deepcopy(generation_config)
    _hand_over_new_head(model, source)
    if not isinstance(config, QBackendConfig):
        facts = report(model).to_dict()
        _say_once(f"qbackend runs {source.name}: {facts['quant']}, {facts['dtype']} on {', '.join(facts['devices'])}")
    return model


def _supported_arguments(name: object, positional: tuple[Any, ...], given: Arguments) -> Arguments:
    """The arguments that bear on the model. Raises for one that cannot be honoured."""
    if name is None or positional:
        raise OptionError("qbackend needs from_pretrained to be given a hub id or a folder, and the rest by name.")
    arguments = {key: value for key, value in given.items() if key not in pretrained_compat.INERT_ARGUMENTS}
    if arguments.pop("adapter_name", "default") != "default":
        raise OptionError("qbackend does not take adapter_name=. Call model.load_adapter(...) with it after loading.")
    if arguments.pop("gguf_file", None):
        raise OptionError("transformers would read this GGUF file's config in its own way. Open it with qbackend.load.")
    for key, value in pop_options(arguments, pretrained_compat.UNSUPPORTED_ARGUMENTS).items():
        if value is not None and value is not False:
            raise OptionError(f"qbackend cannot honour {key}= in from_pretrained.")
    if arguments.get("quantization_config") is not None and asks_for_bitsandbytes(arguments):
        raise OptionError("Pass either quantization_config, or load_in_4bit or load_in_8bit, and not both.")
    if token := arguments.pop("use_auth_token", None):
        arguments["token"] = token
    for key in ("dtype", "torch_dtype"):
        if arguments.get(key, "auto") in (None, "auto"):
            arguments.pop(key, None)
    return arguments


def _open(model_class: type[PreTrainedModel], name: str, arguments: Arguments, options: Arguments) -> Checkpoint:
    constructor = inspect.signature(model_class.__init__).parameters.keys() - {"config"}
    task = Task(model_class, pop_options(arguments, constructor), arguments.pop("ignore_mismatched_sizes", False))
    hub_options = _hub_options(arguments)
    adapter, adapter_options = pretrained_compat.adapter_found_by_auto_class(arguments.pop("adapter_kwargs", None))
    if adapter == name:
        arguments["adapter"] = True
    elif adapter is not None:
        arguments["adapter"] = Files(adapter, hub_options | _hub_options(adapter_options))
    source = open_checkpoint(name, arguments, task=task)
    if "dtype" in options:  # the Auto classes also write it into the config, over the one that the weights have
        saved = PretrainedConfig(**pop_options(source.files.read_config(), ["dtype", "torch_dtype"]))
        source.dtype = compat.config_dtype(saved) or torch.float32
    return source


def _hub_options(arguments: Arguments) -> Arguments:
    return {name: arguments[name] for name in HUB_OPTIONS if arguments.get(name) is not None}


def _joined(from_call: Arguments, from_config: Arguments) -> Arguments:
    """The options of the call and of its `QBackendConfig`, which must not contradict each other."""
    for name in from_call.keys() & from_config.keys():
        values = {str(options[name]).removeprefix("torch.") for options in (from_call, from_config)}
        if len(values - {"None", "auto"}) > 1:
            raise OptionError(f"from_pretrained and its QBackendConfig ask for different {name}s: {sorted(values)}.")
    return from_call | from_config


def _as_dict(settings: Any) -> Arguments:
    return dict(settings.to_dict() if hasattr(settings, "to_dict") else settings or {})


def _requested_settings(arguments: Arguments) -> Arguments:
    """A call's `quantization_config`, or else its own arguments for bitsandbytes."""
    own = {name: arguments[name] for name in bitsandbytes_config.DEFAULTS if name in arguments}
    return _as_dict(arguments.get("quantization_config")) or own


def _stored_settings(name: Any, arguments: Arguments) -> Arguments:
    """The `quantization_config` of the checkpoint that a call opens, which is empty for a dense one."""
    config = arguments.get("config")
    settings = config.to_dict() if isinstance(config, PretrainedConfig) else {}
    if not settings:
        with suppress(CheckpointError):  # the load that follows reports it
            settings = Files(os.fspath(name), _hub_options(arguments)).config_of_model_or_base()
    sections = (settings, settings.get("text_config") or {})
    return next((section["quantization_config"] for section in sections if section.get("quantization_config")), {})


def _compare_with_stored(requested: Arguments, stored: Arguments, name: str) -> None:
    methods = [_method(settings) for settings in (requested, stored)]
    if all(methods) and methods[0] != methods[1]:
        raise OptionError(f"{name} is already quantized, with {methods[1]} and not {methods[0]}.")
    for key in STORED_SETTINGS:
        if key in requested and key in stored and requested[key] != stored[key]:
            warnings.warn(f"{name} is already quantized, and keeps its {key}={stored[key]!r}.", stacklevel=4)


def _method(settings: Arguments) -> str | None:
    method = "bitsandbytes" if asks_for_bitsandbytes(settings) else settings.get("quant_method")
    return getattr(method, "value", method)


def _hand_over_new_head(model: PreTrainedModel, source: Checkpoint) -> None:
    """Say which tensors are random, and let the dense ones train. An adapter may have brought its own."""
    parameters = dict(model.named_parameters())
    new = [name for name in sorted(source.new_tensors) if name in parameters or "peft_config" not in vars(model)]
    for name in parameters.keys() & new:
        parameters[name].requires_grad = True
    if new:
        warnings.warn(f"{source.name} has no {', '.join(new)}, so they are random until trained.", stacklevel=4)


@functools.cache
def _say_once(message: str) -> None:
    # Not a warning, since scripts often silence those, or turn them into errors.
    logging.getLogger("qbackend").warning("%s", printable(message))
