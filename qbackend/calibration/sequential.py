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

from qbackend.core.registry import registry
from qbackend.core.rounding import Hessian
from qbackend.core.weights import QuantizedWeight, ceil_div
from qbackend.errors import OptionError, QBackendError, first_line
from qbackend.nn.inputs import Batch, run_inputs

HESSIAN_ROWS = 4096  # in one product
HESSIAN_BANDS = 8  # of columns; with more, more of the symmetric half is saved, but products get small
CORRECTION_DAMPING = 0.3  # a share of the Hessian's mean diagonal
# Calibration rightly gives up a little on ordinary tokens to serve huge ones, but not this multiple of squared error.
# On SmolLM2-135M, the most is 1.5.
TYPICAL_ERROR_MULTIPLE = 4.0


class _FinishedError(Exception):
    """Every layer is done, so the rest of the pass, with its large logits, can be left out."""


def _sum_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` in float32.

    Where a few tokens or features are huge, a 16-bit sum's rounding is as large as the damping, and can cancel it.
    """
    total = torch.zeros(left.shape[1], right.shape[1], dtype=torch.float32, device=left.device)
    for first, second in zip(left.split(HESSIAN_ROWS), right.split(HESSIAN_ROWS), strict=True):
        total.addmm_(first.float().T, second.float())
    return total


def _sum_outer_products(rows: Tensor) -> Tensor:
    """`_sum_products(rows, rows)`, from little more than the half below the diagonal."""
    width = rows.shape[1]
    total = torch.empty(width, width, dtype=torch.float32, device=rows.device)
    band = max(256, ceil_div(width, HESSIAN_BANDS))
    for start in range(0, width, band):
        stop = start + band
        part = _sum_products(rows[:, start:stop], rows[:, :stop])
        total[start:stop, :stop] = part
        total[:start, start:stop] = part[:, :start].T
    return total


def _token_errors(gap: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gap, dim=1, dtype=torch.float32).square_()


def _is_worse(errors: Tensor, plain_errors: Tensor) -> bool:
    """Whether tokens' squared errors are above plain rounding's in all, or far above for the typical token.

    The sum alone would show only the few huge tokens that many models have.
    """
    in_all = errors.sum() <= plain_errors.sum()
    typically = errors.median() <= TYPICAL_ERROR_MULTIPLE * plain_errors.median()
    return not (in_all and typically)  # so that NaN is worse


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


def measure_hessian(rows: Tensor) -> Hessian:
    capture = partial(registry().backend(rows.device.type).capture, rows.device)
    return Hessian(_sum_outer_products(rows).div_(len(rows)), capture, rows.dtype)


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

    def gap(self, weight: Tensor, quantized: QuantizedWeight, surplus: Tensor) -> Tensor:
        """How far outputs are from the dense model's for the rows with twins, or from the dense layer's if none has.

        For 8-bit weights it is no larger than a 16-bit product's rounding, so it has a product of its own.
        """
        change = quantized.to(weight.device).decode().sub_(weight).to(self.rows)
        if not len(surplus):
            return F.linear(self.rows, change)
        return torch.addmm(surplus, self.rows[: len(surplus)], change.T)

    def outputs(self, quantized: QuantizedWeight, gap: Tensor) -> Tensor:
        """The dense model's outputs for the twins, and then the quantized model's."""
        twins = len(self.drift)
        out = self.x.new_empty((twins + len(self.rows), quantized.spec.rows))
        out[twins:] = F.linear(self.rows, quantized.to(out.device).decode().to(self.rows))
        out[:twins].copy_(gap[:twins]).neg_().add_(out[twins : 2 * twins])
        return out


@dataclass
class Calibration:
    """The batch goes through the quantized weights, and beside it, twins of its first sequences through the dense."""

    dense: Callable[[str], Tensor]
    quantize: Callable[[str, Tensor, Hessian | None], QuantizedWeight]
    names: Collection[str]
    dtype: torch.dtype  # of the products
    sequences_to_a_twin: int
    done: dict[str, QuantizedWeight] = field(default_factory=dict)
    harmed: list[str] = field(default_factory=list)  # layers left to plain rounding, which served them better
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
        if name in self.done:
            gap = inputs.gap(weight, self.done[name], surplus)
        else:
            self.done[name], gap = self._fit(name, weight, inputs, surplus)
            if len(self.done) == len(self.names):
                raise _FinishedError
        out = inputs.outputs(self.done[name], gap).view(*x.shape[:-1], -1)
        return out if bias is None else out.add_(bias)

    def _fit(self, name: str, weight: Tensor, inputs: _Inputs, surplus: Tensor) -> tuple[QuantizedWeight, Tensor]:
        """The calibrated weight, or the plainly rounded one if that is better, and its gap.

        They are judged on the inputs themselves, since a faulty Hessian would favour its own result.
        """
        if not inputs.hessian.energy.isfinite().all():
            raise OptionError(f"The calibration inputs of layer {name!r} are not finite.")
        fitted = self.quantize(name, inputs.target(weight, surplus), inputs.hessian)
        plain = self.quantize(name, weight, None)
        plain_errors = _token_errors(inputs.gap(weight, plain, surplus))
        gap = inputs.gap(weight, fitted, surplus)
        if not _is_worse(_token_errors(gap), plain_errors):
            return fitted, gap
        self.harmed.append(name)
        return plain, inputs.gap(weight, plain, surplus)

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
