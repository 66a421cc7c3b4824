"""The format plugin, which reads and writes one checkpoint layout, and the objects that it takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import CheckpointError

Config = Mapping[str, Any]  # parsed JSON, such as the `quantization_config` in a checkpoint's config.json

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # the dtypes in which checkpoints store scales


@dataclass(frozen=True)
class StoredWeight:
    """A checkpoint's quantized weight, whose dtypes and shapes have been checked but whose data is still unread.

    The model is placed from `spec` alone. `read` is called later, one layer at a time, to keep peak memory low.
    """

    spec: WeightSpec
    read: Callable[[], QuantizedWeight]


def tensor_fault(key: str, file: str, problem: str) -> CheckpointError:
    """An error about one tensor of a checkpoint. `problem` ends the sentence, as "is missing" does."""
    return CheckpointError(f"Tensor {key!r} in {file} {problem}.")


class LayerTensors:
    """One layer's tensors in a checkpoint, as `Format.read` is given them.

    Each goes by its `part`, which is what follows the layer's name in its key: "qweight" for
    `model.layers.0.mlp.up_proj.qweight`. A tensor that is taken or discarded counts as used.
    """

    def __init__(
        self,
        name: str,
        tensors: dict[str, Tensor],
        origins: Mapping[str, str],
        checkpoint: str,
        module_name: str | None = None,
    ) -> None:
        self.name = name  # the layer's name in the checkpoint
        self.module_name = module_name or name  # differs where transformers renames the layer as it loads
        self._tensors = tensors  # all the checkpoint's unused tensors, by key
        self._origins = origins  # the file that holds each key
        self._checkpoint = checkpoint

    def _key(self, part: str) -> str:
        return f"{self.name}.{part}"

    def __contains__(self, part: str) -> bool:
        return self._key(part) in self._tensors

    def take(
        self, part: str, dtypes: Collection[torch.dtype] = (), shape: tuple[int | None, ...] | None = None
    ) -> Tensor:
        """Remove and return a tensor. Raises `CheckpointError` if it is missing, or has another dtype or shape.

        Without `dtypes` or `shape`, any is accepted. None within `shape` stands for any positive size.
        """
        if part not in self:
            raise self.fault(part, "is missing")
        tensor = self._tensors.pop(self._key(part))
        if dtypes and tensor.dtype not in dtypes:
            raise self.fault(part, f"is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}")
        if shape is not None:
            self.require_shape(part, tensor, shape)
        return tensor

    def require_shape(self, part: str, tensor: Tensor, shape: tuple[int | None, ...]) -> None:
        """Raise `CheckpointError` unless a tensor has this shape, in which None stands for any positive size."""
        if not _has_shape(tensor, shape):
            wanted = [size or "n" for size in shape]
            raise self.fault(part, f"has shape {list(tensor.shape)}, and must have {wanted}")

    def discard(self, *parts: str) -> None:
        """Count these tensors as used, if they are present."""
        for part in parts:
            self._tensors.pop(self._key(part), None)

    def fault(self, part: str, problem: str) -> CheckpointError:
        """An error to raise, which names the tensor and its file. `problem` ends the sentence, as "is missing" does."""
        key = self._key(part)
        return tensor_fault(key, self._origins.get(key, self._checkpoint), problem)


def _has_shape(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    if tensor.ndim != len(shape):
        return False
    return all(size >= 1 and wanted in (None, size) for size, wanted in zip(tensor.shape, shape, strict=True))


@dataclass(frozen=True)
class Written:
    """What `Format.write` returns, and qbackend puts in the checkpoint's files."""

    tensors: Mapping[str, Tensor]  # those of the quantized weights, by their full keys
    config: Config  # the `quantization_config` for config.json
    files: Mapping[str, Config] = field(default_factory=dict)  # further JSON files, by name
    caveats: Sequence[str] = ()  # whole sentences about tools that are known to reject these files


class Format(ABC):
    """Converts between one checkpoint layout, such as GPTQ's, and `QuantizedWeight`. It is the same on every device.

    To load, qbackend calls `check_config`, then `layer_of` for each tensor, and then `read` for each layer so found.
    A format that can also save defines `refusal` and `write`.
    """

    name: ClassVar[str]  # the `quant_method` of the checkpoints that it reads
    priority: ClassVar[int] = 50  # a model is saved in the highest that accepts all its weights
    features: ClassVar[frozenset[str]] = frozenset()  # those of `WEIGHT_FEATURES` that it writes, as for a `Kernel`

    def check_config(self, config: Config) -> None:  # noqa: B027 (optional)
        """Raise `CheckpointError` if the `quantization_config` is of a variant that cannot be read."""

    def unstack(self, tensors: LayerTensors) -> Mapping[str, Tensor]:
        """Take the quantized tensors that a module of experts holds stacked, and return a view for each expert.

        The views go by parts such as "3.up_proj.scales". They are then read as if the checkpoint had them.
        """
        return {}

    @abstractmethod
    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        """The name of the quantized layer that this tensor marks, as GPTQ's `NAME.qweight` does, or else None."""

    @abstractmethod
    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        """Take all of a layer's tensors but its bias, and check their dtypes and shapes."""

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        """Why these weights cannot be written exactly, as a clause to follow the format's name, or None if they can."""
        return "is only read"

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        """Convert a model's quantized weights, given by layer name, to this format's tensors and config.

        `dense` names the model's unquantized linear layers, and `dtype` is that of its unquantized tensors.
        """
        raise NotImplementedError
