"""The inputs that a layer is tried on, and the reference's results for them."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from qbackend.checks.tolerances import output_error, tolerance
from qbackend.core.weights import QuantizedWeight, round_inputs

PROBE_KINDS = 5  # distinct input rows; a larger probe repeats them, scaled exactly
DENSE_KINDS = 3  # the others are zero in all but their last feature


class Probe:
    """Inputs for one layer, and what the reference decoder makes of them."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, stride: int) -> None:
        spec, self.width = weight.spec, weight.spec.rows
        self.inputs, self.outputs = _draw_probe(spec.rows, spec.columns, dtype, stride)
        self.bias = None if bias is None else bias.detach().cpu()[self.outputs]

        x = (round_inputs(self.inputs) if spec.fp8_inputs else self.inputs).double()
        self.norms = x.norm(dim=1, keepdim=True)
        sample, picked = _sample_on_host(weight, self.outputs)
        x_squared = x.square()
        products, squares = [], []
        for rows in picked.split(next(spec.row_runs(x.device)).stop):
            values = sample.decode(rows).double()
            products.append(_multiply_probe(x, values))
            squares.append(_multiply_probe(x_squared, values.square_()))
        self.products = torch.cat(products, dim=1)
        self.squares = torch.cat(squares, dim=1)

    def require(self, multiply: Callable[[Tensor], Tensor], row_counts: list[int]) -> float:
        """The worst output's error in products of so many rows. Raises `ValueError` if it is over the limit."""
        worst, limit = 0.0, tolerance("kernel", self.inputs.dtype)
        for rows in row_counts:
            if (worst := max(worst, self._error(multiply, rows))) > limit:
                raise ValueError(f"its error at {rows} rows is {worst:.3g}, and the limit is {limit:g}")
        return worst

    def _error(self, multiply: Callable[[Tensor], Tensor], rows: int) -> float:
        index = torch.arange(rows, device="cpu")
        kinds = index % PROBE_KINDS
        factors = torch.tensor([1.0, -2.0, 0.5, -1.0, 2.0, -0.5, 4.0], device="cpu")[index // PROBE_KINDS % 7, None]
        result = multiply(self.inputs[kinds] * factors.to(self.inputs.dtype))
        if result.shape != (rows, self.width) or result.dtype != self.inputs.dtype:
            raise ValueError(f"it returned {result.dtype} {list(result.shape)} for {rows} rows")
        sums = self.products[kinds] * factors, self.squares[kinds] * factors.square()
        return output_error(result.cpu()[:, self.outputs], *sums, self.norms[kinds] * factors.abs(), self.bias)


def _multiply_probe(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, without the terms that a probe's zeros would add."""
    return torch.cat([x[:DENSE_KINDS] @ weight.T, x[DENSE_KINDS:, -1:] * weight[:, -1]])


def _sample_on_host(weight: QuantizedWeight, rows: Tensor) -> tuple[QuantizedWeight, Tensor]:
    """A weight on the CPU that holds these rows, and where they are in it. Copying all of a large one takes long."""
    if weight.spec.wraps or weight.codes.device.type == "cpu":
        return weight.to("cpu"), rows
    spec, there = weight.spec, rows.to(weight.codes.device)
    parts = {
        name: x[there if name == "codes" else there // spec.block[0]].cpu() for name, x in weight.tensors().items()
    }
    sample = QuantizedWeight(replace(spec, rows=len(rows), block=(1, spec.block[1])), extras={}, **parts)
    return sample, torch.arange(len(rows), device="cpu")


@lru_cache(16)
def _draw_probe(width: int, columns: int, dtype: torch.dtype, stride: int) -> tuple[Tensor, Tensor]:
    """The input rows, and the outputs to compare."""
    generator = torch.Generator().manual_seed(width)
    rows = torch.randn(PROBE_KINDS, columns, generator=generator, dtype=torch.float32, device="cpu")
    # Multiples of 2^-10 can be halved exactly in every dtype. Small, so that float16 outputs stay finite.
    rows = (rows * 128).round() / 1024
    # Two ordinary rows, one with outlier features, one with only its last feature, and one of zeros.
    rows[2, ::97] *= 32
    rows[DENSE_KINDS:] = 0
    rows[DENSE_KINDS, -1] = 1
    # One output from every run of `stride`, so that no region goes unseen; the edges always.
    starts = torch.arange(0, width, stride, device="cpu")
    picks = starts + torch.randint(stride, starts.shape, generator=generator, device="cpu")
    return rows.to(dtype), torch.cat([starts[:1], picks, starts.new_tensor([width])]).clamp(max=width - 1).unique()
