"""Checks the fused step against the modules that it stands in for, on the short probe that was traced through them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qbackend.checks.blocks import BlockCall, BlockTrace
from qbackend.checks.fp8_inputs import following_inputs
from qbackend.checks.tolerances import tolerance, worst_token_error
from qbackend.core.fused_ops import TokenBatch
from qbackend.core.model_spec import Layer, MoE, PackedLinear, features_of
from qbackend.core.registry import registry
from qbackend.errors import ConsistencyError
from qbackend.generation.batch_states import BatchStates
from qbackend.generation.batches import PaddedBatch, read_batch
from qbackend.generation.fused_step import PORTABLE, FusedStep
from qbackend.generation.session import Session
from qbackend.generation.states import LayerState, poison
from qbackend.generation.sublayers import StepInputs
from qbackend.generation.verify.common import require_close
from qbackend.generation.verify.expert_cache import check_expert_caches
from qbackend.generation.verify.routing import Choices, check_routing

# Each block runs on all but the probe's last token as a prefill, and then on that token as a decode step.
PREFILL = slice(None, -1)
DECODE = slice(-1, None)


class _TracedInputs:
    """What the modules' FP8 layers were given. Rounding may tip the step's own inputs to other FP8 values."""

    def __init__(self) -> None:
        self._by_name: dict[str, Tensor] = {}

    def follow(self, call: BlockCall, tokens: slice) -> None:
        """Turn to these tokens of this block."""
        self._by_name = {
            f"{call.name}.{path}": x.reshape(*call.given.shape[:2], -1)[:, tokens].flatten(0, 1)
            for path, x in call.layer_inputs.items()
        }

    def followed_by(self, step: FusedStep) -> FusedStep:
        """The same step, but for rounding the traced inputs wherever its own agree with them."""
        operations = {segment.device: following_inputs(segment.operations, self._input_of) for segment in step.segments}
        portable = following_inputs(PORTABLE, self._input_of)
        return FusedStep(step.spec, operations.__getitem__, portable_operations=portable)

    def _input_of(self, layer: PackedLinear) -> Tensor:
        # With adapters, the name is that of a wrapper around the traced layer.
        (x,) = (x for name, x in self._by_name.items() if f"{name}.".startswith(f"{layer.name}."))
        return x


def _slice(batch: PaddedBatch, tokens: slice, device: torch.device) -> TokenBatch:
    start, stop, _ = tokens.indices(batch.count)
    return batch.part(start, stop).flat(device)


def check_fused_step(step: FusedStep, trace: BlockTrace) -> float:
    """Check every block, the embedding and the output head. Returns the worst error."""
    batch_size, seq_len = trace.tokens.shape
    batch = read_batch(step, trace.tokens)
    calls = trace.calls()
    if [call.name for call in calls] != [layer.name for layer in step.spec.layers]:
        raise ConsistencyError("The modules run other blocks than the fused step does.")
    registry().backend(step.device.type).rehearse(step.device, partial(_launch_every_kernel, step, batch))
    check_expert_caches(step)

    whole = batch.flat(step.device)
    embedded = step.embed(whole)
    errors = [require_close("The fused embedding", embedded, calls[0].given, step.dtype)]
    states = BatchStates(step, batch_size, seq_len, seq_len, keeps_all_tokens=False).layers
    for state in states:
        poison(state)
    per_layer_inputs = step.per_layer_inputs(whole, embedded)
    traced = _TracedInputs()
    following = traced.followed_by(step) if any(call.layer_inputs for call in calls) else step
    for layer, call, state, per_layer_input in zip(step.spec.layers, calls, states, per_layer_inputs, strict=True):
        with step.segment_of(layer).guard():
            errors.append(_check_layer(following, layer, call, batch, state, per_layer_input, traced))
    logits = step.last_logits(calls[-1].output.flatten(0, 1).to(step.device), batch_size, 1)
    errors.append(require_close("The fused output head", logits, trace.output[:, -1:], step.dtype))
    return max(errors)


def _launch_every_kernel(step: FusedStep, batch: PaddedBatch) -> None:
    """Run each kind of layer and the output head, so that the backend can precompile what the check will need."""
    batch_size, seq_len = batch.num_sequences, batch.count
    rotary = step.rotary_tables(seq_len, step.is_long(seq_len))[step.device]
    kinds = {frozenset(features_of(step.spec.layers[index])): index for index in step.segments[0].layers}
    for tokens in (PREFILL, DECODE):
        inputs = _slice(batch, tokens, step.device)
        x = step.embed(inputs)
        per_layer_inputs = step.per_layer_inputs(inputs, x)
        for index in kinds.values():
            layer = step.spec.layers[index]
            if not step.portable.keys() & layer.sublayers:  # those would compute with results that are not there
                state = step.new_state(layer, batch_size, seq_len, seq_len)
                step.run_layer(layer, x, StepInputs(inputs, rotary, state, per_layer_inputs[index]))
    step.logits(x)


def _check_layer(
    step: FusedStep,
    layer: Layer,
    call: BlockCall,
    batch: PaddedBatch,
    state: LayerState,
    per_layer_input: Tensor | None,
    traced: _TracedInputs,
) -> float:
    """The error of a fused layer on the inputs that its module was given."""
    batch_size, seq_len = batch.num_sequences, batch.count
    device = step.segment_of(layer).device
    rotary = step.rotary_tables(seq_len, step.is_long(seq_len))[device]
    outputs = []
    for tokens in (PREFILL, DECODE):
        x = call.given[:, tokens].to(device)
        own_input = None
        if per_layer_input is not None:
            own_input = per_layer_input.unflatten(0, (batch_size, seq_len))[:, tokens].flatten(0, 1)
        reroute = partial(_route_as_traced, step, layer, call, tokens)
        inputs = StepInputs(_slice(batch, tokens, device), rotary, state, own_input, reroute)
        traced.follow(call, tokens)
        outputs.append(step.run_layer(layer, x.flatten(0, 1).contiguous(), inputs).view_as(x))
    output = torch.cat(outputs, dim=1)
    error = worst_token_error(output, call.output, call.given)
    if error <= tolerance("block", step.dtype):
        return error
    return call.judge(output, "Fused block")  # the module may be the one that is off, so the CPU reference decides


def _route_as_traced(
    step: FusedStep, layer: Layer, call: BlockCall, tokens: slice, moe: MoE, x: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the step's own routing, and then go on with the module's, which rounding may have tipped another way."""
    batch_size, seq_len = call.given.shape[:2]
    (path,) = (path for path in call.routes if f"{moe.router.name}.".startswith(f"{layer.name}.{path}."))
    is_portable = any(sublayer.mixer is moe for sublayer in step.portable)
    ops = PORTABLE if is_portable else step.segment_of(layer).operations
    check_routing(ops, moe, call.block.get_submodule(path), x, logits)
    traced = Choices.of(call.routes[path])
    experts, weights = (one.view(batch_size, seq_len, -1)[:, tokens].flatten(0, 1).contiguous() for one in traced)
    return experts, weights.float()


def check_recording(step: FusedStep, tokens: Tensor) -> None:
    """Replay the decode step twice, since a launch that escapes the recording still ran once while it was made."""
    batch = read_batch(step, tokens)
    session = Session(step, batch.num_sequences)
    session.start(length=1, limit=3)
    session.prefill(replace(batch.part(0, 1), span=1), limit=3)
    session.advance(tokens[:, 1])
    with session.states.rewinding():
        rotary = step.rotary_tables(3, step.is_long(3))
        expected = step.logits(step.hidden(batch.part(2, 3).flat(step.device), session.states.layers, rotary))
    replayed = session.advance(tokens[:, 2])
    if step.static_shapes:  # a compiler has fused its operations
        require_close("The recording of the decode step", replayed, expected, step.dtype)
    elif not torch.equal(replayed, expected):
        raise ConsistencyError("The recording of the decode step gives other logits than the step itself.")
