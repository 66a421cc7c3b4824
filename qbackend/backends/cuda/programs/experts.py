"""The kernels around a mixture of experts' matmuls, and the helpers by which a matmul finds its tokens and weights.

After `routing`, an MoE layer is `group_by_expert`, two grouped matmuls (gate and up, then down), and `weighted_sum`.
Nothing is read back by the host, so all of it can be captured in a CUDA graph.

The grouped matmuls have one output row for each token and choice: row `token * top_k + choice`. Activations are
never sorted. Instead, `group_by_expert` writes a tile table, in which each tile lists rows that have one expert,
and a matmul runs one program for each tile. With tiles of four rows, and the experts `[2, 0, 2, 2, 0, 2, 2]`:

    tile    output rows       expert
    0        1   4  -1  -1      0
    1       -1  -1  -1  -1      1        an empty tile, whose programs return at once
    2        0   2   3   5      2
    3        6  -1  -1  -1      2

Where each row is a tile, as it is for one token, whose experts all differ, the int64 experts stand in for the table.

A grouped matmul takes three more arguments: the `tile_table`; `expert_strides`, the distance from one expert to the
next in each of a layer's tensors but the third, which lies like the scales; and `top_k`, by which it divides an output
row to find its input row. That is 1 for the down projection, whose input already has a row for each choice.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import functions, threads


@triton.jit(do_not_specialize=["num_rows", "compact"], do_not_specialize_on_alignment=["expert_ids"])
def group_by_expert(
    expert_ids: tl.tensor,
    tile_table: tl.tensor,
    num_rows: tl.tensor,
    compact: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write one expert's tiles of the tile table.

    If lower-numbered experts have `n` rows, this one's tiles start at `n // TILE_TOKENS + expert` if `compact`, and
    else at `n`, which makes a smaller table when there are few rows. Either way, no two experts' tiles overlap,
    every tile is written, and the table's size does not depend on the routing.
    """
    threads.start_next_launch(OVERLAP)
    TILE_ENTRIES: tl.constexpr = TILE_TOKENS + 1
    expert = tl.program_id(0)
    offsets = tl.arange(0, BLOCK)
    threads.await_inputs(OVERLAP)

    # Count the rows, to find this expert's tiles.
    rows_before = 0
    expert_rows = 0
    for start in range(0, num_rows, BLOCK):
        ids = tl.load(expert_ids + start + offsets, start + offsets < num_rows, expert + 1)
        rows_before += tl.sum((ids < expert).to(tl.int32))
        expert_rows += tl.sum((ids == expert).to(tl.int32))
    first_tile = tl.where(compact != 0, rows_before // TILE_TOKENS + expert, rows_before)
    end_tile = tl.where(
        compact != 0, (rows_before + expert_rows) // TILE_TOKENS + expert + 1, rows_before + expert_rows
    )

    # Write every entry that will not hold a row: the padding, and each tile's expert.
    for start in range(0, (end_tile - first_tile) * TILE_ENTRIES, BLOCK):
        tile = (start + offsets) // TILE_ENTRIES
        entry = (start + offsets) % TILE_ENTRIES
        mask = (first_tile + tile < end_tile) & ((entry == TILE_TOKENS) | (tile * TILE_TOKENS + entry >= expert_rows))
        target = tile_table + (first_tile + tile) * TILE_ENTRIES + entry
        tl.store(target, tl.where(entry == TILE_TOKENS, expert, -1), mask)

    # Write the rows, in order. An expert with none skips the loop.
    rows_written = 0
    for start in range(0, tl.where(expert_rows > 0, num_rows, 0), BLOCK):
        matches = tl.load(expert_ids + start + offsets, start + offsets < num_rows, -1) == expert
        rank = rows_written + tl.cumsum(matches.to(tl.int32)) - 1
        row_target = tile_table + (first_tile + rank // TILE_TOKENS) * TILE_ENTRIES + rank % TILE_TOKENS
        tl.store(row_target, start + offsets, matches)
        rows_written += tl.sum(matches.to(tl.int32))


@triton.jit
def is_empty_tile(tile_table: tl.tensor, TILE_TOKENS: tl.constexpr) -> tl.tensor:
    """Whether this program's tile has no rows."""
    return output_row(tile_table, tl.zeros([], tl.int32), None, TILE_TOKENS) < 0


@triton.jit
def output_row(tile_table: tl.tensor, index: tl.tensor, num_rows: tl.tensor, TILE_TOKENS: tl.constexpr) -> tl.tensor:
    """The output row at `index` in this program's tile, or -1. Without a tile table, the rows come in order."""
    if tile_table is None:
        row = tl.program_id(0) * TILE_TOKENS + index
        row = tl.where(row < num_rows, row, -1)
    elif tile_table.dtype.element_ty == tl.int64:
        row = tl.where(index == 0, tl.program_id(0), -1)
    else:
        row = tl.load(tile_table + tl.program_id(0) * (TILE_TOKENS + 1) + index)
    return row


@triton.jit
def select_expert(
    layer: tl.tuple, tile_table: tl.tensor, expert_strides: tl.tuple, TILE_TOKENS: tl.constexpr
) -> tl.tuple:
    """A layer's pointers, moved to this program's expert. Without a tile table, they are the layer's own."""
    selected = layer
    if tile_table is not None:
        ROWS: tl.constexpr = 0 if tile_table.dtype.element_ty == tl.int64 else TILE_TOKENS
        expert = tl.load(tile_table + tl.program_id(0) * (ROWS + 1) + ROWS).to(tl.int64)
        selected = ()
        for index in tl.static_range(len(layer)):
            pointer = layer[index]
            if index <= len(expert_strides):  # which leaves out the bias
                pointer += expert * expert_strides[index if index < 2 else index - 1]
            selected += (pointer,)
    return selected


@triton.jit
def gate(
    outputs: tl.tensor,  # those of the gate projection, and beside them those of the up projection
    expert_ids: tl.tensor,
    bias: tl.tensor,  # None, or as `MoE.gate_up_bias`
    limit: tl.tensor,  # this and `alpha` are None, or a `Clamp`
    alpha: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one row and block of features: make the down projection's input, where the matmul did not."""
    threads.start_next_launch(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < WIDTH
    if bias is not None:  # a matmul lets the next kernel begin only when the routing is there
        pairs = bias + (tl.load(expert_ids + row) * WIDTH + column) * 2
        gate_bias = tl.load(pairs, mask, 0.0)
        up_bias = tl.load(pairs + 1, mask, 0.0)
    threads.await_inputs(OVERLAP)
    gates = tl.load(outputs + 2 * row * WIDTH + column, mask, 0.0).to(tl.float32)
    ups = tl.load(outputs + (2 * row + 1) * WIDTH + column, mask, 0.0).to(tl.float32)
    if bias is not None:
        gates += gate_bias
        ups += up_bias
    if limit is None:
        result = functions.activate(gates, ACTIVATION) * ups
    else:
        gates = tl.minimum(gates, limit, propagate_nan=tl.PropagateNan.ALL)
        ups = tl.clamp(ups, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        result = gates * tl.sigmoid(alpha * gates) * (ups + 1)
    tl.store(out + row * WIDTH + column, result, mask)


@triton.jit(do_not_specialize=["gate_stride"])
def weighted_sum(
    expert_outputs: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,  # None, or a row for each expert
    residual: tl.tensor,  # or None
    shared: tl.tensor,  # this and the next two are None, or a `SharedOutput`
    shared_gate: tl.tensor,
    gate_stride: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token and block of features: add its experts' outputs, times their weights, to the residual."""
    threads.start_next_launch(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    if bias is not None:  # the routing is there already, as for `gate`
        for choice in tl.static_range(TOP_K):
            row = token * TOP_K + choice
            expert_bias = tl.load(bias + tl.load(expert_ids + row) * WIDTH + column, mask, 0.0)
            total += expert_bias.to(tl.float32) * tl.load(weights + row)
    threads.await_inputs(OVERLAP)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + column, mask, 0.0).to(tl.float32)
    if shared is not None:
        shared_weight = tl.sigmoid(tl.load(shared_gate + token * gate_stride).to(tl.float32))
        total += tl.load(shared + token * WIDTH + column, mask, 0.0).to(tl.float32) * shared_weight
    for choice in tl.static_range(TOP_K):
        output = tl.load(expert_outputs + (token * TOP_K + choice) * WIDTH + column, mask, 0.0)
        total += output.to(tl.float32) * tl.load(weights + token * TOP_K + choice)
    tl.store(out + token * WIDTH + column, total, mask)
