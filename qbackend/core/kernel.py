"""The kernel plugin, which multiplies by quantized weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from qbackend.core.weights import QuantizedWeight, WeightSpec

if TYPE_CHECKING:
    pass


Packed = Mapping[str, Tensor]


class Kernel(ABC):
    """Multiplies by quantized weights. It judges a `WeightSpec`, and never a quantizer's name."""

    name: ClassVar[str]
    device_type: ClassVar[str | None] = None  # None serves every device
    priority: ClassVar[int] = 50  # the highest that accepts a layer and passes the check serves it
    batch_invariant: ClassVar[bool] = False  # whether a row's bits are the same at every row count
    rounds_inputs: ClassVar[bool] = False  # whether it applies `spec.fp8_inputs` itself; else the core does

    @abstractmethod
    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this kernel cannot serve such a layer, or None if it can."""

    def prepare(self, weight: QuantizedWeight) -> Packed:
        """Repack a weight, once. The core moves the result to the device and keeps nothing else."""
        return weight.tensors()

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        """The exact inverse of `prepare`."""
        return QuantizedWeight(spec, packed["codes"], packed["scales"], packed.get("zeros"))

    def to_dense(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        """The dense weight, exactly as the reference decodes it and `dtype` rounds it, with any strides."""
        return self.restore(packed, spec).decode().to(dtype)

    @abstractmethod
    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` in x's dtype. `x` is contiguous, `[1 or more, spec.columns]`, and on the device."""

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        """Row `i` of `x` times the weight numbered `groups[i]`, as for a layer's experts.

        Each tensor of `stacked` is one of `prepare`'s, with a first axis over the weights. `groups` is int64,
        in range and in any order. This portable form waits for the device; a tuned one must not.
        """

        def multiply(group: int, rows: Tensor) -> Tensor:
            return self.multiply(rows, {name: part[group] for name, part in stacked.items()}, spec, None)

        return by_group(multiply, x, groups, spec.rows)

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        """Row counts after which `multiply` changes method. The load check probes both sides of each."""
        return ()


def by_group(multiply: Callable[[int, Tensor], Tensor], x: Tensor, groups: Tensor, width: int) -> Tensor:
    """Give each group's rows to `multiply` in turn, and put its results in their places."""
    out = x.new_empty((len(x), width))
    for group, places in enumerate(groups.argsort(stable=True).split(groups.bincount().tolist())):
        if len(places):
            out[places] = multiply(group, x[places]).to(out.dtype)
    return out


@dataclass(frozen=True)
class Stack:
    """One projection of all a layer's experts, as `Kernel.multiply_groups` takes it."""

    kernel: Kernel
    packed: Packed
    spec: WeightSpec

    @property
    def count(self) -> int:
        return len(next(iter(self.packed.values())))
