"""Shares a sequence's keys among several programs of `attention.attend`, and merges their results.

The blocks of keys are dealt out in turn, so that which ones a split gets does not depend on the cache's capacity:

    block of keys    0  1  2  3  4  5  6 ...
    split            0  1  2  3  0  1  2 ...

How many splits a sequence gets depends on its context, which only the GPU knows. With few sequences, each has room
in the grid for `max_splits`. With many, `plan_splits` first shares out a fixed number of programs by the work that
each sequence needs. A sequence with one split is finished by `attend`, and the others by `combine_splits`.

For batch invariance there are always `FIXED_SPLITS`. Either each has a program, or one program goes through them all.
Both ways `merge` them in order, and so give the same bits.

    plan              [3, sequences]                 each one's first program, first entry and number of splits
    partial_outputs   [entries, heads, head_dim]     unnormalized float32, with an entry for each token and split
    softmax_stats     [entries, heads, 2]            the maximum and the denominator
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import ragged, threads

# The running maximum before any key. It is finite, since -inf less -inf would be NaN for a query that sees no key.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are multiplied by this, for `exp2`


@triton.jit(
    do_not_specialize=["num_sequences", "num_rows", "budget", "max_splits"],
    do_not_specialize_on_alignment=["starts", "context_lens"],
)
def plan_splits(
    starts: tl.tensor,
    context_lens: tl.tensor,
    plan: tl.tensor,
    num_sequences: tl.tensor,
    num_rows: tl.tensor,
    max_splits: tl.tensor,
    budget: tl.tensor,  # a split has at least one share of the step's work, of so many
    TILE_TOKENS: tl.constexpr,
    TOKENS_PER_SHARE: tl.constexpr,  # a split of more tokens has more shares, which bounds the partial outputs
    MIN_BLOCKS: tl.constexpr,  # in a split
    BLOCK_KEYS: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    FIXED_SPLITS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write the plan. There is one program."""
    threads.start_next_launch(OVERLAP)
    sequence = tl.arange(0, BLOCK_SEQUENCES)
    exists = sequence < num_sequences
    _, num_tokens, context_len = _extent(starts, context_lens, num_rows, tl.where(exists, sequence, 0))
    num_tiles = tl.where(exists, tl.cdiv(num_tokens, TILE_TOKENS), 0)
    work = tl.sum(num_tiles.to(tl.int64) * _count_blocks(context_len, BLOCK_KEYS, SLIDING_WINDOW))
    num_shares = tl.cdiv(tl.minimum(num_tokens, TILE_TOKENS), TOKENS_PER_SHARE)
    min_blocks = tl.maximum(num_shares * tl.cdiv(work, budget).to(tl.int32), MIN_BLOCKS)
    num_splits = _count_splits(context_len, min_blocks, max_splits, BLOCK_KEYS, SLIDING_WINDOW, FIXED_SPLITS)
    num_programs = num_tiles * num_splits
    num_entries = tl.where(num_splits > 1, num_tokens * num_splits, 0)
    first_program = tl.cumsum(num_programs, 0) - num_programs
    first_entry = tl.cumsum(num_entries, 0) - num_entries
    threads.await_inputs(OVERLAP)
    tl.store(plan + sequence, first_program, exists)
    tl.store(plan + num_sequences + sequence, first_entry, exists)
    tl.store(plan + 2 * num_sequences + sequence, num_splits, exists)


@triton.jit
def find_in_plan(
    plan: tl.tensor, num_sequences: tl.tensor, program: tl.tensor, BLOCK_SEQUENCES: tl.constexpr
) -> tl.tuple:
    """The sequence that has a program, and which of its programs that is. The last one has all those to spare."""
    sequence = tl.arange(0, BLOCK_SEQUENCES)
    first_programs = tl.load(plan + sequence, sequence < num_sequences, program + 1)
    found = tl.sum((first_programs <= program).to(tl.int32)) - 1
    return found, program - tl.load(plan + found)


@triton.jit
def _extent(starts: tl.tensor, context_lens: tl.tensor, num_rows: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """A sequence's first row, its number of tokens, and the context length of the last."""
    first_row, num_tokens = ragged.span(starts, sequence)
    last_row = first_row + num_tokens - 1
    # In decoding, a sequence's row is usually its index. Then no load has to wait for another.
    likely = tl.load(context_lens + sequence, sequence < num_rows, 0)
    context_len = tl.load(context_lens + last_row, (num_tokens > 0) & (last_row != sequence), likely)
    return first_row, num_tokens, context_len.to(tl.int32)


@triton.jit
def _count_blocks(context_len: tl.tensor, BLOCK_KEYS: tl.constexpr, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    """How many blocks of keys a token reads."""
    return tl.cdiv(context_len, BLOCK_KEYS) - window_start(context_len, SLIDING_WINDOW) // BLOCK_KEYS


@triton.jit
def _count_splits(
    context_len: tl.tensor,
    min_blocks: tl.tensor,
    max_splits: tl.tensor,
    BLOCK_KEYS: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    FIXED_SPLITS: tl.constexpr,
) -> tl.tensor:
    num_splits = tl.minimum(_count_blocks(context_len, BLOCK_KEYS, SLIDING_WINDOW) // min_blocks, max_splits)
    if FIXED_SPLITS is not None:  # all of them, but for those that no block has come to yet
        num_splits = tl.where(num_splits > 1, tl.minimum(tl.cdiv(context_len, BLOCK_KEYS), FIXED_SPLITS), 1)
    return tl.maximum(num_splits, 1)


@triton.jit
def of_sequence(
    plan: tl.tensor,  # or None
    limits: tl.tuple,  # `num_sequences`, `num_rows` and `max_splits`
    starts: tl.tensor,
    context_lens: tl.tensor,
    sequence: tl.tensor,
    MIN_BLOCKS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    FIXED_SPLITS: tl.constexpr,
) -> tl.tuple:
    """A sequence's first row, its number of tokens, its first entry and its number of splits."""
    num_sequences, num_rows, max_splits = limits
    first_row, num_tokens, context_len = _extent(starts, context_lens, num_rows, sequence)
    if plan is None:
        first_entry = first_row.to(tl.int32) * max_splits
        num_splits = _count_splits(context_len, MIN_BLOCKS, max_splits, BLOCK_KEYS, SLIDING_WINDOW, FIXED_SPLITS)
    else:
        first_entry = tl.load(plan + num_sequences + sequence)
        num_splits = tl.load(plan + 2 * num_sequences + sequence)
    return first_row, num_tokens, first_entry, num_splits


@triton.jit
def window_start(context_len: tl.tensor, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    """The first slot that a token sees."""
    start = 0
    if SLIDING_WINDOW is not None:
        start = tl.maximum(context_len - SLIDING_WINDOW, 0)
    return start


@triton.jit(
    do_not_specialize=["num_sequences", "num_rows", "max_splits", "gate_stride"],
    do_not_specialize_on_alignment=["starts", "context_lens", "sequences"],
)
def combine_splits(
    sequences: tl.tensor,
    starts: tl.tensor,  # from here on, the arguments are those of `attend`
    context_lens: tl.tensor,
    plan: tl.tensor,
    num_sequences: tl.tensor,
    num_rows: tl.tensor,
    max_splits: tl.tensor,
    partial_outputs: tl.tensor,
    softmax_stats: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MIN_BLOCKS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,  # that are loaded together
    SLIDING_WINDOW: tl.constexpr,
    FIXED_SPLITS: tl.constexpr,
    GATE_HEAD_STRIDE: tl.constexpr,
    GATE_FEATURE_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token and some of its heads: merge the splits, if there are several, and write the output."""
    threads.start_next_launch(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    feature = tl.arange(0, BLOCK_DIM)
    is_filler = row >= tl.load(starts + num_sequences)
    sequence = tl.where(is_filler, 0, tl.load(sequences + row))
    threads.await_inputs(OVERLAP and plan is not None)
    limits = (num_sequences, num_rows, max_splits)
    first_row, _, first_entry, num_splits = of_sequence(
        plan, limits, starts, context_lens, sequence, MIN_BLOCKS, BLOCK_KEYS, SLIDING_WINDOW, FIXED_SPLITS
    )
    first_entry += (row - first_row).to(tl.int32) * num_splits
    end_head = tl.where(is_filler | (num_splits == 1), 0, HEADS)
    threads.await_inputs(OVERLAP and plan is None)

    # A thread takes one feature of every split, so no thread waits for another.
    for head in range(tl.program_id(1), end_head, tl.num_programs(1)):
        total = (tl.full([], NO_SCORE, tl.float32), tl.zeros([], tl.float32), tl.zeros([BLOCK_DIM], tl.float32))
        for first_split in range(0, num_splits, BLOCK_SPLITS):
            entry = (first_entry + first_split).to(tl.int64) * HEADS + head
            stats = softmax_stats + 2 * entry
            outputs = partial_outputs + entry * HEAD_DIM + feature
            loaded: tl.tuple = ()
            for split in tl.static_range(BLOCK_SPLITS):
                exists = split < num_splits - first_split
                split_max = tl.load(stats + split * 2 * HEADS, exists, NO_SCORE)
                split_denominator = tl.load(stats + split * 2 * HEADS + 1, exists, 0.0)
                split_output = tl.load(outputs + split * HEADS * HEAD_DIM, feature < tl.where(exists, HEAD_DIM, 0), 0.0)
                loaded += ((split_max, split_denominator, split_output),)
            for split in tl.static_range(BLOCK_SPLITS):
                total = merge(total, loaded[split])
        gate_offset = row * gate_stride + head * GATE_HEAD_STRIDE + feature * GATE_FEATURE_STRIDE
        output = finish(total, sinks, head, gate, gate_offset, feature < HEAD_DIM)
        tl.store(out + (row * HEADS + head) * HEAD_DIM + feature, output, feature < HEAD_DIM)


@triton.jit
def merge(total: tl.tuple, split: tl.tuple) -> tl.tuple:
    """Add up two softmaxes, each a maximum, a denominator and a weighted sum of values. An empty one changes no bit."""
    max_score = tl.maximum(total[0], split[0])
    total_rescale = tl.exp2(total[0] - max_score)
    split_rescale = tl.exp2(split[0] - max_score)
    denominator = tl.fma(split[1], split_rescale, total[1] * total_rescale)
    return max_score, denominator, tl.fma(split[2], split_rescale, total[2] * total_rescale)


@triton.jit
def finish(
    softmax: tl.tuple,  # as for `merge`
    sinks: tl.tensor,  # or None
    head: tl.tensor,
    gate: tl.tensor,  # or None
    gate_offset: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Divide the weighted sum of values by the softmax's denominator, with its sink, and apply the output gate."""
    max_score, denominator, accumulator = softmax
    denominator = tl.where(denominator == 0, 1.0, denominator)  # a query that saw no key gives 0
    if sinks is not None:
        denominator += tl.exp2(tl.fma(tl.load(sinks + head).to(tl.float32), LOG2_E, -max_score))
    output = accumulator / denominator
    if gate is not None:
        output *= tl.sigmoid(tl.load(gate + gate_offset, mask, 0.0).to(tl.float32))
    return output
