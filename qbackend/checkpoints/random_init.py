"""A model of a given shape with seeded random weights, made a layer at a time."""

import copy
import json
import zlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor

from qbackend.checkpoints.config_limits import check_counts, check_settings
from qbackend.checkpoints.files import NO_GGUF
from qbackend.checkpoints.source import OpenedModel, Source
from qbackend.errors import CheckpointError, first_line
from qbackend.nn.experts import split_experts
from qbackend.nn.tree import convert_tensors, dense_weight
from qbackend.utils import compat
from qbackend.utils.building import building, empty_parameters

SPREAD = 0.02
LARGEST_CONFIG = 2**24  # bytes


class RandomWeights(Source):
    """A causal model from a `config.json`. Weights are drawn on `device`, which saves minutes at large shapes."""

    def __init__(self, config_file: Path, device: torch.device) -> None:
        super().__init__()
        if config_file.suffix.lower() == ".gguf":
            raise CheckpointError(f"{config_file} is a GGUF file. {NO_GGUF}")
        if config_file.stat().st_size > LARGEST_CONFIG:
            raise CheckpointError(f"{config_file} is too large to be a config. For weights, pass their folder.")
        try:
            check_counts(str(config_file), json.loads(config_file.read_bytes()))
            config = transformers.AutoConfig.from_pretrained(config_file, trust_remote_code=False)
            with building():
                with empty_parameters():
                    self.skeleton = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
                self.skeleton.tie_weights()  # type: ignore[operator]
                split_experts(self.skeleton)
        except CheckpointError:
            raise
        except Exception as error:  # each architecture validates in its own way
            raise CheckpointError(f"{config_file} is not a causal model's config: {first_line(error)}") from error
        check_settings(str(config_file), config, self.skeleton)
        self.name = config_file.stem
        self.dtype = compat.config_dtype(config) or torch.bfloat16
        self.device = device

    def _draw(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        is_gain = len(shape) == 1 and not name.endswith("bias")
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(float(is_gain), SPREAD, generator=generator)

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        model = copy.deepcopy(self.skeleton)
        held_back = {f"{name}.weight" for name in layers}

        def fill(name: str, tensor: Tensor) -> Tensor:
            return self._draw(name, tensor.shape, dtype) if tensor.is_meta and name not in held_back else tensor

        convert_tensors(model, fill, set())
        shapes = {name: dense_weight(model.get_submodule(name)).shape for name in layers}
        return OpenedModel(model, {name: partial(self._draw, f"{name}.weight", shapes[name], dtype) for name in layers})
