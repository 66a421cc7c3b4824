"""The inputs that a layer is tried on, and the reference's results for them."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from qbackend.checks.tolerances import output_error
from qbackend.core.stacks import WeightStack, can_join
from qbackend.core.weights import QuantizedWeight, round_inputs

PROBE_KINDS = 5  # distinct input rows; a larger batch repeats them, scaled by ROW_FACTORS
DENSE_KINDS = 3  # the others are zero in all but their last feature
ROW_FACTORS = (1.0, -2.0, 0.5, -1.0, 2.0, -0.5, 4.0)  # powers of two, so that scaling is exact


class Probe:
    """A few input rows for one layer, and their exact outputs in float64 from the dequantized weight.

    One output feature in every `stride` is compared. A batch of any size costs the reference no more than these rows.
    A stack of experts counts as one layer, with all their outputs side by side.
    """

    def __init__(
        self, weight: QuantizedWeight | WeightStack, bias: Tensor | None, dtype: torch.dtype, stride: int
    ) -> None:
        spec = weight.spec
        self.out_features = spec.rows * (len(weight) if isinstance(weight, WeightStack) else 1)
        self.inputs, self.outputs = _draw_probe(self.out_features, spec.columns, dtype, stride)
        self.bias = None if bias is None else bias.detach().cpu()[self.outputs]

        x = round_inputs(self.inputs) if spec.fp8_inputs else self.inputs
        x = x.double()
        x_squared = x.square()
        self.norms = x.norm(dim=1, keepdim=True)
        exact = []
        squares = []
        for values in _reference_rows(weight, self.outputs):
            exact.append(_multiply_probe(x, values))
            squares.append(_multiply_probe(x_squared, values.square_()))
        self.exact = torch.cat(exact, dim=1)
        self.squares = torch.cat(squares, dim=1)

    def require(self, matmul: Callable[[Tensor], Tensor], row_counts: list[int], limit: float) -> float:
        """Run `matmul` on a batch of each size, and return the worst error. Raises `ValueError` over the limit."""
        worst = 0.0
        for num_tokens in row_counts:
            worst = max(worst, self._error(matmul, num_tokens))
            if worst > limit:
                raise ValueError(f"its error at {num_tokens} rows is {worst:.3g}, and the limit is {limit:g}")
        return worst

    def _error(self, matmul: Callable[[Tensor], Tensor], num_tokens: int) -> float:
        index = torch.arange(num_tokens, device="cpu")
        kinds = index % PROBE_KINDS
        repetition = index // PROBE_KINDS
        factors = torch.tensor(ROW_FACTORS, device="cpu")[repetition % len(ROW_FACTORS), None]
        result = matmul(self.inputs[kinds] * factors.to(self.inputs.dtype))
        if result.shape != (num_tokens, self.out_features) or result.dtype != self.inputs.dtype:
            raise ValueError(f"it returned {result.dtype} {list(result.shape)} for {num_tokens} rows")
        return output_error(
            result.cpu()[:, self.outputs],
            exact=self.exact[kinds] * factors,
            squares=self.squares[kinds] * factors.square(),
            norms=self.norms[kinds] * factors.abs(),
            bias=self.bias,
        )


def _multiply_probe(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, without the terms that a probe's zeros would add."""
    return torch.cat([x[:DENSE_KINDS] @ weight.T, x[DENSE_KINDS:, -1:] * weight[:, -1]])


def _reference_rows(weight: QuantizedWeight | WeightStack, rows: Tensor) -> Iterator[Tensor]:
    """These rows of a weight, dequantized on the CPU to float64, a few at a time."""
    spec = weight.spec
    if isinstance(weight, QuantizedWeight):
        sample, sample_rows = _sample_on_host(weight, rows)
        for chunk in sample_rows.split(next(spec.row_runs(rows.device)).stop):
            yield sample.decode(chunk).double()
    elif can_join(spec):
        yield from _reference_rows(weight.joined(), rows)
    else:
        experts = rows // spec.rows
        for expert in experts.unique().tolist():
            yield from _reference_rows(weight[expert], rows[experts == expert] % spec.rows)


def _sample_on_host(weight: QuantizedWeight, rows: Tensor) -> tuple[QuantizedWeight, Tensor]:
    """A weight on the CPU that holds these rows, and where they are in it. Copying all of a large one takes long."""
    if weight.spec.wraps or weight.codes.device.type == "cpu":
        return weight.to("cpu"), rows
    return weight.take_rows(rows.to(weight.codes.device)).to("cpu"), torch.arange(len(rows), device="cpu")


@lru_cache(16)
def _draw_probe(out_features: int, in_features: int, dtype: torch.dtype, stride: int) -> tuple[Tensor, Tensor]:
    """The input rows, and the indices of the output features to compare."""
    generator = torch.Generator().manual_seed(out_features)
    rows = torch.randn(PROBE_KINDS, in_features, generator=generator, dtype=torch.float32, device="cpu")
    # Multiples of 2^-10 can be halved exactly in every dtype. Small, so that float16 outputs stay finite.
    rows = (rows * 128).round() / 1024
    # Two ordinary rows, one with outlier features, one with only its last feature, and one of zeros.
    rows[2, ::97] *= 32
    rows[DENSE_KINDS:] = 0
    rows[DENSE_KINDS, -1] = 1
    # One output from every run of `stride`, so that no region goes unseen; the edges always.
    starts = torch.arange(0, out_features, stride, device="cpu")
    picks = starts + torch.randint(stride, starts.shape, generator=generator, device="cpu")
    outputs = torch.cat([starts[:1], picks, starts.new_tensor([out_features])])
    return rows.to(dtype), outputs.clamp(max=out_features - 1).unique()
