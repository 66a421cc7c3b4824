"""The matmul of activations and a packed weight: `out = x @ weight.T + bias + residual`.

A unit of work is one n_tile (64 outputs) for one block of up to `TOKEN_BLOCK` tokens:

    totals[tokens, 64] = 0
    for each k_tile:
        for a few tokens and a few vectors of outputs at a time:
            sums = 0                                             in registers
            for each column k of the k_tile:
                sums += broadcast(x[token, k]) * unscaled weights[k, outputs]
            totals[token, outputs] += sums * scales[outputs]
    out = totals + bias + residual

With up to `DIRECT_TOKENS` tokens, as when decoding, the innermost loop dequantizes the weights itself. With
more, as in prefill, each k_tile is first dequantized into a panel, which stays in cache for the whole block.
With AVX-512 BF16 and bfloat16 activations, one instruction takes two columns, so weights and inputs go in pairs.

Every path runs the same chain of operations for each output. So the number of tokens or threads changes
the speed, and never the bits.

An item's scratch memory holds three buffers:

    totals         float32  [TOKEN_BLOCK, 64]
    panel          float32  [MAX_K_TILE, 64], or bfloat16 pairs [MAX_K_TILE / 2, 64]
    float_inputs   float32  [REGISTER_TOKENS, MAX_K_TILE], for bfloat16 activations without AVX-512 BF16
"""

from collections.abc import Callable
from typing import NamedTuple

from qbackend.backends.cpu.layout import (
    DIRECT_TOKENS,
    K_STEP,
    MAX_K_TILE,
    N_TILE,
    N_TILE_BYTES,
    REGISTER_TOKENS,
    TOKEN_BLOCK,
    WeightConstants,
)
from qbackend.backends.cpu.tasks import experts
from qbackend.backends.cpu.tasks.k_tiles import KTile, PackedWeight
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I32, I64, Emitter, Value, Variable

CODE_PREFETCH_BYTES = 4096  # how far ahead codes are fetched
SCALE_PREFETCH_BYTES = 4 * N_TILE_BYTES

# Gives a vector of unscaled weights for `(k, column, row)`, as `KTile.floats` does.
WeightLoader = Callable[[Value, int, Value], Value]


class _Block(NamedTuple):
    """Tokens that are multiplied together, all by the same weight."""

    expert: Value  # 0 for an ordinary layer
    first_token: Value
    num_tokens: Value


def matmul(e: Emitter, frame: Value, grouped: bool, constants: WeightConstants) -> None:
    """Multiply by one weight or, if `grouped`, each row by its expert's weight."""
    matmul_class = _GroupedMatmul if grouped else _Matmul
    matmul_class(e, Item(e, frame), constants).emit()


class _Matmul:
    """Emits the algorithm above. `row` always means a row of the weight's n_tile, and so an output."""

    def __init__(self, e: Emitter, item: Item, constants: WeightConstants) -> None:
        self.e = e
        self.item = item
        weight_arguments = item.next_arguments(PackedWeight.NUM_ARGUMENTS)
        self.x, self.num_tokens, self.bias, self.residual, self.out, self.out_stride = item.next_arguments(6)
        self.weight = PackedWeight(e, weight_arguments, constants)

        self.totals = item.scratch
        self.panel = self.totals + TOKEN_BLOCK * N_TILE_BYTES
        self.float_inputs = self.panel + MAX_K_TILE * N_TILE_BYTES

        # What a 32-bit lane of the weights or the inputs holds: a bfloat16 pair, or a float32.
        self.lane_type = I32 if e.uses_bf16_dot else F32
        self.columns_per_lane = 2 if e.uses_bf16_dot else 1

    def _num_blocks(self) -> Value:
        return self.num_tokens.ceil_div(TOKEN_BLOCK)

    def _block(self, index: Value) -> _Block:
        """Divide the tokens evenly, so that the last block is not a small one."""
        start = index * self.num_tokens // self._num_blocks()
        end = (index + 1) * self.num_tokens // self._num_blocks()
        return _Block(expert=self.e.integer(0), first_token=start, num_tokens=end - start)

    def _index_in_x(self, token: Value) -> Value:
        return token

    def _index_in_out(self, token: Value) -> Value:
        return token

    def emit(self) -> None:
        e = self.e
        weight = self.weight
        with self.item.loop_over(weight.n_tiles * self._num_blocks()) as unit:
            n_tile = unit % weight.n_tiles
            block = self._block(unit // weight.n_tiles)
            with e.loop(0, block.num_tokens * N_TILE_BYTES, 4 * e.isa.lanes) as offset:
                e.store(self.totals + offset, e.zeros(e.isa.lanes))
            with (
                e.loop(0, weight.in_features, weight.k_tile_width) as k_start,
                e.loop(0, weight.scales_per_k_tile) as scale_index,
            ):
                x = self.x + k_start * e.itemsize
                # The experts' weights lie one after another, so their n_tiles are numbered straight through.
                k_tile = KTile(weight, block.expert * weight.n_tiles + n_tile, k_start, scale_index)
                self._add_k_tile(x, block, k_tile)
            self._store_totals(block, first_output=n_tile * N_TILE)

    def _add_k_tile(self, x: Value, block: _Block, k_tile: KTile) -> None:
        """Add one k_tile to the block's totals. `x` is the address of its first column in the first token."""
        e = self.e
        for line in range(0, N_TILE_BYTES, CACHE_LINE):
            e.prefetch(k_tile.scales + SCALE_PREFETCH_BYTES + line)

        def dequantize(k: Value, column: int, row: Value) -> Value:
            self._prefetch_codes(k_tile.step_address(k), column, row)
            if e.uses_bf16_dot:
                return k_tile.bf16_pairs(k, column, row)
            return k_tile.floats(k, column, row)

        def panel_address(k: Value, column: int, row: Value) -> Value:
            return self.panel + (k + column) // self.columns_per_lane * N_TILE_BYTES + row * 4

        def load_from_panel(k: Value, column: int, row: Value) -> Value:
            return e.load(panel_address(k, column, row), self.lane_type, e.isa.lanes)

        with e.when(block.num_tokens.compare("<=", DIRECT_TOKENS)):
            self._add_to_totals(x, block, k_tile, dequantize, max_tokens=DIRECT_TOKENS)
        with e.when(block.num_tokens.compare(">", DIRECT_TOKENS)):
            with e.loop(0, k_tile.width, K_STEP) as k, e.loop(0, N_TILE, e.isa.lanes) as row:
                for column in range(0, K_STEP, self.columns_per_lane):
                    e.store(panel_address(k, column, row), dequantize(k, column, row))
            self._add_to_totals(x, block, k_tile, load_from_panel, max_tokens=REGISTER_TOKENS)

    def _prefetch_codes(self, step: Value, column: int, row: Value) -> None:
        """Prefetch ahead of the codes being read: at least once for each cache line."""
        if self.weight.dequantizer.bits == 8:
            for column_read in range(column, column + self.columns_per_lane):
                self.e.prefetch(step + column_read * N_TILE + CODE_PREFETCH_BYTES)
        elif column == 0:  # the step's other columns are in the same words
            self.e.prefetch(step + row * 4 + CODE_PREFETCH_BYTES)

    def _add_to_totals(
        self, x: Value, block: _Block, k_tile: KTile, load_weights: WeightLoader, max_tokens: int
    ) -> None:
        """Go through the block `max_tokens` at a time, and through what is left in twos and then singly."""
        tokens_done = Variable(self.e.integer(0))
        for num_tokens in (max_tokens, 2, 1):
            self._add_in_runs_of(num_tokens, tokens_done, x, block, k_tile, load_weights)

    def _add_in_runs_of(
        self, num_tokens: int, tokens_done: Variable, x: Value, block: _Block, k_tile: KTile, load_weights: WeightLoader
    ) -> None:
        """Add the k_tile to the totals of `num_tokens` tokens at a time, for as long as so many are left."""
        e = self.e
        lanes = e.isa.lanes
        # Each token has `num_vectors` sums. A quarter of the registers is left for weights and inputs.
        num_vectors = 4 if 4 * num_tokens <= e.isa.registers * 3 // 4 else 2

        with e.repeat_while(lambda: (tokens_done.value + num_tokens).compare("<=", block.num_tokens)):
            inputs = []
            for token in range(num_tokens):
                index = self._index_in_x(block.first_token + tokens_done.value + token)
                inputs.append(x + index * self.weight.in_features * e.itemsize)
            if e.itemsize == 2 and not e.uses_bf16_dot:
                inputs = [self._copy_as_float32(address, k_tile.width, token) for token, address in enumerate(inputs)]

            with e.loop(0, N_TILE, num_vectors * lanes) as first_row:
                rows = [first_row + vector * lanes for vector in range(num_vectors)]
                sums = self._sum_over_columns(inputs, rows, k_tile.width, load_weights)
                for vector, row in enumerate(rows):
                    scales = k_tile.load_scales(row) * self.weight.dequantizer.scale_factor
                    for token in range(num_tokens):
                        total = self.totals + (tokens_done.value + token) * N_TILE_BYTES + row * 4
                        e.store(total, sums[token][vector].value.fma(scales, e.load(total, F32, lanes)))
            tokens_done.value += num_tokens

    def _copy_as_float32(self, x: Value, width: Value, token: int) -> Value:
        """Copy a token's bfloat16 inputs for one k_tile, since only float32 can be broadcast straight from memory."""
        e = self.e
        copy = self.float_inputs + token * MAX_K_TILE * 4
        with e.loop(0, width, K_STEP) as k:
            e.store(copy + k * 4, e.read(x, k, K_STEP))
        return copy

    def _sum_over_columns(
        self, inputs: list[Value], rows: list[Value], width: Value, load_weights: WeightLoader
    ) -> list[list[Variable]]:
        """The innermost loop. `sums[token][vector]` is `inputs[token]` times the weights from `rows[vector]` on."""
        e = self.e
        bytes_per_input = 4 // self.columns_per_lane
        sums = [[Variable(e.zeros(e.isa.lanes)) for _ in rows] for _ in inputs]
        with e.loop(0, width, K_STEP) as k:
            for column in range(0, K_STEP, self.columns_per_lane):
                weight_vectors = [load_weights(k, column, row) for row in rows]
                for x, token_sums in zip(inputs, sums, strict=True):
                    activation = e.load(x + (k + column) * bytes_per_input, self.lane_type)
                    for total, weights in zip(token_sums, weight_vectors, strict=True):
                        total.value = e.multiply_add(total.value, weights, activation)
        return sums

    def _store_totals(self, block: _Block, first_output: Value) -> None:
        """Write the block's outputs: whole vectors first, and singly those that the last n_tile has left over."""
        e = self.e
        lanes = e.isa.lanes
        num_outputs = (self.weight.out_features - first_output).at_most(N_TILE)
        in_whole_vectors = num_outputs // lanes * lanes

        def store(token: Value, token_start: Value, row: Value, lanes: int | None) -> None:
            total = e.load(self.totals + token * N_TILE_BYTES + row * 4, F32, lanes)
            feature = first_output + row
            store_output(e, total, self.out, token_start + feature, self.bias, feature, self.residual)

        with e.loop(0, block.num_tokens) as token:
            token_start = self._index_in_out(block.first_token + token) * self.out_stride
            with e.loop(0, in_whole_vectors, lanes) as row:
                store(token, token_start, row, lanes)
            with e.loop(in_whole_vectors, num_outputs) as row:
                store(token, token_start, row, lanes=None)


class _GroupedMatmul(_Matmul):
    """The matmul of a mixture of experts, over the blocks that `experts.sort_by_expert` made.

    A block's tokens are positions in `order`, which gives each one's row of `out`. Each row of `x` is the
    input of `top_k` consecutive rows of `out`, so nothing is gathered or scattered beforehand.
    """

    def __init__(self, e: Emitter, item: Item, constants: WeightConstants) -> None:
        super().__init__(e, item, constants)
        self.order, self.blocks, self.top_k = item.next_arguments(3)

    def _num_blocks(self) -> Value:
        return self.e.load(self.blocks, I64)

    def _block(self, index: Value) -> _Block:
        def load(field: int) -> Value:
            return self.e.load(experts.block_field_address(self.blocks, index, field), I64)

        return _Block(
            expert=load(experts.BLOCK_EXPERT),
            first_token=load(experts.BLOCK_START),
            num_tokens=load(experts.BLOCK_LENGTH),
        )

    def _index_in_x(self, token: Value) -> Value:
        return self._index_in_out(token) // self.top_k

    def _index_in_out(self, token: Value) -> Value:
        return self.e.load(self.order + token * 8, I64)


def store_output(
    e: Emitter, total: Value, out: Value, index: Value, bias: Value, feature: Value, residual: Value
) -> None:
    """`out[index] = total + bias[feature] + residual[index]`. `bias` and `residual` may be null at run time."""
    result = Variable(total)
    with e.when(bias.compare("!=", 0)):
        result.value += e.read(bias, feature, total.lanes)
    with e.when(residual.compare("!=", 0)):
        result.value += e.read(residual, index, total.lanes)
    e.write(out, index, result.value)
