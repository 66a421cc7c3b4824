"""Quantizes a model's layers in the order that one forward pass reaches them.

Each layer sees the whole calibration batch, as the already quantized layers before it have shaped it,
and can be fitted to the outputs of the dense model. Only that layer's dense weight is on the
device. This needs no knowledge of the architecture.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qbackend.errors import OptionError, QBackendError, first_line
from qbackend.registry import registry
from qbackend.rounding import Hessian
from qbackend.taps import Batch, run_inputs
from qbackend.weights import QuantizedWeight, ceil_div

HESSIAN_ROWS = 4096  # in one product
CORRECTION_DAMPING = 0.3  # a share of the Hessian's mean diagonal


class _FinishedError(Exception):
    """Every layer is done, so the rest of the pass, with its large logits, can be left out."""


def _sum_products(left: Tensor, right: Tensor) -> Tensor:
    total = torch.zeros(left.shape[1], right.shape[1], dtype=torch.float32, device=left.device)
    for first, second in zip(left.split(HESSIAN_ROWS), right.split(HESSIAN_ROWS), strict=True):
        total += (rounded := first.T @ second)
        if rounded.dtype != total.dtype:
            # Where a few tokens are huge, a 16-bit sum's rounding is as large as the damping, and can cancel it.
            total += rounded.addmm_(first.T, second, beta=-1)
    return total


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


def measure_hessian(rows: Tensor) -> Hessian:
    capture = partial(registry().backend(rows.device.type).capture, rows.device)
    return Hessian(_sum_products(rows, rows).div_(len(rows)), capture, rows.dtype)


class _Inputs:
    """What reaches a layer: rows shaped by the quantized layers, and how the first have drifted from their twins."""

    def __init__(self, x: Tensor, dtype: torch.dtype, twin_share: Fraction) -> None:
        self.x, self.version = x, x._version
        rows = x.reshape(-1, x.shape[-1])
        count = len(rows) * twin_share
        twins = rows[: int(count) if count.denominator == 1 else 0]
        drift = torch.sub(rows[len(twins) : 2 * len(twins)], twins, out=torch.empty_like(twins, dtype=dtype))
        # Rows that are not the same tokens differ by more than their own size.
        self.drift = drift if _length(drift) < 0.7 * _length(twins) else drift[:0]
        self.rows = rows[len(self.drift) :].to(dtype)

    @cached_property
    def _twin_hessian(self) -> Hessian:
        return measure_hessian(self.rows[: len(self.drift)])

    @cached_property
    def hessian(self) -> Hessian:
        twins = len(self.drift)
        if twins == len(self.rows):
            return self._twin_hessian  # so that the correction and the rounding can share its factors
        found = measure_hessian(self.rows[twins:])
        if twins:
            found.matrix.lerp_(self._twin_hessian.matrix, twins / len(self.rows))
        return found

    def target(self, weight: Tensor, surplus: Tensor) -> Tensor:
        """The weight that best gives the dense model's outputs, when the drift adds `surplus` to them."""
        if not len(surplus):
            return weight
        slope = _sum_products(self.rows[: len(surplus)], surplus).div_(len(surplus))
        return weight - self._twin_hessian.factor(CORRECTION_DAMPING).solve(slope).T

    def outputs(self, weight: Tensor, decoded: Tensor, surplus: Tensor) -> Tensor:
        """The dense model's outputs for the twins, and then the quantized model's."""
        twins, out = len(surplus), self.x.new_empty((len(surplus) + len(self.rows), len(weight)))
        out[twins:] = F.linear(self.rows, decoded.to(self.rows))
        # The gap that 8-bit weights make is no larger than a 16-bit product's rounding, so it has a product of its own.
        gap = surplus.addmm_(self.rows[:twins], (decoded - weight).T.to(self.rows))
        out[:twins].copy_(gap).neg_().add_(out[twins : 2 * twins])
        return out


@dataclass
class Calibration:
    """The batch goes through the quantized weights, and beside it, twins of its first sequences through the dense."""

    dense: Callable[[str], Tensor]
    quantize: Callable[[str, Tensor, Hessian], QuantizedWeight]
    names: Collection[str]
    dtype: torch.dtype  # of the products
    sequences_to_a_twin: int
    done: dict[str, QuantizedWeight] = field(default_factory=dict)
    _twin_share: Fraction = Fraction(0)
    _last: _Inputs | None = None

    def multiply(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.dense(name).to(x.device, torch.float32)
        if name not in self.names:
            return F.linear(x, weight.to(x.dtype), bias)
        if self._last is None or self._last.x is not x or self._last.version != x._version:
            self._last = None  # frees the last layer's statistics first
            self._last = _Inputs(x, self.dtype, Fraction(0) if ".experts." in name else self._twin_share)
        inputs = self._last
        surplus = F.linear(inputs.drift, weight.to(self.dtype))
        if name not in self.done:
            if not inputs.hessian.energy.isfinite().all():
                raise OptionError(f"The calibration inputs of layer {name!r} are not finite.")
            self.done[name] = self.quantize(name, inputs.target(weight, surplus), inputs.hessian)
            if len(self.done) == len(self.names):
                raise _FinishedError
        out = inputs.outputs(weight, self.done[name].to(x.device).decode(), surplus).view(*x.shape[:-1], -1)
        return out if bias is None else out.add_(bias)

    def run(self, model: nn.Module, batch: Batch) -> dict[str, QuantizedWeight]:
        """The weights of the layers that the batch reaches. The model's layers must hand their work to `multiply`."""
        sequences = len(next(iter(batch.values())))
        twins = ceil_div(sequences, self.sequences_to_a_twin)
        self._twin_share = Fraction(twins, twins + sequences)
        try:
            run_inputs(model, {key: torch.cat([x[:twins], x]) for key, x in batch.items()})
        except _FinishedError:
            pass
        except (QBackendError, torch.OutOfMemoryError):
            raise
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise OptionError(f"The model cannot run on the calibration data: {first_line(error)}") from error
        return self.done
