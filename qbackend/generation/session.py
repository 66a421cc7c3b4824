"""The KV cache and the recorded steps of one batch of sequences. On CUDA, a recording is a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import Rows
from qbackend.errors import OptionError
from qbackend.generation.fused_step import FusedStep

PREFILL_TOKENS = 4096  # the most tokens that generation puts through the model at once
SHORTEST_BUCKET = 16  # a short prompt is padded to a power of two, and to at least so many tokens
ROOM_AHEAD = 1024  # slots reserved past the prompt; a longer answer makes the cache grow


class DecodeSession(Protocol):
    """What the generation loop needs of a session after the prefill."""

    device: torch.device

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The logits are valid until the next call."""


class _RecordedPrefill(NamedTuple):
    inputs: Tensor  # the stacked `Rows` that the recording reads
    replay: Callable[[], Tensor]


class Session:
    """Runs one generation at a time, and can run another of the same batch size without recording again."""

    def __init__(self, step: FusedStep, batch_size: int) -> None:
        self.step = step
        self.batch_size = batch_size
        self.device = step.device
        self.caches: list[Tensor] = []  # one for each block
        self._rotary = torch.empty(0)

        # The decode step's inputs. Made outside inference mode, so that a later call can update them from either side.
        with torch.inference_mode(False):
            self._inputs = torch.zeros(len(Rows._fields), batch_size, 1, dtype=torch.int64, device=step.device)
        self._rows = Rows._make(self._inputs)
        self._counters = self._inputs[1:]  # all but the token ids go up by one with each step

        self._recorded_decode: Callable[[], Tensor] | None = None
        self._recorded_prefills: dict[int, _RecordedPrefill] = {}  # by bucket
        self._seen_buckets: set[int] = set()

        self._length = 0  # tokens so far, padding included
        self._max_length = 0  # what `_length` is expected to reach
        self._next_position = 0  # the highest in the batch

    @property
    def capacity(self) -> int:
        """The KV cache's slots for each sequence."""
        return self.caches[0].shape[3] if self.caches else 0

    def prefill(self, rows: Rows, next_position: int, max_length: int) -> Tensor:
        """Start on new prompts, which may grow to `max_length` tokens, and return their next-token logits."""
        self._length = rows.tokens.shape[1]
        self._max_length = max(max_length, self._length)
        self._next_position = next_position
        self._reserve(kept_slots=0)

        stacked = torch.stack(rows)
        bucket = max(SHORTEST_BUCKET, 1 << (self._length - 1).bit_length())
        if bucket * self.batch_size <= self.step.operations.recorded_prompt_rows:
            hidden = self._prefill_padded(stacked, bucket)
        else:
            chunk_length = max(1, PREFILL_TOKENS // self.batch_size)
            for chunk in stacked.split(chunk_length, dim=2):
                hidden = self.step.hidden(Rows._make(chunk.contiguous()), self.caches, self._rotary)

        self._inputs.copy_(stacked[:, :, -1:])
        self._rows.slots.copy_(self._rows.visible - 1)
        return self.step.last_logits(hidden, self.batch_size, 1)[:, 0]

    def _prefill_padded(self, stacked: Tensor, bucket: int) -> Tensor:
        """Prefill with padding on the left up to `bucket` tokens, so that one recording does for many lengths."""
        padding = bucket - stacked.shape[2]
        with torch.inference_mode(False):
            padded = F.pad(stacked, (padding, 0)).clone()
            rows = Rows._make(padded)
            rows.slots[:, :padding] = -1
        run = partial(self.step.hidden, rows, self.caches, self._rotary)
        if bucket not in self._seen_buckets:  # recording pays only for a bucket that comes again
            self._seen_buckets.add(bucket)
            return run()
        if bucket not in self._recorded_prefills:
            self._recorded_prefills[bucket] = _RecordedPrefill(inputs=padded, replay=self.step.operations.record(run))
        recorded = self._recorded_prefills[bucket]
        recorded.inputs.copy_(padded)
        return recorded.replay()

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The logits are valid until the next call."""
        if self._next_position >= self.step.max_seq_len:  # a learned table would be read out of bounds
            raise OptionError(f"This model has {self.step.max_seq_len} positions, and generation has run past them.")
        if self._length >= self.capacity:
            self._max_length = max(self._max_length, self._length + 1)
            self._reserve(kept_slots=self._length)
        self._length += 1
        self._next_position += 1
        # A logits processor can widen the scores, and an id past the table would be read out of bounds.
        highest_token = len(self.step.decoder.embedding) - 1
        torch.clamp(tokens.to(self._inputs)[:, None], 0, highest_token, out=self._rows.tokens)
        self._counters += 1
        return self.replay()

    def resume(self, rows: Rows, next_position: int, past: int) -> None:
        """Get ready to `replay` one token for each sequence, after `past` that the caller then puts in `caches`."""
        self._length = past
        self._max_length = past + 1
        self._next_position = next_position
        self._reserve(kept_slots=0)
        self._inputs.copy_(torch.stack(rows))

    def replay(self) -> Tensor:
        """Run the decode step on its current inputs, recording it first if need be, and return the logits."""
        if self._recorded_decode is None:
            # Not a method of the session, since that cycle would keep the KV cache alive.
            run = partial(_decode_step, self.step, self._rows, self.caches, self._rotary)
            self._recorded_decode = self.step.operations.record(run)
        return self._recorded_decode()

    def _reserve(self, kept_slots: int) -> None:
        """Size the KV cache and the rotary table for the tokens to come. A cache that is far too large shrinks."""
        wanted = min(self._max_length, self._length + max(ROOM_AHEAD, self._length // 4))
        if not wanted <= self.capacity <= 2 * wanted + ROOM_AHEAD:
            self._drop_recordings()
            self._reallocate_caches(wanted, kept_slots)
        num_positions = self._next_position + self.capacity - self._length
        if len(self._rotary) < num_positions:
            self._drop_recordings()
            self._rotary = self.step.rotary(num_positions)

    def _reallocate_caches(self, seq_len: int, kept_slots: int) -> None:
        # Each old cache is let go as early as it can be, so that two whole ones never exist at once.
        old_caches = self.caches if kept_slots else []
        self.caches = []
        with torch.inference_mode(False):
            for _ in self.step.decoder.blocks:
                cache = self.step.new_cache(self.batch_size, seq_len)
                if kept_slots:
                    cache[:, :, :, :kept_slots] = old_caches.pop(0)[:, :, :, :kept_slots]
                self.caches.append(cache)

    def _drop_recordings(self) -> None:
        """They point into the KV cache and the rotary table, so they go when either is replaced."""
        self._recorded_decode = None
        self._recorded_prefills = {}
        self._seen_buckets = set()


def _decode_step(step: FusedStep, rows: Rows, caches: list[Tensor], rotary: Tensor) -> Tensor:
    return step.logits(step.hidden(rows, caches, rotary))
