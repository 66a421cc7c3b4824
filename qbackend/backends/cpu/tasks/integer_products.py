"""The quantized matmul in 16-bit integers, for processors that multiply those twice as fast as float32.

`round_inputs` first gives each token a scale for each k_tile, and rounds its inputs to int16. The matmul then sums
the products of a k_tile exactly, in int32. Its inputs are `[k_tiles, tokens]` records:

    | int16 [k_tile width] | float32 scale | float32 sum of the rounded inputs |

The scale is a power of two, so scaling adds no error. It is the least that keeps the largest input within int16, and
their mean size under `MEAN_INPUT`, which is what rules out an overflow. The largest input so keeps 14 to 16 bits.
A NaN or an infinity makes the scale infinite, and all of that token's outputs NaN.
"""

from collections.abc import Sequence

import torch

from qbackend.backends.cpu.integers import DIRECT_VECTORS, MEAN_INPUT, integer_table, record_bytes
from qbackend.backends.cpu.layout import K_STEP, WeightConstants
from qbackend.backends.cpu.tasks.k_tiles import KTile
from qbackend.backends.cpu.tasks.products import Products, Run
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I16, I32, Emitter, Value, Variable

LARGEST_INPUT = 2**15 - 1
EXPONENT_BITS = 0x7F800000
ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's low bits


def round_inputs(e: Emitter, frame: Value, k_tile_width: int) -> None:
    """Write the records of a contiguous `x`, whose width is a multiple of `K_STEP`."""
    item = Item(e, frame)
    num_tokens, in_features, out, x = item.next_arguments(4)
    with item.loop_over(num_tokens) as token, e.loop(0, in_features, k_tile_width) as k_start:
        inputs = x + (token * in_features + k_start) * e.itemsize
        width = (in_features - k_start).at_most(k_tile_width)
        record = out + (k_start // k_tile_width * num_tokens + token) * record_bytes(k_tile_width)
        scale = _input_scale(e, inputs, width, k_tile_width)
        reciprocal = e.real(1.0) / scale
        total = Variable(e.zeros(K_STEP))
        with e.loop(0, width, K_STEP) as k:
            in_low_bits = e.read(inputs, k, K_STEP).fma(reciprocal, ROUNDER)
            e.store(record + k * 2, in_low_bits.view(I32).convert("trunc", I16))
            total.value += in_low_bits - ROUNDER
        e.store(record + 2 * k_tile_width, scale)
        e.store(record + 2 * k_tile_width + 4, total.value.reduce() * scale)


def _input_scale(e: Emitter, inputs: Value, width: Value, k_tile_width: int) -> Value:
    # The limits leave room for rounding. The mean's terms are scaled one by one, so that their sum stays finite.
    for_mean = Variable(e.zeros(K_STEP))
    largest = Variable(e.zeros(K_STEP))
    with e.loop(0, width, K_STEP) as k:
        sizes = e.read(inputs, k, K_STEP).abs()
        for_mean.value = sizes.fma(1 / (k_tile_width * (MEAN_INPUT - 1)), for_mean.value)
        largest.value = largest.value.at_least(sizes)
    for_largest = largest.value.reduce(Value.at_least) * (1 / LARGEST_INPUT)
    least = for_mean.value.reduce().at_least(for_largest).at_least(torch.finfo(torch.float32).tiny)  # keeps a NaN
    return (least.view(I32) & EXPONENT_BITS).view(F32) * 2.0


class IntegerProducts(Products):
    """Sums pairs of int16 products. `x` is the address of the records of `num_tokens` tokens."""

    def __init__(self, e: Emitter, x: Value, num_tokens: Value, constants: WeightConstants) -> None:
        self.e = e
        self.x = x
        self.lane_type = I32
        self.prefetches_in_runs = constants.bits == 8  # those fill a panel faster than memory can deliver them
        self._num_tokens = num_tokens
        self._width = constants.k_tile_width
        self._table = None
        if isinstance(constants.values, tuple):
            self._table = integer_table(constants.values, self._width)

    def columns(self) -> Sequence[int]:
        return 0, 4, 2, 6  # those that are unpacked together come together; integer sums are the same in any order

    def direct_runs(self, k_tile: KTile) -> list[Run]:
        # Unpacking takes half the registers, so each vector of rows is finished before the next.
        return [Run(tokens, vectors, 1) for tokens, vectors in DIRECT_VECTORS.items()]

    def panel_runs(self) -> list[Run]:
        return [Run(4, 2, 2), Run(2, 4, 4), Run(1, 4, 4)]

    def weights(self, k_tile: KTile, k: Value, column: int, rows: Sequence[Value]) -> list[Value]:
        table = self._table.integers if self._table else None
        return [k_tile.weight.dequantizer.int16_pairs(k_tile.step(k), row, column, table) for row in rows]

    def inputs(self, k_tile: KTile, tokens: Sequence[Value]) -> list[Value]:
        first_record = k_tile.start // self._width * self._num_tokens
        return [self.x + (first_record + token) * record_bytes(self._width) for token in tokens]

    def zeros(self) -> Value:
        return super().zeros().view(I32)

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        isa = self.e.isa
        assert isa.int16_dot
        left = weights.view(I16, 2 * isa.lanes)
        right = weights.like(inputs).view(I16, 2 * isa.lanes)
        total = sums + left.call(isa.int16_dot, right, returns=sums.ir.type)
        # LLVM would regroup integer sums, and run out of registers. The fence stops that, and emits nothing.
        return total.view(F32).call("llvm.arithmetic.fence.{}").view(I32)

    def scales(self, k_tile: KTile, row: Value) -> Value:
        return k_tile.load_scales(row) * (self._table.step if self._table else 1.0)

    def as_floats(self, k_tile: KTile, row: Value, sums: Value, inputs: Value) -> Value:
        """Integer codes were multiplied as they are, so the code that stands for zero is taken out here."""
        weight = k_tile.weight
        floats = sums.convert("sitofp", F32) * self.e.load(inputs + 2 * self._width, F32)
        if not weight.dequantizer.code_offset:
            return floats
        minus_zeros = floats.like(-float(weight.dequantizer.code_offset))
        if weight.has_zeros:
            minus_zeros -= k_tile.load_zeros(row)
        return minus_zeros.fma(self.sum_of_inputs(k_tile, inputs), floats)

    def sum_of_inputs(self, k_tile: KTile, inputs: Value) -> Value:
        return self.e.load(inputs + 2 * self._width + 4, F32)
