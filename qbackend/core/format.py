"""The format plugin, which reads and writes one checkpoint layout, and what it is given and gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import CheckpointError

if TYPE_CHECKING:
    pass

Config = Mapping[str, Any]  # a checkpoint's `quantization_config`

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class StoredWeight:
    """A layer whose headers have been checked. `read` does the work, when its turn comes."""

    spec: WeightSpec
    read: Callable[[], QuantizedWeight]


def tensor_fault(key: str, file: str, problem: str) -> CheckpointError:
    return CheckpointError(f"Tensor {key!r} in {file} {problem}.")


class LayerTensors:
    """One layer's tensors, by the part of their names after the layer's. What a format takes counts as used."""

    def __init__(
        self,
        name: str,
        tensors: dict[str, Tensor],
        origins: Mapping[str, str],
        checkpoint: str,
        module_name: str | None = None,
    ) -> None:
        self.name = name
        self.module_name = module_name or name  # differs where transformers renames the layer as it loads
        self._tensors = tensors
        self._origins = origins
        self._checkpoint = checkpoint

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._tensors

    def take(
        self, part: str, dtypes: Collection[torch.dtype] = (), shape: tuple[int | None, ...] | None = None
    ) -> Tensor:
        """None in `shape` stands for any positive size."""
        if part not in self:
            raise self.fault(part, "is missing")
        tensor = self._tensors.pop(f"{self.name}.{part}")
        if dtypes and tensor.dtype not in dtypes:
            raise self.fault(part, f"is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}")
        if shape is not None:
            self.require_shape(part, tensor, shape)
        return tensor

    def require_shape(self, part: str, tensor: Tensor, shape: tuple[int | None, ...]) -> None:
        sizes = zip(tensor.shape, shape, strict=False)
        if tensor.ndim != len(shape) or any(size < 1 or wanted not in (None, size) for size, wanted in sizes):
            raise self.fault(part, f"has shape {list(tensor.shape)}, and must have {[size or 'n' for size in shape]}")

    def discard(self, *parts: str) -> None:
        for part in parts:
            self._tensors.pop(f"{self.name}.{part}", None)

    def fault(self, part: str, problem: str) -> CheckpointError:
        key = f"{self.name}.{part}"
        return tensor_fault(key, self._origins.get(key, self._checkpoint), problem)


@dataclass(frozen=True)
class Written:
    tensors: Mapping[str, Tensor]  # by their full names
    config: Config
    files: Mapping[str, Config] = field(default_factory=dict)  # further JSON files, by name
    caveats: Sequence[str] = ()  # whole sentences about tools that are known to reject these files


class Format(ABC):
    """Reads and writes one checkpoint layout. It never asks what device it is on."""

    name: ClassVar[str]  # the `quant_method` of the checkpoints that it reads
    priority: ClassVar[int] = 50  # a model is saved in the highest that takes all its weights

    def check_config(self, config: Config) -> None:  # noqa: B027 (optional)
        """Raise `CheckpointError` for a variant that cannot be read."""

    @abstractmethod
    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        """The name of the quantized layer that this tensor gives away, if it does."""

    @abstractmethod
    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        """Take and check all of a layer's tensors but its bias."""

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        """Why these weights cannot be written exactly, or None if they can."""
        return "is only read"

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        """`dense` names the model's other linear layers, and `dtype` is that of its other tensors."""
        raise NotImplementedError
