"""Speculative decoding: a step also runs some guessed tokens, whose logits are there if the guesses come true."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qbackend.core.fused_ops import NotCoveredError
from qbackend.generation.batches import POSITIONS, PaddedBatch, read_batch
from qbackend.generation.drafters import Assistant, Drafter, PromptLookup
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.request import Request
from qbackend.generation.session import Session
from qbackend.nn.state import state_of

OpenDrafter = Callable[[], AbstractContextManager[Drafter | None]]


class DraftingSession:
    """Decodes one sequence. The loop still chooses each token in turn, so drafts change only how many steps run."""

    def __init__(self, session: Session, drafter: Drafter, prompt: PaddedBatch, limit: int) -> None:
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


def plan_drafter(step: FusedStep, request: Request, limit: int) -> OpenDrafter:
    """The drafter that a request asks for, if the step can roll back. Without it the tokens are the same."""
    config = request.config
    if not request.has_plain_drafts or not can_roll_back(step) or step.has_collectives:  # ranks could draft apart
        return nullcontext
    text = request.ids[0].tolist()
    if request.assistant is None or request.wants_lookup:
        lookup = PromptLookup(text, config.max_matching_ngram_size or 2, config.prompt_lookup_num_tokens)
        return partial(nullcontext, lookup)
    engine = state_of(request.assistant).engine
    assert engine is not None
    own_step = engine.paths_for(request.assistant).step
    if own_step is None or not can_roll_back(own_step) or _vocabulary(own_step) != _vocabulary(step):
        raise NotCoveredError("the assistant has no fused step that can roll back, or has another vocabulary")
    if own_step.has_collectives:
        raise NotCoveredError("the assistant is tensor-parallel")
    own_step.require_length(limit)

    @contextmanager
    def open_assistant() -> Iterator[Drafter]:
        engine.calls.count("fused")
        with engine.sessions.lease((own_step, 1, False), partial(Session, own_step, 1)) as lease:
            yield Assistant(lease.session, text, limit)

    return open_assistant


def can_roll_back(step: FusedStep) -> bool:
    """A recurrent state cannot forget a token, nor can a cache that was filled again at LongRoPE's switch."""
    return not step.is_recurrent and step.spec.rope_switch is None


def _vocabulary(step: FusedStep) -> tuple[int, int]:
    return len(step.spec.embedding), step.spec.lm_head.out_features
