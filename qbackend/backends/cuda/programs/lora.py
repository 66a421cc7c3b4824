"""LoRA in two halves: "shrink" is `low_rank = scale * x @ down.T`, in float32, and "expand" is `low_rank @ up.T`.

All the adapters of the layers that share an input share each launch. There are two ways through:

    decoding    shrink_rows, and then the skinny matmul adds `expand_output` to each of its outputs
    otherwise   the matmul, then shrink_tiles, and then expand_tiles adds to the matmul's output in place

The first is for adapters of one rank and dtype. The second takes any, and its tiles have fixed sizes, so it is batch
invariant. It multiplies in TF32 on the GPUs that have it, as Triton does by default.

A "span" is the `(first, end)` columns of the concatenated outputs to which an adapter adds.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads

RANK_TILE = tl.constexpr(16)  # the least that `tl.dot` takes


@triton.jit
def shrink_rows(
    x: tl.tensor,
    downs: tl.tuple,
    scales: tl.tuple,
    low_rank: tl.tensor,  # `[tokens, adapters, RANK]`
    IN_FEATURES: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One dot product, whose row of `down` is loaded while the previous kernel ends. The grid is (rows, tokens)."""
    threads.start_next_launch(OVERLAP)
    row = tl.program_id(0)
    token = tl.program_id(1)
    down = downs[0]
    scale = scales[0]
    for index in tl.static_range(1, len(downs)):
        if row // RANK == index:
            down = downs[index]
            scale = scales[index]
    column = tl.arange(0, BLOCK)
    weights = tl.load(down + row % RANK * IN_FEATURES + column, column < IN_FEATURES, 0.0).to(tl.float32)
    threads.await_inputs(OVERLAP)
    inputs = tl.load(x + token * IN_FEATURES + column, column < IN_FEATURES, 0.0).to(tl.float32)
    tl.store(low_rank + token * tl.num_programs(0) + row, scale * tl.sum(weights * inputs))


@triton.jit
def _find_up_row(ups: tl.tuple, spans: tl.tuple, column: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """The index of the adapter that adds to each output column, or -1 for none, and the column's row of its `up`."""
    adapter = tl.full(column.shape, -1, tl.int32)
    up_row = ups[0] + 0 * column
    for index in tl.static_range(len(ups)):
        first, end = spans[index]
        is_inside = (column >= first) & (column < end)
        adapter = tl.where(is_inside, index, adapter)
        up_row = tl.where(is_inside, ups[index] + (column - first) * RANK, up_row)
    return adapter, up_row


@triton.jit
def prefetch_strip(adapters: tl.tuple, first_column: tl.tensor, thread: tl.tensor, RANK: tl.constexpr) -> None:
    """Bring into L2 what `expand_output` will read of `up` for 16 output columns."""
    _, ups, spans = adapters
    LINE: tl.constexpr = 1024 // ups[0].dtype.element_ty.primitive_bitwidth  # elements in 128 bytes
    adapter, up_row = _find_up_row(ups, spans, first_column + thread % 16, RANK)
    start = thread // 16 * LINE
    threads.prefetch(up_row + start, (adapter >= 0) & (start < RANK))


@triton.jit
def _load_floats(pointer: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Load so many values in each thread, 16 aligned bytes at a time. They hold anything where `mask` is false."""
    DTYPE: tl.constexpr = pointer.dtype.element_ty
    values = ()
    for start in tl.static_range(0, COUNT, 128 // DTYPE.primitive_bitwidth):
        words = threads.load_16_bytes(pointer + start, mask)
        for i in tl.static_range(4):
            if tl.float32 == DTYPE:
                values += (words[i].to(tl.float32, bitcast=True),)  # type: ignore[assignment]
            else:
                values += threads.split_pair(words[i], DTYPE)
    return values


@triton.jit
def expand_output(
    adapters: tl.tuple,  # `(low_rank, ups, spans)`
    token: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """What the adapters add to one output in each thread."""
    STEP: tl.constexpr = 16 if RANK % 16 == 0 else 8 if RANK % 8 == 0 else 4
    low_rank, ups, spans = adapters
    adapter, up_row = _find_up_row(ups, spans, column, RANK)
    low_rank_row = low_rank + (token * len(ups) + adapter) * RANK
    mask &= adapter >= 0
    total = tl.zeros(column.shape, tl.float32)
    for start in tl.static_range(0, RANK, STEP):
        weights = _load_floats(up_row + start, mask, STEP)
        inputs = _load_floats(low_rank_row + start, mask, STEP)
        for i in tl.static_range(STEP):
            total = tl.fma(weights[i], inputs[i], total)
    return tl.where(mask, total, 0.0)


@triton.jit(do_not_specialize=["num_tokens"])
def shrink_tiles(
    x: tl.tensor,
    downs: tl.tuple,
    scales: tl.tuple,
    ranks: tl.tuple,
    low_rank: tl.tensor,  # `[splits, tokens, WIDTH]`, where each adapter has whole tiles of ranks
    num_tokens: tl.tensor,
    IN_FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,  # input features to a program
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (tiles of tokens, tiles of ranks, splits of the input features)."""
    threads.start_next_launch(OVERLAP)
    token = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)[:, None]
    first_feature = tl.program_id(2) * SPLIT
    end_feature = tl.minimum(first_feature + SPLIT, IN_FEATURES)
    total = tl.zeros([TILE_TOKENS, RANK_TILE], tl.float32)
    threads.await_inputs(OVERLAP)
    first_rank = tl.program_id(1) * RANK_TILE
    for index in tl.static_range(len(downs)):
        if (first_rank >= 0) & (first_rank < ranks[index]):
            rank = first_rank + tl.arange(0, RANK_TILE)[None, :]
            for start in range(first_feature, end_feature, TILE_FEATURES):
                feature = start + tl.arange(0, TILE_FEATURES)
                exists = feature < IN_FEATURES
                inputs = tl.load(
                    x + token * IN_FEATURES + feature[None, :], (token < num_tokens) & exists[None, :], 0.0
                )
                weights = tl.load(
                    downs[index] + rank * IN_FEATURES + feature[:, None], (rank < ranks[index]) & exists[:, None], 0.0
                )
                total = tl.dot(inputs.to(tl.float32), weights.to(tl.float32), total)
            total *= scales[index]
        first_rank -= (ranks[index] + RANK_TILE - 1) // RANK_TILE * RANK_TILE
    column = tl.program_id(1) * RANK_TILE + tl.arange(0, RANK_TILE)[None, :]
    tl.store(low_rank + (tl.program_id(2) * num_tokens + token) * WIDTH + column, total, token < num_tokens)


@triton.jit(do_not_specialize=["num_tokens"])
def expand_tiles(
    low_rank: tl.tensor,  # as `shrink_tiles` leaves it
    ups: tl.tuple,
    ranks: tl.tuple,
    spans: tl.tuple,
    out: tl.tensor,
    num_tokens: tl.tensor,
    out_features: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add the adapters' outputs to one tile of `out`. The grid is (tiles of tokens, tiles of output features)."""
    threads.start_next_launch(OVERLAP)
    token = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)[:, None]
    first_column = tl.program_id(1) * TILE_FEATURES
    column = first_column + tl.arange(0, TILE_FEATURES)[None, :]
    mask = (token < num_tokens) & (column < out_features)
    threads.await_inputs(OVERLAP)
    total = tl.load(out + token * out_features + column, mask, 0.0).to(tl.float32)
    for index in tl.static_range(len(ups)):
        first, end = spans[index]
        if (first_column < end) & (first_column + TILE_FEATURES > first):
            is_inside = (column >= first) & (column < end)
            for first_rank in range(0, ranks[index], RANK_TILE):
                rank = first_rank + tl.arange(0, RANK_TILE)
                up_rows = ups[index] + (column - first) * ranks[index]
                weights = tl.load(up_rows + rank[:, None], is_inside & (rank[:, None] < ranks[index]), 0.0)
                inputs = tl.zeros([TILE_TOKENS, RANK_TILE], tl.float32)
                for split in tl.static_range(SPLITS):
                    offset = (split * num_tokens + token) * WIDTH + rank[None, :]
                    inputs += tl.load(low_rank + offset, token < num_tokens, 0.0)
                total = tl.dot(inputs, weights.to(tl.float32), total)
        low_rank += (ranks[index] + RANK_TILE - 1) // RANK_TILE * RANK_TILE
    tl.store(out + token * out_features + column, total, mask)
