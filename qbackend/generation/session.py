"""The states and the recorded step of one batch of sequences."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import TokenBatch
from qbackend.core.kv_cache import CAPACITY_STEP
from qbackend.core.model_spec import Attention
from qbackend.core.weights import ceil_div
from qbackend.errors import OptionError
from qbackend.generation.fused_step import FusedStep, kv_source
from qbackend.generation.states import LayerState, kv_capacity
from qbackend.generation.sublayers import RotaryTables

PREFILL_TOKENS = 4096  # the most tokens that generation puts through the model at once
WINDOWED_CHUNK = 2048  # and of one sequence, under a sliding window, whose cache needs room for them as well
SHORTEST_BUCKET = 16
ROOM_AHEAD = 1024  # tokens planned for past the prompt; a longer answer makes the caches grow


class DecodeSession(Protocol):
    """What the generation loop needs of a session once its prompt is in."""

    device: torch.device

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The logits are valid until the next call."""


class _RecordedPrefill(NamedTuple):
    inputs: Tensor  # the stacked `TokenBatch` that it reads
    replay: Callable[[], Tensor]


class Session:
    """Runs one generation at a time, and can run another of the same batch size without recording again."""

    def __init__(self, step: FusedStep, sequences: int) -> None:
        self.step = step
        self.sequences = sequences
        self.device = step.device
        self.states: list[LayerState] = []
        self._chunk = max(1, PREFILL_TOKENS // sequences)
        if step.has_windows:
            self._chunk = min(self._chunk, WINDOWED_CHUNK)
        # Made outside inference mode, so that a later call can update it from either side.
        with torch.inference_mode(False):
            self._stacked = torch.zeros(4, sequences, 1, dtype=torch.int64, device=step.device)
        self._batch = TokenBatch(*self._stacked)  # each sequence's latest token
        self._counters = self._stacked[1:]
        self._length = 0  # tokens so far, padding included
        self._span = 0  # positions so far
        self._limit = 0  # the length at which the generation will end
        self._room = 0  # the length that the states can hold
        self._rotary: RotaryTables = {}
        self._rotary_covers = (0, False)  # how many positions, and whether with the long frequencies
        self._history: list[Tensor] | None = None  # every step's batch, if they may have to be run again
        self._replay: Callable[[], Tensor] | None = None
        self._prefills: dict[int, _RecordedPrefill | None] = {}

    def _drop_recordings(self) -> None:
        self._replay = None
        self._prefills = {}

    def _reserve(self, keep: bool) -> None:
        """Make room in the states and the rotary tables for the tokens to come. `keep` keeps those so far."""
        wanted = min(self._limit, self._length + max(ROOM_AHEAD, self._length // 4))
        if not wanted <= self._room <= 2 * wanted + ROOM_AHEAD:
            self._drop_recordings()  # they point into the old states
            if not keep:
                self.states = []  # first, so that old and new never take memory together
            self._room = ceil_div(wanted, CAPACITY_STEP) * CAPACITY_STEP
            with torch.inference_mode(False):
                if keep:
                    self._grow_caches()
                else:
                    self.states = self.step.new_states(self.sequences, self._room, self._chunk)
        positions = self._span + self._room - self._length
        is_long = self.step.is_long(self._span)
        if positions > self._rotary_covers[0] or is_long != self._rotary_covers[1]:
            tables = self.step.rotary_tables(positions, is_long)
            self._rotary_covers = (positions, is_long)
            if tables is not self._rotary:
                self._drop_recordings()
                self._rotary = tables

    def _grow_caches(self) -> None:
        """A cache that must grow has never wrapped, so its tokens keep their places."""
        for index, layer in enumerate(self.step.spec.layers):
            source = kv_source(layer)
            old = self.states[index].kv_cache
            if source is not None:
                self.states[index] = self.states[source]
                continue
            if old is None or not isinstance(layer.token_mixer, Attention):
                continue
            if kv_capacity(layer.token_mixer, self._room, self._chunk) > old.shape[3]:
                state = self.step.new_state(layer, self.sequences, self._room, self._chunk)
                assert state.kv_cache is not None
                state.kv_cache[:, :, :, : old.shape[3]] = old
                self.states[index] = state

    def _running_tensors(self) -> list[Tensor]:
        return [tensor for state in self.states for tensor in state.running_tensors()]

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """Put the recurrent states back afterwards, so that a step run meanwhile can be run again."""
        running = self._running_tensors()
        saved = [tensor.clone() for tensor in running]
        yield
        for tensor, before in zip(running, saved, strict=True):
            tensor.copy_(before)

    def _record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with self.rewinding():
            return self.step.operations.record(work)

    def prefill(self, batch: TokenBatch, span: int, limit: int, recomputes_at_switch: bool = False) -> Tensor:
        """Start on new prompts, which may grow to `limit` tokens, and return their next-token logits.

        With `recomputes_at_switch`, all tokens are run again when LongRoPE switches to its long frequencies.
        """
        self._length = batch.tokens.shape[1]
        self._span = span
        self._limit = max(limit, self._length)
        self._reserve(keep=False)
        if running := self._running_tensors():
            torch._foreach_zero_(running)
        stacked = torch.stack(batch)
        may_switch = not self.step.is_long(span) and self.step.is_long(span + self._limit - self._length)
        self._history = [stacked] if recomputes_at_switch and may_switch else None
        bucket = max(SHORTEST_BUCKET, 1 << (self._length - 1).bit_length())
        if bucket * self.sequences <= self.step.operations.recorded_prompt_rows and bucket <= self._chunk:
            hidden = self._prefill_bucket(stacked, bucket)
        else:
            for chunk in stacked.split(self._chunk, dim=2):
                hidden = self.step.hidden(TokenBatch(*chunk.contiguous()), self.states, self._rotary)
        self._stacked.copy_(stacked[:, :, -1:])
        return self.step.last_logits(hidden, self.sequences, 1)[:, 0]

    def _prefill_bucket(self, stacked: Tensor, bucket: int) -> Tensor:
        """Padded on the left, so that one recording serves many lengths. It is made when a bucket comes again."""
        with torch.inference_mode(False):
            padded = F.pad(stacked, (bucket - stacked.shape[2], 0)).clone()
            batch = TokenBatch(*padded)
            batch.slots[:, : -stacked.shape[2]] = -1
        step = self.step
        states = list(self.states)
        rotary = self._rotary

        def work() -> Tensor:
            return step.hidden(batch, states, rotary)

        if bucket not in self._prefills:
            self._prefills[bucket] = None
            return work()
        recorded = self._prefills[bucket] or _RecordedPrefill(padded, self._record(work))
        self._prefills[bucket] = recorded
        recorded.inputs.copy_(padded)
        return recorded.replay()

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The logits are valid until the next call."""
        if self._span >= self.step.max_seq_len:  # a position past a learned table would be read out of bounds
            raise OptionError(f"This model has {self.step.max_seq_len} positions, and generation has run past them.")
        self._length += 1
        self._span += 1
        # A logits processor can widen the scores, and an id past the table would be read out of bounds.
        highest_id = len(self.step.spec.embedding) - 1
        torch.clamp(tokens.to(self._stacked)[:, None], 0, highest_id, out=self._batch.tokens)
        self._counters += 1
        switches = self._span - 1 == self.step.spec.rope_switch
        if self._history is not None:
            self._history.append(self._stacked.clone())
            if switches:
                return self.prefill(TokenBatch(*torch.cat(self._history, dim=2)), self._span, self._limit)
        if switches or self._length > self._room:
            self._limit = max(self._limit, self._length)
            self._reserve(keep=True)
        return self.replay()

    def resume(self, batch: TokenBatch, span: int, length: int, limit: int) -> None:
        """Get ready to go on from `batch`, the last of `length` tokens. The caller puts earlier ones in `states`."""
        self._length = length
        self._span = span
        self._limit = limit
        self._history = None
        self._reserve(keep=False)
        self._stacked.copy_(torch.stack(batch))

    def replay(self) -> Tensor:
        """Run the recorded step on each sequence's latest token."""
        if self._replay is None:
            # Not over the session, so that the recording does not keep it alive.
            step = self.step
            batch = self._batch
            states = list(self.states)
            rotary = self._rotary
            self._replay = self._record(lambda: step.logits(step.hidden(batch, states, rotary)))
        return self._replay()
