"""Checks the fused step against the modules that it stands in for."""

from functools import partial

import torch
from torch import Tensor

from qbackend.checks.blocks import BlockCall, BlockTrace, worst_token_error
from qbackend.checks.tolerances import output_error, tolerance
from qbackend.core.fused_ops import Block, Routed, Rows
from qbackend.core.registry import registry
from qbackend.errors import ConsistencyError
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.session import Session


def _route_as_traced(
    step: FusedStep, block: Block, call: BlockCall, tokens: slice, x: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the step's own routing, and then go on with the modules', which rounding may have tipped another way."""
    (route,), routed = call.routes.values(), block.down
    assert isinstance(routed, Routed)
    their_logits, their_weights, their_choices = (
        part.view(*call.given.shape[:2], -1)[:, tokens].flatten(0, 1).contiguous() for part in route
    )
    rows, router = x.cpu().double(), block.up[0].weight.cpu().double()
    sums = rows @ router.T, rows.square() @ router.square().T, rows.norm(dim=1, keepdim=True)
    chosen, weights = step.operations.route(their_logits, routed)
    if (
        max(output_error(logits, *sums, None), worst_token_error(weights, their_weights))
        > tolerance("kernel", step.dtype)
        or not torch.equal(their_logits.gather(1, chosen), their_logits.topk(routed.choices).values)  # ties may differ
        or (chosen.sort().values.diff() == 0).any()
    ):
        raise ConsistencyError(f"The fused router of {call.name!r} does not choose as the module does.")
    return their_choices, their_weights.to(weights)


def check_fused_step(step: FusedStep, trace: BlockTrace) -> float:
    """Every fused block against the modules, as a prompt and then as one more token; then the recording."""
    sequences, count = trace.tokens.shape
    whole, _ = step.rows(trace.tokens, None, None, 0)
    prompt, last = (Rows(*part.contiguous()) for part in torch.stack(whole).split(count - 1, dim=2))
    rotary, limit, calls = step.rotary(count), tolerance("block", step.dtype), trace.calls()

    def rehearsal() -> None:
        for rows in (prompt, last):
            x = step.block(step.embed(rows), step.decoder.blocks[0], step.new_cache(sequences, count), rotary, rows)
        step.logits(x)

    registry().backend(step.device.type).rehearse(step.device, rehearsal)
    errors = []
    for block, call in zip(step.decoder.blocks, calls, strict=True):
        cache = step.new_cache(sequences, count).fill_(torch.nan)
        outputs = []
        for tokens, rows in ((slice(-1), prompt), (slice(-1, None), last)):
            x, route = call.given[:, tokens], partial(_route_as_traced, step, block, call, tokens)
            outputs.append(step.block(x.flatten(0, 1).contiguous(), block, cache, rotary, rows, route).view_as(x))
        error = worst_token_error(output := torch.cat(outputs, dim=1), call.output, call.given)
        errors.append(error if error <= limit else call.judge(output, "Fused block"))

    ends = {
        "embedding": worst_token_error(step.embed(whole), calls[0].given),
        "output head": worst_token_error(
            step.last_logits(calls[-1].output.flatten(0, 1), sequences, 1), trace.output[:, -1:]
        ),
    }
    for name, error in ends.items():
        if error > limit:
            raise ConsistencyError(f"The fused {name} is off by {error:.3g}, and the limit is {limit:g}.")

    # Two replays, since a launch that escapes the recording still ran once while it was made.
    session = Session(step, sequences)
    session.prefill(Rows(*torch.stack(prompt)[:, :, :-1].contiguous()), count - 2, count)
    session.advance(prompt.tokens[:, -1])
    replayed = session.advance(last.tokens[:, 0]).clone()
    if not torch.equal(replayed, step.logits(step.hidden(last, session.caches, rotary))):
        raise ConsistencyError("Its recording does not repeat what it computes.")
    return max([*errors, *ends.values()])
