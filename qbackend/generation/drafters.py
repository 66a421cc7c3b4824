"""Ways to guess a text's next tokens. A guess can change how fast the text comes, and never the text."""

from typing import Protocol

import torch

from qbackend.generation.batches import read_batch
from qbackend.generation.session import MOST_DRAFT_TOKENS, Session

LONGEST_DRAFT = 63
FIRST_DRAFT = 4  # tokens that an assistant drafts before anything is known of it
FREE_MISSES = 2  # drafts in a row that may fail at their first token before an assistant pauses
LONGEST_PAUSE = 32


class Drafter(Protocol):
    def append(self, token: int) -> None:
        """Note the text's next token."""

    def draft(self) -> list[int]:
        """The tokens that may come next, or none."""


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


class Assistant:
    """Drafts greedily with a smaller model. Drafts grow while they come true, and pause while they do not."""

    def __init__(self, session: Session, text: list[int], limit: int) -> None:
        """The text will have at most `limit` tokens."""
        self._session = session
        self._text = list(text)
        self._limit = limit
        self._open_guesses: list[int] = []  # of the last draft
        self._accepted = 0  # of the last draft
        self._known = 0  # tokens of the text that the session holds, or will once wrong guesses are dropped
        self._draft_length = FIRST_DRAFT
        self._misses = 0
        self._pause = 0
        session.start(len(text), limit)

    def append(self, token: int) -> None:
        self._text.append(token)
        if not self._open_guesses:
            return
        if token == self._open_guesses.pop(0):
            self._note_hit()
        else:
            self._note_miss()

    def _note_hit(self) -> None:
        self._accepted += 1
        self._misses = 0
        if self._open_guesses:
            self._known += 1  # a draft's last token is never run
        else:
            self._draft_length = min(self._draft_length + 2, MOST_DRAFT_TOKENS - 1)

    def _note_miss(self) -> None:
        self._open_guesses = []
        self._draft_length = max(1, self._draft_length - 1)
        if not self._accepted:
            self._misses += 1
        if self._misses > FREE_MISSES:
            self._pause = min(2 ** (self._misses - FREE_MISSES), LONGEST_PAUSE)

    def draft(self) -> list[int]:
        length = min(self._draft_length, self._limit - len(self._text) - 1)
        if self._pause or length < 1:
            self._pause = max(0, self._pause - 1)
            return []
        session = self._session
        session.states.truncate(self._known)
        unseen = torch.tensor([self._text[self._known :]], device="cpu")
        guesses = [session.prefill(read_batch(session.step, unseen, past=self._known), self._limit).argmax(-1)]
        for _ in range(length - 1):
            guesses.append(session.advance(guesses[-1]).argmax(-1))
        self._known = len(self._text)
        self._accepted = 0
        self._open_guesses = torch.cat(guesses).tolist()
        return list(self._open_guesses)
