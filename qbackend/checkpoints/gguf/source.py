"""A GGUF file as a model's source.

    file.py -> architectures.py -> a config -> an empty model -> layout.py -> weights.py -> blocks.py

The file holds no transformers keys, so the model is filled here, and not by `from_pretrained`.
"""

import copy
import math
import os
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.checkpoints.adapter import Adapter, find_adapter, named_adapter
from qbackend.checkpoints.config_limits import check_counts, check_settings
from qbackend.checkpoints.files import HUB_OPTIONS, Files
from qbackend.checkpoints.gguf.architectures import read_architecture
from qbackend.checkpoints.gguf.blocks import BLOCK_TYPES
from qbackend.checkpoints.gguf.file import GGUFFile
from qbackend.checkpoints.gguf.layout import find_weights
from qbackend.checkpoints.gguf.tokenizer import read_tokenizer, token_ids
from qbackend.checkpoints.gguf.weights import Weight
from qbackend.checkpoints.options import LOADING_OPTIONS, pop_options
from qbackend.checkpoints.source import OpenedModel, Source, WeightReader
from qbackend.core.stacks import LayerSpec
from qbackend.errors import CheckpointError, OptionError, first_line, unknown_choice
from qbackend.nn.expert_layout import projections, stacked_projections
from qbackend.nn.tree import convert_tensors, linear_layers
from qbackend.utils import compat
from qbackend.utils.building import building, empty_parameters
from qbackend.utils.tables import size_text

EMBEDDING_LAYER = "model.embed_tokens"


def split_path(path: str) -> tuple[str, str]:
    """The folder or hub id, and the file within it, of `folder/model.gguf` or `owner/repository/model.gguf`."""
    if os.path.isfile(path):
        return os.path.dirname(path) or os.curdir, os.path.basename(path)
    owner, *rest = path.split("/", 2)
    if len(rest) < 2 or not owner or os.path.exists(owner):
        raise CheckpointError(f"There is no file {path!r}. Name one on the hub as 'owner/repository/file.gguf'.")
    return f"{owner}/{rest[0]}", rest[1]


class GGUFSource(Source):
    """The model in the file `filename` of a folder or a hub repository. See `Checkpoint` for the other arguments."""

    skeleton: PreTrainedModel

    def __init__(self, location: str, filename: str, options: dict[str, Any], other_options: Collection[str]) -> None:
        super().__init__()
        options = dict(options)
        self.files = Files(location, pop_options(options, HUB_OPTIONS))
        self._build_options = pop_options(options, ["attn_implementation", "experts_implementation"])
        # A folder of downloads may hold any adapter, so one is added only on request.
        self._wants_adapter = options.pop("adapter", False)
        self.named_adapter = named_adapter(self.files, self._wants_adapter)
        options.pop("trust_remote_code", None)
        if inapplicable := options.keys() & LOADING_OPTIONS:
            raise OptionError(f"{min(inapplicable)}= does not apply to a GGUF file.")

        self.name = Path(location, filename).as_posix()
        self._file = GGUFFile(self.files, filename)
        self._architecture, settings = read_architecture(self._file)
        settings |= token_ids(self._file.metadata, settings["vocab_size"])
        check_counts(self.name, settings | options)
        self.config = self._make_config(settings, options, other_options)
        self.skeleton = self._empty_model()
        check_settings(self.name, self.config, self.skeleton)
        self._weights = find_weights(self._file, self._architecture, self.skeleton)

        # llama.cpp's activations are float32 even in a float16 file, so the model may need more range than that.
        is_float32 = all(weight.stored.type == "F32" for weight in self._weights.values())
        self.dtype = torch.float32 if is_float32 else torch.bfloat16
        self.notes += self._notes_on_widening()

    def _make_config(
        self, settings: dict[str, Any], overrides: dict[str, Any], other_options: Collection[str]
    ) -> transformers.PretrainedConfig:
        model_type = settings.pop("model_type")
        with building():
            if model_type not in transformers.CONFIG_MAPPING:
                raise CheckpointError(f"{self.name} holds a {model_type}, which transformers {compat.VERSION} lacks.")
            try:
                config_class = transformers.CONFIG_MAPPING[model_type]
                config, unused = config_class.from_dict(settings, return_unused_kwargs=True, **overrides)
            except Exception as error:  # each architecture validates in its own way
                raise CheckpointError(f"The settings in {self.name} are invalid: {first_line(error)}") from error
        if unknown := unused.keys() & overrides.keys():
            raise unknown_choice("option", min(unknown), [*other_options, *LOADING_OPTIONS])
        config.name_or_path = self.name
        return config

    def _empty_model(self) -> PreTrainedModel:
        try:
            with building():
                with empty_parameters():
                    model = transformers.AutoModelForCausalLM.from_config(
                        copy.deepcopy(self.config), trust_remote_code=False, **self._build_options
                    )
                model.tie_weights()
        except Exception as error:  # each architecture fails in its own way
            raise CheckpointError(f"transformers cannot build the model in {self.name}: {first_line(error)}") from error
        return model

    def _notes_on_widening(self) -> list[str]:
        """What it costs to hold the types whose codes have fewer than 4 bits."""
        stored_bytes: Counter[str] = Counter()
        held_bytes: Counter[str] = Counter()
        for weight in self._weights.values():
            stored = weight.stored
            if stored.type in BLOCK_TYPES and BLOCK_TYPES[stored.type].is_widened:
                spec = BLOCK_TYPES[stored.type].spec(math.prod(stored.shape[:-1]), stored.columns)
                stored_bytes[stored.type] += stored.data.nbytes
                held_bytes[stored.type] += sum(spec.tensor_bytes().values())
        return [
            f"{name} is widened exactly to 4-bit codes, from {size_text(size)} to {size_text(held_bytes[name])}"
            for name, size in sorted(stored_bytes.items())
        ]

    @cached_property
    def quantized_specs(self) -> dict[str, LayerSpec]:
        layers = {EMBEDDING_LAYER, *linear_layers(self.skeleton), *projections(self.skeleton)}
        specs = {name.removesuffix(".weight"): weight.spec for name, weight in self._weights.items()}
        return {name: spec for name, spec in specs.items() if spec is not None and name in layers}

    @cached_property
    def adapter(self) -> Adapter | None:
        return find_adapter(self.files, self.named_adapter or self._wants_adapter)

    def _own_tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return read_tokenizer(self._file.metadata)

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        """The model with its dense tensors as the file has them. Loading casts them as it copies them."""
        self._file.refuse_unwritten()
        model = self._empty_model()
        stacks = stacked_projections(model, layers)
        readers: dict[str, WeightReader] = {}
        for name in dict.fromkeys([*layers, *stacks]):
            weight = self._weights[name] if name in stacks else self._weight_of(name)
            readers[name] = weight.read_quantized if name in self.quantized_specs else weight.read_dense
        deferred = {f"{name}.weight" for name in layers} | {stack.parameter_name for stack in stacks.values()}
        dense_stacks = [stack for name, stack in projections(model).items() if name not in stacks]
        stored_dtypes = {}

        def fill(name: str, tensor: Tensor) -> Tensor:
            if not tensor.is_meta or name in deferred:
                return tensor
            if name in self._weights:
                values = self._weights[name].read_dense()
            else:
                parts = [stack for stack in dense_stacks if stack.parameter_name == name]
                values = parts[0].layout.merge([self._weights[part.name].read_dense() for part in parts])
            stored_dtypes[name] = values.dtype
            return values

        convert_tensors(model, fill, set())
        return OpenedModel(model, readers, stored_dtypes)

    def _weight_of(self, layer: str) -> Weight:
        """The weight of a linear layer or of the embedding, which a tied head shares."""
        parameter = self.skeleton.get_submodule(layer).weight
        is_tied = parameter is self.skeleton.get_input_embeddings().weight
        return self._weights[f"{EMBEDDING_LAYER if is_tied else layer}.weight"]
