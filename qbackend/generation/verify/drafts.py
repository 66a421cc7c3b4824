"""Checks that a step which verifies a draft gives the bits of steps of one token, and can be taken back."""

from dataclasses import replace

import torch
from torch import Tensor

from qbackend.errors import ConsistencyError
from qbackend.generation.batches import read_batch
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.session import MOST_DRAFT_TOKENS, Session

SHORT_DRAFT = 3


def check_drafts(step: FusedStep, probe: Tensor) -> None:
    """Run the longest draft, and then its end again: as a wrong draft, as a right one, and as a decode step."""
    count = min(MOST_DRAFT_TOKENS, step.max_seq_len, step.spec.rope_switch or MOST_DRAFT_TOKENS)
    tokens = probe.flatten().cpu().repeat(count)[None, :count]
    batch = read_batch(step, tokens)
    start = max(count - SHORT_DRAFT, 0)
    session = Session(step, 1)
    session.start(count, count)
    expected = step.logits(session.run_draft(batch))[start:].clone()

    session.run_draft(read_batch(step, tokens[:, start:].roll(1), past=start))
    drafted = step.logits(session.run_draft(batch.part(start, count))).clone()
    session.resume(replace(batch.part(0, count - 1), span=count - 1), count)
    decoded = session.advance(tokens[:, -1])
    if not torch.equal(drafted, expected) or not torch.equal(decoded, expected[-1:]):
        raise ConsistencyError("A step with a draft gives other logits than a step of one token.")
