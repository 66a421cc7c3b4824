"""The tasks around the matmuls of a mixture of experts.

    route -> sort_by_expert -> gate and up matmuls -> SwiGLU -> down matmul -> combine

Between `route` and `combine`, activations have a row for each expert of each token: row
`token * top_k + choice`. Rows are never moved. `sort_by_expert` only lists them by expert, and cuts that
list into blocks of one expert and at most `TOKEN_BLOCK` rows, which the grouped matmul in `quantized.py`
takes as its units of work. For three tokens and `top_k = 2`:

    expert_ids   2 0 | 0 1 | 2 0
    order        1 2 5 | 3 | 0 4                     the rows of expert 0, of expert 1, and of expert 2
    blocks       3 | 0 0 3 | 1 3 1 | 2 4 2           their number, then each one's expert, start and length

All three are int64. This is the counterpart of vLLM's `moe_align_block_size`, without the padding.
"""

import math

from qbackend.backends.cpu.layout import TOKEN_BLOCK
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I64, Emitter, Value, Variable

# The fields of a block. They count from 1 because the number of blocks comes first.
BLOCK_EXPERT = 1
BLOCK_START = 2
BLOCK_LENGTH = 3


def block_field_address(blocks: Value, block: Value, field: int) -> Value:
    """The address of one field of the block numbered `block`."""
    return blocks + (block * 3 + field) * 8


def route(e: Emitter, frame: Value, num_experts: int, top_k: int, renormalize: bool) -> None:
    """Choose each token's `top_k` experts, the best first, and weight them by a softmax of the logits.

    The softmax is over the chosen experts if `renormalize`, and otherwise over all.
    """
    item = Item(e, frame)
    num_tokens, logits, expert_ids, weights = item.next_arguments(4)
    remaining = item.scratch  # a float32 copy of the token's logits, with -inf for the experts already chosen

    def remaining_logit(expert: Value) -> Value:
        return e.load(remaining + expert * 4, F32)

    with item.loop_over(num_tokens) as token:
        with e.loop(0, num_experts) as expert:
            e.store(remaining + expert * 4, e.read(logits, token * num_experts + expert))

        # An argmax for each choice. Until the softmax, `weights` holds the chosen logits.
        with e.loop(token * top_k, (token + 1) * top_k) as row:
            best_expert = Variable(e.integer(0))
            best_logit = Variable(remaining_logit(best_expert.value))
            with e.loop(1, num_experts) as expert, e.when(remaining_logit(expert).compare(">", best_logit.value)):
                logit = remaining_logit(expert)
                best_expert.value = expert
                best_logit.value = logit
            e.store(expert_ids + row * 8, best_expert.value)
            e.store(weights + row * 4, best_logit.value)
            e.store(remaining + best_expert.value * 4, best_logit.value.like(-math.inf))

        maximum = e.load(weights + token * (top_k * 4), F32)
        denominator = Variable(maximum.like(0.0))
        if not renormalize:
            with e.loop(0, num_experts) as expert:
                denominator.value += (remaining_logit(expert) - maximum).exp()
        with e.loop(token * top_k, (token + 1) * top_k) as row:
            denominator.value += (e.load(weights + row * 4, F32) - maximum).exp()
        with e.loop(token * top_k, (token + 1) * top_k) as row:
            address = weights + row * 4
            numerator = (e.load(address, F32) - maximum).exp()
            e.store(address, numerator / denominator.value)


def sort_by_expert(e: Emitter, frame: Value) -> None:
    """Fill in `order` and `blocks` by a counting sort. This task has a single item."""
    item = Item(e, frame)
    num_rows, expert_ids, num_experts, order, blocks = item.next_arguments(5)
    counters = item.scratch  # an int64 for each expert

    def increment_counter(row: Value) -> Value:
        """Add one to the counter of a row's expert, and return what it held before."""
        counter = counters + e.load(expert_ids + row * 8, I64) * 8
        before = e.load(counter, I64)
        e.store(counter, before + 1)
        return before

    # Count each expert's rows.
    with e.loop(0, num_experts) as expert:
        e.store(counters + expert * 8, e.integer(0))
    with e.loop(0, num_rows) as row:
        increment_counter(row)

    # Replace each count by where the expert's rows start in `order`, and cut those rows into blocks.
    start = Variable(e.integer(0))
    num_blocks = Variable(e.integer(0))
    with e.loop(0, num_experts) as expert:
        end = start.value + e.load(counters + expert * 8, I64)
        e.store(counters + expert * 8, start.value)
        with e.loop(start.value, end, TOKEN_BLOCK) as block_start:
            length = (end - block_start).at_most(TOKEN_BLOCK)
            e.store(block_field_address(blocks, num_blocks.value, BLOCK_EXPERT), expert)
            e.store(block_field_address(blocks, num_blocks.value, BLOCK_START), block_start)
            e.store(block_field_address(blocks, num_blocks.value, BLOCK_LENGTH), length)
            num_blocks.value += 1
        start.value = end
    e.store(blocks, num_blocks.value)

    # Put each row in its expert's next free position.
    with e.loop(0, num_rows) as row:
        position = increment_counter(row)
        e.store(order + position * 8, row)


def combine(e: Emitter, frame: Value) -> None:
    """`out[token]` is the weighted sum of the token's `top_k` rows of `expert_outputs`, plus any `residual[token]`."""
    item = Item(e, frame)
    num_tokens, width, out, expert_outputs, weights, top_k, residual = item.next_arguments(7)
    for token, feature, lanes in item.vectors_of(num_tokens, width):
        total = Variable(e.zeros(lanes))
        with e.loop(token * top_k, (token + 1) * top_k) as row:
            outputs = e.read(expert_outputs, row * width + feature, lanes)
            weight = e.load(weights + row * 4, F32)
            total.value = outputs.fma(weight, total.value)
        index = token * width + feature
        e.write(out, index, total.value + e.read_optional(residual, index, 0.0, lanes))
