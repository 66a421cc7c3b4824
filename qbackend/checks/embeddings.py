"""Chooses the kernel that holds a quantized embedding, and proves that it looks up exactly the reference's rows."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from qbackend.checks.kernels import KernelChecker, KernelKey
from qbackend.core.kernel import Kernel, Packed
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import first_line
from qbackend.nn import functional
from qbackend.nn.selection import Choice

SAMPLED_ROWS = 257


@dataclass
class LookUpChecker(KernelChecker):
    """Selects among the kernels that define `look_up`, and checks that in place of the matmul."""

    def can_look_up(self, choice: Choice, packed: Packed, dtype: torch.dtype) -> bool:
        """Whether the kernel that a head was given can also serve the embedding that is tied to it."""
        kernel = choice.kernel
        if not kernel.looks_up:
            return False
        try:
            if self.stride is not None:
                _require_same_rows(kernel, packed, choice.spec, functional.restore(kernel, packed, choice.spec), dtype)
        except Exception as error:  # a kernel that cannot run gives way, as a wrong one does
            message = f"Kernel {kernel.name!r} cannot look rows up: {first_line(error)}. The embedding keeps a copy."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return False
        return True

    def _form_for(self, kernel: Kernel, key: KernelKey) -> WeightSpec | str:
        return super()._form_for(kernel, key) if kernel.looks_up else "does not look rows up"

    def _measure_linear(
        self, kernel: Kernel, packed: Packed, weight: QuantizedWeight, bias: Tensor | None, key: KernelKey
    ) -> None:
        if self.stride is not None:
            _require_same_rows(kernel, packed, key.spec, weight, key.dtype)


def _require_same_rows(
    kernel: Kernel, packed: Packed, spec: WeightSpec, weight: QuantizedWeight, dtype: torch.dtype
) -> None:
    """Raise `ValueError` unless a sample of rows, with the first and the last, has the values of `weight`'s."""
    drawn = torch.randint(spec.rows, (SAMPLED_ROWS,), generator=torch.Generator().manual_seed(0), device="cpu")
    rows = torch.cat([drawn, drawn.new_tensor([0, spec.rows - 1])])
    expected = weight.take_rows(rows.to(weight.codes.device)).to("cpu").decode().to(dtype)
    device = next(iter(packed.values())).device
    for count in (1, len(rows)):
        found = functional.look_up(kernel, packed, spec, rows[:count].to(device), dtype)
        if found.dtype != dtype or not torch.equal(found.cpu(), expected[:count]):
            raise ValueError("its rows differ from the reference")
