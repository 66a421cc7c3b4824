"""A record of one run of a model, and its file."""

import json
import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TypedDict, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qbackend.checkpoints.source import load_tokenizer
from qbackend.checks import near_ties, steering
from qbackend.checks.blocks import (
    BlockCall,
    BlockTrace,
    compute_dtype,
    first_tensor,
    precision_of,
    probe_tokens,
    token_embedding,
    trace_blocks,
)
from qbackend.checks.tolerances import limits, token_errors, tolerance, worst_token_error
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.nn.inputs import is_text_model, run_inputs
from qbackend.nn.tree import quantized_layers
from qbackend.utils.dtypes import dtype_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TRACE_FORMAT = "qbackend-trace-1"
DEFAULT_TEXT = (
    "The ferry left at dawn, and by noon the island had sunk below the horizon. Nobody on deck spoke of the "
    "storm, although the captain checked the barometer twice and wrote 987 in the log."
)
JITTER = torch.finfo(torch.bfloat16).eps  # one size in every dtype, so that two sides measure the same thing
JITTERED_RUNS = 2

# How much the model magnifies a jitter. "blocks" is keyed by name, "logits" by "median" and "worst", and "tokens" by
# position.
DriftKind = Literal["blocks", "logits", "tokens"]
Drift = dict[DriftKind, dict[str, float]]


class Facts(TypedDict, total=False):
    """A trace's metadata, stored in its file as JSON."""

    dtype: str  # the compute dtype, or the coarser one to which the model's kernels are held
    quant: list[str]  # the labels of the quantized layers' encodings
    devices: dict[str, str]  # of each block, in order
    drift: Drift  # older files do not have it


@dataclass
class Replay:
    """A run in which each block, and the head, was given the input that it had in another run."""

    source: "Trace"
    errors: dict[str, float]  # of each block's output against the source's
    block_limits: dict[str, float]
    repeated: set[str]  # blocks that run more than once, of which only the last output is on record
    logits: Tensor


@dataclass
class Trace:
    """One run, on the host."""

    tokens: Tensor
    blocks: dict[str, Tensor]  # each one's output, in order
    logits: Tensor  # as a caller gets them, so from the fused step if that runs
    facts: Facts
    routes: near_ties.Routes = field(default_factory=dict)
    layer_inputs: dict[str, Tensor] = field(default_factory=dict)  # of the layers that round theirs to FP8
    module_logits: Tensor | None = None  # from transformers' own forward; older files do not have them
    replay: Replay | None = None

    @classmethod
    def of(cls, model: nn.Module, tokens: Tensor | None, other: "Trace | None" = None) -> "Trace":
        """Run the model and record it.

        With `other`, the tokens default to that trace's, and the model is also replayed on its block inputs.
        """
        if tokens is None and other is not None:
            tokens = other.tokens
        tokens = _tokens_for(model, tokens)
        if any(module.training for module in model.modules()):
            raise OptionError("A model in training mode gives other numbers each time. Call .eval() first.")
        # Before tracing, since some models prepare their weights on their first call.
        user_logits = _user_logits(model, tokens)
        run = trace_blocks(model, tokens)
        trace = cls._from_run(model, run, user_logits)
        trace.facts["drift"] = _measure_drift(model, run, trace.routes)
        if other is not None:
            require_comparable(trace, other)
            trace = trace._replayed(model, run, other)
        return trace

    @classmethod
    def _from_run(cls, model: nn.Module, run: BlockTrace, user_logits: Tensor) -> "Trace":
        calls = run.calls()
        facts: Facts = {
            "dtype": dtype_name(precision_of(model, compute_dtype(model))),
            "quant": sorted({layer.spec.label for layer in quantized_layers(model).values()}),
            "devices": {call.name: str(call.output.device) for call in calls},
        }
        blocks = {call.name: call.output.cpu() for call in calls}
        inputs = {f"{call.name}.{path}": x.cpu() for call in calls for path, x in call.layer_inputs.items()}
        routes = _routes_of(run)
        # The fused step may choose other experts than the modules, and cannot be made to follow them.
        logits = run.output if routes or inputs else user_logits
        return cls(
            tokens=run.tokens.cpu(),
            blocks=blocks,
            logits=logits.cpu(),
            facts=facts,
            routes=routes,
            layer_inputs=inputs,
            module_logits=run.output.cpu(),
        )

    def _replayed(self, model: nn.Module, run: BlockTrace, other: "Trace") -> "Trace":
        """This trace with its replay on `other`, and with that one's choices wherever rounding tipped them."""
        limit = shared_limit(self.facts, other.facts)
        is_same_model = other.facts.get("quant") == self.facts["quant"]
        counts = Counter(call.name for call in run.calls())

        def feed(clone: nn.Module) -> None:
            steering.feed_blocks(clone, other.blocks, counts)
            if is_same_model:
                near_ties.follow_routes(clone, other.routes, limit)
                near_ties.follow_fp8_inputs(clone, other.layer_inputs, limit)

        def follow(clone: nn.Module) -> None:
            near_ties.pin_routes(clone, _routes_of(fed))
            near_ties.follow_fp8_inputs(clone, other.layer_inputs, limit)

        fed = trace_blocks(model, self.tokens, feed)
        calls = {call.name: call for call in fed.calls()}
        errors = {name: worst_token_error(call.output, other.blocks[name], call.given) for name, call in calls.items()}
        block_limits = dict.fromkeys(calls, limit)
        for name, call in calls.items():
            if is_same_model and errors[name] > limit:
                magnified = _magnified_rounding(call, shared_roundoff(self.facts, other.facts))
                block_limits[name] = max(limit, limits()["rounding_multiple"] * magnified)
        repeated = {name for name, count in counts.items() if count > 1}
        replay = Replay(
            source=other, errors=errors, block_limits=block_limits, repeated=repeated, logits=fed.output.cpu()
        )
        if not (is_same_model and (self.routes or self.layer_inputs)):
            return replace(self, replay=replay)
        followed = trace_blocks(model, self.tokens, follow)
        return replace(self._from_run(model, followed, followed.output), facts=self.facts, replay=replay)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Trace":
        """Open a file that `save_trace` wrote."""
        try:
            with safe_open(os.fspath(path), framework="pt") as file:
                facts = json.loads((file.metadata() or {})[TRACE_FORMAT])
                tensors = {key: file.get_tensor(key).clone() for key in sorted(file.keys())}
            tolerance("block", getattr(torch, facts["dtype"]))  # raises unless it names a compute dtype
            blocks = {name: tensors[f"block.{name}"] for name in facts["devices"]}
            routes: near_ties.Routes = {}
            layer_inputs = {}
            for key, tensor in tensors.items():
                if key.startswith("route."):
                    _, _, router_name = key.split(".", 2)  # route.INDEX.NAME
                    routes.setdefault(router_name, []).append(tensor)
                elif key.startswith("input."):
                    layer_inputs[key.removeprefix("input.")] = tensor
            return cls(
                tokens=tensors["tokens"],
                blocks=blocks,
                logits=tensors["logits"],
                facts=facts,
                routes=routes,
                layer_inputs=layer_inputs,
                module_logits=tensors.get("module_logits"),
            )
        except (AttributeError, LookupError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise CheckpointError(f"{os.fspath(path)!r} is not a trace from save_trace: {first_line(error)}") from error


def _tokens_for(model: nn.Module, tokens: Tensor | None) -> Tensor:
    """The tokens given, or the default text's, or seeded random ones, on the device that the model reads from."""
    if not is_text_model(model):
        raise OptionError(f"compare takes transformers models that read text, not {type(model).__name__}.")
    embedding = token_embedding(model)
    if tokens is None:
        tokens = probe_tokens(model)
        with suppress(CheckpointError):
            name = cast("PreTrainedModel", model).name_or_path or ""
            tokenizer = load_tokenizer(name, {"trust_remote_code": False, "local_files_only": True})
            tokens = torch.tensor([tokenizer(DEFAULT_TEXT)["input_ids"]])
    elif tokens.ndim != 2 or tokens.numel() == 0 or tokens.min() < 0 or tokens.max() >= len(embedding):
        raise OptionError("input_ids must be [batch, tokens], and within both models' vocabularies.")
    return tokens.to(embedding.device)


@torch.no_grad()
def _user_logits(model: nn.Module, tokens: Tensor) -> Tensor:
    """From the model itself, called as a user would, so that its fused step may run."""
    if cast("PreTrainedModel", model).config.is_encoder_decoder:
        return first_tensor(run_inputs(model, {"input_ids": tokens}))
    return first_tensor(model(tokens))


def _routes_of(run: BlockTrace) -> near_ties.Routes:
    return {
        f"{call.name}.{path}": [tensor.cpu() for tensor in tree_leaves(route)]
        for call in run.calls()
        for path, route in call.routes.items()
    }


def logit_errors(actual: Tensor, expected: Tensor) -> dict[str, float]:
    """The error of the median token and of the worst."""
    errors = token_errors(actual, expected)
    return {"median": errors.median().item(), "worst": errors.max().item()}


def _measure_drift(model: nn.Module, run: BlockTrace, routes: near_ties.Routes) -> Drift:
    """How far each block's output and the logits move when every block's output is jittered, in units of the jitter.

    That is how much this model magnifies rounding on these tokens.
    """
    names = list(dict.fromkeys(call.name for call in run.calls()))
    drift: Drift = {"blocks": {}, "logits": {}, "tokens": {}}

    def disturb(seed: int, clone: nn.Module) -> None:
        steering.jitter_blocks(clone, names, JITTER, seed)
        near_ties.pin_routes(clone, routes)

    for seed in range(JITTERED_RUNS):
        jittered = trace_blocks(model, run.tokens, partial(disturb, seed))
        pairs = zip(jittered.calls(), run.calls(), strict=False)
        by_token = token_errors(jittered.output, run.output).flatten().tolist()
        movement: Drift = {
            "blocks": {call.name: worst_token_error(moved.output, call.output, call.given) for moved, call in pairs},
            "logits": logit_errors(jittered.output, run.output),
            "tokens": {str(position): error for position, error in enumerate(by_token)},
        }
        for kind, errors in movement.items():
            for key, error in errors.items():
                drift[kind][key] = max(drift[kind].get(key, 0.0), _finite_or_zero(error) / JITTER)
    return drift


@torch.no_grad()
def _magnified_rounding(call: BlockCall, roundoff: float) -> float:
    """How far the CPU reference's output moves when this block's input moves by `roundoff`."""
    change = partial(steering.jitter, size=roundoff, generator=torch.Generator().manual_seed(0))
    moved = replace(call, arguments=steering.replace_first_tensor(call.arguments, change))
    error = worst_token_error(moved.reference(torch.float32), call.reference(torch.float32), call.given)
    return _finite_or_zero(error)


def _finite_or_zero(error: float) -> float:
    return error if math.isfinite(error) else 0.0  # an overflow excuses nothing


def require_comparable(a: Trace, b: Trace) -> None:
    """Raise unless the two traces are of the same tokens and the same architecture."""
    a_shapes = {name: x.shape for name, x in a.blocks.items()}
    b_shapes = {name: x.shape for name, x in b.blocks.items()}
    if a_shapes != b_shapes or a.logits.shape != b.logits.shape or not torch.equal(a.tokens, b.tokens):
        raise OptionError("The two sides differ in their tokens, blocks or shapes, so they cannot be compared.")


def shared_limit(*facts: Facts) -> float:
    """The tolerance for a block, in the coarser of the traces' dtypes."""
    return max(tolerance("block", getattr(torch, side["dtype"])) for side in facts)


def shared_roundoff(*facts: Facts) -> float:
    """The largest relative error of one rounding, in the coarser dtype."""
    return max(torch.finfo(getattr(torch, side["dtype"])).eps for side in facts) / 2


def save_trace(model: nn.Module, path: str | os.PathLike[str], input_ids: Tensor | None = None) -> None:
    """Write a run of the model as a safetensors file, for `compare` on another machine."""
    trace = Trace.of(model, input_ids)
    assert trace.module_logits is not None
    tensors = {"tokens": trace.tokens, "logits": trace.logits, "module_logits": trace.module_logits.clone()}
    tensors |= {f"block.{name}": x for name, x in trace.blocks.items()}
    for name, route in trace.routes.items():
        tensors |= {f"route.{index}.{name}": x for index, x in enumerate(route)}
    tensors |= {f"input.{name}": x for name, x in trace.layer_inputs.items()}
    try:
        save_file({key: x.contiguous() for key, x in tensors.items()}, path, {TRACE_FORMAT: json.dumps(trace.facts)})
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write the trace {os.fspath(path)!r}: {first_line(error)}") from error
