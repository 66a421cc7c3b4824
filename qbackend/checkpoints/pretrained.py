"""A folder or a hub model: its config, its class, and its tensors."""

import copy
import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from qbackend.checkpoints.adapter import Adapter, find_adapter
from qbackend.checkpoints.assembly import Assembly
from qbackend.checkpoints.config_limits import check_counts, check_settings
from qbackend.checkpoints.files import HUB_OPTIONS, NO_GGUF, Files
from qbackend.checkpoints.key_mapping import KeyNames
from qbackend.checkpoints.quantized import take_description, take_layers
from qbackend.checkpoints.source import ModuleSource, OpenedModel, Source
from qbackend.core.weights import WeightSpec
from qbackend.errors import CheckpointError, OptionError, first_line, unknown_choice
from qbackend.nn.experts import Experts, split_experts
from qbackend.utils import compat
from qbackend.utils.building import BUILD_LOCK, building, empty_parameters

BUILD_OPTIONS = ("attn_implementation", "experts_implementation", "key_mapping")
OUR_DECISIONS = {
    "device_map": "device",
    "torch_dtype": "dtype",
    "quantization_config": "quant",
    "load_in_4bit": "quant",
    "load_in_8bit": "quant",
    "use_auth_token": "token",
}
OPTION_TYPES: dict[str, tuple[Any, str]] = {
    "adapter": (bool, "True or False"),
    "cache_dir": (str | os.PathLike, "a folder"),
    "code_revision": (str, "a branch, tag or commit"),
    "force_download": (bool, "True or False"),
    "key_mapping": (dict, "a dict from patterns to their replacements"),
    "local_files_only": (bool, "True or False"),
    "revision": (str, "a branch, tag or commit"),
    "subfolder": (str, "a folder's name"),
    "token": (str | bool, "a token, True or False"),
    "trust_remote_code": (bool, "True or False"),
    "variant": (str, "a name such as 'fp16'"),
}
LOADING_OPTIONS = {*HUB_OPTIONS, *BUILD_OPTIONS, *OPTION_TYPES}
AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModel")


def without_unset(options: dict[str, Any]) -> dict[str, Any]:
    """None leaves an option of loading unset. For a field of the config, it is a value."""
    optional = {*LOADING_OPTIONS, *OUR_DECISIONS, "gguf_file"}
    return {name: value for name, value in options.items() if value is not None or name not in optional}


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name == "gguf_file":
            raise OptionError(NO_GGUF)
        if name in OUR_DECISIONS:
            raise OptionError(f"qbackend does not take {name}=. Use {OUR_DECISIONS[name]}= instead.")
        if name in OPTION_TYPES and not isinstance(value, OPTION_TYPES[name][0]):
            raise OptionError(f"{name} must be {OPTION_TYPES[name][1]}, not {type(value).__name__}.")


def _take(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


class Checkpoint(Source):
    def __init__(self, name: str, options: dict[str, Any], other_options: Collection[str] = ()) -> None:
        """`other_options` are those that the caller takes, which a misspelt one may have meant."""
        super().__init__()
        self._other_options = other_options
        options = without_unset(options)
        _check_options(options)
        self.name = name
        self.files = Files(name, _take(options, HUB_OPTIONS))
        self._variant = options.pop("variant", None)
        self._wants_adapter = options.pop("adapter", None)
        self._adapter: Adapter | None = None
        self._build_options = _take(options, BUILD_OPTIONS)
        self._code_options = _take(options, ["code_revision"])
        # An explicit False, since transformers would otherwise ask on the terminal.
        self._trusted = options.pop("trust_remote_code", False)

        check_counts(name, self.files.read_config() | options)
        self.tokenizer_options = {"trust_remote_code": self._trusted, **self._code_options, **self.files.hub_options}
        self.config = self._read_config(options)
        self._stored_as = take_description(self.config, self.files)
        # Removed, since it would be untrue of the files that this model saves.
        self._weights_file = vars(self.config).pop("transformers_weights", None)
        self.dtype = compat.config_dtype(self.config) or torch.float32
        self._build_skeleton()
        check_settings(name, self.config, self.skeleton)
        has_split_experts = any(isinstance(module, Experts) for module in self.skeleton.modules())
        if has_split_experts and "experts_implementation" in self._build_options:
            self.notes.append("experts_implementation has no effect, since qbackend runs these experts itself")

    def _read_config(self, overrides: dict[str, Any]) -> Any:
        # The skeleton needs it too, in case the config names one that is not installed.
        attention = {name: x for name, x in self._build_options.items() if name == "attn_implementation"}
        try:
            with BUILD_LOCK:  # transformers' lazy imports are not safe in two threads
                config, unused = transformers.AutoConfig.from_pretrained(
                    self.name, return_unused_kwargs=True, **self.tokenizer_options, **attention, **overrides
                )
            if not isinstance(config.get_text_config(decoder=True), transformers.PretrainedConfig):
                raise ValueError(f"a {config.model_type} model has no separate config for its text model.")
        except Exception as error:  # each architecture validates in its own way
            needs_trust = "trust_remote_code" in str(error)
            cause = "it needs its own code. Pass trust_remote_code=True if you trust it." if needs_trust else None
            raise CheckpointError(f"Cannot read the config of {self.name!r}: {cause or first_line(error)}") from error
        for option in sorted(unused.keys() & overrides.keys()):
            raise unknown_choice("option", option, [*self._other_options, *LOADING_OPTIONS])
        return config

    def _build_skeleton(self) -> None:
        try:
            with building():
                self._class = self._model_class()
                with empty_parameters():
                    self.skeleton = self._class(copy.deepcopy(self.config))
                self.skeleton.tie_weights()
                split_experts(self.skeleton)
        except Exception as error:  # each architecture fails in its own way
            raise CheckpointError(
                f"transformers cannot build the model in the config.json of {self.name!r}: {first_line(error)}"
            ) from error

    def _model_class(self) -> Any:
        saved_as = self.config.architectures or []
        if self._trusted and (remote := getattr(self.config, "auto_map", None)):
            references = [remote[auto] for auto in AUTO_CLASSES if auto in remote]
            named = [reference for reference in remote.values() if str(reference).rpartition(".")[2] in saved_as]
            for reference in named + references:
                return get_class_from_dynamic_module(
                    reference, self.name, **self._code_options, **self.files.hub_options
                )
        named_classes = [getattr(transformers, name, None) for name in saved_as]
        by_task = [compat.class_for_task(auto, self.config) for auto in AUTO_CLASSES]
        for found in named_classes + by_task:
            if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
                return found
        raise ValueError(f"transformers has no class for {saved_as or self.config.model_type}")

    def _tensors(self) -> dict[str, Tensor]:
        if self._weights_file is not None:
            return self.files.named_tensors(str(self._weights_file))
        stems = ["model"]
        if self._stored_as:  # AutoGPTQ names its file after the settings
            settings = self._stored_as[1]
            usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
            stems.append(Path(str(settings.get("model_file_base_name") or usual)).name)
        return self.files.tensors(stems, self._variant)

    @cached_property
    def _assembly(self) -> Assembly:
        tensors = self._tensors()
        names = KeyNames(self.skeleton, self._build_options.get("key_mapping"))
        stored = take_layers(*self._stored_as, tensors, self.files, names.in_memory) if self._stored_as else {}
        return Assembly(self.files, self.skeleton, names, self._build, tensors, stored)

    @cached_property
    def stored_specs(self) -> dict[str, WeightSpec]:
        return self._assembly.stored_specs(self.dtype) if self._stored_as else {}

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        assembly = self._assembly  # first, so that an adapter with no base model is told apart
        self._adapter = find_adapter(self.files, self._wants_adapter)
        opened = assembly.open(dtype, layers)
        self.notes += [note for note in assembly.notes if note not in self.notes]
        return opened

    def attach_adapter(self, model: nn.Module) -> None:
        if self._adapter is not None:
            self._adapter.attach(model)

    def _build(self, tensors: dict[str, Tensor], dtype: torch.dtype) -> tuple[nn.Module, dict[str, Any]]:
        saved = self.files.find("generation_config.json")
        settings = transformers.GenerationConfig
        try:
            with building():
                generation = (
                    settings.from_pretrained(saved.parent) if saved else settings.from_model_config(self.config)
                )
                model, info = self._class.from_pretrained(
                    None,
                    config=copy.deepcopy(self.config),
                    state_dict=tensors,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    use_kernels=False,
                    generation_config=generation,
                    **{compat.DTYPE: dtype},
                    **self._build_options,
                )
        except Exception as error:  # each architecture fails in its own way
            raise CheckpointError(f"transformers cannot build {self.name!r}: {first_line(error)}") from error
        model.name_or_path = model.config.name_or_path = self.name
        if model.can_generate():
            model.generation_config = generation  # transformers 4.55 keeps a copy that optimum-habana cannot use
        return model, info


def open_source(model: object, options: dict[str, Any], other_options: Collection[str] = ()) -> Source:

    options = without_unset(options)
    if isinstance(model, str | os.PathLike):
        return Checkpoint(os.path.expanduser(os.fspath(model)), options, other_options)
    if not isinstance(model, Source | nn.Module):
        raise OptionError(f"model must be a hub id, a folder or a torch.nn.Module, not {type(model).__name__}.")
    if options:
        raise OptionError(
            f"Unknown option {min(options)!r}. Options for transformers apply only to a hub id or folder."
        )
    return model if isinstance(model, Source) else ModuleSource(model)
