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
from qbackend.checkpoints.source import OpenedModel, Source, WeightReader
from qbackend.errors import CheckpointError, first_line
from qbackend.nn.expert_layout import stacked_projections
from qbackend.nn.tree import convert_tensors, dense_weight
from qbackend.utils import compat
from qbackend.utils.building import building, empty_parameters

INIT_STD = 0.02
MAX_CONFIG_BYTES = 2**24


class RandomWeights(Source):
    """A causal model from a `config.json`. Weights are drawn on `device`, which saves minutes at large shapes."""

    def __init__(self, config_file: Path, device: torch.device) -> None:
        super().__init__()
        if config_file.stat().st_size > MAX_CONFIG_BYTES:
            raise CheckpointError(f"{config_file} is too large to be a config. For weights, pass their folder.")
        try:
            check_counts(str(config_file), json.loads(config_file.read_bytes()))
            config = transformers.AutoConfig.from_pretrained(config_file, trust_remote_code=False)
            with building():
                with empty_parameters():
                    skeleton = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
                skeleton.tie_weights()
                self.skeleton = skeleton
        except CheckpointError:
            raise
        except Exception as error:  # each architecture validates in its own way
            raise CheckpointError(f"{config_file} is not a causal model's config: {first_line(error)}") from error
        check_settings(str(config_file), config, self.skeleton)
        self.name = config_file.stem
        self.dtype = compat.config_dtype(config) or torch.bfloat16
        self.device = device

    def _draw(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Random values for a parameter. They depend on its name, and not on the order of drawing."""
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        is_norm_weight = len(shape) == 1 and not name.endswith("bias")
        mean = 1.0 if is_norm_weight else 0.0
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(mean, INIT_STD, generator=generator)

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        model = copy.deepcopy(self.skeleton)
        stacks = stacked_projections(model, layers)
        linear_names = [name for name in layers if name not in stacks]
        deferred = {f"{name}.weight" for name in linear_names} | {stack.parameter_name for stack in stacks.values()}

        def fill(name: str, tensor: Tensor) -> Tensor:
            if tensor.is_meta and name not in deferred:
                return self._draw(name, tensor.shape, self.dtype).to(dtype)  # as if it had been saved
            return tensor

        convert_tensors(model, fill, set())
        readers: dict[str, WeightReader] = {}
        for name, stack in stacks.items():
            readers[name] = partial(self._draw, name, stack.shape, dtype)
        for name in linear_names:
            shape = dense_weight(model.get_submodule(name)).shape
            readers[name] = partial(self._draw, f"{name}.weight", shape, dtype)
        return OpenedModel(model, readers)
