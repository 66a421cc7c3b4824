"""The tasks around the matmuls of a mixture of experts.

    route -> sort_by_expert -> gate and up matmuls -> gate -> down matmul -> combine

`route` is in `routing.py`. From there to `combine`, activations have a row for each expert of each token: row
`token * top_k + choice`. Rows are never moved. `sort_by_expert` only lists them by expert, and cuts that
list into blocks of one expert and at most `TOKEN_BLOCK` rows, which the grouped matmul in `quantized.py`
takes as its units of work. For three tokens and `top_k = 2`:

    expert_ids   2 0 | 0 1 | 2 0
    order        1 2 5 | 3 | 0 4                     the rows of expert 0, of expert 1, and of expert 2
    blocks       3 | 0 0 3 | 1 3 1 | 2 4 2           their number, then each one's expert, start and length

All three are int64. This is the counterpart of vLLM's `moe_align_block_size`, without the padding.
"""

from qbackend.backends.cpu.layout import TOKEN_BLOCK
from qbackend.backends.cpu.tasks.activations import ACTIVATIONS, sigmoid
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I64, Emitter, Value, Variable
from qbackend.plugin import Activation

# The fields of a block. They count from 1 because the number of blocks comes first.
BLOCK_EXPERT = 1
BLOCK_START = 2
BLOCK_LENGTH = 3


def block_field_address(blocks: Value, block: Value, field: int) -> Value:
    """The address of one field of the block numbered `block`."""
    return blocks + (block * 3 + field) * 8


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


def gate(e: Emitter, frame: Value, activation: Activation, is_clamped: bool, has_bias: bool) -> None:
    """Make the down projection's input from the outputs of the gate and up projections."""
    item = Item(e, frame)
    num_rows, width, out, gate_outputs, up_outputs, expert_ids, bias = item.next_arguments(7)
    limit, alpha = item.next_floats(2)
    for row, feature, lanes in item.vectors_of(num_rows, width):
        index = row * width + feature
        gates = e.read(gate_outputs, index, lanes)
        ups = e.read(up_outputs, index, lanes)
        if has_bias:
            pairs = e.read(bias, (e.load(expert_ids + row * 8, I64) * width + feature) * 2, 2 * lanes)
            gates += pairs.shuffle(range(0, 2 * lanes, 2))
            ups += pairs.shuffle(range(1, 2 * lanes, 2))
        if is_clamped:
            gates = gates.at_most(limit)
            ups = ups.at_least(limit * -1.0).at_most(limit)
            e.write(out, index, gates * sigmoid(gates * alpha) * (ups + 1.0))
        else:
            e.write(out, index, ACTIVATIONS[activation](gates) * ups)


def combine(e: Emitter, frame: Value) -> None:
    """`out[token]` is the weighted sum of the token's `top_k` rows of `expert_outputs`, each with its expert's bias.

    To that go the residual and the gated output of a shared expert. Those and the bias may be null.
    """
    item = Item(e, frame)
    num_tokens, width, top_k, out, expert_outputs, expert_ids, weights, bias, residual = item.next_arguments(9)
    shared, shared_gate, gate_stride = item.next_arguments(3)
    for token, feature, lanes in item.vectors_of(num_tokens, width):
        total = Variable(e.zeros(lanes))
        with e.loop(token * top_k, (token + 1) * top_k) as row:
            outputs = e.read(expert_outputs, row * width + feature, lanes)
            outputs += e.read_optional(bias, e.load(expert_ids + row * 8, I64) * width + feature, 0.0, lanes)
            weight = e.load(weights + row * 4, F32)
            total.value = outputs.fma(weight, total.value)
        index = token * width + feature
        with e.when(shared.compare("!=", 0)):
            weight = sigmoid(e.read(shared_gate, token * gate_stride))
            total.value = e.read(shared, index, lanes).fma(weight, total.value)
        e.write(out, index, total.value + e.read_optional(residual, index, 0.0, lanes))
