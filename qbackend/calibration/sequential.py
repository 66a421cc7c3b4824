"""Quantizes a model's layers in the order that one forward pass reaches them.

Each layer sees the whole calibration batch, as the already quantized layers before it have shaped it,
and can be fitted to the outputs of the dense model. Only that layer's dense weight is on the
device. This needs no knowledge of the architecture.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qbackend.errors import OptionError, QBackendError, first_line
from qbackend.registry import registry
from qbackend.rounding import Hessian
from qbackend.taps import Batch, run_inputs
from qbackend.weights import QuantizedWeight

HESSIAN_ROWS = 4096  # in one product
CORRECTION_DAMPING = 0.3  # a share of the Hessian's mean diagonal


class _FinishedError(Exception):
    """Every layer is done, so the rest of the pass, with its large logits, can be left out."""


def _mean_product(left: Tensor, right: Tensor) -> Tensor:
    # Bfloat16 products are several times quicker, and round far less than damping adds. Float16 ones would overflow.
    dtype = torch.bfloat16 if left.dtype == torch.bfloat16 else torch.float32
    total = torch.zeros(left.shape[1], right.shape[1], dtype=torch.float32, device=left.device)
    for first, second in zip(left.split(HESSIAN_ROWS), right.split(HESSIAN_ROWS), strict=True):
        total += first.to(dtype).T @ second.to(dtype)
    return total.div_(len(left))


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


def measure_hessian(x: Tensor) -> Hessian:
    rows = x.reshape(-1, x.shape[-1])
    return Hessian(_mean_product(rows, rows), partial(registry().backend(x.device.type).capture, x.device))


class _Inputs:
    """What reaches a layer: rows shaped by the quantized layers before it, and perhaps the dense model's too."""

    def __init__(self, x: Tensor, paired: bool) -> None:
        self.x, self.version = x, x._version
        rows = x.reshape(-1, x.shape[-1])
        dense, drifted = rows.chunk(2) if paired and len(rows) % 2 == 0 else (rows, rows)
        drift = dense - drifted
        # Halves that are not the same tokens, as with routed experts, differ by more than their own size.
        self.paired = paired and len(rows) % 2 == 0 and bool(_length(drift) < 0.7 * _length(dense))
        self.hessian = measure_hessian(drifted if self.paired else rows)
        self.correction = None
        if self.paired and self.hessian.energy.isfinite().all():
            damped = self.hessian.matrix.clone()
            damped.diagonal().add_(self.hessian.ridge(CORRECTION_DAMPING))
            self.correction = torch.linalg.solve(damped, _mean_product(drifted, drift)).T

    def target(self, weight: Tensor) -> Tensor:
        """The weight that, from the drifted inputs, best gives the dense model's outputs."""
        return weight if self.correction is None else weight.float().addmm(weight.float(), self.correction)


@dataclass
class Calibration:
    """If `paired`, the batch goes through twice over: first by the dense weights, then by the quantized ones."""

    dense: Callable[[str], Tensor]
    quantize: Callable[[str, Tensor, Hessian], QuantizedWeight]
    names: Collection[str]
    paired: bool
    done: dict[str, QuantizedWeight] = field(default_factory=dict)
    _last: _Inputs | None = None

    def multiply(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        paired, weight = self.paired and ".experts." not in name, self.dense(name).to(x.device)
        if name not in self.names:
            return F.linear(x, weight.to(x.dtype), bias)
        if name not in self.done:
            if self._last is None or self._last.x is not x or self._last.version != x._version:
                self._last = None  # frees the last layer's statistics first
                self._last = _Inputs(x, paired)
            if not self._last.hessian.energy.isfinite().all():
                raise OptionError(f"The calibration inputs of layer {name!r} overflow {x.dtype}. Use a wider dtype.")
            self.done[name] = self.quantize(name, self._last.target(weight), self._last.hessian)
            if len(self.done) == len(self.names):
                raise _FinishedError
        weights = [weight] * (paired and len(x) % 2 == 0) + [self.done[name].to(x.device).decode()]
        parts = zip(x.chunk(len(weights)), weights, strict=True)
        return torch.cat([F.linear(part, one.to(x.dtype), bias) for part, one in parts])

    def run(self, model: nn.Module, batch: Batch) -> dict[str, QuantizedWeight]:
        """The weights of the layers that the batch reaches. The model's layers must hand their work to `multiply`."""
        try:
            run_inputs(model, {key: torch.cat([x] * (1 + self.paired)) for key, x in batch.items()})
        except _FinishedError:
            pass
        except (QBackendError, torch.OutOfMemoryError):
            raise
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise OptionError(f"The model cannot run on the calibration data: {first_line(error)}") from error
        return self.done
