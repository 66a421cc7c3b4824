"""Gives the generation loop the logits that follow each token that it chooses."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qbackend.generation.batches import POSITIONS, PaddedBatch, read_batch
from qbackend.generation.calls import CallLog
from qbackend.generation.drafters import Drafter, draft_length
from qbackend.generation.heads import FullHead
from qbackend.generation.row_cost import RowCost
from qbackend.generation.session import DecodeSession, Session


class Decoder:
    """Runs a step for each token."""

    def __init__(
        self, session: DecodeSession, may_run_ahead: bool = True, commit: Callable[[], None] = lambda: None
    ) -> None:
        """`commit` is called after each step that turns out to be needed."""
        self.device = session.device
        self.ahead: Tensor | None = None  # the output of a step that was started, and has not been asked for
        self._step = session.advance
        self._may_run_ahead = may_run_ahead
        self._commit = commit

    def run_ahead(self, tokens: Tensor) -> None:
        """Start the step for tokens that the host has not seen yet, unless that would do harm."""
        if self._may_run_ahead:
            self.ahead = self._step(tokens)

    def advance(self, ids: Tensor, tokens: Tensor, host_tokens: Tensor) -> Tensor:
        """The logits after `ids`, which end in `tokens`. They are valid until the next step."""
        logits = self._step(tokens) if self.ahead is None else self.ahead
        self.ahead = None
        self._commit()
        return logits


class DraftingDecoder(Decoder):
    """Decodes one sequence, in steps that also run some guessed tokens.

    The loop still chooses each token in turn. When it chooses the next guess, the logits after that are already there.
    """

    def __init__(
        self,
        session: Session,
        may_run_ahead: bool,
        commit: Callable[[], None],
        *,
        prompt: PaddedBatch,
        limit: int,
        drafter: Drafter,
        head: FullHead,
        calls: CallLog,
    ) -> None:
        """The session holds the prompt, and the text will have at most `limit` tokens."""
        super().__init__(session, may_run_ahead, commit)
        self._session = session
        self._drafter = drafter
        self._head = head
        self._calls = calls
        self._row_cost = RowCost()
        self._prompt_mask = prompt.mask
        self._length = prompt.mask.shape[1]
        self._position_offset = int(prompt.fields[POSITIONS, 0, -1]) + 1 - self._length
        self._span_offset = prompt.span - self._length
        # The text's last token is never run.
        self._most_tokens = min(limit - 1, session.step.max_seq_len - max(self._span_offset, 0))
        self._verified: PaddedBatch | None = None  # the latest step, if it had a draft
        self._guesses: deque[int] = deque()  # what is left of that draft
        self._row = 0  # of the latest token in that step

    def run_ahead(self, tokens: Tensor) -> None:
        if self._may_run_ahead and not self._guesses and not self._drafter.expects_draft(self._row_cost.value):
            self.ahead = self._run_one(tokens)

    def advance(self, ids: Tensor, tokens: Tensor, host_tokens: Tensor) -> Tensor:
        self._row_cost.stop()
        token = min(int(host_tokens), len(self._session.step.spec.embedding) - 1)  # as `Session.advance` does
        self._drafter.append(token)
        if self.ahead is not None:
            self.ahead = None
            self._row_cost.start(1)
        elif self._guesses and self._guesses.popleft() == token:
            self._row += 1
            self._calls.count_tokens(accepted=1)
        elif draft := self._draft():
            self._verify([token, *draft])
        else:
            self._row_cost.start(1)
            self._run_one(tokens)
        self._length += 1
        self._session.accept(self._length)
        self._commit()
        return self._head.logits(self._row, ids)

    def _draft(self) -> list[int]:
        draft = self._drafter.draft(self._row_cost.value)
        room = self._most_tokens - self._length - 1
        return draft[: draft_length(min(len(draft), room))]

    def _run_one(self, tokens: Tensor) -> Tensor:
        session = self._session
        if self._verified is not None:
            accepted = self._verified.part(0, self._row + 1)
            session.resume(replace(accepted, span=self._length + self._span_offset), session.limit)
            self._verified = None
        self._guesses.clear()
        self._row = 0
        return self._head.advance(session, tokens)

    def _verify(self, tokens: list[int]) -> None:
        if self._session.has_recorded(len(tokens)):
            self._row_cost.start(len(tokens))
        self._verified = self._batch_of(tokens)
        self._guesses = deque(tokens[1:])
        self._row = 0
        self._head.run(self._session.run_draft(self._verified))
        self._calls.count_tokens(drafted=len(self._guesses))

    def _batch_of(self, tokens: list[int]) -> PaddedBatch:
        past = self._length
        mask = np.ones((1, past + len(tokens)), dtype=np.bool_)
        mask[:, : self._prompt_mask.shape[1]] = self._prompt_mask
        first_position = past + self._position_offset
        inputs = np.array([tokens, range(first_position, first_position + len(tokens))])
        ids, positions = torch.from_numpy(inputs[:, None])
        batch = read_batch(self._session.step, ids, torch.from_numpy(mask), positions, past)
        return replace(batch, span=mask.shape[1] + self._span_offset)
