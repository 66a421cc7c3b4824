"""A folder or a hub model: its config, its class, and its tensors."""

import copy
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from qbackend import compat
from qbackend.assembly import Assembly
from qbackend.errors import CheckpointError, OptionError, first_line, unknown_choice
from qbackend.experts import split_experts
from qbackend.files import HUB_OPTIONS, Files
from qbackend.options import NAMES as OPTION_NAMES
from qbackend.quantized_files import take_description, take_layers
from qbackend.sources import Opened, Source
from qbackend.weights import WeightSpec

BUILD_OPTIONS = ("attn_implementation", "experts_implementation", "key_mapping")
OUR_DECISIONS = {
    "device_map": "device",
    "torch_dtype": "dtype",
    "quantization_config": "quant",
    "load_in_4bit": "quant",
}
COUNTS, MOST_MODULES = ("num_hidden_layers", "num_experts", "num_local_experts", "n_routed_experts"), 2048
AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModel")


def _take(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


class Checkpoint(Source):
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__()
        options = dict(options)
        for option in options.keys() & OUR_DECISIONS.keys():
            raise OptionError(f"qbackend does not take {option}=. Use {OUR_DECISIONS[option]}= instead.")
        self.name, self.files = name, Files(name, _take(options, HUB_OPTIONS))
        self._variant, self._build_options = options.pop("variant", None), _take(options, BUILD_OPTIONS)
        # An explicit False, since transformers would otherwise ask on the terminal.
        self._trusted = bool(options.pop("trust_remote_code", False))
        self.tokenizer_options = {"trust_remote_code": self._trusted, **self.files.hub_options}
        self.config = self._read_config(options)
        self._stored_as = take_description(self.config, self.files)
        self.dtype = compat.config_dtype(self.config) or torch.float32
        try:
            self._class = self._model_class()
            with init_empty_weights(), compat.quiet(), torch.random.fork_rng(devices=[]):
                self.skeleton = self._class(copy.deepcopy(self.config))
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(f"The config.json of {name!r} describes no model: {first_line(error)}") from error
        self.skeleton.tie_weights()
        split_experts(self.skeleton)

    def _read_config(self, overrides: dict[str, Any]) -> Any:
        if Path(self.name).is_file():
            raise CheckpointError(f"{self.name!r} is a file. Pass the folder that holds config.json and the weights.")
        if self.files.read_json("config.json") is None:
            raise CheckpointError(f"{self.name!r} has no config.json, so it is not a transformers model.")
        try:
            config, unused = transformers.AutoConfig.from_pretrained(
                self.name, return_unused_kwargs=True, **self.tokenizer_options, **overrides
            )
        except Exception as error:  # each architecture validates in its own way
            needs_trust = "trust_remote_code" in str(error)
            cause = "it needs its own code. Pass trust_remote_code=True if you trust it." if needs_trust else None
            raise CheckpointError(f"Cannot read the config of {self.name!r}: {cause or first_line(error)}") from error
        for name in COUNTS:  # a module is built for each, before any tensor can contradict the number
            if isinstance(count := getattr(config.get_text_config(), name, 0), int) and count > MOST_MODULES:
                raise CheckpointError(f"The config of {self.name!r} has {name}={count}. The limit is {MOST_MODULES}.")
        for option in sorted(unused.keys() & overrides.keys()):
            raise unknown_choice(
                "option", option, [*OPTION_NAMES, "preset", *HUB_OPTIONS, *BUILD_OPTIONS, "trust_remote_code"]
            )
        return config

    def _model_class(self) -> Any:
        saved_as = self.config.architectures or []
        if self._trusted and (remote := getattr(self.config, "auto_map", None)):
            references = [remote[auto] for auto in AUTO_CLASSES if auto in remote]
            named = [reference for reference in remote.values() if str(reference).rpartition(".")[2] in saved_as]
            for reference in named + references:
                return get_class_from_dynamic_module(reference, self.name, **self.files.hub_options)
        named_classes = [getattr(transformers, name, None) for name in saved_as]
        by_task = [getattr(transformers, auto)._model_mapping.get(type(self.config), None) for auto in AUTO_CLASSES]
        for found in named_classes + by_task:
            if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
                return found
        raise ValueError(f"transformers has no class for {saved_as or self.config.model_type}")

    @cached_property
    def _assembly(self) -> Assembly:
        stems = ["model"]
        if self._stored_as:  # AutoGPTQ names its file after the settings
            settings = self._stored_as[1]
            stems += [
                str(
                    settings.get("model_file_base_name")
                    or f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
                )
            ]
        tensors = self.files.tensors([Path(stem).name for stem in stems], self._variant)
        stored = take_layers(*self._stored_as, tensors, self.files) if self._stored_as else {}
        return Assembly(self.files, self.skeleton, self._build, tensors, stored)

    @cached_property
    def stored_specs(self) -> dict[str, WeightSpec]:
        return self._assembly.stored_specs(self.dtype) if self._stored_as else {}

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> Opened:
        opened = self._assembly.open(dtype, layers)
        self.notes += self._assembly.notes
        return opened

    def _build(self, tensors: dict[str, Tensor], dtype: torch.dtype) -> tuple[nn.Module, dict[str, Any]]:
        saved = self.files.find("generation_config.json")
        settings = transformers.GenerationConfig
        try:
            with compat.quiet(), torch.random.fork_rng(devices=[]):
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
        except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(f"transformers cannot build {self.name!r}: {first_line(error)}") from error
        model.name_or_path = model.config.name_or_path = self.name
        if model.can_generate():
            model.generation_config = generation  # transformers 4.55 keeps a copy that optimum-habana cannot use
        return model, info
