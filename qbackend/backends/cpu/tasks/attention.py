"""Attention over the KV cache, for both prefill and decoding. `heads.py` has prepared its inputs.

A unit of work is a tile: a few tokens of one sequence, with all the query heads of one KV head. Each such query is a
row. A key or a value is read once for the whole tile, a block at a time, into a float32 panel:

    for each segment of the context:
        look up the addresses of its keys and values         only here do pages and the ring show
        scores = queries @ keys.T                            for each block of keys, transposed
        probs = exp(scores * scale - maximum)                for each row, over the slots that its token sees
        sums = probs @ values                                for each block of values, likewise
        add the segment's partial to each row's total        see `partials.py`

When the tiles are too few for the threads, a unit is one segment of a tile.

Segments start at multiples of `SEGMENT` slots, and within one, a row's sums run over its own slots in one order. So a
token's bits depend neither on what else is in the step, nor on the cache's layout, nor on the threads. Only slots that
some token sees are read, so under a sliding window the cost stops growing.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from qbackend.backends.cpu.attention import KEY_BLOCK, SCORE_ROW_BYTES, SEGMENT, AttentionConstants, scratch_offsets
from qbackend.backends.cpu.tasks.activations import soft_cap
from qbackend.backends.cpu.tasks.dequantize import fp8_scale_factor, fp8_values
from qbackend.backends.cpu.tasks.kv_cache import CacheLayout
from qbackend.backends.cpu.tasks.panels import add_products, transpose
from qbackend.backends.cpu.tasks.partials import LOWEST_FLOAT, Partial, Results
from qbackend.backends.cpu.tasks.scheduler import Item, tokens_of
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I8, I32, I64, Emitter, Value, Variable

MAX_HEADS_PER_PASS = 6  # rows whose sums are in registers together
ROWS_PER_SMALL_PASS = 4  # the same for the scores of a group that is too small to keep the processor busy


class _Tile(NamedTuple):
    sequence: Value
    kv_head: Value
    first_token: Value
    num_tokens: Value


class _Segment(NamedTuple):
    """The part of a segment that a tile reads. Scratch buffers count its slots from 0, and call that an index."""

    first_slot: Value
    length: Value


def attend(e: Emitter, frame: Value, constants: AttentionConstants) -> None:
    """Compute attention. The items take turns and not slices, since later tokens have more to attend to."""
    item = Item(e, frame)
    attention = _Attention(e, item, constants)
    results = attention.results
    kv_heads = attention.layout.kv_heads
    unit = Variable(item.index)  # counted from the first of the current sequence
    with e.loop(0, results.num_sequences) as sequence:
        first_token, end_token = tokens_of(e, results.starts, sequence)
        with e.when(first_token.compare("<", end_token)):
            first_slot, end_slot = attention.visible_slots(first_token, end_token)
            first_segment = first_slot // SEGMENT
            num_parts = (end_slot.ceil_div(SEGMENT) - first_segment).where(results.is_split, 1)
            num_units = (end_token - first_token).ceil_div(constants.tile_tokens) * num_parts * kv_heads
            with e.repeat_while(lambda: unit.value.compare("<", num_units)):
                part = unit.value // kv_heads
                tile_start = first_token + part // num_parts * constants.tile_tokens
                num_tokens = (end_token - tile_start).at_most(constants.tile_tokens)
                tile = _Tile(sequence, unit.value % kv_heads, tile_start, num_tokens)
                attention.emit_unit(tile, only_segment=first_segment + part % num_parts)
                unit.value += item.count
            unit.value -= num_units


class _Attention:
    """Emits the algorithm above."""

    def __init__(self, e: Emitter, item: Item, constants: AttentionConstants) -> None:
        self.e = e
        self.constants = constants
        self.results = Results(e, item, constants)
        self.layout = CacheLayout(e, item)
        self.queries, self.keys, self.values, self.key_scales, self.value_scales = item.next_arguments(5)
        self.scale, self.softcap = item.next_floats(2)
        self.scratch = item.scratch
        self.offsets = scratch_offsets(constants)
        self.panel = item.scratch + self.offsets.panel

        self.head_size = constants.head_size
        self.group = constants.group
        self.heads_per_pass = max(count for count in range(1, MAX_HEADS_PER_PASS + 1) if self.group % count == 0)
        self.feature_lanes = math.gcd(self.head_size, e.isa.lanes)
        self.itemsize = 1 if constants.is_fp8 else e.itemsize  # of the cache
        # Fewer large heads, so that a panel stays in the first-level cache.
        self.block = KEY_BLOCK if self.head_size <= 128 else max(KEY_BLOCK // 2, 2 * e.isa.lanes)

    def visible_slots(self, first_token: Value, end_token: Value) -> tuple[Value, Value]:
        """The start and the end of the slots that any of a sequence's consecutive tokens attends to."""
        first_slot, _ = self.results.visible_slots(first_token)
        _, end_slot = self.results.visible_slots(end_token - 1)
        return first_slot, end_slot

    def emit_unit(self, tile: _Tile, only_segment: Value) -> None:
        """`only_segment` applies if the threads divide the context."""
        e = self.e
        results = self.results
        is_split = results.is_split
        with self._rows(tile) as (row, token, head):
            query = (token * results.heads + head) * self.head_size
            with e.loop(0, self.head_size, self.feature_lanes) as feature:
                e.store(self._query(row) + feature * 4, e.read(self.queries, query + feature, self.feature_lanes))
            results.start(self._total(row), head)

        first_slot, end_slot = self.visible_slots(tile.first_token, tile.first_token + tile.num_tokens)
        first_slot = first_slot.at_least((only_segment * SEGMENT).where(is_split, 0))
        end_slot = end_slot.at_most(((only_segment + 1) * SEGMENT).where(is_split, end_slot))
        with e.loop(first_slot // SEGMENT, end_slot.ceil_div(SEGMENT)) as number:
            start = first_slot.at_least(number * SEGMENT)
            self._emit_segment(tile, _Segment(start, end_slot.at_most((number + 1) * SEGMENT) - start))

        with e.when(~is_split), self._rows(tile) as (row, token, head):
            results.write(self._total(row), token, head)

    def _emit_segment(self, tile: _Tile, segment: _Segment) -> None:
        e = self.e
        results = self.results
        self._look_up(tile, segment)
        with e.loop(0, segment.length, self.block) as block_start:
            self._transpose_keys(block_start)
            self._compute_scores(tile, block_start)
        with self._rows(tile) as (row, token, _):
            self._exponentiate(row, *self._visible_indices(token, segment))
            results.clear_sums(self._partial(row))
        with e.loop(0, segment.length, self.block) as block_start:
            self._add_values(tile, segment, block_start)

        with self._rows(tile) as (row, token, head):
            start, stop = self._visible_indices(token, segment)
            with e.when(start.compare("<", stop)):
                with e.when(results.is_split):
                    results.copy(results.stored(token, head, segment.first_slot // SEGMENT), self._partial(row))
                with e.when(~results.is_split):
                    results.add(self._total(row), self._partial(row))

    # Rows, and their places in scratch memory

    @contextmanager
    def _rows(self, tile: _Tile) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a loop over a tile's rows, and give the block each one's index, token and query head."""
        with self.e.loop(0, tile.num_tokens * self.group) as row:
            yield row, tile.first_token + row // self.group, tile.kv_head * self.group + row % self.group

    def _visible_indices(self, token: Value, segment: _Segment) -> tuple[Value, Value]:
        """The start and the stop of what a token sees of a segment. The stop may be the lower one."""
        first_slot, end_slot = self.results.visible_slots(token)
        return (first_slot - segment.first_slot).at_least(0), (end_slot - segment.first_slot).at_most(segment.length)

    def _query(self, row: Value) -> Value:
        return self.scratch + self.offsets.queries + row * (self.head_size * 4)

    def _scores(self, row: Value) -> Value:
        return self.scratch + self.offsets.scores + row * SCORE_ROW_BYTES

    def _partial(self, row: Value) -> Partial:
        return Partial(self.scratch + self.offsets.partials + row * self.constants.partial_bytes, self.head_size)

    def _total(self, row: Value) -> Partial:
        return Partial(self.scratch + self.offsets.totals + row * self.constants.partial_bytes, self.head_size)

    # The cache

    def _first_value(self, segment: _Segment) -> Value:
        """Where the values start among the addresses. They follow the keys, so that prefetching runs on into them."""
        return segment.length.ceil_div(self.block) * self.block

    def _address(self, entry: Value) -> Value:
        return self.e.load(self.scratch + self.offsets.addresses + entry * 8, I64)

    def _look_up(self, tile: _Tile, segment: _Segment) -> None:
        """List the addresses of a segment's keys and values, and their scales if they have any."""
        e = self.e
        layout = self.layout
        key_addresses = self.scratch + self.offsets.addresses
        value_addresses = key_addresses + self._first_value(segment) * 8
        done = Variable(e.integer(0))
        with e.repeat_while(lambda: done.value.compare("<", segment.length)):
            start = done.value
            place = layout.locate(tile.sequence, segment.first_slot + start)
            count = (layout.page_size - place.offset).at_most(segment.length - start)
            first_offset = layout.head_offset(place, tile.kv_head)
            with e.loop(0, count) as index:
                offset = first_offset + index * layout.place_bytes
                e.store(key_addresses + (start + index) * 8, self.keys + offset)
                e.store(value_addresses + (start + index) * 8, self.values + offset)
            if self.constants.is_fp8:
                scale_offset = layout.scale_offset(place, tile.kv_head)
                self._copy_scales(self.key_scales + scale_offset, self.offsets.key_scales, start, count)
                self._copy_scales(self.value_scales + scale_offset, self.offsets.value_scales, start, count)
            done.value += count

        # The last block of keys is filled up with one that is sure to be there. Its scores go unused.
        with e.loop(segment.length, self._first_value(segment)) as index:
            e.store(key_addresses + index * 8, self._address(segment.length - 1))

    def _copy_scales(self, source: Value, buffer_offset: int, start: Value, count: Value) -> None:
        e = self.e
        for index, lanes in e.vectors(0, count):
            scales = e.load(source + index * 4, F32, lanes) * fp8_scale_factor(e)
            e.store(self.scratch + buffer_offset + (start + index) * 4, scales)

    def _read(self, head: Value, feature: Value) -> Value:
        """A float32 vector of the key or the value at an address, without its scale."""
        e = self.e
        if self.constants.is_fp8:
            return fp8_values(e, e.load(head + feature, I8, self.feature_lanes))
        return e.read(head, feature, self.feature_lanes)

    def _prefetch(self, first_entry: Value, position: Value, count: int) -> None:
        """Prefetch `count` numbers of the block after this one, from `position` on, in the order in which they lie.

        Past the last value, the addresses are stale, which does no harm.
        """
        for start in range(0, count, self.head_size):
            row = self._address(first_entry + self.block + (position + start) // self.head_size)
            ahead = row + (position + start) % self.head_size * self.itemsize
            for line in range(0, min(count - start, self.head_size) * self.itemsize, CACHE_LINE):
                self.e.prefetch(ahead + line)

    # The three passes

    def _transpose_keys(self, block_start: Value) -> None:
        e = self.e
        lanes = e.isa.lanes
        with e.loop(0, self.block, lanes) as first_key, e.loop(0, self.head_size, self.feature_lanes) as feature:
            self._prefetch(block_start, first_key * self.head_size + feature * lanes, lanes * self.feature_lanes)
            keys = [self._read(self._address(block_start + first_key + key), feature) for key in range(lanes)]
            for offset, column in enumerate(transpose(keys)):
                e.store(self.panel + ((feature + offset) * self.block + first_key) * 4, column)

    def _compute_scores(self, tile: _Tile, block_start: Value) -> None:
        """Multiply every row's query by the panel of keys."""
        e = self.e
        is_small = self.heads_per_pass <= ROWS_PER_SMALL_PASS // 2
        pass_sizes = (ROWS_PER_SMALL_PASS, self.heads_per_pass) if is_small else (self.heads_per_pass,)
        for first_row, num_rows in e.runs(0, tile.num_tokens * self.group, pass_sizes):
            self._score_rows([first_row + row for row in range(num_rows)], block_start)

    def _score_rows(self, rows: list[Value], block_start: Value) -> None:
        e = self.e
        lanes, num_vectors = e.register_block(self.block, self._most_vectors(len(rows)))
        with e.loop(0, self.block, num_vectors * lanes) as first_key:

            def load_keys(feature: Value, vector: int) -> Value:
                return e.load(self.panel + (feature * self.block + first_key + vector * lanes) * 4, F32, lanes)

            sums = [[Variable(e.zeros(lanes)) for _ in range(num_vectors)] for _ in rows]
            add_products(e, sums, [self._query(row) for row in rows], load_keys, 0, self.head_size)
            for row, row_sums in zip(rows, sums, strict=True):
                for vector, total in enumerate(row_sums):
                    e.store(self._scores(row) + (block_start + first_key + vector * lanes) * 4, total.value)

    def _most_vectors(self, num_rows: int) -> int:
        """How many sums each row can have in registers. A quarter of those is left for the factors."""
        return self.e.isa.registers * 3 // 4 // num_rows

    def _exponentiate(self, row: Value, start: Value, stop: Value) -> None:
        """Turn a row's products with the keys into its factors for the values, and begin its partial."""
        e = self.e
        lanes = e.isa.lanes
        buffer = self._scores(row)

        def scaled(values: Value, buffer_offset: int, index: Value) -> Value:
            if not self.constants.is_fp8:
                return values
            return values * e.load(self.scratch + buffer_offset + index * 4, F32, lanes)

        maxima = Variable(e.vector(F32, [LOWEST_FLOAT] * lanes))
        with e.loop(start, stop, lanes) as index:
            scores = scaled(e.load(buffer + index * 4, F32, lanes), self.offsets.key_scales, index) * self.scale
            if self.constants.has_softcap:
                scores = soft_cap(scores, self.softcap)
            is_visible = e.vector(I32, range(lanes)).compare("<", (stop - index).convert("trunc", I32))
            scores = scores.where(is_visible, -math.inf)
            e.store(buffer + index * 4, scores)
            maxima.value = maxima.value.at_least(scores)
        maximum = maxima.value.reduce(Value.at_least)

        total = Variable(e.zeros(lanes))
        with e.loop(start, stop, lanes) as index:
            probs = (e.load(buffer + index * 4, F32, lanes) - maximum).exp()
            e.store(buffer + index * 4, scaled(probs, self.offsets.value_scales, index))
            total.value += probs
        e.store(self._partial(row).maximum, maximum)
        e.store(self._partial(row).denominator, total.value.reduce())

    def _add_values(self, tile: _Tile, segment: _Segment, block_start: Value) -> None:
        """Add a block of values to every row's sums. If one pass takes all rows, it needs no panel."""
        e = self.e
        first_value = self._first_value(segment)
        block_stop = (block_start + self.block).at_most(segment.length)
        num_rows = tile.num_tokens * self.group
        with e.when(num_rows.compare("==", self.heads_per_pass)):
            self._sum_rows(e.integer(0), block_start, block_stop, first_value)
        with e.when(num_rows.compare(">", self.heads_per_pass)):
            with e.loop(block_start, block_stop) as index:
                self._prefetch(first_value + index, e.integer(0), self.head_size)
                value = self._address(first_value + index)
                with e.loop(0, self.head_size, self.feature_lanes) as feature:
                    e.store(self._in_value_panel(index % self.block, feature), self._read(value, feature))
            with e.loop(0, num_rows, self.heads_per_pass) as first_row:
                start, stop = self._visible_indices(tile.first_token + first_row // self.group, segment)
                self._sum_rows(first_row, start.at_least(block_start), stop.at_most(block_stop), first_value=None)

    def _in_value_panel(self, index_in_block: Value, feature: Value) -> Value:
        return self.panel + (index_in_block * self.head_size + feature) * 4

    def _sum_rows(self, first_row: Value, start: Value, stop: Value, first_value: Value | None) -> None:
        """Add values of one block to the sums of a pass's rows: from the cache, or without `first_value` the panel."""
        e = self.e
        rows = [first_row + row for row in range(self.heads_per_pass)]
        lanes, num_vectors = e.register_block(self.head_size, self._most_vectors(len(rows)))
        width = num_vectors * lanes
        block_start = start // self.block * self.block
        with e.when(start.compare("<", stop)), e.loop(0, self.head_size, width) as feature:

            def load_values(index: Value, vector: int) -> Value:
                if first_value is None:
                    return e.load(self._in_value_panel(index - block_start, feature + vector * lanes), F32, lanes)
                if vector == 0:
                    position = feature * self.block + (index - block_start) * width
                    self._prefetch(first_value + block_start, position, width)
                return self._read(self._address(first_value + index), feature + vector * lanes)

            addresses = [
                [self._partial(row).sums + (feature + vector * lanes) * 4 for vector in range(num_vectors)]
                for row in rows
            ]
            sums = [[Variable(e.load(address, F32, lanes)) for address in row] for row in addresses]
            add_products(e, sums, [self._scores(row) for row in rows], load_values, start, stop)
            for row_addresses, row_sums in zip(addresses, sums, strict=True):
                for address, total in zip(row_addresses, row_sums, strict=True):
                    e.store(address, total.value)
