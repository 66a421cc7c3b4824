"""Chooses each layer's kernel, and proves it against the CPU reference on the same codes."""

import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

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


def _rehearse(
    product: Callable[[Tensor], Tensor],
    row_counts: Iterable[int],
    columns: int,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    def work() -> None:
        for rows in row_counts:
            product(torch.zeros(rows, columns, dtype=dtype, device=device))

    registry().backend(device.type).rehearse(device, work)


@dataclass
class KernelChecker:
    """Serves the layers of one model. `stride` thins the outputs compared, and None skips the check."""

    stride: int | None = 1
    _swept: set[tuple[str, WeightSpec, torch.device, torch.dtype]] = field(default_factory=set)
    _failed: dict[tuple[str, WeightSpec, torch.device, torch.dtype], str] = field(default_factory=dict)

    @classmethod
    def for_model(cls, check: bool | str, weights: int) -> "KernelChecker":
        if check == "full":
            return cls(1)
        return cls(max(1, ceil_div(weights, limits()["reference_weights"])) if check else None)

    def select_kernel(
        self, name: str, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> tuple[Choice, Packed]:
        """The best kernel that accepts a weight and passes, and the weight as that kernel holds it."""
        backend = registry().backend(device.type)
        weight = weight.without_order().to(backend.work_device(device))
        rejected: dict[str, str] = {}
        failures = []
        for kernel in registry().kernels_for(device):
            key = kernel.name, weight.spec, device, dtype
            try:
                with backend.guard(device), torch.no_grad():
                    if reason := self._failed.get(key) or kernel.refusal(weight.spec, device, dtype):
                        rejected[kernel.name] = reason
                        continue
                    packed = {part: tensor.to(device) for part, tensor in kernel.prepare(weight).items()}
                    measurement = self._measure(kernel, packed, weight, bias, device, dtype)
            except torch.OutOfMemoryError as error:
                raise PlacementError(f"{device} ran out of memory at layer {name!r}: {first_line(error)}") from error
            except Exception as error:  # a kernel that cannot run gives way, as a wrong one does
                rejected[kernel.name] = self._failed[key] = f"failed on layer {name!r}: {first_line(error)}"
                failures.append(f"Kernel {kernel.name!r} on {device} {rejected[kernel.name]}.")
                continue
            for failure in failures:
                warnings.warn(f"{failure} Using {kernel.name!r}, which may be slower.", RuntimeWarning, stacklevel=2)
            return Choice(kernel, rejected, measurement), packed
        reasons = "; ".join(f"{kernel!r} {reason}" for kernel, reason in rejected.items())
        raise ConsistencyError(f"No kernel computes layer {name!r} correctly on {device}: {reasons}.")

    def passes_grouped(
        self, name: str, stack: Stack, weight_of: Callable[[int], QuantizedWeight], dtype: torch.dtype
    ) -> bool:
        """Whether the grouped product is right, among groups of every size. Each weight has passed by itself."""
        kernel, spec, count = stack.kernel, stack.spec, stack.count
        device = next(iter(stack.packed.values())).device
        key = f"{kernel.name}, {count} groups", spec, device, dtype
        if self.stride is None or key in self._failed:
            return key not in self._failed
        plain = replace(stack, packed={part: tensor for part, tensor in stack.packed.items() if part != "order"})
        sizes = (
            [1]
            if key in self._swept
            else [1, *(edge + 1 for edge in kernel.row_thresholds(spec) if edge < LARGEST_GROUP)]
        )

        def among_others(group: int, x: Tensor) -> Tensor:
            # Every group's rows take turns, and the others' are negated, so that a row in the wrong place shows.
            groups = torch.arange(count, device=device).repeat(len(x))
            rows = x.to(device).repeat_interleave(count, 0)
            return multiply_groups(plain, rows.where(groups[:, None] == group, -rows), groups)[group::count]

        try:
            if key not in self._swept:
                _rehearse(partial(among_others, 0), sizes, spec.columns, device, dtype)
            for group in {count - 1} if key in self._swept else {0, count - 1}:
                probe = Probe(weight_of(group).without_order(), None, dtype, self.stride)
                probe.require(partial(among_others, group), sizes)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the experts can run one by one
            self._failed[key] = problem = f"failed on the experts of {name!r}: {first_line(error)}"
            warnings.warn(f"The grouped product of {kernel.name!r} {problem}. They run one by one.", RuntimeWarning, 2)
            return False
        self._swept.add(key)
        return True

    def _measure(
        self,
        kernel: Kernel,
        packed: Packed,
        weight: QuantizedWeight,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Measurement | None:
        if self.stride is None:
            return None
        started, spec, limit = time.perf_counter(), weight.spec, tolerance("kernel", dtype)
        key = kernel.name, spec, device, dtype
        row_counts, product = {PROBE_KINDS}, partial(multiply, kernel, packed, spec, bias=bias)
        if key not in self._swept:
            row_counts |= {1, *(edge + side for edge in kernel.row_thresholds(spec) for side in (0, 1))}
            _rehearse(product, row_counts, spec.columns, device, dtype)
        probe = Probe(weight, bias, dtype, self.stride)
        worst = probe.require(lambda x: product(x.to(device)), sorted(row_counts))
        if key not in self._swept:
            x = probe.inputs.to(device, copy=True)
            first, *again = (product(x).cpu() for _ in range(3))
            if not all(torch.equal(first, other) for other in again):
                raise ValueError("the same call gives different results")
        self._swept.add(key)
        return Measurement(worst, limit, tuple(sorted(row_counts)), len(probe.outputs), time.perf_counter() - started)
