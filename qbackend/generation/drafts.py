"""Decides whether a generation speculates, and with which drafter."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from transformers import PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.generation.drafters import Assistant, ContextDrafter, Drafter
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.request import Request
from qbackend.generation.session import Session
from qbackend.nn.state import state_of

OpenDrafter = Callable[[], AbstractContextManager[Drafter | None]]


def speculation_refusal(step: FusedStep) -> str | None:
    """Why drafts could change this step's results, if they could."""
    if step.is_recurrent:
        return "recurrent layers cannot take a wrong guess back"
    if not step.batch_invariant:
        return "the step is not batch-invariant, so drafts could change its logits"
    return None


def plan_drafter(step: FusedStep, request: Request, limit: int, speculates: bool) -> OpenDrafter:
    """The drafter that a request asks for, or else the default one if the model `speculates`."""
    # Ranks would size their drafts by their own clocks, and so run different steps.
    is_possible = len(request.ids) == 1 and not step.is_recurrent and not step.has_collectives
    if not is_possible or not (speculates or request.has_plain_drafts):
        return nullcontext
    text = request.ids[0].cpu().clamp(0, len(step.spec.embedding) - 1).tolist()  # masked ids may be anything
    if not request.has_plain_drafts:
        return partial(nullcontext, ContextDrafter(text))
    if request.assistant is None or request.wants_lookup:
        return partial(nullcontext, ContextDrafter(text, request.config.prompt_lookup_num_tokens))
    return _plan_assistant(step, request.assistant, text, limit)


def _plan_assistant(step: FusedStep, assistant: PreTrainedModel, text: list[int], limit: int) -> OpenDrafter:
    engine = state_of(assistant).engine
    assert engine is not None
    own_step = engine.paths_for(assistant).step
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
