"""Chooses each token's experts and their weights, as `MoE` describes."""

import math

from qbackend.backends.cpu.experts import RoutingConstants
from qbackend.backends.cpu.tasks.activations import sigmoid
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I64, Emitter, Value, Variable

NORMALIZING_EPS = 1e-20  # sigmoids can all be zero


def route(e: Emitter, frame: Value, constants: RoutingConstants) -> None:
    """Write each token's `top_k` experts, the best first, and their weights. The items divide the tokens."""
    item = Item(e, frame)
    num_tokens, logits, logit_stride, selection_bias, expert_scales, expert_ids, weights = item.next_arguments(7)
    logit_scale, weight_scale = item.next_floats(2)
    num_experts = constants.num_experts
    top_k = constants.top_k
    # The scratch memory has four float32 rows. `_take_best` leaves -inf in the place of what it takes.
    scores, selection, candidates, group_scores = (item.scratch + row * 4 * num_experts for row in range(4))

    with item.loop_over(num_tokens) as token:
        for expert, lanes in e.vectors(0, num_experts):
            values = e.read(logits, token * logit_stride + expert, lanes, constants.logit_dtype) * logit_scale
            e.store(scores + expert * 4, sigmoid(values) if constants.scoring == "sigmoid" else values)
        if constants.scoring == "softmax":
            _softmax(e, scores, num_experts)
        for expert, lanes in e.vectors(0, num_experts):
            values = e.load(scores + expert * 4, F32, lanes)
            if constants.bias_dtype is not None:
                values += e.read(selection_bias, expert, lanes, constants.bias_dtype)
            e.store(selection + expert * 4, values)
            e.store(candidates + expert * 4, values)
        if constants.groups is not None:
            _keep_best_groups(e, selection, candidates, group_scores, constants)

        total = Variable(e.real(0.0))
        with e.loop(token * top_k, (token + 1) * top_k) as row:
            expert, _ = _take_best(e, candidates, num_experts)
            e.store(expert_ids + row * 8, expert)
            total.value += e.load(scores + expert * 4, F32)
        with e.loop(token * top_k, (token + 1) * top_k) as row:
            expert = e.load(expert_ids + row * 8, I64)
            weight = e.load(scores + expert * 4, F32)
            if constants.normalizes:
                weight /= total.value + NORMALIZING_EPS
            e.store(weights + row * 4, weight * e.read_optional(expert_scales, expert, 1.0) * weight_scale)


def _softmax(e: Emitter, row: Value, width: int) -> None:
    """In place."""
    maximum = Variable(e.load(row, F32))
    for index, lanes in e.vectors(0, width):
        maximum.value = maximum.value.at_least(e.load(row + index * 4, F32, lanes).reduce(Value.at_least))
    total = Variable(e.real(0.0))
    for index, lanes in e.vectors(0, width):
        exponentials = (e.load(row + index * 4, F32, lanes) - maximum.value).exp()
        e.store(row + index * 4, exponentials)
        total.value += exponentials.reduce()
    for index, lanes in e.vectors(0, width):
        e.store(row + index * 4, e.load(row + index * 4, F32, lanes) / total.value)


def _take_best(e: Emitter, row: Value, width: int) -> tuple[Value, Value]:
    """The index of a row's first largest number, and that number."""
    best_index = Variable(e.integer(0))
    best = Variable(e.load(row, F32))
    with e.loop(1, width) as index:
        number = e.load(row + index * 4, F32)
        with e.when(number.compare(">", best.value)):
            best_index.value = index
            best.value = number
    e.store(row + best_index.value * 4, e.real(-math.inf))
    return best_index.value, best.value


def _keep_best_groups(
    e: Emitter, selection: Value, candidates: Value, group_scores: Value, constants: RoutingConstants
) -> None:
    """Leave the selection scores of the best groups in `candidates`, and -inf for the others."""
    groups = constants.groups
    assert groups is not None
    num_groups = constants.num_experts // groups.size
    with e.loop(0, num_groups) as group:
        total = e.real(0.0)
        for _ in range(groups.summed):
            total += _take_best(e, candidates + group * groups.size * 4, groups.size)[1]
        e.store(group_scores + group * 4, total)
    with e.loop(0, constants.num_experts) as expert:
        e.store(candidates + expert * 4, e.real(-math.inf))
    with e.loop(0, groups.top_k):
        group, _ = _take_best(e, group_scores, num_groups)
        with e.loop(group * groups.size, (group + 1) * groups.size) as expert:
            e.store(candidates + expert * 4, e.load(selection + expert * 4, F32))
