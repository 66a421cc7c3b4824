"""Runs the fused step on chunks of several requests, in place over a paged cache."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qbackend.core.fused_ops import TokenBatch
from qbackend.core.kv_cache import KVCache
from qbackend.core.model_spec import Attention, Layer
from qbackend.core.weights import ceil_div
from qbackend.generation.batches import CONTEXT_LENS, POSITIONS, SEQUENCES, SLOTS, STARTS, TOKENS
from qbackend.generation.fused_step import FusedStep, TablesByDevice
from qbackend.generation.segments import kv_source
from qbackend.generation.states import LayerState
from qbackend.utils.batching_compat import Chunk, Pages, prompt_length

# After a `TokenBatch`'s rows: the tokens that need logits, and where tokens from the step before go and come from.
LOGIT_ROWS, CARRIED_TO, CARRIED_FROM = range(STARTS + 1, STARTS + 4)

LEAST_ROOM = 1024  # tokens of a request that the block table and the rotary tables start out with
MOST_UNPADDED_ROWS = 16  # on any device, a decode step of up to so many requests is recorded
DECODE_BUCKET = 32
PROMPT_BUCKET = 64


class Carried(NamedTuple):
    """Tokens that the step before has chosen, and that the host has not yet seen."""

    tokens: Tensor
    chunks: list[int]  # the chunks that consist of one
    rows: list[int]  # and where each finds it in `tokens`


class StepOutput(NamedTuple):
    """One row for each chunk that wants a token."""

    logits: Tensor
    last_tokens: Tensor  # all that a logits processor is told of a request


class PagedOptions(NamedTuple):
    page_size: int
    most_requests: int  # in one step
    may_record: bool
    recomputes_at_switch: bool  # a request is run again from its start when LongRoPE switches


class _Size(NamedTuple):
    tokens: int
    sequences: int
    longest: int


class _Recording(NamedTuple):
    inputs: Tensor
    block_table: Tensor
    replay: Callable[[], Tensor]


def attention_of(layer: Layer) -> Attention:
    assert isinstance(layer.token_mixer, Attention)
    return layer.token_mixer


def cache_sizes(step: FusedStep) -> tuple[int, int]:
    """How many layers have a KV cache of their own, and the most keys that a token has in one."""
    owners = [attention_of(layer) for layer in step.spec.layers if kv_source(layer) is None]
    return len(owners), max(attention.kv_heads * attention.head_size for attention in owners)


def split_heads(pages: Tensor, attention: Attention, page_size: int) -> Tensor:
    """A view of one layer's keys or values, as `KVCache` has them."""
    shape = (attention.kv_heads, page_size, attention.head_size)
    return pages[:, : attention.kv_heads * page_size * attention.head_size].unflatten(1, shape)


def upload(source: Tensor, target: Tensor) -> Tensor:
    """Copy from the host without waiting for the device, which may still be on the step before."""
    if target.device.type != "cpu" and torch.accelerator.is_available():
        return target.copy_(source.pin_memory(), non_blocking=True)
    return target.copy_(source)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class PagedStep:
    """A fused step, one paged cache, and the steps that have been recorded over it."""

    def __init__(self, step: FusedStep, pages: Pages, options: PagedOptions) -> None:
        self.step = step
        self._pages = pages
        self._options = options
        self._address = 0  # of the cache, which transformers can free and allocate again during a pause
        self._table_width = 0
        self._rotary: TablesByDevice = {}
        self._recordings: dict[_Size, _Recording | None] = {}  # None if the size has been seen once
        self._views: dict[int, tuple[Tensor, Tensor]] = {}
        unused = iter(pages)
        for index, layer in enumerate(step.spec.layers):
            if (source := kv_source(layer)) is not None:
                self._views[index] = self._views[source]
                continue
            keys, values = (split_heads(part, attention_of(layer), options.page_size) for part in next(unused))
            self._views[index] = (keys, values)

    def run(self, chunks: Sequence[Chunk], carried: Carried | None) -> StepOutput | None:
        """Store the chunks' keys and values. The result is None if no chunk wants a token."""
        self._reserve(max(len(chunk.pages) for chunk in chunks))
        counts = np.array([len(chunk.tokens) for chunk in chunks])
        exact = _Size(int(counts.sum()), len(chunks), int(counts.max()))
        recorded = self._recorded_size(exact)
        size = recorded or self._padded_size(exact)
        host_inputs = self._pack(chunks, counts, carried, size)
        host_table = self._block_table(chunks, size.sequences)

        recording = self._recordings.get(size)
        if recording is None:
            inputs = torch.empty_like(host_inputs, device=self.step.device)
            block_table = torch.empty_like(host_table, device=self.step.device)
        else:
            inputs, block_table, _ = recording
        upload(host_inputs, inputs)
        upload(host_table, block_table)
        if carried is not None:
            targets, sources = inputs[CARRIED_TO:, : len(carried.rows)]
            inputs[TOKENS].index_copy_(0, targets, carried.tokens.index_select(0, sources))
        hidden = recording.replay() if recording else self._hidden(inputs, block_table, size, recorded is not None)

        wanted = sum(chunk.wants_token for chunk in chunks)
        if not wanted:
            return None
        rows = slice(wanted) if wanted == exact.tokens else inputs[LOGIT_ROWS, :wanted]
        return StepOutput(self.step.logits(hidden[rows]), inputs[TOKENS][rows])

    def _hidden(self, inputs: Tensor, block_table: Tensor, size: _Size, may_record: bool) -> Tensor:
        """Recording takes several steps' time, so it waits until a size comes again."""
        batch = TokenBatch._make([*inputs[:STARTS, : size.tokens], inputs[STARTS, : size.sequences + 1], size.longest])
        states = [LayerState(KVCache(keys, values, block_table)) for keys, values in self._views.values()]
        if may_record and size in self._recordings:
            replay = self.step.record(batch, states, self._rotary, with_logits=False)
            self._recordings[size] = _Recording(inputs, block_table, replay)
            return replay()
        if may_record:
            self._recordings[size] = None
        return self.step.hidden(batch, states, self._rotary)

    def _padded_size(self, size: _Size) -> _Size:
        """One of a few sizes, if the device compiles a program for each."""
        if not self.step.static_shapes:
            return size
        sequences = _next_power_of_two(size.sequences)
        if size.longest == 1:
            return _Size(sequences, sequences, 1)
        return _Size(self.step.bucket(max(size.tokens, sequences)), sequences, self.step.bucket(size.longest))

    def _recorded_size(self, size: _Size) -> _Size | None:
        """The size of the recording that runs a step, if one should."""
        if not self._options.may_record:
            return None
        if self.step.static_shapes:
            return self._padded_size(size) if size.longest == 1 else None
        most_rows = self.step.operations.recorded_prompt_rows
        if size.longest > 1:
            tokens = ceil_div(size.tokens, PROMPT_BUCKET) * PROMPT_BUCKET
            return _Size(tokens, min(tokens, self._options.most_requests), tokens) if tokens <= most_rows else None
        rows = min(_next_power_of_two(size.tokens), ceil_div(size.tokens, DECODE_BUCKET) * DECODE_BUCKET)
        if rows <= most_rows:
            return _Size(rows, rows, 1)
        return size if size.tokens <= MOST_UNPADDED_ROWS else None

    def _reserve(self, num_pages: int) -> None:
        """Make room in the block table and the rotary tables for a request with so many pages."""
        address = self._pages[0][0].data_ptr()
        if num_pages <= self._table_width and address == self._address:
            return
        self._address = address
        self._recordings = {}
        self._table_width = _next_power_of_two(max(num_pages, self._table_width, LEAST_ROOM // self._options.page_size))
        self._rotary = self._rotary_tables(self._table_width * self._options.page_size)

    def _rotary_tables(self, positions: int) -> TablesByDevice:
        """With LongRoPE the long table follows the short one, so that each request can have its own."""
        switch = self.step.spec.rope_switch
        if switch is None:
            return self.step.rotary_tables(positions, is_long=False)
        device = self.step.device
        short = self.step.rotary_tables(switch, is_long=False)[device]
        long = self.step.rotary_tables(positions, is_long=True)[device]
        return {device: {rotary: torch.cat([short[rotary][:switch], long[rotary]]) for rotary in short}}

    def _pack(self, chunks: Sequence[Chunk], counts: NDArray[np.int64], carried: Carried | None, size: _Size) -> Tensor:
        """One host tensor with a row for each tensor of a `TokenBatch`, and then the rows from `LOGIT_ROWS` on."""
        ends = counts.cumsum()
        starts = ends - counts
        total = ends[-1]
        slots = np.arange(total) + (np.array([chunk.start for chunk in chunks]) - starts).repeat(counts)
        width = size.tokens + 1
        rows = np.zeros((CARRIED_FROM + 1, width + width % 2), dtype=np.int64)  # even, so that each is 16-byte aligned
        rows[TOKENS, :total] = list(chain.from_iterable(chunk.tokens for chunk in chunks))
        rows[POSITIONS, :total] = self._positions(chunks, counts, slots)
        rows[SLOTS, :total] = slots
        rows[SLOTS, total:] = -1
        rows[CONTEXT_LENS, :total] = slots + 1
        rows[SEQUENCES, :total] = np.arange(len(chunks)).repeat(counts)
        rows[STARTS, : len(chunks)] = starts
        rows[STARTS, len(chunks) :] = total
        last_tokens = ends[[chunk.wants_token for chunk in chunks]] - 1
        rows[LOGIT_ROWS, : len(last_tokens)] = last_tokens
        if carried is not None:
            rows[CARRIED_TO:, : len(carried.rows)] = starts[carried.chunks], carried.rows
        return torch.from_numpy(rows)

    def _positions(
        self, chunks: Sequence[Chunk], counts: NDArray[np.int64], slots: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Each token's row in the tables. Only a step that was run ahead, and will be dropped, can pass the limit."""
        positions = np.minimum(slots, self.step.max_seq_len - 1)
        switch = self.step.spec.rope_switch
        if switch is None:
            return positions
        has_long_prompt = np.array([self._first_pass_length(chunk) > switch for chunk in chunks]).repeat(counts)
        return positions + switch * (has_long_prompt | (positions >= switch))

    def _first_pass_length(self, chunk: Chunk) -> int:
        """How many tokens `generate()` would have put through the model at once."""
        return len(chunk.request.initial_tokens) if self._options.recomputes_at_switch else prompt_length(chunk.request)

    def _block_table(self, chunks: Sequence[Chunk], num_sequences: int) -> Tensor:
        table = np.zeros((num_sequences, self._table_width), dtype=np.int32)
        is_used = np.arange(self._table_width) < np.array([len(chunk.pages) for chunk in chunks])[:, None]
        table[: len(chunks)][is_used] = list(chain.from_iterable(chunk.pages for chunk in chunks))
        return torch.from_numpy(table)
