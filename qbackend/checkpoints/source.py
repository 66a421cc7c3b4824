"""Where a model comes from: a checkpoint, a module in memory, or random weights.

Loading first plans on a source's `skeleton`, which has the model's modules and shapes. Then it calls `open`, and
reads the weights to be quantized one at a time, so that the dense model never has to fit in memory.
"""

from __future__ import annotations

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

from qbackend.checkpoints.adapter import Adapter
from qbackend.checkpoints.files import Files, refuse_lfs_pointer
from qbackend.core.stacks import ExpertWeights, LayerSpec
from qbackend.core.weights import QuantizedWeight
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.nn.expert_layout import stacked_projections
from qbackend.nn.tree import dense_weight, linear_layers, quantized_layers, shallow_copy

VOCABULARY_FILES = ("tokenizer", "vocab", "merges", "spiece", "sentencepiece")

# For a stack of experts, a tensor is [experts, out_features, in_features].
WeightReader = Callable[[], Tensor | QuantizedWeight | ExpertWeights]


@dataclass
class OpenedModel:
    """A model on the CPU. For a layer or a stack named in `weights`, call that function to get its weight."""

    model: nn.Module
    weights: dict[str, WeightReader]
    stored_dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of the other tensors, by name, where known


def dense_weight_readers(model: nn.Module, layers: Collection[str]) -> dict[str, WeightReader]:
    """For each named layer, a function that returns the weight which the layer holds at the time of the call.

    For each of the `stacked_projections`, it returns the weights that the model holds now.
    """
    stacks = stacked_projections(model, layers)
    readers: dict[str, WeightReader] = {name: projection.dense().detach for name, projection in stacks.items()}
    return readers | {name: partial(dense_weight, model.get_submodule(name)) for name in layers if name not in stacks}


def load_tokenizer(name: str, options: dict[str, Any]) -> transformers.PreTrainedTokenizerBase:
    """Load the tokenizer of a folder or a hub model, or raise `CheckpointError`."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # its failures come as half a dozen types
        if os.path.isdir(name):
            for path in Path(name).iterdir():
                if path.is_file() and path.name.startswith(VOCABULARY_FILES):
                    refuse_lfs_pointer(path)
        raise CheckpointError(f"Cannot load a tokenizer for {name!r}: {first_line(error)}") from error
    # Given a folder with no vocabulary, transformers makes up a tokenizer that knows only special tokens.
    if len(tokenizer) <= 2 * len(tokenizer.all_special_ids) and len(tokenizer) < 256:
        raise CheckpointError(f"Cannot load a tokenizer for {name!r}: it has no vocabulary file.")
    return tokenizer


class Source(ABC):
    """A model that can be planned for before its weights are read."""

    name: str
    skeleton: nn.Module  # has the model's structure and shapes, but perhaps no values
    dtype: torch.dtype  # the one that the weights were saved in

    def __init__(self) -> None:
        self.notes: list[str] = []  # for the report
        self.tokenizer_options: dict[str, Any] = {}
        self.named_adapter: Files | None = None  # one that lies apart from the weights

    @property
    def quantized_specs(self) -> dict[str, LayerSpec]:
        """The layers that come already quantized."""
        return {}

    @abstractmethod
    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        """The model in `dtype`, with the weights of `layers` not yet read or cast."""

    @property
    def adapter(self) -> Adapter | None:
        """The adapter to add once the model is quantized, if any."""
        return None

    @cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        """The model's tokenizer, which is loaded on first use. One that was saved with its adapter comes first."""
        files = self.adapter_tokenizer
        if files is None:
            return self._own_tokenizer()
        trusted = self.tokenizer_options.get("trust_remote_code", False)
        return load_tokenizer(files.name, {"trust_remote_code": trusted, **files.hub_options})

    @property
    def adapter_tokenizer(self) -> Files | None:
        """The files of the adapter that was named, if they include a tokenizer."""
        files = self.named_adapter
        return files if files is not None and files.find("tokenizer_config.json") else None

    def _own_tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return load_tokenizer(self.name, self.tokenizer_options)


class ModuleSource(Source):
    """A module that is already in memory. It is quantized in place."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if linear_layers(module).get(""):
            raise OptionError("A lone layer cannot be replaced in place. Wrap it in torch.nn.Sequential.")
        if quantized_layers(module) or getattr(module, "is_quantized", False):
            raise OptionError("This module is already quantized. Load its checkpoint, or move it with .to(device).")
        if any(parameter.is_meta for parameter in module.parameters()):
            raise OptionError("This module has weights on the meta device. Pass its folder or hub id instead.")
        self.module = module
        self.skeleton = shallow_copy(module)
        self.name = getattr(module, "name_or_path", "") or type(module).__name__
        self.dtype = next((tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()), torch.float32)
        # A module built in memory has no name that the hub should be asked about.
        self.tokenizer_options = {"trust_remote_code": False, "local_files_only": True}

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        model = self.module
        tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        stored_dtypes = {name: tensor.dtype for name, tensor in tensors}
        return OpenedModel(model, dense_weight_readers(model, layers), stored_dtypes)
