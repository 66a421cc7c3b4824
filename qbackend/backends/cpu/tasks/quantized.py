"""The matmul of activations and a packed weight: `out = x @ weight.T + bias + residual`.

A unit of work is one n_tile (64 outputs) for one block of up to `TOKEN_BLOCK` tokens:

    totals[tokens, 64] = 0
    for each k_tile:
        for a few tokens and a few vectors of outputs at a time:
            sums = 0                                             in registers
            for each column k of the k_tile:
                sums += broadcast(x[token, k]) * unscaled weights[k, outputs]
            totals[token, outputs] += sums * scales[outputs] + sum(x[token, k_tile]) * offsets[outputs]
    out = totals + bias + residual

With few tokens, as when decoding, the innermost loop dequantizes the weights itself. With
more, as in prefill, each k_tile is first dequantized into a panel, which stays in cache for the whole block.
The sums are of floats (`products.py`) or of integers (`integer_products.py`).

Every path runs the same chain of operations for each output. So the number of tokens or threads changes
the speed, and never the bits.

An item's scratch memory holds three buffers:

    totals         float32  [TOKEN_BLOCK, 64]
    panel          float32  [MAX_K_TILE, 64], or 16-bit pairs [MAX_K_TILE / 2, 64]
    float_inputs   float32  [REGISTER_TOKENS, MAX_K_TILE], for bfloat16 activations without AVX-512 BF16
"""

from itertools import product
from typing import NamedTuple

from qbackend.backends.cpu.layout import (
    K_STEP,
    MAX_K_TILE,
    N_TILE,
    N_TILE_BYTES,
    TOKEN_BLOCK,
    WeightConstants,
)
from qbackend.backends.cpu.tasks import experts
from qbackend.backends.cpu.tasks.integer_products import IntegerProducts
from qbackend.backends.cpu.tasks.k_tiles import KTile, PackedWeight
from qbackend.backends.cpu.tasks.products import Products, Run
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I64, Emitter, Value, Variable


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
        self.weight = PackedWeight(e, item, constants)
        x, tokens_in_x = item.next_arguments(2)
        self.num_tokens, self.bias, self.residual, self.out, self.out_stride = item.next_arguments(5)

        self.totals = item.scratch
        self.panel = self.totals + TOKEN_BLOCK * N_TILE_BYTES
        if constants.in_integers:
            self.products: Products = IntegerProducts(e, x, tokens_in_x, constants)
        else:
            self.products = Products(e, x, scratch=self.panel + MAX_K_TILE * N_TILE_BYTES)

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
                self._add_k_tile(block, KTile(weight, block.expert, n_tile, k_start, scale_index))
            self._store_totals(block, first_output=n_tile * N_TILE)

    def _add_k_tile(self, block: _Block, k_tile: KTile) -> None:
        """Add one k_tile to the block's totals."""
        e = self.e
        direct_runs = self.products.direct_runs(k_tile)
        k_tile.prefetch_scales()
        with e.when(block.num_tokens.compare("<=", direct_runs[0].tokens)):
            self._add_runs(block, k_tile, direct_runs, is_direct=True)
        with e.when(block.num_tokens.compare(">", direct_runs[0].tokens)):
            self._fill_panel(k_tile)
            self._add_runs(block, k_tile, self.products.panel_runs(), is_direct=False)

    def _fill_panel(self, k_tile: KTile) -> None:
        e = self.e
        lanes = e.isa.lanes
        with e.loop(0, k_tile.width, K_STEP) as k, e.loop(0, N_TILE, 2 * lanes) as first_row:
            if not self.products.prefetches_in_runs:
                k_tile.prefetch_codes(k, first_row, 2 * lanes)
            rows = [first_row, first_row + lanes]
            for column in self.products.columns():
                for row, weights in zip(rows, self.products.weights(k_tile, k, column, rows), strict=True):
                    e.store(self._panel_address(k, column, row), weights)

    def _panel_address(self, k: Value, column: int, row: Value) -> Value:
        return self.panel + (k + column) // self.products.columns_per_lane * N_TILE_BYTES + row * 4

    def _add_runs(self, block: _Block, k_tile: KTile, runs: list[Run], is_direct: bool) -> None:
        """Go through the block in runs of each length in turn, for as long as so many tokens are left."""
        tokens_done = Variable(self.e.integer(0))
        for run in runs:
            self._repeat_run(block, k_tile, run, is_direct, tokens_done)

    def _repeat_run(self, block: _Block, k_tile: KTile, run: Run, is_direct: bool, tokens_done: Variable) -> None:
        e = self.e
        products = self.products
        lanes = e.isa.lanes
        with e.repeat_while(lambda: (tokens_done.value + run.tokens).compare("<=", block.num_tokens)):
            tokens = [tokens_done.value + index for index in range(run.tokens)]
            inputs = products.inputs(k_tile, [self._index_in_x(block.first_token + token) for token in tokens])
            input_sums = [products.sum_of_inputs(k_tile, address) for address in inputs if self.weight.offsets]
            with e.loop(0, N_TILE, run.vectors * lanes) as first_row:
                rows = [first_row + vector * lanes for vector in range(run.vectors)]
                sums = self._sum_over_columns(k_tile, run, is_direct, inputs, rows)
                for vector, row in enumerate(rows):
                    scales = products.scales(k_tile, row)
                    offsets = k_tile.load_offsets(row) if self.weight.offsets else None
                    for index, token in enumerate(tokens):
                        address = self.totals + token * N_TILE_BYTES + row * 4
                        unscaled = products.as_floats(k_tile, row, sums[index][vector].value, inputs[index])
                        total = unscaled.fma(scales, e.load(address, F32, lanes))
                        e.store(address, total if offsets is None else offsets.fma(input_sums[index], total))
            tokens_done.value += run.tokens

    def _sum_over_columns(
        self, k_tile: KTile, run: Run, is_direct: bool, inputs: list[Value], rows: list[Value]
    ) -> list[list[Variable]]:
        """The innermost loop. `sums[token][vector]` is `inputs[token]` times the weights from `rows[vector]` on."""
        e = self.e
        products = self.products
        bytes_per_input = 4 // products.columns_per_lane
        sums = [[Variable(products.zeros()) for _ in rows] for _ in inputs]

        def load_weights(k: Value, column: int, rows: list[Value]) -> list[Value]:
            if is_direct:
                return products.weights(k_tile, k, column, rows)
            return [e.load(self._panel_address(k, column, row), products.lane_type, e.isa.lanes) for row in rows]

        with e.loop(0, k_tile.width, K_STEP) as k:
            if is_direct or products.prefetches_in_runs:
                k_tile.prefetch_codes(k, rows[0], len(rows) * e.isa.lanes)
            for first_vector, column in product(range(0, len(rows), run.vectors_at_once), products.columns()):
                vectors = slice(first_vector, first_vector + run.vectors_at_once)
                weight_vectors = load_weights(k, column, rows[vectors])
                for x, token_sums in zip(inputs, sums, strict=True):
                    activation = e.load(x + (k + column) * bytes_per_input, products.lane_type)
                    for total, weights in zip(token_sums[vectors], weight_vectors, strict=True):
                        total.value = products.add(total.value, weights, activation)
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
