"""Ways to guess a text's next tokens. A guess can change how fast the text comes, and never the text."""

from collections import defaultdict
from typing import Protocol

import torch

from qbackend.generation.batches import read_batch
from qbackend.generation.session import MOST_DRAFT_TOKENS, Session

LONGEST_DRAFT = MOST_DRAFT_TOKENS - 1  # a step also runs the token before the draft
DRAFT_LENGTHS = (0, 1, 2, 3, 5, 7, 11, LONGEST_DRAFT)  # the step for each is recorded apart, so there are few

LONGEST_MATCH = 20  # a longer one is no better evidence
NEW_MATCHES = 32  # of a token's earlier occurrences, so many of the latest start a match
# The odds that a match of each length goes on, fitted to SmolLM2-360M's answers to benchmarks/prompts/tuning.json.
ODDS = [0.25 * length**1.5 for length in range(LONGEST_MATCH + 1)]
HIGHEST_CHANCE = 0.97
PRIOR_HITS = 4.0  # the weight of `ODDS` against what a request's own guesses have shown
HIT_DECAY = 0.98

FIRST_DRAFT = 4  # tokens that an assistant drafts before anything is known of it
FREE_MISSES = 2  # drafts in a row that may fail at their first token before an assistant pauses
LONGEST_PAUSE = 32

Matches = dict[int, int]  # by the index of its last token, the length of each earlier run that the text ends in


def draft_length(most: int) -> int:
    """The longest draft of up to so many tokens that a step may verify."""
    return max((length for length in DRAFT_LENGTHS if length <= most), default=0)


class Drafter(Protocol):
    """`row_cost` is what one more token adds to a step, as a share of a step of one."""

    def append(self, token: int) -> None:
        """Note the text's next token."""

    def draft(self, row_cost: float) -> list[int]:
        """The tokens that may come next, or none."""

    def expects_draft(self, row_cost: float) -> bool:
        """Whether it is likely to have a draft after one more token."""


class NoDrafts:
    def append(self, token: int) -> None:
        pass

    def draft(self, row_cost: float) -> list[int]:
        return []

    def expects_draft(self, row_cost: float) -> bool:
        return False


class ContextDrafter:
    """Guesses that the text repeats itself. Each earlier run that the text ends in votes for the token after it.

    It knows only its own request's text, so its speed says nothing about any other.
    """

    def __init__(self, text: list[int], longest_draft: int = LONGEST_DRAFT) -> None:
        self._longest_draft = min(longest_draft, LONGEST_DRAFT)
        self._text = text[:-LONGEST_MATCH]
        self._occurrences: defaultdict[int, list[int]] = defaultdict(list)
        for index, token in enumerate(self._text):
            self._occurrences[token].append(index)
        self._matches: Matches = {}
        for token in text[-LONGEST_MATCH:]:
            self._extend_text(token)
        self._hits = 0.0
        self._expected_hits = 0.0

    def _extend_text(self, token: int) -> None:
        self._text.append(token)
        self._matches = self._matches_after(self._matches, token)
        self._occurrences[token].append(len(self._text) - 1)

    def _matches_after(self, matches: Matches, token: int) -> Matches:
        """Those of a text that had `matches` and then gained `token`. Each is followed by a known token."""
        last = len(self._text) - 1
        extended = dict.fromkeys(self._occurrences[token][-NEW_MATCHES:], 1)
        going_on = [(length, end) for end, length in matches.items() if self._text[end + 1] == token]
        for length, end in sorted(going_on)[-NEW_MATCHES:]:
            extended[end + 1] = min(length + 1, LONGEST_MATCH)
        extended.pop(last, None)
        return extended

    def _best_guess(self, matches: Matches) -> tuple[int, float]:
        """A token, and the chance that `ODDS` give it."""
        votes: defaultdict[int, float] = defaultdict(float)
        for end, length in matches.items():
            votes[self._text[end + 1]] += ODDS[length]
        token = max(votes, key=votes.__getitem__, default=0)
        return token, votes[token] / (1 + sum(votes.values()))

    def append(self, token: int) -> None:
        guess, chance = self._best_guess(self._matches)
        if chance:
            self._hits = HIT_DECAY * self._hits + (guess == token)
            self._expected_hits = HIT_DECAY * self._expected_hits + chance
        self._extend_text(token)

    def draft(self, row_cost: float) -> list[int]:
        """It grows for as long as that raises the tokens expected of the step, for the step's cost."""
        reliability = (PRIOR_HITS + self._hits) / (PRIOR_HITS + self._expected_hits)
        draft: list[int] = []
        matches = self._matches
        chance_of_all = 1.0
        expected_tokens = 1.0
        while len(draft) < self._longest_draft:
            guess, chance = self._best_guess(matches)
            chance_of_all *= min(chance * reliability, HIGHEST_CHANCE)
            tokens_per_cost = expected_tokens / (1 + row_cost * len(draft))
            if chance_of_all <= row_cost * tokens_per_cost:
                break
            draft.append(guess)
            expected_tokens += chance_of_all
            matches = self._matches_after(matches, guess)
        return draft

    def expects_draft(self, row_cost: float) -> bool:
        return len(self.draft(row_cost)) > min(1, self._longest_draft - 1)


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
        self._pause = max(0, self._pause - 1)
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
            self._draft_length = min(self._draft_length + 2, LONGEST_DRAFT)

    def _note_miss(self) -> None:
        self._open_guesses = []
        self._draft_length = max(1, self._draft_length - 1)
        if not self._accepted:
            self._misses += 1
        if self._misses > FREE_MISSES:
            self._pause = min(2 ** (self._misses - FREE_MISSES), LONGEST_PAUSE)

    def expects_draft(self, row_cost: float) -> bool:
        return self._pause <= 1

    def draft(self, row_cost: float) -> list[int]:
        length = draft_length(min(self._draft_length, self._limit - len(self._text) - 1))
        if self._pause or length < 1:
            return []
        session = self._session
        self._known = min(self._known, len(self._text) - 1)  # the last draft may have been cut short
        session.states.truncate(self._known)
        unseen = torch.tensor([self._text[self._known :]], device="cpu")
        guesses = [session.prefill(read_batch(session.step, unseen, past=self._known), self._limit).argmax(-1)]
        for _ in range(length - 1):
            guesses.append(session.advance(guesses[-1]).argmax(-1))
        self._known = len(self._text)
        self._accepted = 0
        self._open_guesses = torch.cat(guesses).tolist()
        return list(self._open_guesses)
