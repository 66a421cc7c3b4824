"""Speculative decoding: a step also runs some guessed tokens, whose logits are there if the guesses come true."""

import numpy as np
import torch
from torch import Tensor

from qbackend.generation.batches import POSITIONS, PaddedBatch, read_batch
from qbackend.generation.session import Session

LONGEST_DRAFT = 63


class PromptLookup:
    """Guesses that what followed the first occurrence of the latest n-gram will follow it again."""

    def __init__(self, text: list[int], longest_ngram: int, draft_length: int) -> None:
        self._longest_ngram = longest_ngram
        self._draft_length = min(draft_length, LONGEST_DRAFT)
        self._text: list[int] = []
        self._first_ends: dict[tuple[int, ...], int] = {}
        for token in text:
            self.append(token)

    def _latest_ngrams(self) -> list[tuple[int, ...]]:
        """The longest first."""
        return [tuple(self._text[-size:]) for size in range(min(self._longest_ngram, len(self._text)), 0, -1)]

    def append(self, token: int) -> None:
        self._text.append(token)
        for ngram in self._latest_ngrams():
            self._first_ends.setdefault(ngram, len(self._text))

    def draft(self) -> list[int]:
        for ngram in self._latest_ngrams():
            end = self._first_ends[ngram]
            if end < len(self._text):
                return self._text[end : end + self._draft_length]
        return []


class DraftingSession:
    """Decodes one sequence. The loop still chooses each token in turn, so drafts change only how many steps run."""

    def __init__(self, session: Session, drafter: PromptLookup, prompt: PaddedBatch, limit: int) -> None:
        """The session holds the prompt, and the text will have at most `limit` tokens."""
        self.device = session.device
        self._session = session
        self._drafter = drafter
        self._limit = limit
        self._prompt_mask = prompt.mask
        self._length = prompt.mask.shape[1]
        self._position_offset = int(prompt.fields[POSITIONS, 0, -1]) + 1 - self._length
        self._guesses: list[tuple[int, Tensor]] = []  # tokens that have been run, with the logits after each

    def advance(self, tokens: Tensor) -> Tensor:
        token = min(int(tokens), len(self._session.step.spec.embedding) - 1)  # as `Session.advance` does
        self._drafter.append(token)
        if not self._guesses or self._guesses[0][0] != token:
            room = self._limit - self._length - 2  # the text's last token is never run
            self._run([token, *self._drafter.draft()[: max(room, 0)]])
        self._length += 1
        return self._guesses.pop(0)[1]

    def _run(self, tokens: list[int]) -> None:
        past = self._length
        mask = np.ones((1, past + len(tokens)), dtype=np.bool_)
        mask[:, : self._prompt_mask.shape[1]] = self._prompt_mask
        first_position = past + self._position_offset
        inputs = np.array([tokens, range(first_position, first_position + len(tokens))])
        ids, positions = torch.from_numpy(inputs[:, None])
        batch = read_batch(self._session.step, ids, torch.from_numpy(mask), positions, past)
        logits = self._session.extend(batch, self._session.limit, logits_to_keep=0)
        self._session.states.truncate(past)
        self._guesses = list(zip(tokens, logits.unbind(1), strict=True))

    def commit(self) -> None:
        self._session.states.length = self._length
