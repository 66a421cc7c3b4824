"""What the kernel cases work with: the kernel under test, a layer that it holds, and guards against stray writes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from qbackend.checks.tolerances import coarsest, output_error, tolerance
from qbackend.conformance.case import NotRunError, require
from qbackend.conformance.samples import SpecFor, random_weight
from qbackend.core.backend import Backend
from qbackend.core.kernel import Kernel, Packed
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight, WeightSpec, round_inputs
from qbackend.core.widening import form_for
from qbackend.nn import functional

Shape = tuple[int, int]  # out_features and in_features

SHAPE = (144, 1152)  # neither a power of two, and both whole numbers of the usual groups
SMALL_SHAPE = (64, 256)
GUARD_BYTES = 2**16


@dataclass
class Subject:
    """One kernel under test, on one device, with one encoding and one compute dtype."""

    kernel: Kernel
    device: torch.device
    spec_for: SpecFor
    dtype: torch.dtype

    @property
    def backend(self) -> Backend:
        """The device's backend."""
        return registry().backend(self.device.type)

    def form(self, shape: Shape) -> WeightSpec | str:
        """The form in which the kernel is given a weight of this shape, or why it refuses one."""
        return form_for(self.kernel, self.spec_for(*shape), self.device, self.dtype)

    @property
    def limit(self) -> float:
        """The largest error that an output may have."""
        return tolerance("kernel", coarsest(self.dtype, self.kernel.precision))

    def specs(self, shapes: Iterable[Shape]) -> list[WeightSpec]:
        """The forms of those shapes that the kernel accepts. If it accepts none, the case is not run."""
        forms = [self.form(shape) for shape in shapes]
        specs = [form for form in forms if isinstance(form, WeightSpec)]
        if not specs:
            raise NotRunError(f"the kernel {forms[0]}")
        return specs

    def layers(self, shapes: Iterable[Shape]) -> list["Layer"]:
        """A random layer of each shape that the kernel accepts."""
        return [Layer(self, random_weight(spec)) for spec in self.specs(shapes)]

    def layer(self) -> "Layer":
        """A random layer of the usual shape."""
        return self.layers([SHAPE])[0]

    def small_layer(self) -> "Layer":
        """A random layer of the small shape, or of the usual one if the kernel refuses that."""
        return Layer(self, random_weight(self.specs([SMALL_SHAPE, SHAPE])[0]))

    def prepare(self, weight: QuantizedWeight) -> Packed:
        """Repack a weight into the kernel's layout, on the device."""
        with self.backend.guard(self.device):
            packed = self.kernel.prepare(weight.to(self.backend.work_device(self.device)))
        return {name: tensor.to(self.device) for name, tensor in packed.items()}


class Layer:
    """A weight as the kernel holds it, beside its exact values in float64. Calling it runs the kernel."""

    def __init__(self, subject: Subject, weight: QuantizedWeight) -> None:
        self.subject = subject
        self.weight = weight
        self.dense = weight.decode().double()
        self.packed = subject.prepare(weight)

    def inputs(self, *batch_shape: int) -> Tensor:
        """Random activations of shape `[*batch_shape, in_features]`."""
        return torch.randn(*batch_shape, self.weight.spec.columns).to(self.subject.dtype).to(self.subject.device)

    def bias(self) -> Tensor:
        """A random bias."""
        return torch.randn(self.weight.spec.rows).to(self.subject.dtype).to(self.subject.device)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.multiply(self.subject.kernel, self.packed, self.weight.spec, x, bias)

    def verify(self, x: Tensor, bias: Tensor | None = None, result: Tensor | None = None) -> None:
        """Fail unless `result` is the right output for `x`. Without a result, run the kernel to get one."""
        if result is None:
            result = self(x, bias)
        spec = self.weight.spec
        where = f"for {list(x.shape[:-1])} rows by {spec.rows} x {spec.columns}"
        matches_input = result.dtype == x.dtype and result.device == x.device
        require(matches_input, f"it gave {result.dtype} on {result.device} {where}")

        rows = x.cpu().reshape(-1, spec.columns)
        if spec.fp8_inputs:
            rows = round_inputs(rows)
        rows = rows.double()
        error = output_error(
            result.reshape(-1, spec.rows),
            exact=rows @ self.dense.T,
            squares=rows.square() @ self.dense.square().T,
            norms=rows.norm(dim=1, keepdim=True),
            bias=bias,
        )
        limit = self.subject.limit
        require(error <= limit, f"the error is {error:.3g} {where}, and the limit is {limit:g}")


class _GuardedAllocations(TorchDispatchMode):
    """Puts every uninitialized tensor in the middle of a larger one, filled with bytes that read as NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.guards: list[Tensor] = []

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ not in ("empty", "new_empty", "empty_like") or not result.is_contiguous():
            return result
        padded = torch.full((result.nbytes + 2 * GUARD_BYTES,), 0xFF, dtype=torch.uint8, device=result.device)
        self.guards += [padded[:GUARD_BYTES], padded[-GUARD_BYTES:]]
        return padded[GUARD_BYTES:-GUARD_BYTES].view(result.dtype).view(result.shape)


def guarded(work: Callable[[], Tensor], num_tokens: int) -> Tensor:
    """Run `work`, and fail if it writes outside a tensor that it allocates."""
    with _GuardedAllocations() as allocations:
        result = work()
    is_intact = all((guard.cpu() == 0xFF).all() for guard in allocations.guards)
    require(is_intact, f"it wrote out of bounds at {num_tokens} rows")
    return result
