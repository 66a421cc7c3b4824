"""Chooses each layer's kernel, and proves it against the CPU reference on the same codes."""

import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qbackend.checks.probe import PROBE_KINDS, Probe
from qbackend.checks.tolerances import limits, tolerance
from qbackend.core.kernel import Kernel, Packed, Stack
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight, WeightSpec, ceil_div
from qbackend.errors import ConsistencyError, PlacementError, first_line
from qbackend.nn.functional import multiply, multiply_groups
from qbackend.nn.selection import Choice, Measurement

LARGEST_GROUP = 256  # rows for each expert at once; more would take hundreds of megabytes


class _Key(NamedTuple):
    """What layers have in common when a kernel runs them with the same code."""

    kernel: str
    spec: WeightSpec
    device: torch.device
    dtype: torch.dtype


def _precompile(matmul: Callable[[Tensor], Tensor], row_counts: Iterable[int], key: _Key) -> None:
    """Let the backend compile the programs for all these batch sizes together."""

    def work() -> None:
        for num_tokens in row_counts:
            matmul(torch.zeros(num_tokens, key.spec.columns, dtype=key.dtype, device=key.device))

    registry().backend(key.device.type).rehearse(key.device, work)


def _require_repeatable(matmul: Callable[[Tensor], Tensor], x: Tensor) -> None:
    results = [matmul(x).cpu() for _ in range(3)]
    if not all(torch.equal(results[0], result) for result in results[1:]):
        raise ValueError("the same call gives different results")


@dataclass
class KernelChecker:
    """Selects and checks the kernels of one model's layers.

    The first layer of each shape is swept: it is tried at every batch size at which the kernel changes method. Later
    ones are tried at one size. One output feature in every `stride` is compared, and None skips the check.
    """

    stride: int | None = 1
    _swept: set[_Key] = field(default_factory=set)
    _failed: dict[_Key, str] = field(default_factory=dict)

    @classmethod
    def for_model(cls, check: bool | str, weights: int) -> "KernelChecker":
        """The checker for `load`'s `check` option, and a model with this many quantized weights."""
        if check == "full":
            return cls(stride=1)
        if not check:
            return cls(stride=None)
        return cls(stride=max(1, ceil_div(weights, limits()["reference_weights"])))

    def select_kernel(
        self, name: str, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> tuple[Choice, Packed]:
        """The best kernel that accepts a weight and passes, and the weight as that kernel holds it."""
        backend = registry().backend(device.type)
        weight = weight.without_order().to(backend.work_device(device))
        rejected: dict[str, str] = {}
        failures = []
        for kernel in registry().kernels_for(device):
            key = _Key(kernel.name, weight.spec, device, dtype)
            try:
                with backend.guard(device), torch.no_grad():
                    reason = self._failed.get(key) or kernel.refusal(weight.spec, device, dtype)
                    if reason:
                        rejected[kernel.name] = reason
                        continue
                    packed = {label: tensor.to(device) for label, tensor in kernel.prepare(weight).items()}
                    measurement = self._measure(kernel, packed, weight, bias, key)
            except torch.OutOfMemoryError as error:
                raise PlacementError(f"{device} ran out of memory at layer {name!r}: {first_line(error)}") from error
            except Exception as error:  # a kernel that cannot run gives way, as a wrong one does
                reason = f"failed on layer {name!r}: {first_line(error)}"
                rejected[kernel.name] = reason
                self._failed[key] = reason
                failures.append(f"Kernel {kernel.name!r} on {device} {reason}.")
                continue
            for failure in failures:
                warnings.warn(f"{failure} Using {kernel.name!r}, which may be slower.", RuntimeWarning, stacklevel=2)
            return Choice(kernel, rejected, measurement), packed
        reasons = "; ".join(f"{kernel!r} {reason}" for kernel, reason in rejected.items())
        raise ConsistencyError(f"No kernel computes layer {name!r} correctly on {device}: {reasons}.")

    def passes_grouped(
        self, name: str, stack: Stack, weight_of: Callable[[int], QuantizedWeight], dtype: torch.dtype
    ) -> bool:
        """Whether the grouped matmul over these experts is right. Each weight has already passed by itself."""
        kernel = stack.kernel
        num_experts = stack.count
        device = next(iter(stack.packed.values())).device
        key = _Key(f"{kernel.name}, {num_experts} groups", stack.spec, device, dtype)
        if key in self._failed:
            return False
        if self.stride is None:
            return True
        unordered = replace(stack, packed={label: x for label, x in stack.packed.items() if label != "order"})

        def among_others(expert: int, x: Tensor) -> Tensor:
            # Every expert gets each row, and the others' are negated, so that a row in the wrong place shows.
            groups = torch.arange(num_experts, device=device).repeat(len(x))
            rows = x.to(device).repeat_interleave(num_experts, 0)
            rows = torch.where(groups[:, None] == expert, rows, -rows)
            return multiply_groups(unordered, rows, groups)[expert::num_experts]

        row_counts = [1]
        experts = {num_experts - 1}
        needs_sweep = key not in self._swept
        if needs_sweep:
            row_counts += [edge + 1 for edge in kernel.row_thresholds(stack.spec) if edge < LARGEST_GROUP]
            experts.add(0)
        try:
            if needs_sweep:
                _precompile(partial(among_others, 0), row_counts, key)
            for expert in sorted(experts):
                probe = Probe(weight_of(expert).without_order(), None, dtype, self.stride)
                probe.require(partial(among_others, expert), row_counts)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the experts can run one by one
            reason = f"failed on the experts of {name!r}: {first_line(error)}"
            self._failed[key] = reason
            message = f"The grouped matmul of {kernel.name!r} {reason}. They run one by one."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return False
        self._swept.add(key)
        return True

    def _measure(
        self, kernel: Kernel, packed: Packed, weight: QuantizedWeight, bias: Tensor | None, key: _Key
    ) -> Measurement | None:
        """Compare the kernel with the reference on one layer. Raises if it is wrong."""
        if self.stride is None:
            return None
        started = time.perf_counter()
        matmul = partial(multiply, kernel, packed, weight.spec, bias=bias)
        row_counts = {PROBE_KINDS}
        needs_sweep = key not in self._swept
        if needs_sweep:
            row_counts.add(1)
            for edge in kernel.row_thresholds(weight.spec):
                row_counts.update((edge, edge + 1))
            _precompile(matmul, row_counts, key)
        probe = Probe(weight, bias, key.dtype, self.stride)
        error = probe.require(lambda x: matmul(x.to(key.device)), sorted(row_counts))
        if needs_sweep:
            _require_repeatable(matmul, probe.inputs.to(key.device, copy=True))
        self._swept.add(key)
        return Measurement(
            error=error,
            tolerance=tolerance("kernel", key.dtype),
            row_counts=tuple(sorted(row_counts)),
            outputs=len(probe.outputs),
            seconds=time.perf_counter() - started,
        )
