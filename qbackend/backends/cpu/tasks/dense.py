"""Matmuls with ordinary row-major matrices: the output head and unquantized layers.

These are not repacked, so a vector runs along a row, and not across rows as in `quantized.py`. To fill one
vector of outputs, a task takes a group of as many rows as there are lanes, keeps a vector of partial sums for
each, and adds those up at the end. With four lanes:

    x * row a -> a0 a1 a2 a3 -+- a a b b -+
    x * row b -> b0 b1 b2 b3 -+           +- a b c d
    x * row c -> c0 c1 c2 c3 -+- c c d d -+
    x * row d -> d0 d1 d2 d3 -+

The partial sums are made a tile at a time: a few tokens by a few rows, as many as fit in registers. A weight is
widened once for all the tokens of its tile. Every sum is rounded in the same order, whatever its tile and lane.
"""

import math

import torch

from qbackend.backends.cpu.dense import PARTIAL_SUMS_BYTES, TILE_TOKENS, TOKEN_BLOCK
from qbackend.backends.cpu.tasks.quantized import store_output
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I32, Emitter, Value, Variable

MAX_TILE_ROWS = 8  # each takes a register for its address


def matmul(e: Emitter, frame: Value, in_features: int, x_dtype: torch.dtype, weight_dtype: torch.dtype) -> None:
    """`out = x @ weight.T + bias + residual`. The items divide the output features among them."""
    task = _Matmul(e, Item(e, frame), in_features, x_dtype, weight_dtype)
    lanes = e.isa.lanes
    first_group, end_group = task.item.bounds(task.out_features.ceil_div(lanes))
    with e.loop(0, task.num_tokens, TOKEN_BLOCK) as first_token:
        task.start_block(first_token)
        with e.loop(first_group * lanes, end_group * lanes, lanes) as feature:
            task.multiply_group(feature)


class _Matmul:
    """Emits the parts of one item. Its scratch memory holds a tile's partial sums, and then a block's inputs."""

    def __init__(self, e: Emitter, item: Item, width: int, x_dtype: torch.dtype, weight_dtype: torch.dtype) -> None:
        self.e = e
        self.item = item
        self.x, self.x_stride, self.num_tokens, self.weight, self.out_features = item.next_arguments(5)
        self.bias, self.residual, self.out, self.out_stride = item.next_arguments(4)
        self.width = width
        self.x_dtype = x_dtype
        self.weight_dtype = weight_dtype
        self.row_bytes = width * weight_dtype.itemsize
        self.in_pairs = e.uses_bf16_dot and width % 32 == 0
        self.sum_lanes = math.gcd(width, e.isa.lanes)
        self.step = 2 * self.sum_lanes if self.in_pairs else self.sum_lanes
        self.tile_tokens = min(TILE_TOKENS, e.isa.registers // 4)

    def start_block(self, first_token: Value) -> None:
        """Turn to a block of tokens. Its inputs are widened here, and not again for each row."""
        e = self.e
        self.first_token = first_token
        self.block_tokens = (self.num_tokens - first_token).at_most(TOKEN_BLOCK)
        self.input_stride = self.x_stride * self.x_dtype.itemsize
        self.inputs = self.x + first_token * self.input_stride
        if self.in_pairs or self.x_dtype == torch.float32:
            return
        widened = self.item.scratch + PARTIAL_SUMS_BYTES
        with e.loop(0, self.block_tokens) as token, e.loop(0, self.width, self.step) as k:
            values = e.read(self.inputs + token * self.input_stride, k, self.step, self.x_dtype)
            e.store(widened + (token * self.width + k) * 4, values)
        self.input_stride = e.integer(4 * self.width)
        self.inputs = widened

    def multiply_group(self, feature: Value) -> None:
        """One vector of outputs for each token of the block. Meanwhile the next group's rows are prefetched."""
        e = self.e
        next_group = self.weight + (feature + e.isa.lanes) * self.row_bytes
        # Each tile of tokens fetches a share, so that memory is busy throughout.
        num_tiles = self.block_tokens.ceil_div(self.tile_tokens)
        share = e.integer(e.isa.lanes * self.row_bytes) // num_tiles
        with e.loop(0, num_tiles) as tile:
            token = tile * self.tile_tokens
            count = (self.block_tokens - token).at_most(self.tile_tokens)
            for size in (2**power for power in range(self.tile_tokens.bit_length())):
                with e.when(count.compare(">", size // 2) & count.compare("<=", size)):
                    # Spare places in a tile repeat the last token.
                    tokens = [token + (count - 1).at_most(index) for index in range(size)]
                    self._partial_sums(feature, tokens, next_group + tile * share, share)
            with e.loop(0, count) as index:
                self._store_outputs(feature, token + index, index)

    def _partial_sums(self, feature: Value, tokens: list[Value], prefetch: Value, prefetch_bytes: Value) -> None:
        """Leave a vector of sums in the scratch memory for each of these tokens and each row of the group."""
        e = self.e
        tile_rows = min(e.isa.lanes, MAX_TILE_ROWS, e.isa.registers // 2 // len(tokens))
        inputs = [self.inputs + token * self.input_stride for token in tokens]
        num_steps = e.isa.lanes // tile_rows * (self.width // self.step)
        most_bytes_per_step = tile_rows * self.step * self.weight_dtype.itemsize
        bytes_per_step = prefetch_bytes.ceil_div(num_steps)
        ahead = Variable(prefetch)

        with e.loop(0, e.isa.lanes, tile_rows) as first_row:
            # Spare lanes repeat the last row, so that nothing past the weight is read.
            features = [(feature + first_row + row).at_most(self.out_features - 1) for row in range(tile_rows)]
            rows = [self.weight + one * self.row_bytes for one in features]
            sums = [[Variable(e.zeros(self.sum_lanes)) for _ in rows] for _ in tokens]
            with e.loop(0, self.width, self.step) as k:
                values = [self._load(address, k, torch.float32) for address in inputs]
                for row, address in enumerate(rows):
                    weights = self._load(address, k, self.weight_dtype)
                    for own_sums, own_values in zip(sums, values, strict=True):
                        own_sums[row].value = e.multiply_add(own_sums[row].value, weights, own_values)
                for line in range(0, most_bytes_per_step, CACHE_LINE):
                    e.prefetch(ahead.value + line)
                ahead.value += bytes_per_step
            for index, own_sums in enumerate(sums):
                for row, total in enumerate(own_sums):
                    e.store(self._sums_address(index, first_row + row), total.value)

    def _load(self, row: Value, k: Value, dtype: torch.dtype) -> Value:
        if self.in_pairs:
            return self.e.load(row + k * 2, I32, self.sum_lanes)
        return self.e.read(row, k, self.sum_lanes, dtype)

    def _sums_address(self, index: Value | int, row: Value | int) -> Value:
        """For the token at `index` in its tile, and a row of the group."""
        return self.item.scratch + (self.e.integer(index) * self.e.isa.lanes + row) * (4 * self.sum_lanes)

    def _store_outputs(self, feature: Value, token: Value, index: Value) -> None:
        e = self.e
        lanes = e.isa.lanes
        sums = [e.load(self._sums_address(index, row), F32, self.sum_lanes) for row in range(lanes)]
        totals = _sum_each(sums, self.sum_lanes)
        position = (self.first_token + token) * self.out_stride + feature
        num_rows = self.out_features - feature
        with e.when(num_rows.compare(">=", lanes)):
            store_output(e, totals, self.out, position, self.bias, feature, self.residual)
        with e.when(num_rows.compare("<", lanes)), e.loop(0, num_rows) as lane:
            store_output(e, totals.lane(lane), self.out, position + lane, self.bias, feature + lane, self.residual)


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
