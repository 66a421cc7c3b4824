"""The states and the recorded steps of one batch of sequences."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from qbackend.core.kv_cache import CAPACITY_STEP
from qbackend.core.weights import ceil_div
from qbackend.errors import OptionError
from qbackend.generation.batch_states import BatchStates
from qbackend.generation.batches import CONTEXT_LENS, POSITIONS, TOKENS, PaddedBatch, read_batch, unpack
from qbackend.generation.fused_step import FusedStep, TablesByDevice
from qbackend.generation.padded_prefill import padded_prefill

PREFILL_TOKENS = 4096  # the most tokens that a session puts through the model at once
WINDOWED_CHUNK = 2048  # and of one sequence, under a sliding window, whose cache needs room for them as well
ROOM_AHEAD = 1024  # tokens planned for past the prompt; a longer answer makes the caches grow
MOST_DRAFT_TOKENS = 16  # a step of up to so many for each sequence is recorded on any device
SHORTEST_BUCKET = 8


class DecodeSession(Protocol):
    """What the generation loop needs of a session once its prompt is in."""

    device: torch.device

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The logits are valid until the next call."""


class _StepKind(NamedTuple):
    longest: int  # tokens for each sequence
    with_logits: bool = False


DECODE_STEP = _StepKind(1, with_logits=True)


class _Recording(NamedTuple):
    inputs: Tensor  # the packed batch that it reads
    replay: Callable[[], Tensor]


class Session:
    """Runs one batch of sequences at a time, and can run another of the same size without recording again."""

    def __init__(self, step: FusedStep, num_sequences: int, keeps_all_tokens: bool = False) -> None:
        self.step = step
        self.num_sequences = num_sequences
        self.device = step.device
        self._chunk = max(1, PREFILL_TOKENS // num_sequences)
        if step.windows:
            self._chunk = min(self._chunk, WINDOWED_CHUNK)
        self._keeps_all_tokens = keeps_all_tokens
        self._states: BatchStates | None = None
        with torch.inference_mode(False):  # so that a later call can update it from either side
            blank = read_batch(step, torch.zeros(num_sequences, 1, dtype=torch.int64, device="cpu"))
            self._latest = blank.packed(1).to(step.device)  # each sequence's latest token, for the decode step
        self._latest_tokens = self._latest[TOKENS, :num_sequences]
        self._counters = self._latest[POSITIONS : CONTEXT_LENS + 1]
        self._length = 0  # tokens so far in a generation, of which the states may not yet count the last
        self._span = 0  # positions so far
        self.limit = 0  # the length past which no room is planned
        self._rotary: TablesByDevice = {}
        self._rotary_covers = (0, False)  # how many positions, and whether with the long frequencies
        self._prompt: PaddedBatch | None = None  # set if it may have to be run again, with `_later_steps`
        self._later_steps: list[Tensor] = []
        self._recordings: dict[_StepKind, _Recording | None] = {}  # None for a kind that has been seen once

    @property
    def states(self) -> BatchStates:
        assert self._states is not None
        return self._states

    # Memory

    def start(self, length: int, limit: int) -> None:
        """Get ready for new sequences of `length` tokens, which may grow to `limit`."""
        wanted = self._room_for(length, limit)
        if self._states is not None and wanted <= self._states.room <= 2 * wanted + ROOM_AHEAD:
            self._states.clear()
            return
        self._recordings = {}  # they point into the old states
        self._states = None  # first, so that old and new never take memory together
        self._states = BatchStates(self.step, self.num_sequences, wanted, self._chunk, self._keeps_all_tokens)

    def _room_for(self, length: int, limit: int) -> int:
        wanted = min(limit, length + max(ROOM_AHEAD, length // 4))
        return ceil_div(self.step.bucket(max(wanted, length)), CAPACITY_STEP) * CAPACITY_STEP

    def _reserve(self, length: int) -> None:
        """Make room in the states for `length` tokens, and in the rotary tables for as many as the states can hold."""
        if length > self.states.room:
            self._recordings = {}
            self.states.grow(self._room_for(length, self.limit))
        positions = self.step.bucket(self._span + self.states.room - length)
        is_long = self.step.is_long(self._span)
        if positions > self._rotary_covers[0] or is_long != self._rotary_covers[1]:
            tables = self.step.rotary_tables(positions, is_long)
            self._rotary_covers = (positions, is_long)
            if tables is not self._rotary:
                self._recordings = {}
                self._rotary = tables

    # Steps

    def extend(self, batch: PaddedBatch, limit: int, logits_to_keep: int) -> Tensor:
        """Append tokens to each sequence, and return `[sequences, logits_to_keep, vocabulary]` logits, or all for 0."""
        self._plan(batch, limit)
        if batch.count == 1 and not self._is_first_sight(DECODE_STEP):
            self._latest.copy_(batch.packed(1))
            logits = self._decode_step(DECODE_STEP)[:, None].clone()
        elif self.step.static_shapes and self._recorded_size(batch.count) is None:
            logits = padded_prefill(self.step, self.states, self._rotary, batch, self._chunk, logits_to_keep)
        else:
            logits = self.step.last_logits(self._hidden(batch, logits_to_keep), self.num_sequences, logits_to_keep)
        self.states.mark_written(batch.mask)
        return logits

    def run_draft(self, batch: PaddedBatch) -> Tensor:
        """The last layer's output for a few tokens of one sequence. The states count none of them before `accept`."""
        self._plan(batch, self.limit)
        return self._hidden(batch, keep=0)

    def accept(self, length: int) -> None:
        """Have `commit` count only so many tokens."""
        self._length = length

    def has_recorded(self, count: int) -> bool:
        """Whether a step of several tokens for each sequence would only be replayed."""
        longest = self._recorded_size(count)
        return longest is not None and self._recordings.get(_StepKind(longest)) is not None

    def _plan(self, batch: PaddedBatch, limit: int) -> None:
        self._length = batch.past + batch.count
        self._span = batch.span
        self.limit = limit
        self._prompt = None
        self._reserve(self._length)

    def _is_first_sight(self, kind: _StepKind) -> bool:
        """Recording takes several steps' time, so it waits until a size comes again."""
        is_first = kind not in self._recordings
        self._recordings.setdefault(kind, None)
        return is_first

    def _recorded_size(self, count: int) -> int | None:
        """The tokens for each sequence of the recording that runs `count`, if one should."""
        bucket = max(SHORTEST_BUCKET, 1 << (count - 1).bit_length())
        most_rows = min(segment.operations.recorded_prompt_rows for segment in self.step.segments)
        if count == 1 or count > self._chunk:
            return None
        if self.step.static_shapes:  # each recording is compiled, so drafts share one, and prompts have none
            return MOST_DRAFT_TOKENS if count <= MOST_DRAFT_TOKENS and self.states.length else None
        if bucket * self.num_sequences <= most_rows and bucket <= self._chunk:
            return bucket
        return count if count <= MOST_DRAFT_TOKENS else None

    def _hidden(self, batch: PaddedBatch, keep: int) -> Tensor:
        """The last layer's output for at least each sequence's last `keep` tokens, or for all if that is 0."""
        longest = self._recorded_size(batch.count)
        if longest is not None:
            return self._short_step(batch, longest)[: self.num_sequences * batch.count]
        first_kept = batch.count - keep if keep else 0
        first_copies = batch.first_copies()
        distinct, places = np.unique(first_copies, return_inverse=True)
        has_copies = len(distinct) < self.num_sequences
        kept = []
        for start in range(0, batch.count, self._chunk):
            chunk = batch.part(start, start + self._chunk)
            hidden = self.step.hidden(chunk.flat(self.device, distinct), self.states.layers, self._rotary)
            self.states.mark_written(chunk.mask)  # so that an interrupted prefill leaves states that are whole
            if has_copies:
                self.states.reorder(first_copies)
            if start + chunk.count > first_kept:
                kept.append(hidden.view(len(distinct), chunk.count, -1))
        hidden = kept[0] if len(kept) == 1 else torch.cat(kept, dim=1)
        return hidden[:, -keep:][torch.from_numpy(places).to(self.device)] if has_copies else hidden

    def _short_step(self, batch: PaddedBatch, longest: int) -> Tensor:
        """It is filled up whether or not it is recorded, so that its bits are the same each time."""
        packed = batch.packed(longest)
        kind = _StepKind(longest)
        if self._is_first_sight(kind):
            flat = unpack(packed.to(self.device), self.num_sequences, longest)
            return self.step.hidden(flat, self.states.layers, self._rotary)
        recording = self._recordings[kind]
        if recording is None:
            with torch.inference_mode(False):
                inputs = packed.to(self.device, copy=True)
            recording = self._record(inputs, kind)
        recording.inputs.copy_(packed)
        return recording.replay()

    def _record(self, inputs: Tensor, kind: _StepKind) -> _Recording:
        batch = unpack(inputs, self.num_sequences, kind.longest)
        with self.states.rewinding():
            replay = self.step.record(batch, self.states.layers, self._rotary, kind.with_logits)
        recording = self._recordings[kind] = _Recording(inputs, replay)
        return recording

    def _decode_step(self, kind: _StepKind) -> Tensor:
        recording = self._recordings.get(kind) or self._record(self._latest, kind)
        return recording.replay()

    # Generation

    def prefill(self, batch: PaddedBatch, limit: int, recomputes_at_switch: bool = False) -> Tensor:
        """Append a prompt, get ready to `advance`, and return the next token's logits.

        With `recomputes_at_switch`, all tokens are run again when LongRoPE switches to its long frequencies.
        """
        logits = self.extend(batch, limit, logits_to_keep=1)[:, 0]
        self.resume(batch, limit)
        if recomputes_at_switch and not self.step.is_long(batch.span):
            self._prompt = batch
            self._later_steps = []
        return logits

    def resume(self, batch: PaddedBatch, limit: int) -> None:
        """Get ready to `advance` from the end of a batch that the states hold."""
        self._plan(batch, limit)
        self._latest.copy_(batch.part(batch.count - 1, batch.count).packed(1))

    def advance(self, tokens: Tensor, with_logits: bool = True) -> Tensor:
        """Append a token to each sequence. The logits, or else the last layer's output, are valid until the next call.

        The states count the token only after `commit`, so a step that was run ahead need not be undone.
        """
        if self._span >= self.step.max_seq_len:  # a position past a learned table would be read out of bounds
            raise OptionError(f"This model has {self.step.max_seq_len} positions, and generation has run past them.")
        self._length += 1
        self._span += 1
        # A logits processor can widen the scores, and an id past the table would be read out of bounds.
        highest_id = len(self.step.spec.embedding) - 1
        torch.clamp(tokens.to(self._latest), 0, highest_id, out=self._latest_tokens)
        self._counters += 1
        switches = self._span - 1 == self.step.spec.rope_switch
        if self._prompt is not None:
            self._later_steps.append(self._latest[: CONTEXT_LENS + 1, : self.num_sequences, None].clone())
            if switches:
                assert with_logits
                return self._run_again(self._prompt)
        if switches or self._length > self.states.room:
            self._reserve(self._length)
        return self._decode_step(_StepKind(1, with_logits))

    def commit(self) -> None:
        self.states.length = self._length

    def _run_again(self, prompt: PaddedBatch) -> Tensor:
        later = torch.cat(self._later_steps, dim=2).numpy(force=True)
        mask = np.pad(prompt.mask, ((0, 0), (0, later.shape[2])), constant_values=True)
        self.states.clear()
        return self.prefill(PaddedBatch(np.concatenate([prompt.fields, later], axis=2), mask, self._span), self.limit)
