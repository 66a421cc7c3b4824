"""The kernels that choose each token's experts, as `MoE` describes."""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads

UNAVAILABLE = tl.constexpr(-(2**31))  # below every sort key
NORMALIZING_EPS = tl.constexpr(1e-20)  # sigmoids can all be zero


@triton.jit(do_not_specialize=["num_tokens"])
def float32_logits(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`x @ weight.T` for a tile of tokens and of experts. Tensor cores would round a float32 weight."""
    threads.start_next_launch(OVERLAP)
    expert = tl.program_id(1) * TILE_EXPERTS + tl.arange(0, TILE_EXPERTS)
    column = tl.arange(0, BLOCK)[None, :]
    mask = (expert[:, None] < EXPERTS) & (column < WIDTH)
    rows = tl.load(weight + expert[:, None] * WIDTH + column, mask, 0.0).to(tl.float32)
    threads.await_inputs(OVERLAP)
    first_token = tl.program_id(0).to(tl.int64) * TILE_TOKENS
    for token in range(first_token, tl.minimum(first_token + TILE_TOKENS, num_tokens)):
        inputs = tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        tl.store(logits + token * EXPERTS + expert, tl.sum(rows * inputs, 1), expert < EXPERTS)


# A single token's view can have any stride, and its alignment would decide the order of the softmax's sum.
@triton.jit(do_not_specialize=["logit_stride"])
def route(
    logits: tl.tensor,
    logit_stride: tl.tensor,
    logit_scale: tl.tensor,
    selection_bias: tl.tensor,  # or None
    expert_scales: tl.tensor,  # or None
    weight_scale: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    RANK_LOGITS: tl.constexpr,  # they have 16 bits, and are in the same order as the selection scores
    GROUPS: tl.constexpr,  # without groups, all the experts are in one
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SUMMED: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For one token: write its `TOP_K` experts, the best first, and their weights."""
    threads.start_next_launch(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)
    expert = index // BLOCK_SIZE * GROUP_SIZE + index % BLOCK_SIZE
    exists = (index // BLOCK_SIZE < GROUPS) & (index % BLOCK_SIZE < GROUP_SIZE)
    bias = 0.0
    if selection_bias is not None:
        bias = tl.load(selection_bias + expert, exists, 0.0).to(tl.float32)
    if expert_scales is not None:
        weight_scale *= tl.load(expert_scales + expert, exists, 0.0).to(tl.float32)
    threads.await_inputs(OVERLAP)

    given = tl.load(logits + token * logit_stride + expert, exists, 0.0)
    scaled = tl.where(exists, given.to(tl.float32) * logit_scale, float("-inf"))
    if SCORING == "sigmoid":
        scores = tl.sigmoid(scaled)
    else:
        exponentials = tl.exp(scaled - tl.max(scaled))
        scores = exponentials / tl.sum(exponentials)
    if RANK_LOGITS:  # with the index in the spare bits to break ties, a choice takes one reduction
        high_bits = _sort_keys(given.to(tl.float32)) >> 12 << 12
        keys = high_bits + (4095 - index)
    else:
        keys = _sort_keys(scores + bias)
    if TOP_GROUPS < GROUPS:
        selection = tl.where(exists, scores + bias, float("-inf")).reshape(BLOCK_GROUPS, BLOCK_SIZE)
        exists &= _is_in_best_groups(selection, GROUPS, TOP_GROUPS, SUMMED)
    rank = _ranks(tl.where(exists, keys, UNAVAILABLE), TOP_K, RANK_LOGITS)

    is_chosen = rank < TOP_K
    if NORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + NORMALIZING_EPS
    tl.store(expert_ids + token * TOP_K + rank, expert, is_chosen)
    tl.store(weights + token * TOP_K + rank, scores * weight_scale, is_chosen)


@triton.jit
def _sort_keys(x: tl.tensor) -> tl.tensor:
    """Integers that sort like float32 numbers, and among which NaN has a place too, so that it makes a valid choice."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), UNAVAILABLE + 4096)


@triton.jit
def _ranks(keys: tl.tensor, TOP_K: tl.constexpr, ARE_DISTINCT: tl.constexpr) -> tl.tensor:
    """The place of each of the `TOP_K` largest keys, and `TOP_K` for the rest. The first of equal keys wins."""
    index = tl.arange(0, keys.shape[0])
    rank = tl.full(keys.shape, TOP_K, tl.int32)
    for choice in tl.static_range(TOP_K):
        is_best = keys == tl.max(keys)
        if not ARE_DISTINCT:
            is_best = index == tl.min(tl.where(is_best, index, keys.shape[0]))
        rank = tl.where(is_best, choice, rank)
        keys = tl.where(is_best, UNAVAILABLE, keys)
    return rank


@triton.jit
def _is_in_best_groups(
    selection: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SUMMED: tl.constexpr
) -> tl.tensor:
    """For each expert, from selection scores that have a row for each group."""
    member = tl.arange(0, selection.shape[1])[None, :]
    totals = tl.zeros([selection.shape[0]], tl.float32)
    for _ in tl.static_range(SUMMED):
        best, best_member = tl.max(selection, 1, return_indices=True)
        totals += best
        selection = tl.where(member == best_member[:, None], float("-inf"), selection)
    keys = tl.where(tl.arange(0, selection.shape[0]) < GROUPS, _sort_keys(totals), UNAVAILABLE)
    is_kept = _ranks(keys, TOP_GROUPS, False) < TOP_GROUPS
    return tl.broadcast_to(is_kept[:, None], selection.shape).reshape(selection.shape[0] * selection.shape[1])
