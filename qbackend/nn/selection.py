"""What a quantized layer needs of the load check: a kernel that has passed, and the record of that choice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from qbackend.core.kernel import Kernel, Packed, Stack
from qbackend.core.weights import QuantizedWeight


@dataclass(frozen=True)
class Measurement:
    error: float  # of the worst output; configs/tolerances.yaml defines it
    tolerance: float
    row_counts: tuple[int, ...]
    outputs: int  # how many of the layer's outputs were compared
    seconds: float


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    rejected: dict[str, str]  # each better kernel's name, and why it does not serve
    measurement: Measurement | None


class KernelSelector(Protocol):
    def select_kernel(
        self, name: str, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> tuple[Choice, Packed]:
        """The best kernel that accepts a weight and passes, and the weight as that kernel holds it."""

    def passes_grouped(
        self, name: str, stack: Stack, weight_of: Callable[[int], QuantizedWeight], dtype: torch.dtype
    ) -> bool:
        """Whether the kernel's grouped matmul over a stack of experts is right."""
