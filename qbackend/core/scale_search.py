"""Better scales than each block's largest magnitude, for grids coarse enough that it matters."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.rounding import Hessian, nearest_code, reciprocal
from qbackend.core.weights import QuantizedWeight, WeightSpec, ceil_div

SHRINKS = (1.0, 0.96, 0.92, 0.87, 0.8, 1.06)  # of the largest magnitude, each tried with both signs
REFIT_COLUMNS = 256  # whose slopes come from one product over the whole weight


def search_scales(weight: Tensor, spec: WeightSpec, largest: Tensor, hessian: Hessian) -> Tensor:
    """For each one-row block, the scale whose nearest codes give the least error, weighted by each input's energy.

    A negative scale mirrors the grid, which helps when the grid is not symmetric.
    """
    nearest, table, size = nearest_code(spec, weight.device), spec.table(weight.device), spec.block[1]
    energy = hessian.energy + hessian.ridge(0.01)

    def in_blocks(values: Tensor) -> Tensor:
        values = values.flatten() if spec.wraps else values
        return F.pad(values, (0, -values.shape[-1] % size)).reshape(-1, size)

    blocks, energies, found = in_blocks(weight.float()), in_blocks(energy.expand_as(weight)), []
    step = max(1, next(spec.row_runs(weight.device)).stop * spec.columns // size)
    for values, weights, first in zip(
        *(x.split(step) for x in (blocks, energies, largest.reshape(-1, 1))), strict=True
    ):
        best, least = first, torch.full_like(first, torch.inf)
        for factor in (sign * shrink for shrink in SHRINKS for sign in (1, -1)):
            grid = table.expand(len(values), -1).gather(1, nearest(values * reciprocal(first * factor)).long())
            # The best scale for these codes, by least squares, and how much of the error it removes.
            weighted = grid * weights
            overlap, length = (weighted * values).sum(1, True), (weighted * grid).sum(1, True).clamp(min=1e-30)
            error = -overlap.square() / length
            best, least = torch.where(error < least, overlap / length, best), torch.minimum(error, least)
        found.append(best)
    return torch.cat(found).view_as(largest)


def refit_scales(weight: Tensor, quantized: QuantizedWeight, hessian: Hessian, sweeps: int = 2) -> QuantizedWeight:
    """With the codes fixed, move each scale in turn to where the layer's output error is least."""
    spec, size = quantized.spec, quantized.spec.block[1]
    if spec.wraps:  # then a scale belongs to two rows
        return quantized
    matrix = hessian.matrix.clone()
    matrix.diagonal().add_(hessian.ridge(0.01))
    scales, grid = quantized.scales.clone(), replace(quantized, scales=torch.ones_like(quantized.scales)).decode()
    errors = (weight.float() - quantized.decode()).to(hessian.product_dtype)
    width = ceil_div(REFIT_COLUMNS, size) * size
    for start in [*range(0, spec.columns, width)] * sweeps:
        span = slice(start, start + width)
        slope, nearby = F.linear(errors, matrix[span].to(errors.dtype)).float(), matrix[span, span]
        for first in range(0, len(nearby), size):
            columns, values = slice(first, first + size), grid[:, span][:, first : first + size]
            effect = values @ nearby[columns, first:]
            curvature = (effect[:, :size] * values).sum(1, True).clamp(min=1e-30)
            change = (slope[:, columns] * values).sum(1, True) / curvature
            scales[:, (start + first) // size] += change[:, 0]
            slope[:, first:].addcmul_(effect, change, value=-1)
            errors[:, span][:, columns].addcmul_(values, change, value=-1)
    return replace(quantized, scales=scales)
