"""The kernel plugin, which computes matmuls with quantized weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from qbackend.core.weights import QuantizedWeight, WeightSpec

# One weight in a kernel's own layout: the named tensors that `Kernel.prepare` returned, now on the device.
# By default they are those of `QuantizedWeight.tensors`, such as "codes" and "scales".
# The name "order" is reserved: qbackend keeps the weight's column order there, and applies it itself.
Packed = Mapping[str, Tensor]


class Kernel(ABC):
    """Computes matmuls with quantized weights. It accepts a weight by its `WeightSpec`, whichever quantizer made it.

    As a layer loads, qbackend tries the device's kernels in order of priority:

    1. `refusal` says whether the kernel supports the weight.
    2. `prepare` repacks the weight into the kernel's own layout. The result, `packed`, is the layer's only copy.
    3. The load check compares `multiply` with the reference, `QuantizedWeight.decode`.

    The first kernel to pass all three is selected. A subclass needs only `name`, `refusal` and `multiply`.

    A kernel sees only weights whose `spec.features` are among its own `features`. It is offered each such one of
    `spec.forms()`, smallest first, so one that declares none gets float32 scales and codes of 4 or 8 bits.
    """

    name: ClassVar[str]
    device_type: ClassVar[str | None] = None  # the torch device type that it runs on; None for all
    priority: ClassVar[int] = 50  # the highest is tried first; the portable kernel's is 0
    features: ClassVar[frozenset[str]] = frozenset()  # those of `WEIGHT_FEATURES` that it understands
    batch_invariant: ClassVar[bool] = False  # whether a token's output has the same bits in a batch of any size
    # A dtype to whose tolerance it is held if the compute dtype is finer. It is then chosen only where that will do.
    precision: ClassVar[torch.dtype | None] = None
    rounds_inputs: ClassVar[bool] = False  # whether it applies `spec.fp8_inputs` itself; else qbackend does
    takes_experts: ClassVar[bool] = True  # if not, a stack of experts goes to the next kernel

    @abstractmethod
    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why the kernel cannot run such a weight, as a clause to follow its name, or None if it can."""

    def prepare(self, weight: QuantizedWeight) -> Packed:
        """Repack a validated weight into the tensors that `multiply` reads. A kernel that does so defines `restore`.

        The weight is on the backend's `work_device`. qbackend moves the result to the layer's device.
        """
        return weight.tensors()

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        """Undo `prepare` exactly, so that the layer can be saved or moved to another device."""
        return QuantizedWeight(spec, extras={}, **{name: packed[name] for name in spec.layouts()})

    def to_dense(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        """Dequantize the whole weight, for gradients and for code that reads `.weight`.

        An override must give exactly the same values, with any strides.
        """
        return self.restore(packed, spec).decode().to(dtype)

    @property
    def looks_up(self) -> bool:
        """Whether the kernel defines `look_up`."""
        return type(self).look_up is not Kernel.look_up

    def look_up(self, indices: Tensor, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        """Dequantize the rows at some int64 indices, which are in range, to exactly the values of `decode`.

        A kernel that defines it can hold an embedding, which a tied output head then shares. It must not sync.
        """
        raise NotImplementedError

    @abstractmethod
    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias`, as `[num_tokens, spec.rows]` in the dtype of `x`.

        `x` is a contiguous `[num_tokens, spec.columns]` with at least one token. It is on the weight's device,
        which is the current one, and its columns are already in the weight's stored order.
        """

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        """A grouped matmul, as for a layer's experts: row `i` of `x` is multiplied by the weight numbered `groups[i]`.

        Each tensor of `stacked` is one of `prepare`'s, with a new first axis over the weights. `groups` is int64,
        in range and unsorted. This default loops over the weights and syncs with the host; an override must not sync.
        """

        def multiply_group(group: int, inputs: Tensor) -> Tensor:
            packed = {name: tensor[group] for name, tensor in stacked.items()}
            return self.multiply(inputs, packed, spec, None)

        return by_group(multiply_group, x, groups, spec.rows)

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        """The token counts above which `multiply` changes algorithm. The load check tests both sides of each."""
        return ()


def by_group(function: Callable[[int, Tensor], Tensor], x: Tensor, groups: Tensor, out_features: int) -> Tensor:
    """Call `function(group, rows)` on the rows of `x` in each group, and return the results in the rows' order."""
    out = x.new_empty((len(x), out_features))
    group_sizes = groups.bincount().tolist()
    for group, indices in enumerate(groups.argsort(stable=True).split(group_sizes)):
        if len(indices):
            out[indices] = function(group, x[indices]).to(out.dtype)
    return out


@dataclass(frozen=True)
class Stack:
    """The weights of one projection (gate, up or down) of all a layer's experts, for `Kernel.multiply_groups`."""

    kernel: Kernel
    packed: Packed  # each tensor has a first axis over the experts
    spec: WeightSpec  # of one expert's weight

    @property
    def count(self) -> int:
        """The number of experts."""
        return len(next(iter(self.packed.values())))
