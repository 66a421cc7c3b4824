"""A folder or a hub model: its config, its class, and its tensors."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from qbackend.checkpoints.adapter import Adapter, find_adapter, named_adapter
from qbackend.checkpoints.assembly import Assembly
from qbackend.checkpoints.config_limits import check_counts, check_settings
from qbackend.checkpoints.contents import Contents
from qbackend.checkpoints.files import HUB_OPTIONS, Files, GGUFChoiceError, LoneAdapterError, is_gguf_path
from qbackend.checkpoints.gguf.source import GGUFSource, split_path
from qbackend.checkpoints.key_mapping import KeyNames
from qbackend.checkpoints.options import BUILD_OPTIONS, LOADING_OPTIONS, check_options, pop_options, without_unset
from qbackend.checkpoints.quantized import take_layers, take_quantization
from qbackend.checkpoints.source import ModuleSource, OpenedModel, Source
from qbackend.checkpoints.task import Task
from qbackend.checkpoints.validation import LoadingInfo
from qbackend.core.stacks import LayerSpec
from qbackend.errors import CheckpointError, OptionError, first_line, unknown_choice
from qbackend.nn.expert_layout import stacked_projections
from qbackend.utils import compat
from qbackend.utils.building import BUILD_LOCK, building, empty_parameters
from qbackend.utils.config_compat import adopt_rope_parameters
from qbackend.utils.pretrained_compat import set_attention

AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModel")


class Checkpoint(Source):
    """A model in a folder or on the hub. Only its config is read until the weights are asked for.

    `options` are those of `from_pretrained`, and any that is not a loading option overrides a field of the config.
    `other_options` names the caller's own options, which are suggested for a misspelt one.
    Without a `task`, the model has the class that it was saved from.
    """

    def __init__(
        self, name: str, options: dict[str, Any], other_options: Collection[str] = (), task: Task | None = None
    ) -> None:
        super().__init__()
        self._task = task
        self._constructor_arguments = task.arguments if task else {}
        self.new_tensors: set[str] = set()  # those of the task's head that the files lack, once the model is opened
        self._other_options = other_options
        options = without_unset(options)
        check_options(options)
        self.name = name
        self.files = Files(name, pop_options(options, HUB_OPTIONS))
        self._variant = options.pop("variant", None)
        self._use_safetensors = options.pop("use_safetensors", None)
        self._wants_adapter = options.pop("adapter", None)
        self.named_adapter = named_adapter(self.files, self._wants_adapter)
        self._build_options = pop_options(options, BUILD_OPTIONS)
        self._code_options = pop_options(options, ["code_revision"])
        # An explicit False, since transformers would otherwise ask on the terminal.
        self._trusted = options.pop("trust_remote_code", False)

        config = options.pop("config", name)
        config_overrides = options
        check_counts(name, self.files.read_config() | config_overrides)
        self.tokenizer_options = {"trust_remote_code": self._trusted, **self._code_options, **self.files.hub_options}
        self.config = self._read_config(config, config_overrides)
        self._quantization = take_quantization(self.config, self.files)
        # Removed, since it would be untrue of the files that this model saves.
        self._weights_file = vars(self.config).pop("transformers_weights", None)
        self.dtype = compat.config_dtype(self.config) or torch.float32
        self._build_skeleton()
        check_settings(name, self.config, self.skeleton)

    def _read_config(self, given: Any, overrides: dict[str, Any]) -> transformers.PretrainedConfig:
        """`given` is a config, which is copied, or the name of a model or a file that has one."""
        # The skeleton needs this option too, in case the config names an attention that is not installed.
        attention = {}
        if "attn_implementation" in self._build_options:
            attention["attn_implementation"] = self._build_options["attn_implementation"]
        try:
            with BUILD_LOCK:  # transformers' lazy imports are not safe in two threads
                if isinstance(given, transformers.PretrainedConfig):
                    config, unused = _copy_config(given, overrides, attention.get("attn_implementation"))
                else:
                    config_class: Any = self._task.model_class.config_class if self._task else None
                    config, unused = (config_class or transformers.AutoConfig).from_pretrained(
                        given, return_unused_kwargs=True, **self._options_to_find(given), **attention, **overrides
                    )
            adopt_rope_parameters(config, overrides)
            if not isinstance(config.get_text_config(decoder=True), transformers.PretrainedConfig):
                raise ValueError(f"a {config.model_type} model has no separate config for its text model.")
        except Exception as error:  # each architecture validates in its own way
            cause = first_line(error)
            if "trust_remote_code" in str(error):
                cause = "it needs its own code. Pass trust_remote_code=True if you trust it."
            raise CheckpointError(f"Cannot read the config of {self.name!r}: {cause}") from error
        unknown = unused.keys() & overrides.keys()
        if unknown:
            raise unknown_choice("option", min(unknown), [*self._other_options, *LOADING_OPTIONS])
        return config

    def _options_to_find(self, name: object) -> dict[str, Any]:
        """This model's commit and subfolder mean nothing in another repository."""
        own = () if name == self.name else ("revision", "subfolder")
        return {option: value for option, value in self.tokenizer_options.items() if option not in own}

    def _build_skeleton(self) -> None:
        try:
            with building():
                self._class = self._task.model_class if self._task else self._model_class()
                with empty_parameters():
                    skeleton = self._class(copy.deepcopy(self.config), **self._constructor_arguments)
                skeleton.tie_weights()
                self.skeleton = skeleton
        except Exception as error:  # each architecture fails in its own way
            raise CheckpointError(
                f"transformers cannot build the model in the config.json of {self.name!r}: {first_line(error)}"
            ) from error

    def _model_class(self) -> type[transformers.PreTrainedModel]:
        """The class that the checkpoint was saved from, or else the first that an Auto class offers for it."""
        architectures = self.config.architectures or []
        remote_class = self._remote_class_reference(architectures) if self._trusted else None
        if remote_class is not None:
            return get_class_from_dynamic_module(
                remote_class, self.name, **self._code_options, **self.files.hub_options
            )
        by_name = [getattr(transformers, name, None) for name in architectures]
        by_task = [compat.class_for_task(auto_class, self.config) for auto_class in AUTO_CLASSES]
        for candidate in by_name + by_task:
            if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
                # optimum-habana replaces a class in its own file, after `transformers` may have cached the old one.
                return getattr(inspect.getmodule(candidate), candidate.__name__, candidate)
        raise ValueError(f"transformers has no class for {architectures or self.config.model_type}")

    def _remote_class_reference(self, architectures: list[str]) -> str | None:
        """The model's class in the checkpoint's own code, as `module.Class`, if the config names one."""
        auto_map = getattr(self.config, "auto_map", None) or {}
        by_name = [reference for reference in auto_map.values() if str(reference).rpartition(".")[2] in architectures]
        by_task = [auto_map[auto_class] for auto_class in AUTO_CLASSES if auto_class in auto_map]
        return next(iter(by_name + by_task), None)

    def _read_tensors(self) -> dict[str, Tensor]:
        if self._weights_file is not None:
            return self.files.named_tensors(str(self._weights_file))
        stems = ["model"]
        if self._quantization:  # AutoGPTQ names its file after the settings
            settings = self._quantization.settings
            default_stem = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
            stem = settings.get("model_file_base_name") or default_stem
            stems.append(Path(str(stem)).name)
        return self.files.tensors(stems, self._variant, self._use_safetensors)

    @cached_property
    def _assembly(self) -> Assembly:
        tensors = self._read_tensors()
        names = KeyNames(self.skeleton, self._build_options.get("key_mapping"))
        quantized_layers = {}
        if self._quantization:
            reader, settings = self._quantization
            quantized_layers = take_layers(reader, settings, tensors, self.files, names.in_memory)
        contents = Contents(self.files, self.skeleton, names, tensors, quantized_layers)
        return Assembly(contents, self.skeleton, self._build)

    @cached_property
    def quantized_specs(self) -> dict[str, LayerSpec]:
        return self._assembly.quantized_specs(self.dtype) if self._quantization else {}

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        assembly = self._assembly
        opened = assembly.open(dtype, layers)
        notes = assembly.notes
        if "experts_implementation" in self._build_options and stacked_projections(self.skeleton, layers):
            notes.append("experts_implementation has no effect on quantized experts, which qbackend runs itself")
        self.notes += [note for note in notes if note not in self.notes]
        return opened

    @cached_property
    def adapter(self) -> Adapter | None:
        return find_adapter(self.files, self.named_adapter or self._wants_adapter)

    def _build(
        self, tensors: dict[str, Tensor], dtype: torch.dtype
    ) -> tuple[transformers.PreTrainedModel, LoadingInfo]:
        """Have transformers build the model around these tensors, and say which did not fit."""
        generation_file = self.files.find("generation_config.json")
        options: dict[str, Any] = self._build_options | self._constructor_arguments | {compat.DTYPE: dtype}
        try:
            config_class = transformers.generation.GenerationConfig  # as optimum-habana may have replaced it
            with building():
                if generation_file is None:
                    generation_config = config_class.from_model_config(self.config)
                else:
                    generation_config = config_class.from_pretrained(generation_file.parent)
                built = self._class.from_pretrained(
                    None,
                    config=copy.deepcopy(self.config),
                    state_dict=tensors,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    use_kernels=False,
                    generation_config=generation_config,
                    **options,
                )
        except Exception as error:  # each architecture fails in its own way
            raise CheckpointError(f"transformers cannot build {self.name!r}: {first_line(error)}") from error
        model, info = cast("tuple[transformers.PreTrainedModel, LoadingInfo]", built)
        if self._task:
            self.new_tensors = self._task.take_new_tensors(model, info)
        model.name_or_path = self.name
        model.config.name_or_path = self.name
        if model.can_generate():
            # transformers 4.55 keeps a copy that optimum-habana cannot use.
            model.generation_config = generation_config
        return model, info


def _copy_config(
    config: transformers.PretrainedConfig, overrides: dict[str, Any], attention: str | None
) -> tuple[transformers.PretrainedConfig, dict[str, Any]]:
    """A copy with the overrides applied, and those of them that name no field."""
    config = copy.deepcopy(config)
    unused = {name: value for name, value in overrides.items() if not hasattr(config, name)}
    config.update({name: value for name, value in overrides.items() if name not in unused})
    if attention is not None:
        set_attention(config, attention)
    return config, unused


def open_source(model: object, options: dict[str, Any], other_options: Collection[str] = ()) -> Source:
    """The source for a hub id, a folder, a GGUF file or a module. See `Checkpoint` for the other arguments."""
    options = without_unset(options)
    if isinstance(model, str | os.PathLike):
        return _open_files(os.path.expanduser(os.fspath(model)), options, other_options)
    if not isinstance(model, Source | nn.Module):
        raise OptionError(f"model must be a hub id, a folder or a torch.nn.Module, not {type(model).__name__}.")
    if options:
        raise OptionError(
            f"Unknown option {min(options)!r}. Options for transformers apply only to a hub id or folder."
        )
    return model if isinstance(model, Source) else ModuleSource(model)


def _open_files(name: str, options: dict[str, Any], other_options: Collection[str]) -> Source:
    check_options(options)
    if "gguf_file" in options:
        return GGUFSource(name, options.pop("gguf_file"), options, other_options)
    if is_gguf_path(name):
        return GGUFSource(*split_path(name), options, other_options)
    try:
        return Checkpoint(name, options, other_options)
    except LoneAdapterError as error:
        return _open_files(*_base_of_adapter(name, options, error), other_options)
    except GGUFChoiceError as choice:
        if len(choice.filenames) > 1 or "/" in choice.filenames[0]:
            raise
        return GGUFSource(name, choice.filenames[0], options, other_options)


def open_checkpoint(name: str, options: dict[str, Any], task: Task) -> Checkpoint:
    """The checkpoint in a folder or on the hub, or the base model of the adapter there."""
    try:
        return Checkpoint(name, options, task=task)
    except LoneAdapterError as error:
        return Checkpoint(*_base_of_adapter(name, options, error), task=task)


def _base_of_adapter(name: str, options: dict[str, Any], error: LoneAdapterError) -> tuple[str, dict[str, Any]]:
    """The name and the options that open a lone adapter's base model with that adapter. Or else raises `error`."""
    options = without_unset(options)
    adapter = Files(name, pop_options(options, HUB_OPTIONS))
    base = adapter.base_model()
    if base is None or options.get("adapter", True) is not True:
        raise error
    return base.name, options | base.hub_options | {"adapter": adapter}


def load_tokenizer(model: str | os.PathLike[str], **options: Any) -> transformers.PreTrainedTokenizerBase:
    """The tokenizer of a hub id, a folder or a GGUF file. `options` find the model, as they do in `load`.

    For a GGUF file it gives the original model's token ids, which `AutoTokenizer` does not always do.
    """
    return open_source(model, options).tokenizer
