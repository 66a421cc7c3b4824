"""Tasks that compute each output by itself: embedding lookup, column reordering, gating and logit scaling.

Each writes a contiguous `[num_tokens, width]` output. Its items divide the rows, and long rows too, so one token's
logits still use every thread. Sizes are run-time arguments, so all models share one compiled copy. Arithmetic is in
float32, and each result is rounded to the activations' dtype once, when it is stored.
"""

import torch

from qbackend.backends.cpu.tasks.activations import ACTIVATIONS, soft_cap
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import I32, I64, Emitter, Value
from qbackend.plugin import Activation


def embedding(e: Emitter, frame: Value, table_dtype: torch.dtype) -> None:
    """`out = table[indices] * scale`, plus `addend` unless that is null."""
    item = Item(e, frame)
    num_tokens, width, out, table, indices, addend = item.next_arguments(6)
    (scale,) = item.next_floats(1)
    for token, feature, lanes in item.vectors_of(num_tokens, width):
        table_row = e.load(indices + token * 8, I64)
        values = e.read(table, table_row * width + feature, lanes, table_dtype) * scale
        index = token * width + feature
        e.write(out, index, values + e.read_optional(addend, index, 0.0, lanes))


def reorder(e: Emitter, frame: Value) -> None:
    """`out = x[:, order]`, for an int32 `order`."""
    item = Item(e, frame)
    num_tokens, width, out, x, order = item.next_arguments(5)
    with item.loop_over(num_tokens) as token, e.loop(0, width) as feature:
        row_start = token * width
        index = row_start + feature
        source_feature = e.load(order + feature * 4, I32).convert("sext", I64)
        e.write(out, index, e.read(x, row_start + source_feature))


def gate(e: Emitter, frame: Value, activation: Activation) -> None:
    """`out = activation(gates)`, times `x` unless that is null. The rows of both may be strided."""
    item = Item(e, frame)
    num_tokens, width, out, x, x_stride, gates, gate_stride = item.next_arguments(7)
    for token, feature, lanes in item.vectors_of(num_tokens, width):
        activated = ACTIVATIONS[activation](e.read(gates, token * gate_stride + feature, lanes))
        values = e.read_optional(x, token * x_stride + feature, 1.0, lanes)
        e.write(out, token * width + feature, activated * values)


def scale_logits(e: Emitter, frame: Value, has_softcap: bool) -> None:
    """`out = logits * scale`, under a soft cap if there is one."""
    item = Item(e, frame)
    num_tokens, width, out, logits = item.next_arguments(4)
    scale, softcap = item.next_floats(2)
    for token, feature, lanes in item.vectors_of(num_tokens, width):
        index = token * width + feature
        scaled = e.read(logits, index, lanes) * scale
        e.write(out, index, soft_cap(scaled, softcap) if has_softcap else scaled)
