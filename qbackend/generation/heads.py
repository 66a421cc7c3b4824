"""Turns the steps of one sequence into logits."""

import numpy as np
import torch
from torch import Tensor

from qbackend.generation.calls import CallLog
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.head_screen import HeadScreen, Screened, exact_logits
from qbackend.generation.sampling import Ranking, argmax
from qbackend.generation.session import Session

MOST_RIVALS = 0.25  # of the vocabulary; to gather more rows takes as long as the full head
FREE_FAILURES = 4  # tokens that may need the full head before that counts against the screen
MOST_FAILURES = 0.25  # of the tokens, past which screening costs more than it saves


class FullHead:
    """Computes every logit after every token of a step."""

    def __init__(self, step: FusedStep) -> None:
        self._step = step
        self._logits = torch.empty(0, device="cpu")

    def advance(self, session: Session, tokens: Tensor) -> Tensor:
        """Start a step of one token, and return a tensor that is ready when the step is."""
        self._logits = session.advance(tokens)
        return self._logits

    def run(self, hidden: Tensor) -> None:
        """Take the last layer's output for a step's tokens."""
        self._logits = self._step.logits(hidden)

    def logits(self, row: int, ids: Tensor) -> Tensor:
        """Those after one token of the latest step, which is the last of `ids`."""
        return self._logits[row : row + 1]


class ScreenedHead(FullHead):
    """Computes only the logits that could be among the best. In the place of each other one is an upper bound.

    A bound ranks below the `top_k` best exact logits, so a choice among those is the one that the full head gives.
    """

    def __init__(self, step: FusedStep, screen: HeadScreen, ranking: Ranking, calls: CallLog) -> None:
        super().__init__(step)
        self._screen = screen
        self._ranking = ranking
        self._calls = calls
        self._screened: Screened | None = None  # of the latest step, unless that used the full head
        self._tokens = 0
        self._failures = 0

    @property
    def _pays(self) -> bool:
        return self._failures <= FREE_FAILURES + MOST_FAILURES * self._tokens

    def advance(self, session: Session, tokens: Tensor) -> Tensor:
        hidden = session.advance(tokens, with_logits=False)
        self.run(hidden)
        return hidden

    def run(self, hidden: Tensor) -> None:
        self._screened = self._screen.run(self._step, hidden) if self._pays else None
        if self._screened is None:
            super().run(hidden)

    def logits(self, row: int, ids: Tensor) -> Tensor:
        if self._screened is None:
            return super().logits(row, ids)
        x, estimates = (tensor[row : row + 1] for tensor in self._screened)
        logits = self._screen.bounds(self._step, x, estimates)
        rivals = self._rivals(ids, x, estimates.float(), logits)
        vocabulary = logits.shape[1]
        prunes = len(rivals) <= MOST_RIVALS * vocabulary
        self._tokens += 1
        self._calls.count_tokens(screened=1, head_rows=len(rivals) if prunes else vocabulary, all_head_rows=vocabulary)
        if not prunes:
            self._failures += 1
            return exact_logits(self._step, x)
        if len(rivals) > self._ranking.top_k:
            logits[:, rivals] = exact_logits(self._step, x, rivals)
        return logits

    def _rivals(self, ids: Tensor, x: Tensor, estimates: Tensor, logits: Tensor) -> Tensor:
        """The tokens that could be among the best. The likeliest get their exact `logits`, which set the bar."""
        top_k = min(self._ranking.top_k, logits.shape[1])
        guessed = self._ranking.scores(ids, estimates)
        leaders = argmax(guessed) if top_k == 1 else guessed[0].topk(top_k, sorted=False).indices
        logits[:, leaders] = exact_logits(self._step, x, leaders)
        scores = self._ranking.scores(ids, logits)[0].numpy()
        is_beaten = scores < scores[leaders.numpy()].min()  # never, where either is NaN
        return torch.from_numpy(np.flatnonzero(~is_beaten))
