"""Chooses each layer's kernel, and proves it against the CPU reference on the same codes."""

import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from qbackend.checks.probe import PROBE_KINDS, Probe
from qbackend.checks.tolerances import coarsest, limits, tolerance
from qbackend.core.kernel import Kernel, Packed
from qbackend.core.registry import registry
from qbackend.core.stacks import WeightStack
from qbackend.core.weights import QuantizedWeight, WeightSpec, ceil_div
from qbackend.core.widening import form_for, widen
from qbackend.errors import ConsistencyError, PlacementError, first_line
from qbackend.nn import stack_parts
from qbackend.nn.functional import multiply
from qbackend.nn.selection import Choice, Measurement
from qbackend.nn.stack_parts import QuantizedPart
from qbackend.utils.dtypes import dtype_name

LARGEST_GROUP = 256  # rows for each expert at once; more would take hundreds of megabytes
EXPERT_FACTORS = (1.0, -1.0, 2.0)

Held = TypeVar("Held")  # a weight, as a kernel holds it


class KernelKey(NamedTuple):
    """What layers have in common when a kernel runs them with the same code."""

    kernel: str
    spec: WeightSpec
    device: torch.device
    dtype: torch.dtype
    precision: torch.dtype | None  # the kernel's
    experts: int = 0  # in a grouped matmul


def _precompile(matmul: Callable[[Tensor], Tensor], row_counts: Iterable[int], key: KernelKey) -> None:
    """Let the backend compile the programs for all these batch sizes together."""

    def work() -> None:
        for num_tokens in row_counts:
            matmul(torch.zeros(num_tokens, key.spec.columns, dtype=key.dtype, device=key.device))

    registry().backend(key.device.type).rehearse(key.device, work)


def _require_repeatable(matmul: Callable[[Tensor], Tensor], x: Tensor) -> None:
    results = [matmul(x).cpu() for _ in range(3)]
    if not all(torch.equal(results[0], result) for result in results[1:]):
        raise ValueError("the same call gives different results")


def _multiply_by_all(part: QuantizedPart, x: Tensor) -> Tensor:
    """`x` times every expert of a part, in one grouped matmul, with their outputs side by side."""
    count = len(part.experts)
    groups = torch.arange(count, device="cpu").repeat(len(x))
    # Each expert's rows differ from its neighbours' by an exact factor, so that a row in the wrong place shows.
    factors = torch.tensor(EXPERT_FACTORS, dtype=x.dtype, device="cpu")[groups % len(EXPERT_FACTORS), None].to(x.device)
    rows = x[:, None].expand(-1, count, -1).flatten(0, 1) * factors
    return (stack_parts.multiply_part(part, rows, groups.to(x.device)) / factors).reshape(len(x), -1)


@dataclass
class KernelChecker:
    """Selects and checks the kernels of one model's layers.

    The first layer of each shape is swept: it is tried at every batch size at which the kernel changes method. Later
    ones are tried at one size. One output feature in every `stride` is compared, and None skips the check.
    A kernel may be less exact than the compute dtype only if it is as exact as `precision`.
    """

    stride: int | None = 1
    precision: torch.dtype | None = None
    _swept: set[KernelKey] = field(default_factory=set)
    _failed: dict[KernelKey, str] = field(default_factory=dict)

    @classmethod
    def for_model(cls, check: bool | str, weights: int, precision: torch.dtype | None = None) -> "KernelChecker":
        """The checker for `load`'s `check` option, and a model with this many quantized weights."""
        if check == "full":
            return cls(1, precision)
        if not check:
            return cls(None, precision)
        return cls(max(1, ceil_div(weights, limits()["reference_weights"])), precision)

    def select_kernel(
        self, name: str, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> tuple[Choice, Packed]:
        """The best kernel that accepts a weight and passes, and the weight as that kernel holds it."""
        weight = weight.without_order().to(registry().backend(device.type).work_device(device))

        def attempt(kernel: Kernel, key: KernelKey) -> tuple[Measurement | None, Packed]:
            held = widen(weight, key.spec)
            packed = {label: tensor.to(device) for label, tensor in kernel.prepare(held).items()}
            return self._measure_linear(kernel, packed, weight, bias, key), packed

        return self._first_to_pass(name, weight.spec, device, dtype, attempt)

    def select_stack_kernel(
        self, name: str, weights: WeightStack, device: torch.device, dtype: torch.dtype
    ) -> tuple[Choice, list[QuantizedPart]]:
        """The same for a stack of experts, which the kernel holds without their column orders."""
        weights = replace(weights, order=None).to(registry().backend(device.type).work_device(device))

        def attempt(kernel: Kernel, key: KernelKey) -> tuple[Measurement | None, list[QuantizedPart]]:
            measurements = []
            parts = []
            for part in stack_parts.pack(kernel, widen(weights, key.spec), device, dtype):
                is_whole = len(part.experts) == len(weights)
                own_weights = weights if is_whole else WeightStack.of([weights[index] for index in part.experts])
                measurement, checked_part = self._measure_part(name, part, own_weights, key)
                measurements.append(measurement)
                parts.append(checked_part)
            return Measurement.overall(measurements), parts

        return self._first_to_pass(name, weights.spec, device, dtype, attempt, is_stack=True)

    def _first_to_pass(
        self,
        name: str,
        spec: WeightSpec,
        device: torch.device,
        dtype: torch.dtype,
        attempt: Callable[[Kernel, KernelKey], tuple[Measurement | None, Held]],
        is_stack: bool = False,
    ) -> tuple[Choice, Held]:
        """Try the kernels in order. `attempt` packs the key's form of the weight and checks it, and raises if wrong."""
        backend = registry().backend(device.type)
        rejected: dict[str, str] = {}
        failures = []
        for kernel in registry().kernels_for(device):
            key = KernelKey(kernel.name, spec, device, dtype, kernel.precision)
            try:
                with backend.guard(device), torch.no_grad():
                    form = "takes no experts" if is_stack and not kernel.takes_experts else self._form_for(kernel, key)
                    if isinstance(form, str):
                        rejected[kernel.name] = form
                        continue
                    measurement, held = attempt(kernel, key._replace(spec=form))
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
            return Choice(kernel, form, rejected, measurement), held
        reasons = "; ".join(f"{kernel!r} {reason}" for kernel, reason in rejected.items())
        raise ConsistencyError(f"No kernel computes layer {name!r} correctly on {device}: {reasons}.")

    def _form_for(self, kernel: Kernel, key: KernelKey) -> WeightSpec | str:
        """The form in which a kernel takes such a weight, or why it is passed over."""
        needed = coarsest(key.dtype, self.precision)
        if (offered := coarsest(needed, kernel.precision)) != needed:
            return f"is only as exact as {dtype_name(offered)}"
        return self._failed.get(key) or form_for(kernel, key.spec, key.device, key.dtype)

    def _measure_part(
        self, name: str, part: QuantizedPart, weights: WeightStack, key: KernelKey
    ) -> tuple[Measurement | None, QuantizedPart]:
        """Check every expert of a part. If only the grouped matmul is wrong, the part returned runs without it."""
        kernel = part.stack.kernel
        grouped_key = key._replace(experts=len(part.experts))
        has_grouped_matmul = type(kernel).multiply_groups is not Kernel.multiply_groups
        failure = None
        if has_grouped_matmul and grouped_key not in self._failed:
            thresholds = [edge for edge in kernel.row_thresholds(key.spec) if edge < LARGEST_GROUP]
            sweep = [1, *(edge + 1 for edge in thresholds)]
            try:
                return self._measure(partial(_multiply_by_all, part), weights, None, grouped_key, sweep), part
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the experts can run one by one
                failure = f"failed on the experts of {name!r}: {first_line(error)}"

        part = replace(part, is_grouped=not has_grouped_matmul)
        if key not in self._swept:
            _, packed, _ = stack_parts.single(part.stack, 0)
            self._measure_linear(kernel, packed, weights[0], None, key)
        measurement = self._measure(partial(_multiply_by_all, part), weights, None, key, sweep=[])
        if failure:
            self._failed[grouped_key] = failure
            message = f"The grouped matmul of {kernel.name!r} {failure}. They run one by one."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return measurement, part

    def _measure_linear(
        self, kernel: Kernel, packed: Packed, weight: QuantizedWeight, bias: Tensor | None, key: KernelKey
    ) -> Measurement | None:
        sweep = [1, *(edge + step for edge in kernel.row_thresholds(key.spec) for step in (0, 1))]
        return self._measure(partial(multiply, kernel, packed, key.spec, bias=bias), weight, bias, key, sweep)

    def _measure(
        self,
        matmul: Callable[[Tensor], Tensor],
        weight: QuantizedWeight | WeightStack,
        bias: Tensor | None,
        key: KernelKey,
        sweep: list[int],
    ) -> Measurement | None:
        """Compare a matmul with the reference, and the first of its kind at the sizes in `sweep`. Raises if wrong."""
        if self.stride is None:
            return None
        started = time.perf_counter()
        row_counts = {PROBE_KINDS}
        needs_sweep = key not in self._swept
        if needs_sweep:
            row_counts.update(sweep)
            _precompile(matmul, row_counts, key)
        probe = Probe(weight, bias, key.dtype, self.stride)
        limit = tolerance("kernel", coarsest(key.dtype, key.precision))
        error = probe.require(lambda x: matmul(x.to(key.device)), sorted(row_counts), limit)
        if needs_sweep:
            _require_repeatable(matmul, probe.inputs.to(key.device, copy=True))
        self._swept.add(key)
        return Measurement(
            error=error,
            tolerance=limit,
            row_counts=tuple(sorted(row_counts)),
            outputs=len(probe.outputs),
            seconds=time.perf_counter() - started,
        )
