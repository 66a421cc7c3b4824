"""The KV cache and the recorded step of one batch of sequences."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import Rows
from qbackend.errors import OptionError
from qbackend.generation.fused_step import FusedStep

PREFILL_ROWS = 4096  # the most tokens that generation puts through the model at once

SHORTEST_BUCKET = 16
ROOM_AHEAD = 1024  # slots reserved past the prompt; a longer answer makes the cache grow


class DecodeSession(Protocol):
    """What the generation loop needs of a session once its prompt is in."""

    device: torch.device

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The logits are valid until the next call."""


class Session:
    """Serves one generation at a time, and can serve another of the same batch size without recording again."""

    def __init__(self, step: FusedStep, sequences: int) -> None:
        self.step = step
        self.sequences = sequences
        self.device = step.device
        self.caches: list[Tensor] = []
        # Made outside inference mode, so that a later call can update it from either side.
        with torch.inference_mode(False):
            self._state = torch.zeros(4, sequences, 1, dtype=torch.int64, device=step.device)
        self._rows, self._counters = Rows(*self._state), self._state[1:]
        self._rotary = torch.empty(0)
        self._replay: Callable[[], Tensor] | None = None
        self._prompts: dict[int, tuple[Tensor, Callable[[], Tensor]] | None] = {}
        self._length = self._span = self._limit = 0

    @property
    def capacity(self) -> int:
        return self.caches[0].shape[3] if self.caches else 0

    def _reserve(self, kept: int) -> None:
        wanted = min(self._limit, self._length + max(ROOM_AHEAD, self._length // 4))
        if not wanted <= self.capacity <= 2 * wanted + ROOM_AHEAD:
            self._replay, self._prompts, old = None, {}, self.caches if kept else []
            self.caches = []
            with torch.inference_mode(False):
                for _ in self.step.decoder.blocks:
                    self.caches.append(self.step.new_cache(self.sequences, wanted))
                    if kept:
                        self.caches[-1][:, :, :, :kept] = old.pop(0)[:, :, :, :kept]
        positions = self._span + self.capacity - self._length
        if len(self._rotary) < positions:
            self._replay, self._prompts, self._rotary = None, {}, self.step.rotary(positions)

    def prefill(self, rows: Rows, span: int, limit: int) -> Tensor:
        """Start on new prompts, which may grow to `limit` tokens, and return their next-token logits."""
        self._span = span
        self._length, self._limit = rows.tokens.shape[1], max(limit, rows.tokens.shape[1])
        self._reserve(0)
        stacked, bucket = torch.stack(rows), max(SHORTEST_BUCKET, 1 << (self._length - 1).bit_length())
        if bucket * self.sequences <= self.step.operations.recorded_prompt_rows:
            hidden = self._prefill_bucket(stacked, bucket)
        else:
            for chunk in stacked.split(max(1, PREFILL_ROWS // self.sequences), dim=2):
                hidden = self.step.hidden(Rows(*chunk.contiguous()), self.caches, self._rotary)
        self._state.copy_(stacked[:, :, -1:])
        self._rows.slots.copy_(self._rows.visible - 1)
        return self.step.last_logits(hidden, self.sequences, 1)[:, 0]

    def _prefill_bucket(self, stacked: Tensor, bucket: int) -> Tensor:
        """Padded on the left, so that one recording serves many lengths. It is made when a bucket comes again."""
        with torch.inference_mode(False):
            padded = F.pad(stacked, (bucket - stacked.shape[2], 0)).clone()
            Rows(*padded).slots[:, : -stacked.shape[2]] = -1
        work = partial(self.step.hidden, Rows(*padded), self.caches, self._rotary)
        if bucket not in self._prompts:
            self._prompts[bucket] = None
            return work()
        inputs, replay = self._prompts[bucket] = self._prompts[bucket] or (padded, self.step.operations.record(work))
        inputs.copy_(padded)
        return replay()

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The logits are valid until the next call."""
        if self._span >= self.step.longest:  # a position past a learned table would be read out of bounds
            raise OptionError(f"This model has {self.step.longest} positions, and generation has run past them.")
        if self._length >= self.capacity:
            self._limit = max(self._limit, self._length + 1)
            self._reserve(self._length)
        self._length, self._span = self._length + 1, self._span + 1
        # A logits processor can widen the scores, and an id past the table would be read out of bounds.
        torch.clamp(tokens.to(self._state)[:, None], 0, len(self.step.decoder.embedding) - 1, out=self._rows.tokens)
        self._counters += 1
        return self.replay()

    def resume(self, rows: Rows, span: int, length: int) -> None:
        """Get ready to `replay` one token for each sequence, after `length` that the caller puts in `caches`."""
        self._length, self._span, self._limit = length, span, length + 1
        self._reserve(0)
        self._state.copy_(torch.stack(rows))

    def replay(self) -> Tensor:
        if self._replay is None:
            step, inputs = self.step, (self._rows, self.caches, self._rotary)
            self._replay = step.operations.record(lambda: step.logits(step.hidden(*inputs)))
        return self._replay()
