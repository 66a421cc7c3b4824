"""How a matmul with an unquantized weight becomes a task."""

import torch
from torch import Tensor

from qbackend.backends.cpu.isa import MAX_LANES
from qbackend.backends.cpu.kernel import count_items
from qbackend.backends.cpu.program import Program, get_task
from qbackend.plugin import ceil_div

TOKEN_BLOCK = 32  # tokens that stay in cache while the weight streams past
TILE_TOKENS = 8  # the most whose sums are in registers at once
PARTIAL_SUMS_BYTES = TILE_TOKENS * MAX_LANES * MAX_LANES * 4


def add_dense_matmul(
    program: Program,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    concurrent: bool = False,
) -> None:
    """Append `out = x @ weight.T + bias + residual`. The rows of `x` may be strided, and so may those of `out`.

    If `out` is float32, `x` and `weight` may have other dtypes.
    """
    address = program.address
    num_tokens = len(x)
    out_features, in_features = weight.shape
    num_items = count_items(program, ceil_div(out_features, MAX_LANES), work=num_tokens * weight.numel())
    widened_inputs_bytes = 0 if x.dtype == torch.float32 else min(num_tokens, TOKEN_BLOCK) * in_features * 4
    program.add(
        get_task("dense.matmul", out.dtype, in_features, x.dtype, weight.dtype), num_items,
        address(x), x.stride(0), num_tokens, address(weight), out_features,
        address(bias), address(residual), address(out), out.stride(0),
        scratch_bytes=PARTIAL_SUMS_BYTES + widened_inputs_bytes, concurrent=concurrent, prefetch=weight,
    )  # fmt: skip
