"""The arithmetic inside the quantized matmul, in floating point. `integer_products.py` has the other kind.

With AVX-512 BF16 and bfloat16 activations, one instruction takes two columns, so weights and inputs go in pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from qbackend.backends.cpu.layout import DIRECT_TOKENS, K_STEP, MAX_K_TILE, REGISTER_TOKENS
from qbackend.backends.cpu.tasks.k_tiles import KTile
from qbackend.backends.cpu.vectors import F32, I32, Emitter, Value, Variable


class Run(NamedTuple):
    """The shape of a block of sums that stays in registers."""

    tokens: int
    vectors: int  # of rows
    vectors_at_once: int  # so many go through a step's columns together


class Products:
    """How the matmul reads weights and inputs, and sums their products over a k_tile.

    `x` is the address of all the inputs. `scratch` has room for `REGISTER_TOKENS` tokens' inputs to one k_tile.
    """

    prefetches_in_runs = False  # whether later codes are fetched while a panel is used, and not while it is filled

    def __init__(self, e: Emitter, x: Value, scratch: Value) -> None:
        self.e = e
        self.x = x
        self._scratch = scratch
        # What a 32-bit lane of the weights or the inputs holds: a pair of 16-bit numbers, or a float32.
        self.lane_type = I32 if e.uses_bf16_dot else F32

    @property
    def columns_per_lane(self) -> int:
        return 2 if self.lane_type == I32 else 1

    def columns(self) -> Sequence[int]:
        """The first column of each lane of a step, in the order in which they are added."""
        return range(0, K_STEP, self.columns_per_lane)

    def direct_runs(self, k_tile: KTile) -> list[Run]:
        """The runs for weights that are dequantized in registers, longest first."""
        if not self._is_avx2:
            return self._runs(DIRECT_TOKENS, 2, 1)
        one_token = Run(1, 8, 8) if k_tile.weight.dequantizer.bits == 8 else Run(1, 4, 4)
        return [*self._runs(DIRECT_TOKENS, 3, 2), one_token]

    def panel_runs(self) -> list[Run]:
        """The same for weights in a panel."""
        return self._runs(REGISTER_TOKENS, 4, 2, 1) if self._is_avx2 else self._runs(REGISTER_TOKENS, 2, 1)

    @property
    def _is_avx2(self) -> bool:
        return self.e.isa.name == "avx2"

    def _runs(self, *lengths: int) -> list[Run]:
        most_sums = self.e.isa.registers - 6  # the rest is for weights and inputs
        return [Run(tokens, 4, 4) if 4 * tokens <= most_sums else Run(tokens, 2, 2) for tokens in lengths]

    def weights(self, k_tile: KTile, k: Value, column: int, rows: Sequence[Value]) -> list[Value]:
        """For consecutive vectors of rows, the unscaled weights from column `k + column` on that fill their lanes."""
        if self.e.uses_bf16_dot:
            return [k_tile.bf16_pairs(k, column, row) for row in rows]
        dequantizer = k_tile.weight.dequantizer
        if self._is_avx2 and dequantizer.is_fp8 and not k_tile.weight.wraps:
            # On their way to float32 the codes are float16, of which a register holds two vectors' worth.
            doubles = [dequantizer.floats(k_tile.step(k), row, column, lanes=16) for row in rows[::2]]
            return [double.shuffle(range(start, start + 8)) for double in doubles for start in (0, 8)]
        return [k_tile.floats(k, column, row) for row in rows]

    def inputs(self, k_tile: KTile, tokens: Sequence[Value]) -> list[Value]:
        """The address of each token's inputs to a k_tile, as `lane_type`."""
        e = self.e
        addresses = [self.x + (token * k_tile.weight.in_features + k_tile.start) * e.itemsize for token in tokens]
        if e.itemsize == 4 or e.uses_bf16_dot:
            return addresses
        # Only float32 can be broadcast straight from memory.
        copies = [self._scratch + index * MAX_K_TILE * 4 for index in range(len(tokens))]
        for address, copy in zip(addresses, copies, strict=True):
            with e.loop(0, k_tile.width, K_STEP) as k:
                e.store(copy + k * 4, e.read(address, k, K_STEP))
        return copies

    def zeros(self) -> Value:
        """A vector of empty sums."""
        return self.e.zeros(self.e.isa.lanes)

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """`sums + weights * inputs`, for one lane of inputs."""
        return self.e.multiply_add(sums, weights, inputs)

    def scales(self, k_tile: KTile, row: Value) -> Value:
        """What the sums of a vector of rows are multiplied by."""
        return k_tile.load_scales(row) * k_tile.weight.dequantizer.scale_factor

    def as_floats(self, k_tile: KTile, row: Value, sums: Value, inputs: Value) -> Value:
        """The finished sums of a vector of rows, for the token whose `inputs` have this address."""
        return sums

    def sum_of_inputs(self, k_tile: KTile, inputs: Value) -> Value:
        """What a block's offset is multiplied by."""
        e = self.e
        total = Variable(e.zeros(K_STEP))
        with e.loop(0, k_tile.width, K_STEP) as k:
            total.value += e.read(inputs, k, K_STEP, torch.bfloat16 if e.uses_bf16_dot else torch.float32)
        return total.value.reduce()
