"""Choosing codes for given scales: each weight alone, or by GPTQ. Shared by every quantizer."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.packing import pack_codes
from qbackend.core.weights import E4M3_MAX, QuantizedWeight, WeightSpec
from qbackend.utils.threads import limited_threads

GPTQ_BATCH = 128  # columns whose errors reach the later ones in a single matrix product
GPTQ_RUN = 16  # likewise within a batch, so that the step for a single column is small
SMALLEST_SCALE = 1e-38

Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]  # as `Backend.capture`, for one device


def block_absmax(weight: Tensor, spec: WeightSpec) -> Tensor:
    """The largest magnitude in each block, as float32 of `spec.scale_shape`."""
    height, width = spec.block

    def largest(values: Tensor, size: int) -> Tensor:
        short = -values.shape[-1] % size
        return (F.pad(values, (0, short)) if short else values).unflatten(-1, (-1, size)).amax(-1)

    if spec.wraps:
        return largest(weight.abs().flatten(), width).float()
    per_row = torch.cat([largest(weight[run].float().abs(), width) for run in spec.row_runs(weight.device)])
    return largest(per_row.T, height).T.contiguous()


@lru_cache(64)
def nearest_code(spec: WeightSpec, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function from float32 numbers to the uint8 codes of the closest values."""
    if spec.values == "int":
        half = 2 ** (spec.bits - 1)
        return lambda x: x.round().clamp_(-half, half - 1).add_(half).to(torch.uint8)
    if spec.values == "e4m3":
        return lambda x: x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    values, codes = spec.table(device).sort(stable=True)
    midpoints = (values[:-1] + values[1:]) / 2
    ascending = codes.tolist() == list(range(len(codes)))

    def nearest(x: Tensor) -> Tensor:
        rank = _count_below(midpoints, x)
        return (rank if ascending else codes[rank.long()]).to(torch.uint8)

    return nearest


def _count_below(bounds: Tensor, x: Tensor) -> Tensor:
    if x.device.type != "cpu" or x.numel() < 2**12:
        return torch.bucketize(x, bounds, out_int32=True)
    # On a CPU, vectorized comparisons beat bucketize's branching search several times over.
    count, above = torch.zeros_like(x), torch.empty_like(x)
    for bound in bounds.tolist():
        count += torch.gt(x, bound, out=above)
    return count


def reciprocal(scales: Tensor) -> Tensor:
    return torch.where(scales.abs() < SMALLEST_SCALE, 1 / SMALLEST_SCALE, scales.reciprocal())


class Factors(NamedTuple):
    """A damped Hessian, with its rows and columns in `order`, is `feedback.T @ pivots.diag() @ feedback`."""

    order: Tensor  # in which to round columns
    feedback: Tensor  # the share of each column's error that each later one takes
    pivots: Tensor

    def solve(self, right: Tensor) -> Tensor:
        """The damped Hessian's inverse, times `right`."""
        halfway = torch.linalg.solve_triangular(self.feedback.T, right[self.order], upper=True)
        found = torch.linalg.solve_triangular(self.feedback, halfway.div_(self.pivots[:, None]), upper=False)
        return found[self.order.argsort()]


class Hessian:
    """The mean of `x xᵀ` over a layer's calibration inputs. Layers that read one input share one."""

    def __init__(
        self, matrix: Tensor, capture: Capture = lambda work: work, product_dtype: torch.dtype = torch.float32
    ) -> None:
        """`product_dtype` is that of the inputs that made `matrix`. It serves for products that need not be exact."""
        self.matrix, self.capture, self.product_dtype = matrix, capture, product_dtype
        self._factors: dict[tuple[float, bool], Factors] = {}

    @cached_property
    def energy(self) -> Tensor:
        """Each input feature's mean square."""
        return self.matrix.diagonal().clone()

    def ridge(self, damping: float) -> float:
        """What to add to the diagonal for a damping, which is a share of its mean."""
        return damping * (self.energy.mean().item() or 1.0)

    def factor(self, damping: float, activation_order: bool = True) -> Factors:
        key = damping, activation_order
        if key not in self._factors:
            self._factors[key] = self._factor(damping, activation_order)
        return self._factors[key]

    def _factor(self, damping: float, activation_order: bool) -> Factors:
        energy = self.energy
        order = torch.arange(len(energy), device=energy.device)
        if activation_order:
            order = energy.argsort(descending=True, stable=True)
        # GPTQ's updates, summed, equal those of H = R Rᵀ with R upper triangular applied to each column's
        # distance from its original weight. That is one Cholesky factorization, backwards, and no inverse.
        backwards = order.flip(0)
        matrix = self.matrix[backwards].gather(1, backwards.expand_as(self.matrix))
        # A dead column has a zero row here, so damping alone leaves it to plain rounding.
        ridge = self.ridge(damping)
        while True:
            matrix.diagonal().copy_(energy[backwards] + ridge)
            lower, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                roots = lower.diagonal().flip(0)
                return Factors(order, lower.T.flip(0, 1).div_(roots[:, None]).contiguous(), roots.square())
            ridge *= 10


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
    fixed, so activation order needs no column order in the result.
    """
    rows = torch.arange(spec.rows, device=weight.device)
    if hessian is not None:
        order, feedback, _ = hessian.factor(damping, activation_order)
        codes = _gptq(weight, spec, spec.spread(scales, rows), order, feedback, hessian.capture)
        return QuantizedWeight(spec, pack_codes(codes, spec.bits), scales)
    nearest, inverse = nearest_code(spec, weight.device), reciprocal(scales)
    packed = torch.empty(spec.code_shape, dtype=torch.uint8, device=weight.device)
    for run in spec.row_runs(weight.device):
        packed[run] = pack_codes(nearest(weight[run].float() * spec.spread(inverse, rows[run])), spec.bits)
    return QuantizedWeight(spec, packed, scales)


def _gptq(
    weight: Tensor, spec: WeightSpec, scales: Tensor, order: Tensor, feedback: Tensor, capture: Capture
) -> Tensor:
    nearest, table = nearest_code(spec, weight.device), spec.table(weight.device)
    # Transposed, so that a column is contiguous. `errors` holds a column's weights until it is rounded.
    errors, scales = weight.T[order].float().contiguous(), scales.T[order].contiguous()
    codes = torch.empty_like(errors, dtype=torch.uint8)
    # Every batch is rounded in these same tensors, so that a device can replay its many small steps.
    batch_wanted, batch_errors, batch_scales = errors.new_zeros(3, GPTQ_BATCH, spec.rows)
    batch_feedback = errors.new_zeros(GPTQ_BATCH, GPTQ_BATCH)

    def round_batch() -> Tensor:
        found: list[Tensor] = []
        inverses = reciprocal(batch_scales)
        for first in range(0, GPTQ_BATCH, GPTQ_RUN):
            run = slice(first, first + GPTQ_RUN)
            batch_wanted[run].addmm_(batch_feedback[run, :first], batch_errors[:first])
            earlier = batch_errors[run].T
            columns = batch_wanted[run], batch_feedback[run, run], batch_errors[run], batch_scales[run], inverses[run]
            with limited_threads(1):  # a step takes less time than waking threads does
                for at, (target, shares, error, scale, inverse) in enumerate(zip(*columns, strict=True)):
                    found.append(nearest(target.addmv_(earlier[:, :at], shares[:at]).mul_(inverse)))
                    error.addcmul_(table.index_select(0, found[-1].int()), scale, value=-1)
        return torch.stack(found)

    replay = capture(round_batch)
    for start in range(0, spec.columns, GPTQ_BATCH):
        batch, size = slice(start, start + GPTQ_BATCH), min(GPTQ_BATCH, spec.columns - start)
        torch.addmm(errors[batch], feedback[batch, :start], errors[:start], out=batch_wanted[:size])
        batch_errors[:size], batch_scales[:size] = errors[batch], scales[batch]
        batch_feedback[:size, :size] = feedback[batch, batch]
        codes[batch], errors[batch] = replay()[:size], batch_errors[:size]
    return codes[order.argsort()].T.contiguous()
