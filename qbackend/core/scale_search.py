"""Finds better scales than each block's absmax, for grids as coarse as NF4's, where it matters."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.rounding import Hessian, nearest_code, reciprocal
from qbackend.core.weights import QuantizedWeight, WeightSpec, ceil_div

ABSMAX_FACTORS = (1.0, -1.0, 0.96, -0.96, 0.92, -0.92, 0.87, -0.87, 0.8, -0.8, 1.06, -1.06)  # the scales to try
DAMPING = 0.01
REFIT_COLUMNS = 256  # the columns whose slopes come from one matmul over the whole weight


def search_scales(weight: Tensor, spec: WeightSpec, largest: Tensor, hessian: Hessian) -> Tensor:
    """For each block, the scale whose nearest codes give the least squared error, weighted by each input's energy.

    Blocks must be one row high. The search tries multiples of `largest`, which is what `block_absmax` gives.
    A scale may be negative: that mirrors the grid, which helps when the grid is not symmetric.
    """
    block_size = spec.block[1]

    def in_blocks(values: Tensor) -> Tensor:
        if spec.wraps:
            values = values.flatten()
        return F.pad(values, (0, -values.shape[-1] % block_size)).reshape(-1, block_size)

    energy = hessian.energy + hessian.ridge(DAMPING)
    blocks = in_blocks(weight.float())
    energies = in_blocks(energy.expand_as(weight))
    absmax = largest.reshape(-1, 1)
    table = spec.table(weight.device)
    rows_at_once = next(spec.row_runs(weight.device)).stop
    blocks_at_once = max(1, rows_at_once * spec.columns // block_size)
    scales = []
    for start in range(0, len(blocks), blocks_at_once):
        chunk = slice(start, start + blocks_at_once)
        scales.append(_best_scales(blocks[chunk], energies[chunk], absmax[chunk], spec, table))
    return torch.cat(scales).view_as(largest)


def _best_scales(blocks: Tensor, energies: Tensor, absmax: Tensor, spec: WeightSpec, table: Tensor) -> Tensor:
    """The search itself, with one block in each row of `blocks`, `energies` and `absmax`."""
    nearest = nearest_code(spec, blocks.device)
    best_scale = absmax
    least_error = torch.full_like(absmax, torch.inf)
    for factor in ABSMAX_FACTORS:
        codes = nearest(blocks * reciprocal(absmax * factor))
        values = table.expand(len(blocks), -1).gather(1, codes.long())
        # The best scale for these codes, by weighted least squares. Its error omits a term that all scales share.
        weighted = values * energies
        overlap = (weighted * blocks).sum(1, keepdim=True)
        squared_norm = (weighted * values).sum(1, keepdim=True).clamp(min=1e-30)
        error = -overlap.square() / squared_norm
        best_scale = torch.where(error < least_error, overlap / squared_norm, best_scale)
        least_error = torch.minimum(error, least_error)
    return best_scale


def refit_scales(weight: Tensor, quantized: QuantizedWeight, hessian: Hessian, sweeps: int = 2) -> QuantizedWeight:
    """Improve a quantized weight's scales by coordinate descent on the layer's output error, with the codes fixed.

    That error is quadratic in each scale, so a step of `slope / curvature` reaches its minimum. Blocks must be one
    row high. Rows are independent of each other, so each step moves a whole column of scales.
    """
    spec = quantized.spec
    if spec.wraps:  # then a scale can belong to two rows
        return quantized
    block_size = spec.block[1]
    damped = hessian.matrix.clone()
    damped.diagonal().add_(hessian.ridge(DAMPING))
    scales = quantized.scales.clone()
    unscaled = replace(quantized, scales=torch.ones_like(scales)).decode()
    errors = (weight.float() - quantized.decode()).to(hessian.product_dtype)
    span_width = ceil_div(REFIT_COLUMNS, block_size) * block_size

    def refit_span(span_start: int) -> None:
        span = slice(span_start, span_start + span_width)
        slopes = F.linear(errors, damped[span].to(errors.dtype)).float()
        span_hessian = damped[span, span]
        for start in range(0, len(span_hessian), block_size):
            block = slice(start, start + block_size)
            values = unscaled[:, span][:, block]
            # How a unit change of this block's scale changes the slopes, from this block to the span's end.
            effect = values @ span_hessian[block, start:]
            curvature = (effect[:, :block_size] * values).sum(1, keepdim=True).clamp(min=1e-30)
            change = (slopes[:, block] * values).sum(1, keepdim=True) / curvature
            scales[:, (span_start + start) // block_size] += change[:, 0]
            slopes[:, start:].addcmul_(effect, change, value=-1)
            errors[:, span][:, block].addcmul_(values, change, value=-1)

    for _ in range(sweeps):
        for span_start in range(0, spec.columns, span_width):
            refit_span(span_start)
    return replace(quantized, scales=scales)
