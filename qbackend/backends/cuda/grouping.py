"""Groups the rows of an MoE layer's matmuls by expert."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qbackend.backends.cuda.cards import card
from qbackend.backends.cuda.launch import launch, next_power_of_2
from qbackend.backends.cuda.operands import Operand, gathers, suits_fragments, suits_gemv
from qbackend.backends.cuda.programs import experts
from qbackend.backends.cuda.tilings import GATHER_TOKENS, GEMV_TOKENS, MAX_SKINNY_TOKENS
from qbackend.plugin import ceil_div

MAX_TILE_TOKENS = 128


class Grouping(NamedTuple):
    """The output rows of an MoE matmul, in tiles that each have one expert. See `programs.experts`."""

    tile_table: Tensor
    num_rows: int
    tile_tokens: int
    is_written: bool = False  # whether an earlier matmul has waited for the table, so that this one need not


def group_by_expert(
    expert_ids: Tensor,
    stacks: Sequence[tuple[Operand, int]],
    dtype: torch.dtype,
    *,
    batch_invariant: bool = False,
    overlap: bool = False,
) -> Grouping:
    """Put rows in tiles by expert, with about an average expert's rows to a tile.

    `stacks` has the operand and the in_features of every projection that will use the grouping.
    """
    num_rows = expert_ids.numel()
    first_stack, _ = stacks[0]
    num_experts = len(first_stack.codes)
    average_rows = next_power_of_2(ceil_div(num_rows, num_experts))
    tile_tokens = _tile_tokens(stacks, average_rows, dtype, batch_invariant)
    is_one_token = expert_ids.ndim == 2 and len(expert_ids) == 1
    if is_one_token or tile_tokens == 1:
        return Grouping(expert_ids.flatten().contiguous(), num_rows, tile_tokens)
    compact_tiles = num_rows // tile_tokens + num_experts
    compact = compact_tiles < num_rows
    num_tiles = compact_tiles if compact else num_rows
    tile_table = expert_ids.new_empty((num_tiles, tile_tokens + 1), dtype=torch.int32)
    launch(
        experts.group_by_expert, (num_experts,),
        expert_ids, tile_table, num_rows, int(compact),
        TILE_TOKENS=tile_tokens, BLOCK=128 if tile_tokens == 8 else 1024, OVERLAP=overlap,
        num_warps=1 if tile_tokens == 8 else 4,
    )  # fmt: skip
    return Grouping(tile_table, num_rows, tile_tokens)


def _tile_tokens(
    stacks: Sequence[tuple[Operand, int]], average_rows: int, dtype: torch.dtype, batch_invariant: bool
) -> int:
    """The rows to a tile, which select the kernel: gemv up to 4, skinny for 8 or 16, and tiled for more."""
    if all(suits_fragments(stack, in_features, dtype) for stack, in_features in stacks):
        return max(8, min(average_rows, MAX_SKINNY_TOKENS if batch_invariant else MAX_TILE_TOKENS))
    if not all(suits_gemv(stack, in_features, dtype) for stack, in_features in stacks):
        return GATHER_TOKENS
    if average_rows == 1:
        return 1
    first_stack, _ = stacks[0]
    if average_rows <= GEMV_TOKENS or batch_invariant or not card(first_stack.codes.device).has_tensor_cores:
        return GEMV_TOKENS
    if any(gathers(stack, dtype) for stack, _ in stacks):
        return GATHER_TOKENS
    return max(GATHER_TOKENS, min(average_rows, MAX_TILE_TOKENS))
