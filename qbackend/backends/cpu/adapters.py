"""How a LoRA adapter becomes the two tasks of `tasks/adapters.py`."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qbackend.backends.cpu.isa import MAX_LANES
from qbackend.backends.cpu.kernel import count_items
from qbackend.backends.cpu.program import Program, float_argument, get_task
from qbackend.plugin import Adapter, Linear, ceil_div

TOKEN_BLOCK = 48  # tokens in a unit of work
DOWN_ROWS = 4  # rows of `down` in a unit of work
PANEL_OUTPUTS = 128  # rows of `up` in a unit of work


def add_downs(program: Program, x: Tensor, layers: Sequence[Linear]) -> dict[Adapter, Tensor]:
    """Append the first half of every adapter of layers that read `x`. None waits for another."""
    adapters = [adapter for layer in layers for adapter in layer.adapters]
    return {adapter: _add_down(program, x, adapter, concurrent=index > 0) for index, adapter in enumerate(adapters)}


def add_ups(
    program: Program, layers: Sequence[Linear], low_ranks: Mapping[Adapter, Tensor], outputs: Sequence[Tensor]
) -> None:
    """Append the second halves. One layer's adapters add to the same output, so they take turns."""
    for turn in range(max(len(layer.adapters) for layer in layers)):
        pairs = zip(layers, outputs, strict=True)
        due = [(layer.adapters[turn], out) for layer, out in pairs if turn < len(layer.adapters)]
        for index, (adapter, out) in enumerate(due):
            _add_up(program, low_ranks[adapter], adapter, out, concurrent=index > 0)


def _add_down(program: Program, x: Tensor, adapter: Adapter, concurrent: bool) -> Tensor:
    """Append `scale * x @ down.T`, and return the float32 tensor that it fills."""
    address = program.address
    num_tokens, in_features = x.shape
    matrix = adapter.down
    rank = len(matrix)
    low_rank = x.new_empty((num_tokens, rank), dtype=torch.float32)
    units = ceil_div(num_tokens, TOKEN_BLOCK) * ceil_div(rank, DOWN_ROWS)
    program.add(
        get_task("adapters.down", x.dtype, matrix.dtype, math.gcd(in_features, MAX_LANES)),
        count_items(program, units, work=num_tokens * matrix.numel()),
        address(x), num_tokens, in_features, address(matrix), rank, address(low_rank), float_argument(adapter.scale),
        concurrent=concurrent, prefetch=matrix,
    )  # fmt: skip
    return low_rank


def _add_up(program: Program, low_rank: Tensor, adapter: Adapter, out: Tensor, concurrent: bool) -> None:
    """Append `out += low_rank @ up.T`. `out` may be columns of a wider matrix."""
    address = program.address
    num_tokens, rank = low_rank.shape
    matrix = adapter.up
    units = ceil_div(num_tokens, TOKEN_BLOCK) * ceil_div(len(matrix), PANEL_OUTPUTS)
    scratch_rows = 1 + rank + MAX_LANES  # the totals, and a panel that is filled a whole vector of rows at a time
    program.add(
        get_task("adapters.up", out.dtype, matrix.dtype),
        count_items(program, units, work=num_tokens * matrix.numel()),
        address(low_rank), num_tokens, rank, address(matrix), len(matrix), address(out), out.stride(0),
        scratch_bytes=4 * PANEL_OUTPUTS * scratch_rows, concurrent=concurrent, prefetch=matrix,
    )  # fmt: skip
