"""What a format is given when it reads a layer, and what it gives back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qbackend.errors import CheckpointError
from qbackend.weights import QuantizedWeight, WeightSpec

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
