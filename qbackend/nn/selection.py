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
    """The result of comparing a kernel with the reference on one layer."""

    error: float  # of the worst output; configs/tolerances.yaml defines it
    tolerance: float
    row_counts: tuple[int, ...]  # the numbers of tokens that were tried
    outputs: int  # how many of the layer's outputs were compared
    seconds: float


@dataclass(frozen=True)
class Choice:
    """The kernel that was selected for a layer, and why."""

    kernel: Kernel
    rejected: dict[str, str]  # the name of each kernel of higher priority, and why it was passed over
    measurement: Measurement | None  # None if the check is off


class KernelSelector(Protocol):
    """Selects and checks kernels. `qbackend.checks.kernels.KernelChecker` is the implementation."""

    def select_kernel(
        self, name: str, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> tuple[Choice, Packed]:
        """The best kernel that accepts a weight and passes, and the weight as that kernel holds it."""

    def passes_grouped(
        self, name: str, stack: Stack, weight_of: Callable[[int], QuantizedWeight], dtype: torch.dtype
    ) -> bool:
        """Whether the kernel's grouped matmul over a stack of experts is right."""
