"""Chooses a weight's codes for given scales, by rounding to nearest or by GPTQ. Every quantizer uses this."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.packing import pack_codes
from qbackend.core.weights import E4M3_MAX, QuantizedWeight, WeightSpec
from qbackend.utils.threads import limited_threads

GPTQ_BATCH = 128  # the columns that take the errors of all earlier batches in one matmul
GPTQ_SUB_BATCH = 16  # likewise within a batch, so that the step for a single column is small
SMALLEST_SCALE = 1e-38

Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]  # `Backend.capture`, bound to one device


def block_absmax(weight: Tensor, spec: WeightSpec) -> Tensor:
    """The largest magnitude in each block of a weight, as float32 of shape `spec.scale_shape`."""
    height, width = spec.block
    if spec.wraps:
        return _max_of_each(weight.abs().flatten(), width).float()
    per_row = torch.cat([_max_of_each(weight[rows].float().abs(), width) for rows in spec.row_runs(weight.device)])
    return _max_of_each(per_row.T, height).T.contiguous()


def _max_of_each(magnitudes: Tensor, size: int) -> Tensor:
    """The maximum of each `size` elements along the last axis. The last group may be short."""
    padding = -magnitudes.shape[-1] % size
    if padding:
        magnitudes = F.pad(magnitudes, (0, padding))
    return magnitudes.unflatten(-1, (-1, size)).amax(-1)


@lru_cache(64)
def nearest_code(spec: WeightSpec, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function that maps float32 numbers, already divided by their scales, to the nearest uint8 codes."""
    if spec.values == "int":
        half = 2 ** (spec.bits - 1)
        return lambda x: x.round().clamp_(-half, half - 1).add_(half).to(torch.uint8)
    if spec.values == "e4m3":
        return lambda x: x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    sorted_values, sorted_codes = spec.table(device).sort(stable=True)
    midpoints = (sorted_values[:-1] + sorted_values[1:]) / 2
    table_is_sorted = sorted_codes.tolist() == list(range(len(sorted_codes)))

    def nearest(x: Tensor) -> Tensor:
        rank = _count_below(midpoints, x)
        codes = rank if table_is_sorted else sorted_codes[rank.long()]
        return codes.to(torch.uint8)

    return nearest


def _count_below(bounds: Tensor, x: Tensor) -> Tensor:
    """For each element of `x`, how many of the sorted `bounds` are less than it."""
    if x.device.type != "cpu" or x.numel() < 2**12:
        return torch.bucketize(x, bounds, out_int32=True)
    # On a CPU, vectorized comparisons beat bucketize's branching search several times over.
    count = torch.zeros_like(x)
    is_above = torch.empty_like(x)
    for bound in bounds.tolist():
        count += torch.gt(x, bound, out=is_above)
    return count


def reciprocal(scales: Tensor) -> Tensor:
    """`1 / scales`, kept finite where a scale is zero or tiny."""
    return torch.where(scales.abs() < SMALLEST_SCALE, 1 / SMALLEST_SCALE, scales.reciprocal())


class Factors(NamedTuple):
    """An LDL factorization of a damped Hessian, in the form that GPTQ uses.

    With its rows and columns in `order`, the Hessian is `feedback.T @ pivots.diag() @ feedback`.
    """

    order: Tensor  # the order in which to round the columns
    feedback: Tensor  # lower triangular: `[i, j]` is the fraction of column j's error that is added to column i
    pivots: Tensor

    def solve(self, right: Tensor) -> Tensor:
        """The damped Hessian's inverse, times `right`."""
        halfway = torch.linalg.solve_triangular(self.feedback.T, right[self.order], upper=True)
        halfway.div_(self.pivots[:, None])
        solution = torch.linalg.solve_triangular(self.feedback, halfway, upper=False)
        return solution[self.order.argsort()]


class Hessian:
    """The mean of `x xᵀ` over a layer's calibration inputs `x`, which says how weight errors reach the output.

    Layers that read the same input share one, and so share its factorizations.

    Args:
        matrix: The float32 `[in_features, in_features]` mean.
        capture: `Backend.capture` for the matrix's device, with which GPTQ replays its inner loop.
        product_dtype: The dtype of the inputs. Matmuls that need not be exact are done in it.
    """

    def __init__(
        self, matrix: Tensor, capture: Capture = lambda work: work, product_dtype: torch.dtype = torch.float32
    ) -> None:
        self.matrix = matrix
        self.capture = capture
        self.product_dtype = product_dtype
        self._factors: dict[tuple[float, bool], Factors] = {}

    @cached_property
    def energy(self) -> Tensor:
        """The diagonal, which is each input feature's mean square."""
        return self.matrix.diagonal().clone()

    def ridge(self, damping: float) -> float:
        """What to add to the diagonal, for a damping that is given as a fraction of the diagonal's mean."""
        return damping * (self.energy.mean().item() or 1.0)

    def factor(self, damping: float, activation_order: bool = True) -> Factors:
        """Factorize the damped matrix. With `activation_order`, the columns with the most energy come first."""
        key = (damping, activation_order)
        if key not in self._factors:
            self._factors[key] = self._factor(damping, activation_order)
        return self._factors[key]

    def _factor(self, damping: float, activation_order: bool) -> Factors:
        energy = self.energy
        if activation_order:
            order = energy.argsort(descending=True, stable=True)
        else:
            order = torch.arange(len(energy), device=energy.device)
        # GPTQ's updates, summed, equal those of H = R Rᵀ with R upper triangular applied to each column's
        # distance from its original weight. That is one Cholesky factorization, backwards, and no inverse.
        backwards = order.flip(0)
        matrix = self.matrix[backwards].gather(1, backwards.expand_as(self.matrix))
        # An input that is always zero has a zero row here, so damping alone leaves its column to plain rounding.
        ridge = self.ridge(damping)
        while True:
            matrix.diagonal().copy_(energy[backwards] + ridge)
            lower, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                break
            ridge *= 10
        roots = lower.diagonal().flip(0)
        feedback = lower.T.flip(0, 1).div_(roots[:, None]).contiguous()
        return Factors(order=order, feedback=feedback, pivots=roots.square())


def round_weight(
    weight: Tensor,
    spec: WeightSpec,
    scales: Tensor,
    hessian: Hessian | None = None,
    *,
    damping: float = 0.01,
    activation_order: bool = True,
) -> QuantizedWeight:
    """Round `weight` to the grid that `spec` and `scales` define.

    Without a Hessian each weight takes its nearest code, with the same result on every device. With
    one, GPTQ rounds column by column and lets the later columns make up for each error. Scales stay
    fixed, so activation order needs no column order (`g_idx`) in the result.
    """
    if hessian is None:
        return QuantizedWeight(spec, _round_to_nearest(weight, spec, scales), scales)
    codes = _gptq(weight, spec, scales, hessian.factor(damping, activation_order), hessian.capture)
    return QuantizedWeight(spec, pack_codes(codes, spec.bits), scales)


def _round_to_nearest(weight: Tensor, spec: WeightSpec, scales: Tensor) -> Tensor:
    """The packed codes of the nearest values."""
    nearest = nearest_code(spec, weight.device)
    inverse_scales = reciprocal(scales)
    row_indices = torch.arange(spec.rows, device=weight.device)
    packed = torch.empty(spec.code_shape, dtype=torch.uint8, device=weight.device)
    for rows in spec.row_runs(weight.device):
        scaled = weight[rows].float() * spec.spread(inverse_scales, row_indices[rows])
        packed[rows] = pack_codes(nearest(scaled), spec.bits)
    return packed


def _gptq(weight: Tensor, spec: WeightSpec, scales: Tensor, factors: Factors, capture: Capture) -> Tensor:
    """GPTQ's codes, unpacked. For each column `i` in turn:

        target[i] = weight[i] + sum(feedback[i, j] * error[j] for j < i)
        code[i] = nearest(target[i] / scale[i])
        error[i] = weight[i] - value(code[i]) * scale[i]

    The sum is taken in three parts, so that nearly all of it is in large matmuls: over the earlier batches, over
    the batch's earlier sub-batches, and over the sub-batch's earlier columns.
    """
    order, feedback, _ = factors
    nearest = nearest_code(spec, weight.device)
    table = spec.table(weight.device)
    # All are transposed, so that a column is contiguous. `errors` holds a column's weights until it is rounded.
    errors = weight.T[order].float().contiguous()
    scales = spec.spread(scales, torch.arange(spec.rows, device=weight.device)).T[order].contiguous()
    codes = torch.empty_like(errors, dtype=torch.uint8)
    # Every batch is rounded in these same tensors, so that a CUDA graph can replay its many small steps.
    batch_targets, batch_errors, batch_scales = errors.new_zeros(3, GPTQ_BATCH, spec.rows)
    batch_feedback = errors.new_zeros(GPTQ_BATCH, GPTQ_BATCH)

    def round_batch() -> Tensor:
        batch_codes: list[Tensor] = []
        inverse_scales = reciprocal(batch_scales)
        for start in range(0, GPTQ_BATCH, GPTQ_SUB_BATCH):
            sub_batch = slice(start, start + GPTQ_SUB_BATCH)
            batch_targets[sub_batch].addmm_(batch_feedback[sub_batch, :start], batch_errors[:start])
            sub_batch_errors = batch_errors[sub_batch].T
            with limited_threads(1):  # a step takes less time than waking threads does
                columns = zip(
                    batch_targets[sub_batch],
                    batch_feedback[sub_batch, sub_batch],
                    batch_errors[sub_batch],
                    batch_scales[sub_batch],
                    inverse_scales[sub_batch],
                    strict=True,
                )
                for index, (target, fractions, error, scale, inverse_scale) in enumerate(columns):
                    target.addmv_(sub_batch_errors[:, :index], fractions[:index])
                    code = nearest(target.mul_(inverse_scale))
                    error.addcmul_(table.index_select(0, code.int()), scale, value=-1)
                    batch_codes.append(code)
        return torch.stack(batch_codes)

    replay = capture(round_batch)
    for start in range(0, spec.columns, GPTQ_BATCH):
        batch = slice(start, start + GPTQ_BATCH)
        size = min(GPTQ_BATCH, spec.columns - start)
        torch.addmm(errors[batch], feedback[batch, :start], errors[:start], out=batch_targets[:size])
        batch_errors[:size] = errors[batch]
        batch_scales[:size] = scales[batch]
        batch_feedback[:size, :size] = feedback[batch, batch]
        codes[batch] = replay()[:size]
        errors[batch] = batch_errors[:size]
    return codes[order.argsort()].T.contiguous()
