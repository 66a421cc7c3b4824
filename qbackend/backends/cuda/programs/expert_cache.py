"""The two kernels that stage a layer's chosen experts. `ExpertFetcher.fetch` defines what they do together.

Neither needs the host, so both can be captured in a CUDA graph. A miss is read straight from pinned host memory.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_tokens", "num_slots"], do_not_specialize_on_alignment=["chosen"])
def assign_slots(
    chosen: tl.tensor,
    num_tokens: tl.tensor,
    num_slots: tl.tensor,
    slot_table: tl.tensor,  # this and the next two are an `ExpertCache`'s bookkeeping
    score_table: tl.tensor,
    counts: tl.tensor,
    needed: tl.tensor,  # written: each chosen expert once, and then -1s
    hits: tl.tensor,  # written: for each expert, whether its slot already holds it
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE_GAIN: tl.constexpr,
    SCORE_DECAY: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """In one program: score the experts, and decide which of the missing ones get which slots."""
    expert = tl.arange(0, BLOCK_EXPERTS)
    is_expert = expert < EXPERTS
    uses = tl.zeros([BLOCK_EXPERTS], tl.int32)
    for start in range(0, num_tokens * TOP_K, BLOCK_ROWS):
        row = start + tl.arange(0, BLOCK_ROWS)
        ids = tl.load(chosen + row, row < num_tokens * TOP_K, -1).to(tl.int32)
        uses += tl.sum((ids[:, None] == expert[None, :]).to(tl.int32), 0)

    slots = tl.load(slot_table + expert, is_expert, -1)
    scores = tl.load(score_table + expert, is_expert, 0)
    hit_counts = tl.load(counts + expert, is_expert, 0)
    miss_counts = tl.load(counts + EXPERTS + expert, is_expert, 0)
    tl.debug_barrier()  # several threads may hold one expert, and none may see what another stores below
    scores += uses * SCORE_GAIN // num_tokens - scores // SCORE_DECAY
    is_needed = uses > 0
    is_hit = is_needed & (slots >= 0)
    is_miss = is_needed & (slots < 0)

    ranks = scores * BLOCK_EXPERTS + expert  # no two are equal
    num_filled = tl.sum((slots >= 0).to(tl.int32))
    for _ in range(tl.minimum(tl.sum(is_miss.to(tl.int32)), num_slots)):
        best_missing = tl.max(tl.where(is_needed & (slots < 0), ranks, -1))
        worst_idle = tl.min(tl.where((uses == 0) & (slots >= 0), ranks, best_missing))
        is_evicted = (ranks == worst_idle) & (worst_idle < best_missing) & (num_filled == num_slots)
        slot = tl.where(num_filled < num_slots, num_filled, tl.max(tl.where(is_evicted, slots, -1)))
        slots = tl.where(ranks == best_missing, slot, tl.where(is_evicted, -1, slots))
        num_filled = tl.minimum(num_filled + 1, num_slots)

    tl.store(slot_table + expert, slots, is_expert)
    tl.store(score_table + expert, scores, is_expert)
    tl.store(counts + expert, hit_counts + is_hit.to(tl.int64), is_expert)
    tl.store(counts + EXPERTS + expert, miss_counts + is_miss.to(tl.int64), is_expert)
    tl.store(hits + expert, is_hit.to(tl.int32), is_expert)
    needed_so_far = tl.cumsum(is_needed.to(tl.int32))
    place = tl.where(is_needed, needed_so_far - 1, tl.sum(is_needed.to(tl.int32)) + expert - needed_so_far)
    tl.store(needed + place, tl.where(is_needed, expert, -1), is_expert)


@triton.jit
def copy_experts(
    host: tl.tuple,  # this and the next two are an `ExpertCache`'s tensors, as rows of integers
    slots: tl.tuple,
    staged: tl.tuple,
    slot_table: tl.tensor,
    needed: tl.tensor,
    hits: tl.tensor,
    widths: tl.tuple,  # of each tensor's rows
    BLOCK: tl.constexpr,
) -> None:
    """Stage one block of each tensor of one expert. No slot is both read and written, since hits are not evicted."""
    expert = tl.load(needed + tl.program_id(0)).to(tl.int64)
    if expert < 0:
        return
    slot = tl.load(slot_table + expert).to(tl.int64)
    is_hit = tl.load(hits + expert) != 0
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for index in tl.static_range(len(host)):
        _copy_block(host[index], slots[index], staged[index], expert, slot, is_hit, column, widths[index])


@triton.jit
def _copy_block(
    host: tl.tensor,
    slots: tl.tensor,
    staged: tl.tensor,
    expert: tl.tensor,
    slot: tl.tensor,
    is_hit: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
) -> None:
    mask = column < width
    if is_hit:
        words = tl.load(slots + slot * width + column, mask)
    else:
        words = tl.load(host + expert * width + column, mask)
        if slot >= 0:
            tl.store(slots + slot * width + column, words, mask)
    tl.store(staged + expert * width + column, words, mask)
