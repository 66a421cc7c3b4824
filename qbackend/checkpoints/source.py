"""Where a model comes from. Each source gives a skeleton to plan on, then the model with its weights on tap."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qbackend.checkpoints.files import refuse_lfs_pointer
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.nn.experts import split_experts
from qbackend.nn.tree import dense_weight, linear_layers, quantized_layers, shallow_copy

VOCABULARY_FILES = ("tokenizer", "vocab", "merges", "spiece", "sentencepiece")


@dataclass
class OpenedModel:
    """A model on the CPU. Each layer in `weights` has a weight that must be fetched from there, one at a time."""

    model: nn.Module
    weights: dict[str, Callable[[], Tensor | QuantizedWeight]]
    stored_dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of the other tensors, by name, where known


def load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # its failures come as half a dozen types
        if os.path.isdir(name):
            for path in filter(Path.is_file, Path(name).iterdir()):
                if path.name.startswith(VOCABULARY_FILES):
                    refuse_lfs_pointer(path)
        raise CheckpointError(f"Cannot load a tokenizer for {name!r}: {first_line(error)}") from error
    # Given a folder with no vocabulary, transformers makes up a tokenizer that knows only special tokens.
    if len(tokenizer) <= 2 * len(tokenizer.all_special_ids) and len(tokenizer) < 256:
        raise CheckpointError(f"Cannot load a tokenizer for {name!r}: it has no vocabulary file.")
    return tokenizer


class Source(ABC):
    name: str
    skeleton: nn.Module  # has the model's structure and shapes, but perhaps no values
    dtype: torch.dtype  # the one that the weights were saved in

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.tokenizer_options: dict[str, Any] = {}

    @property
    def stored_specs(self) -> dict[str, WeightSpec]:
        """The layers that come already quantized."""
        return {}

    @abstractmethod
    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        """The model in `dtype`, with the weights of `layers` left where they are."""

    def attach_adapter(self, model: nn.Module) -> None:  # noqa: B027 (optional)
        """Add the adapter that came with the weights, if any, once the model is quantized."""

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.name, self.tokenizer_options)


class ModuleSource(Source):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if linear_layers(module).get(""):
            raise OptionError("A lone layer cannot be replaced in place. Wrap it in torch.nn.Sequential.")
        if quantized_layers(module) or getattr(module, "is_quantized", False):
            raise OptionError("This module is already quantized. Load its checkpoint, or move it with .to(device).")
        if any(parameter.is_meta for parameter in module.parameters()):
            raise OptionError("This module has weights on the meta device. Pass its folder or hub id instead.")
        self.module, self.skeleton = module, split_experts(shallow_copy(module))
        self.name = getattr(module, "name_or_path", "") or type(module).__name__
        self.dtype = next((tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()), torch.float32)
        # A module built in memory has no name that the hub should be asked about.
        self.tokenizer_options = {"trust_remote_code": False, "local_files_only": True}

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        model = split_experts(self.module)
        weights = {name: partial(dense_weight, model.get_submodule(name)) for name in layers}
        tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        return OpenedModel(model, dict(weights), {name: tensor.dtype for name, tensor in tensors})
