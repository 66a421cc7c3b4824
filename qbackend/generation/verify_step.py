"""Checks the fused step against the modules that it stands in for, on the short probe that was traced through them."""

from functools import partial

import torch
from torch import Tensor

from qbackend.checks.blocks import BlockCall, BlockTrace, worst_token_error
from qbackend.checks.tolerances import output_error, tolerance
from qbackend.core.fused_ops import Block, Routed, Rows
from qbackend.core.registry import registry
from qbackend.errors import ConsistencyError
from qbackend.generation.fused_step import FusedStep, slice_rows
from qbackend.generation.session import Session
from qbackend.generation.verify_common import require_close

# Each block runs on all but the probe's last token as a prefill, and then on that token as a decode step.
PREFILL = slice(None, -1)
DECODE = slice(-1, None)


def check_fused_step(step: FusedStep, trace: BlockTrace) -> float:
    """Check every block, the embedding, the output head and the recorded decode step. Returns the worst error."""
    batch_size = len(trace.tokens)
    rows, _ = step.rows(trace.tokens, mask=None, positions=None, past=0)
    calls = trace.calls()
    registry().backend(step.device.type).rehearse(step.device, partial(_launch_every_kernel, step, rows))

    errors = [_check_block(step, block, call, rows) for block, call in zip(step.decoder.blocks, calls, strict=True)]
    errors.append(require_close("The fused embedding", step.embed(rows), calls[0].given, step.dtype))
    logits = step.last_logits(calls[-1].output.flatten(0, 1), batch_size, 1)
    errors.append(require_close("The fused output head", logits, trace.output[:, -1:], step.dtype))
    _check_recording(step, rows)
    return max(errors)


def _launch_every_kernel(step: FusedStep, rows: Rows) -> None:
    """Run one block and the output head, so that the backend can precompile what the check will need."""
    batch_size, seq_len = rows.tokens.shape
    rotary = step.rotary(seq_len)
    for tokens in (PREFILL, DECODE):
        inputs = slice_rows(rows, tokens)
        x = step.block(step.embed(inputs), step.decoder.blocks[0], step.new_cache(batch_size, seq_len), rotary, inputs)
    step.logits(x)


def _check_block(step: FusedStep, block: Block, call: BlockCall, rows: Rows) -> float:
    """The error of a fused block on the inputs that its module was given."""
    batch_size, seq_len = rows.tokens.shape
    cache = step.new_cache(batch_size, seq_len).fill_(torch.nan)  # so that reading an unwritten slot shows
    rotary = step.rotary(seq_len)
    outputs = []
    for tokens in (PREFILL, DECODE):
        x = call.given[:, tokens]
        reroute = partial(_route_as_traced, step, block, call, tokens)
        y = step.block(x.flatten(0, 1).contiguous(), block, cache, rotary, slice_rows(rows, tokens), reroute)
        outputs.append(y.view_as(x))
    output = torch.cat(outputs, dim=1)
    error = worst_token_error(output, call.output, call.given)
    if error <= tolerance("block", step.dtype):
        return error
    return call.judge(output, "Fused block")  # the module may be the one that is off, so the CPU reference decides


def _route_as_traced(
    step: FusedStep, block: Block, call: BlockCall, tokens: slice, x: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the step's own routing, and then go on with the module's, which rounding may have tipped another way."""
    routed = block.down
    assert isinstance(routed, Routed)
    batch_size, seq_len = call.given.shape[:2]
    (route,) = call.routes.values()
    traced_logits, traced_weights, traced_experts = [
        tensor.view(batch_size, seq_len, -1)[:, tokens].flatten(0, 1).contiguous() for tensor in route
    ]
    experts, weights = step.operations.route(traced_logits, routed)

    error = max(_matmul_error(logits, x, block.up[0].weight), worst_token_error(weights, traced_weights))
    # By their logits, since experts that tie may come in either order.
    chose_best = torch.equal(traced_logits.gather(1, experts), traced_logits.topk(routed.choices).values)
    chose_twice = (experts.sort().values.diff() == 0).any()
    if error > tolerance("kernel", step.dtype) or not chose_best or chose_twice:
        raise ConsistencyError(f"The fused router of {call.name!r} does not choose as the module does.")
    return traced_experts, traced_weights.to(weights)


def _matmul_error(output: Tensor, x: Tensor, weight: Tensor) -> float:
    x = x.cpu().double()
    weight = weight.cpu().double()
    return output_error(output, x @ weight.T, x.square() @ weight.square().T, x.norm(dim=1, keepdim=True), None)


def _check_recording(step: FusedStep, rows: Rows) -> None:
    """Replay the decode step twice, since a launch that escapes the recording still ran once while it was made."""
    batch_size, seq_len = rows.tokens.shape
    session = Session(step, batch_size)
    session.prefill(slice_rows(rows, slice(None, -2)), next_position=seq_len - 2, max_length=seq_len)
    session.advance(rows.tokens[:, -2])
    replayed = session.advance(rows.tokens[:, -1]).clone()
    expected = step.logits(step.hidden(slice_rows(rows, DECODE), session.caches, step.rotary(seq_len)))
    if not torch.equal(replayed, expected):
        raise ConsistencyError("The recording of the decode step gives other logits than the step itself.")
