"""Matmuls with ordinary row-major matrices: the output head and unquantized layers.

These are not repacked, so a vector runs along a row, and not across rows as in `quantized.py`. To fill one
vector of outputs, `dot_rows` takes as many rows as there are lanes, keeps a vector of partial sums for
each, and adds those up at the end. With four lanes:

    x * row a -> a0 a1 a2 a3 -+- a a b b -+
    x * row b -> b0 b1 b2 b3 -+           +- a b c d
    x * row c -> c0 c1 c2 c3 -+- c c d d -+
    x * row d -> d0 d1 d2 d3 -+

Every row's sum is rounded in the same order, whichever lane it lands in.
"""

import math
from typing import NamedTuple

import torch

from qbackend.backends.cpu.tasks.quantized import store_output
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I32, Emitter, Value, Variable

TOKEN_BLOCK = 64  # tokens that stay in cache while the weight streams past


class _Rows(NamedTuple):
    """The width of the rows on both sides of a dot product, and each side's dtype."""

    width: int
    x_dtype: torch.dtype
    weight_dtype: torch.dtype


def matmul(e: Emitter, frame: Value, in_features: int, x_dtype: torch.dtype, weight_dtype: torch.dtype) -> None:
    """`out = x @ weight.T + bias + residual`. The items divide the output features among them."""
    item = Item(e, frame)
    x, x_stride, num_tokens, weight, out_features, bias, residual, out, out_stride = item.next_arguments(9)
    kind = _Rows(in_features, x_dtype, weight_dtype)
    lanes = e.isa.lanes
    row_bytes = in_features * weight_dtype.itemsize
    first_vector, end_vector = item.bounds(out_features.ceil_div(lanes))

    with (
        e.loop(0, num_tokens, TOKEN_BLOCK) as first_token,
        e.loop(first_vector * lanes, end_vector * lanes, lanes) as feature,
    ):
        rows = weight + feature * row_bytes
        num_rows = (out_features - feature).at_most(lanes)
        with e.loop(first_token, (first_token + TOKEN_BLOCK).at_most(num_tokens)) as token:
            inputs = x + token * x_stride * x_dtype.itemsize
            index = token * out_stride + feature

            with e.when(num_rows.compare("==", lanes)):
                offsets = [e.integer(lane * row_bytes) for lane in range(lanes)]
                next_rows = rows + lanes * row_bytes
                # Only a block's first token prefetches. The others find these rows in the cache.
                with e.when(token.compare("==", first_token)):
                    totals = dot_rows(e, inputs, rows, offsets, kind, prefetch=next_rows)
                    store_output(e, totals, out, index, bias, feature, residual)
                with e.when(token.compare("!=", first_token)):
                    totals = dot_rows(e, inputs, rows, offsets, kind)
                    store_output(e, totals, out, index, bias, feature, residual)

            with e.when(num_rows.compare("<", lanes)):
                # Spare lanes repeat the last row, so that nothing past the weight is read.
                offsets = [(num_rows - 1).at_most(lane) * row_bytes for lane in range(lanes)]
                e.store(item.scratch, dot_rows(e, inputs, rows, offsets, kind))
                with e.loop(0, num_rows) as lane:
                    total = e.load(item.scratch + lane * 4, F32)
                    lane_feature = feature + lane
                    store_output(e, total, out, index + lane, bias, lane_feature, residual)


def dot_rows(
    e: Emitter, x: Value, matrix: Value, offsets: list[Value], kind: _Rows, prefetch: Value | None = None
) -> Value:
    """A vector whose lane `i` is the dot product of `x` and the row at the address `matrix + offsets[i]`.

    Meanwhile, as many bytes as these rows have are prefetched from the address `prefetch` on.
    """
    width = kind.width
    in_pairs = e.uses_bf16_dot and width % 32 == 0
    if in_pairs:
        lanes = 16
        step = 32
    else:
        lanes = step = math.gcd(width, e.isa.lanes)

    def load(row: Value, k: Value, dtype: torch.dtype) -> Value:
        if in_pairs:
            return e.load(row + k * 2, I32, lanes)
        return e.read(row, k, lanes, dtype)

    sums = [Variable(e.zeros(lanes)) for _ in offsets]
    with e.loop(0, width, step) as k:
        inputs = load(x, k, kind.x_dtype)
        for total, offset in zip(sums, offsets, strict=True):
            total.value = e.multiply_add(total.value, load(matrix + offset, k, kind.weight_dtype), inputs)
        if prefetch is not None:
            column_bytes = len(offsets) * kind.weight_dtype.itemsize
            for line in range(0, step * column_bytes, CACHE_LINE):
                e.prefetch(prefetch + k * column_bytes + line)
    return _sum_each([total.value for total in sums], lanes)


def _sum_each(vectors: list[Value], lanes: int) -> Value:
    """A vector whose lane `i` is the sum of `vectors[i]`, each of which has `lanes` lanes.

    Each round merges the vectors in pairs and halves every row's partial sums, as the module's diagram shows.
    """
    sums_per_row = lanes
    while sums_per_row > 1:
        sums_per_row //= 2
        low = [lane for lane in range(2 * lanes) if lane // sums_per_row % 2 == 0]
        high = [lane + sums_per_row for lane in low]
        vectors = [left.shuffle(low, right) + left.shuffle(high, right) for left, right in _pairs(vectors)]
    # Short vectors leave several results, which only have to be joined.
    while len(vectors) > 1:
        lanes *= 2
        vectors = [left.shuffle(range(lanes), right) for left, right in _pairs(vectors)]
    return vectors[0]


def _pairs(vectors: list[Value]) -> list[tuple[Value, Value]]:
    return list(zip(vectors[0::2], vectors[1::2], strict=True))
