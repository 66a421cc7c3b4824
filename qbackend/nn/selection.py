"""What a quantized layer needs of the load check: a kernel that has passed, and the record of that choice."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from qbackend.core.kernel import Kernel, Packed
from qbackend.core.stacks import WeightStack
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.nn.stack_parts import QuantizedPart


@dataclass(frozen=True)
class Measurement:
    """The result of comparing a kernel with the reference on one layer."""

    error: float  # of the worst output; configs/tolerances.yaml defines it
    tolerance: float
    row_counts: tuple[int, ...]  # the numbers of tokens that were tried
    outputs: int  # how many of the layer's outputs were compared
    seconds: float

    @classmethod
    def overall(cls, measurements: list["Measurement | None"]) -> "Measurement | None":
        """One measurement for all the parts of a layer, or None if they were not checked."""
        taken = [measurement for measurement in measurements if measurement]
        if not taken:
            return None
        return replace(
            max(taken, key=lambda measurement: measurement.error),
            outputs=sum(measurement.outputs for measurement in taken),
            seconds=sum(measurement.seconds for measurement in taken),
        )


@dataclass(frozen=True)
class Choice:
    """The kernel that was selected for a layer, and why."""

    kernel: Kernel
    spec: WeightSpec  # the form in which it holds the weight
    rejected: dict[str, str]  # the name of each kernel of higher priority, and why it was passed over
    measurement: Measurement | None  # None if the check is off


class KernelSelector(Protocol):
    """Selects and checks kernels. `qbackend.checks.kernels.KernelChecker` is the implementation."""

    def select_kernel(
        self, name: str, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> tuple[Choice, Packed]:
        """The best kernel that accepts a weight and passes, and the weight as that kernel holds it."""

    def select_stack_kernel(
        self, name: str, weights: WeightStack, device: torch.device, dtype: torch.dtype
    ) -> tuple[Choice, list[QuantizedPart]]:
        """The same for a stack of experts, which the kernel holds without their column orders."""


class LookUpSelector(KernelSelector, Protocol):
    """The same for embeddings. `qbackend.checks.embeddings.LookUpChecker` is the implementation."""

    def can_look_up(self, choice: Choice, packed: Packed, dtype: torch.dtype) -> bool:
        """Whether the kernel that a head was given can also serve the embedding that is tied to it."""
