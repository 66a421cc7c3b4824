"""Calibrated quantization in one forward pass, which needs no knowledge of the architecture.

The model runs once on the whole calibration batch, and each linear layer is quantized when the pass reaches it.
So, as in GPTQ, a layer is fitted to the inputs that the quantized layers before it really give. Only that layer's
dense weight is on the device.

Those inputs have drifted from the dense model's, and a layer can make up for some of that. To know the drift, the
batch starts with *reference rows*: copies of its first sequences, for which every layer gives the dense model's
outputs. So each layer's input, with one row for each token, is

    [ reference rows | paired rows | the other rows ]
      dense model      quantized model, on the whole batch

where the paired rows are the same tokens as the reference rows. For a layer with the dense weight W:

1. `drift` is the paired rows less the reference rows, and `output_drift = drift @ W.T` is what it adds to the outputs.
2. The `target` is W plus the damped least-squares change that cancels `output_drift`.
3. The quantizer rounds the target, guided by the Hessian of the quantized model's rows.
4. If that is further from the dense model's outputs than W rounded to nearest, the latter is kept.
5. The layer gives the quantized weight's outputs for the batch, and the dense model's for the reference rows.

Where rows cannot be paired, as inside an expert, all count as the quantized model's, and this is plain GPTQ.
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
from qbackend.nn.expert_layout import is_expert
from qbackend.nn.inputs import Batch, run_inputs

HESSIAN_ROWS = 4096  # tokens in one matmul
HESSIAN_BANDS = 8  # of columns; with more, more of the symmetric half is saved, but the matmuls get small
NARROWEST_BAND = 256
CORRECTION_DAMPING = 0.3  # a fraction of the Hessian's mean diagonal
# As a fraction of the reference rows' norm. Rows that are not the same tokens differ by more than their own size.
LARGEST_DRIFT = 0.7
# Calibration rightly gives up a little on ordinary tokens for the sake of huge ones, but not this multiple of
# squared error. On SmolLM2-135M, the most is 1.5.
TYPICAL_ERROR_MULTIPLE = 4.0


class _FinishedError(Exception):
    """Every layer is done, so the rest of the pass, with its large logits, can be left out."""


def measure_hessian(rows: Tensor) -> Hessian:
    """The mean outer product of a layer's inputs, which are `[num_tokens, in_features]`."""
    capture = partial(registry().backend(rows.device.type).capture, rows.device)
    return Hessian(_gram_matrix(rows).div_(len(rows)), capture, rows.dtype)


def _gram_matrix(rows: Tensor) -> Tensor:
    """`rows.T @ rows` in float32, computed from little more than the half below the diagonal."""
    width = rows.shape[1]
    gram = torch.empty(width, width, dtype=torch.float32, device=rows.device)
    band_width = max(NARROWEST_BAND, ceil_div(width, HESSIAN_BANDS))
    for start in range(0, width, band_width):
        stop = start + band_width
        band = _transposed_matmul(rows[:, start:stop], rows[:, :stop])
        gram[start:stop, :stop] = band
        gram[:start, start:stop] = band[:, :start].T
    return gram


def _transposed_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` in float32.

    Where a few tokens or features are huge, a 16-bit sum's rounding is as large as the damping, and can cancel it.
    """
    total = torch.zeros(left.shape[1], right.shape[1], dtype=torch.float32, device=left.device)
    for left_chunk, right_chunk in zip(left.split(HESSIAN_ROWS), right.split(HESSIAN_ROWS), strict=True):
        total.addmm_(left_chunk.float().T, right_chunk.float())
    return total


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


def _squared_token_errors(output_error: Tensor) -> Tensor:
    return torch.linalg.vector_norm(output_error, dim=1, dtype=torch.float32).square_()


def _is_worse(errors: Tensor, plain_errors: Tensor) -> bool:
    """Whether tokens' squared errors are above plain rounding's in total, or far above for the typical token.

    The total alone would show only the few huge tokens that many models have.
    """
    total_is_fine = errors.sum() <= plain_errors.sum()
    median_is_fine = errors.median() <= TYPICAL_ERROR_MULTIPLE * plain_errors.median()
    return not (total_is_fine and median_is_fine)  # so that NaN is worse


class _LayerInputs:
    """One input tensor and its statistics, which all the layers that read it, such as q, k and v, reuse."""

    def __init__(self, x: Tensor, dtype: torch.dtype, reference_fraction: Fraction) -> None:
        self._x = x
        self._version = x._version
        all_rows = x.reshape(-1, x.shape[-1])
        self.drift = self._measure_drift(all_rows, dtype, reference_fraction)
        self.num_paired = len(self.drift)  # also the number of reference rows
        self.rows = all_rows[self.num_paired :].to(dtype)  # the quantized model's, the paired ones first

    @staticmethod
    def _measure_drift(all_rows: Tensor, dtype: torch.dtype, reference_fraction: Fraction) -> Tensor:
        """The paired rows less the reference rows. It is empty if the rows do not pair up."""
        exact_count = len(all_rows) * reference_fraction
        count = int(exact_count) if exact_count.denominator == 1 else 0
        reference_rows = all_rows[:count]
        paired_rows = all_rows[count : 2 * count]
        drift = torch.sub(paired_rows, reference_rows, out=torch.empty_like(reference_rows, dtype=dtype))
        are_same_tokens = _norm(drift) < LARGEST_DRIFT * _norm(reference_rows)
        return drift if are_same_tokens else drift[:0]

    def is_of(self, x: Tensor) -> bool:
        """Whether `x` is the tensor that was measured, and has not been written to since."""
        return x is self._x and x._version == self._version

    @property
    def _paired_rows(self) -> Tensor:
        return self.rows[: self.num_paired]

    @cached_property
    def _paired_hessian(self) -> Hessian:
        return measure_hessian(self._paired_rows)

    @cached_property
    def hessian(self) -> Hessian:
        """Over all of the quantized model's rows."""
        if self.num_paired == len(self.rows):
            return self._paired_hessian  # so that the correction and the rounding can use the same factors
        hessian = measure_hessian(self.rows[self.num_paired :])
        if self.num_paired:
            hessian.matrix.lerp_(self._paired_hessian.matrix, self.num_paired / len(self.rows))
        return hessian

    def target(self, weight: Tensor, output_drift: Tensor) -> Tensor:
        """The weight that best gives the dense model's outputs from the drifted inputs."""
        if not self.num_paired:
            return weight
        gradient = _transposed_matmul(self._paired_rows, output_drift).div_(self.num_paired)
        return weight - self._paired_hessian.factor(CORRECTION_DAMPING).solve(gradient).T

    def output_error(self, weight: Tensor, quantized: QuantizedWeight, output_drift: Tensor) -> Tensor:
        """The paired rows' outputs less the dense model's. With no pairs, all rows' outputs less the dense layer's.

        For 8-bit weights this is no larger than a 16-bit matmul's rounding, so it cannot be found by subtracting
        two outputs, and has a matmul of its own.
        """
        weight_error = quantized.to(weight.device).decode().sub_(weight).to(self.rows)
        if not self.num_paired:
            return F.linear(self.rows, weight_error)
        return torch.addmm(output_drift, self._paired_rows, weight_error.T)

    def outputs(self, quantized: QuantizedWeight, output_error: Tensor) -> Tensor:
        """The dense model's outputs for the reference rows, and then the quantized model's for the batch."""
        count = self.num_paired
        out = self._x.new_empty((count + len(self.rows), quantized.spec.rows))
        out[count:] = F.linear(self.rows, quantized.to(out.device).decode().to(self.rows))
        # The reference rows' outputs are the paired rows' less their error, which saves a matmul.
        out[:count].copy_(output_error[:count]).neg_().add_(out[count : 2 * count])
        return out


@dataclass
class Calibration:
    """One calibration pass. `run` calls the model, whose linear layers must hand their work to `multiply`."""

    dense_weight: Callable[[str], Tensor]  # reads a layer's weight, by its name
    quantize: Callable[[str, Tensor, Hessian | None], QuantizedWeight]
    names: Collection[str]  # the layers to quantize
    matmul_dtype: torch.dtype
    sequences_per_reference: int  # one sequence in this many also runs through the dense weights
    quantized: dict[str, QuantizedWeight] = field(default_factory=dict)
    harmed: list[str] = field(default_factory=list)  # layers that calibration made worse, so are rounded to nearest
    _reference_fraction: Fraction = Fraction(0)  # of all the rows that a layer gets
    _last_inputs: _LayerInputs | None = None

    def run(self, model: nn.Module, batch: Batch) -> dict[str, QuantizedWeight]:
        """Quantize the layers that the batch reaches, and return their weights."""
        num_sequences = len(next(iter(batch.values())))
        num_references = ceil_div(num_sequences, self.sequences_per_reference)
        self._reference_fraction = Fraction(num_references, num_references + num_sequences)
        try:
            run_inputs(model, {key: torch.cat([x[:num_references], x]) for key, x in batch.items()})
        except _FinishedError:
            pass
        except (QBackendError, torch.OutOfMemoryError):
            raise
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise OptionError(f"The model cannot run on the calibration data: {first_line(error)}") from error
        return self.quantized

    def multiply(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        """A layer's forward, which also quantizes the layer on its first call."""
        weight = self.dense_weight(name).to(x.device, torch.float32)
        if name not in self.names:
            return F.linear(x, weight.to(x.dtype), bias)
        inputs = self._inputs_of(name, x)
        output_drift = F.linear(inputs.drift, weight.to(self.matmul_dtype))
        if name in self.quantized:
            output_error = inputs.output_error(weight, self.quantized[name], output_drift)
        else:
            self.quantized[name], output_error = self._fit(name, weight, inputs, output_drift)
            if len(self.quantized) == len(self.names):
                raise _FinishedError
        out = inputs.outputs(self.quantized[name], output_error).view(*x.shape[:-1], -1)
        return out if bias is None else out.add_(bias)

    def _inputs_of(self, name: str, x: Tensor) -> _LayerInputs:
        if self._last_inputs is None or not self._last_inputs.is_of(x):
            self._last_inputs = None  # frees the last layer's statistics first
            # An expert gets only the tokens that were routed to it, so its rows do not pair up.
            reference_fraction = Fraction(0) if is_expert(name) else self._reference_fraction
            self._last_inputs = _LayerInputs(x, self.matmul_dtype, reference_fraction)
        return self._last_inputs

    def _fit(
        self, name: str, weight: Tensor, inputs: _LayerInputs, output_drift: Tensor
    ) -> tuple[QuantizedWeight, Tensor]:
        """The calibrated weight, or the one rounded to nearest if that is better, and its output error.

        They are judged on the inputs themselves, since a faulty Hessian would favour its own result.
        """
        if not inputs.hessian.energy.isfinite().all():
            raise OptionError(f"The calibration inputs of layer {name!r} are not finite.")
        fitted = self.quantize(name, inputs.target(weight, output_drift), inputs.hessian)
        plain = self.quantize(name, weight, None)
        plain_errors = _squared_token_errors(inputs.output_error(weight, plain, output_drift))
        output_error = inputs.output_error(weight, fitted, output_drift)
        if _is_worse(_squared_token_errors(output_error), plain_errors):
            self.harmed.append(name)
            return plain, inputs.output_error(weight, plain, output_drift)
        return fitted, output_error
