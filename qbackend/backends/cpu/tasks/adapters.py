"""LoRA's two thin matmuls, which read an adapter's matrices where they lie, in their own dtype.

    low_rank = scale * x @ down.T        float32 [num_tokens, rank]; it runs beside the layer's own matmul
    out += low_rank @ up.T               after both

The rank is a run-time argument, so all adapters of one dtype share the compiled tasks.
"""

import torch

from qbackend.backends.cpu.adapters import DOWN_ROWS, PANEL_OUTPUTS, TOKEN_BLOCK
from qbackend.backends.cpu.tasks.panels import add_products, transpose
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, Emitter, Value, Variable

DOWN_TOKENS = 3  # with `DOWN_ROWS`, as many sums as 16 registers have room for
UP_VECTORS = 8  # independent sums, which hide the latency of each
PANEL_ROW_BYTES = PANEL_OUTPUTS * 4
PREFETCH_BYTES = 4096  # how far ahead `up` is fetched


def down(e: Emitter, frame: Value, dtype: torch.dtype, common_width: int) -> None:
    """Fill in `low_rank`. `common_width` is a power of two that divides `in_features`."""
    item = Item(e, frame)
    x, num_tokens, in_features, matrix, rank, low_rank = item.next_arguments(6)
    (scale,) = item.next_floats(1)
    lanes = min(common_width, e.isa.lanes)
    row_groups = rank.ceil_div(DOWN_ROWS)

    with item.loop_over(num_tokens.ceil_div(TOKEN_BLOCK) * row_groups) as unit:
        block_start = unit // row_groups * TOKEN_BLOCK
        block_end = (block_start + TOKEN_BLOCK).at_most(num_tokens)
        # Spare rows repeat the last, so that nothing past the matrix is read.
        rows = [(unit % row_groups * DOWN_ROWS + row).at_most(rank - 1) for row in range(DOWN_ROWS)]
        for first_token, count in e.runs(block_start, block_end, (DOWN_TOKENS, 1)):
            tokens = [first_token + token for token in range(count)]
            sums = [[Variable(e.zeros(lanes)) for _ in tokens] for _ in rows]
            with e.loop(0, in_features, lanes) as k:
                inputs = [e.read(x, token * in_features + k, lanes) for token in tokens]
                for row, row_sums in zip(rows, sums, strict=True):
                    weights = e.read(matrix, row * in_features + k, lanes, dtype)
                    if count == 1:  # as when decoding, where the matrix comes from memory
                        e.prefetch(matrix + ((row + DOWN_ROWS) * in_features + k) * dtype.itemsize)
                    for values, total in zip(inputs, row_sums, strict=True):
                        total.value = weights.fma(values, total.value)
            for row, row_sums in zip(rows, sums, strict=True):
                for token, total in zip(tokens, row_sums, strict=True):
                    e.store(low_rank + (token * rank + row) * 4, total.value.reduce() * scale)


def up(e: Emitter, frame: Value, dtype: torch.dtype) -> None:
    """Add to `out`, whose rows may be strided. A unit of work is `PANEL_OUTPUTS` outputs of a block of tokens."""
    item = Item(e, frame)
    low_rank, num_tokens, rank, matrix, out_features, out, out_stride = item.next_arguments(7)
    lanes = e.isa.lanes
    totals = item.scratch
    panel = totals + PANEL_ROW_BYTES
    num_panels = out_features.ceil_div(PANEL_OUTPUTS)

    def multiply(token: Value, column: Value) -> None:
        def load_panel(k: Value, vector: int) -> Value:
            return e.load(panel + k * PANEL_ROW_BYTES + (column + vector * lanes) * 4, F32, lanes)

        sums = [Variable(e.zeros(lanes)) for _ in range(UP_VECTORS)]
        add_products(e, [sums], [low_rank + token * rank * 4], load_panel, 0, rank)
        for vector, total in enumerate(sums):
            e.store(totals + (column + vector * lanes) * 4, total.value)

    with item.loop_over(num_tokens.ceil_div(TOKEN_BLOCK) * num_panels) as unit:
        block_start = unit // num_panels * TOKEN_BLOCK
        first_output = unit % num_panels * PANEL_OUTPUTS
        rows_left = out_features - first_output
        num_outputs = rows_left.at_most(PANEL_OUTPUTS)
        _fill_panel(e, panel, matrix + first_output * rank * dtype.itemsize, rows_left, rank, dtype)
        with e.loop(block_start, (block_start + TOKEN_BLOCK).at_most(num_tokens)) as token:
            with e.loop(0, num_outputs, UP_VECTORS * lanes) as column:
                multiply(token, column)
            for column, width in e.vectors(0, num_outputs):
                index = token * out_stride + first_output + column
                e.write(out, index, e.read(out, index, width) + e.load(totals + column * 4, F32, width))


def _fill_panel(e: Emitter, panel: Value, matrix: Value, num_rows: Value, rank: Value, dtype: torch.dtype) -> None:
    """Transpose the first rows of a `[num_rows, rank]` matrix to float32 `[rank, PANEL_OUTPUTS]`, padded with zeros."""
    lanes = e.isa.lanes
    with e.loop(0, PANEL_OUTPUTS, lanes) as first_row:
        target = panel + first_row * 4
        # A vector may run on into the next row, which fills only spare rows of the panel, but not past the matrix.
        is_inside = ((first_row + lanes) * rank + lanes).compare("<=", num_rows * rank)
        with e.when(is_inside), e.loop(0, rank, lanes) as k:
            ahead = matrix + (first_row * rank + k * lanes) * dtype.itemsize + PREFETCH_BYTES
            for line in range(0, lanes * lanes * dtype.itemsize, CACHE_LINE):
                e.prefetch(ahead + line)
            rows = [e.read(matrix, (first_row + row) * rank + k, lanes, dtype) for row in range(lanes)]
            for offset, column in enumerate(transpose(rows)):
                e.store(target + (k + offset) * PANEL_ROW_BYTES, column)
        with e.when(~is_inside), e.loop(0, rank) as k:
            e.store(target + k * PANEL_ROW_BYTES, e.zeros(lanes))
            with e.loop(first_row, num_rows.at_most(first_row + lanes)) as row:
                e.store(panel + k * PANEL_ROW_BYTES + row * 4, e.read(matrix, row * rank + k, dtype=dtype))
