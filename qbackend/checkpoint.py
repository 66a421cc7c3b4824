"""Opens a folder or a hub model, with every tensor accounted for.

transformers builds the model and knows how each architecture's keys are renamed. It is handed untouched
stand-ins for the weights to be quantized, and where a stand-in lands says which layer a tensor belongs to.
"""

import copy
import warnings
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pytorch_utils import Conv1D

from qbackend import compat
from qbackend.errors import CheckpointError, OptionError, first_line, unknown_choice
from qbackend.files import HUB_OPTIONS, Files
from qbackend.sources import Opened, Source
from qbackend.structure import dense_weight, linear_layers

LOAD_OPTIONS = (
    "batch_invariant", "calibration", "check", "context", "device", "dtype", "fallback", "max_memory", "quant", "skip",
)  # fmt: skip
BUILD_OPTIONS = ("attn_implementation", "experts_implementation", "key_mapping")
OUR_DECISIONS = {"device_map": "device", "torch_dtype": "dtype", "quantization_config": "quant", "load_in_4bit": "quant"}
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
        self.dtype = compat.config_dtype(self.config) or torch.float32
        try:
            self._class = self._model_class()
            with init_empty_weights(), compat.quiet(), torch.random.fork_rng(devices=[]):
                self.skeleton = self._class(copy.deepcopy(self.config))
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(f"The config.json of {name!r} describes no model: {first_line(error)}") from error
        self.skeleton.tie_weights()  # type: ignore[operator]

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
        for option in sorted(unused.keys() & overrides.keys()):
            raise unknown_choice("option", option, [*LOAD_OPTIONS, *HUB_OPTIONS, *BUILD_OPTIONS, "trust_remote_code"])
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

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> Opened:
        tensors = self.files.tensors(["model"], self._variant)
        wanted = {(name.rpartition(".")[2], self.skeleton.get_submodule(name).weight.shape) for name in layers}  # type: ignore[union-attr]
        held_back = {
            key: tensor.shape
            for key, tensor in tensors.items()
            if key.endswith(".weight") and (key.split(".")[-2], tensor.shape) in wanted
        }
        model, landed = self._build(tensors, held_back, dtype)
        if lost := held_back.keys() - {landed[name] for name in layers if name in landed}:
            # These belong to skipped layers, or transformers splits or merges them, so it needs their values.
            model, landed = self._build(tensors, {key: held_back[key] for key in held_back.keys() - lost}, dtype)
        weights: dict[str, Callable[[], Any]] = {}
        for name in layers:
            layer = model.get_submodule(name)
            if name in landed:
                layer.weight = nn.Parameter(self._floats(tensors, landed[name]), False)
            weights[name] = partial(dense_weight, layer)
        return Opened(model, weights)

    def _floats(self, tensors: dict[str, Tensor], key: str) -> Tensor:
        if not tensors[key].is_floating_point() or tensors[key].itemsize == 1:
            raise self._fault(key, f"is {tensors[key].dtype}, but the config names no quantization that explains it")
        return tensors[key]

    def _fault(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"Tensor {key!r} in {self.files.origins.get(key, self.name)} {problem}.")

    def _build(
        self, tensors: dict[str, Tensor], held_back: dict[str, torch.Size], dtype: torch.dtype
    ) -> tuple[nn.Module, dict[str, str]]:
        """The model, and for each linear layer that got a stand-in, the key that it stood in for."""
        stand_ins = {key: torch.empty(shape, dtype=dtype, device="cpu") for key, shape in held_back.items()}
        keys = {tensor.data_ptr(): key for key, tensor in stand_ins.items()}
        try:
            with compat.quiet(), torch.random.fork_rng(devices=[]):
                model, info = self._class.from_pretrained(
                    None,
                    config=copy.deepcopy(self.config),
                    state_dict=tensors | stand_ins,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    use_kernels=False,
                    generation_config=self._generation_config(),
                    **{compat.DTYPE: dtype},
                    **self._build_options,
                )
        except (ImportError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"transformers cannot build {self.name!r}: {first_line(error)}") from error
        self._account(model, info, tensors)
        model.name_or_path = model.config.name_or_path = self.name
        layers = linear_layers(model).items()
        return model, {name: keys[at] for name, layer in layers if (at := layer.weight.data_ptr()) in keys}  # type: ignore[operator]

    def _generation_config(self) -> Any:
        saved = self.files.read_json("generation_config.json")
        if saved is None:
            return transformers.GenerationConfig.from_model_config(self.config)
        return transformers.GenerationConfig.from_dict(saved)

    def _account(self, model: nn.Module, info: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        for entry in sorted(info["mismatched_keys"]):
            key = entry if isinstance(entry, str) else entry[0]
            raise self._fault(key, f"does not have the shape {list(model.state_dict()[key].shape)} that the config implies")
        if missing := sorted(info["missing_keys"]):
            raise CheckpointError(f"{self.name!r} lacks tensor {missing[0]!r} ({len(missing)} missing in all).")
        # A tensor for a part that this class does not have is harmless. One inside a part that it has is not.
        parts = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D | nn.ModuleList)]
        owners = tuple(f"{name.removeprefix(prefix)}." for name in parts for prefix in ("", f"{model.base_model_prefix}."))
        unused = sorted(info["unexpected_keys"])
        for key in unused:
            if key.startswith(owners) and not key.endswith(STALE_BUFFERS):
                raise self._fault(key, "has no place in the model that the config describes")
        self.notes = [f"{len(unused)} tensors belong to no part of {type(model).__name__}: {', '.join(unused[:4])}"] * bool(unused)


# Constants that older releases of transformers saved, and that models now compute.
STALE_BUFFERS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias", ".causal_mask", ".position_ids")
