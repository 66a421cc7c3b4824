"""A record of one run of a model, and its file."""

import json
import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qbackend.checkpoints.source import load_tokenizer
from qbackend.checks import steering
from qbackend.checks.blocks import (
    BlockCall,
    BlockTrace,
    compute_dtype,
    first_tensor,
    probe_tokens,
    token_embedding,
    token_errors,
    trace_blocks,
    worst_token_error,
)
from qbackend.checks.tolerances import limits, tolerance
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.nn.inputs import is_text_model, run_inputs
from qbackend.nn.tree import quantized_layers
from qbackend.utils.dtypes import dtype_name

TRACE_FORMAT = "qbackend-trace-1"
DEFAULT_TEXT = (
    "The ferry left at dawn, and by noon the island had sunk below the horizon. Nobody on deck spoke of the "
    "storm, although the captain checked the barometer twice and wrote 987 in the log."
)
JITTER = torch.finfo(torch.bfloat16).eps  # one size in every dtype, so that two sides measure the same thing
JITTERED_RUNS = 2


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
    logits: Tensor  # as a caller gets them, so from the fused step if that serves
    facts: dict[str, Any]  # dtype, quant, each block's device, and the drift that jitter causes
    routes: steering.Routes = field(default_factory=dict)
    layer_inputs: dict[str, Tensor] = field(default_factory=dict)  # of the layers that round theirs to FP8
    module_logits: Tensor | None = None  # from the modules; older files do not have them
    replay: Replay | None = None

    @classmethod
    def of(cls, model: Any, tokens: Tensor | None, other: "Trace | None" = None) -> "Trace":
        """The run takes the tokens of `other` if it has none, and is then replayed on that one's block inputs."""
        tokens = _tokens_for(model, other.tokens if other and tokens is None else tokens)
        if any(module.training for module in model.modules()):
            raise OptionError("A model in training mode gives other numbers each time. Call .eval() first.")
        served = _served_logits(model, tokens)  # first, since some models prepare their weights on their first call
        run = trace_blocks(model, tokens)
        trace = cls._from_run(model, run, served)
        trace.facts["drift"] = _measure_drift(model, run, trace.routes)
        if other is not None:
            require_comparable(trace, other)
            trace = trace._replayed(model, run, other)
        return trace

    @classmethod
    def _from_run(cls, model: Any, run: BlockTrace, served: Tensor) -> "Trace":
        calls = run.calls()
        facts = {
            "dtype": dtype_name(compute_dtype(model)),
            "quant": sorted({layer.spec.label for layer in quantized_layers(model).values()}),
            "devices": {call.name: str(call.output.device) for call in calls},
        }
        blocks = {call.name: call.output.cpu() for call in calls}
        inputs = {f"{call.name}.{path}": x.cpu() for call in calls for path, x in call.layer_inputs.items()}
        routes = _routes_of(run)
        # The fused step may choose other experts than the modules, and cannot be made to follow them.
        logits = run.output if routes or inputs else served
        return cls(run.tokens.cpu(), blocks, logits.cpu(), facts, routes, inputs, run.output.cpu())

    def _replayed(self, model: Any, run: BlockTrace, other: "Trace") -> "Trace":
        """This trace with its replay on `other`, and with that one's choices wherever rounding tipped them."""
        limit = shared_limit(self.facts, other.facts)
        is_same_model = other.facts.get("quant") == self.facts["quant"]
        counts = Counter(call.name for call in run.calls())

        def feed(clone: nn.Module) -> None:
            steering.feed_blocks(clone, other.blocks, counts)
            if is_same_model:
                steering.follow_near_ties(clone, other.routes, other.layer_inputs, limit)

        def follow(clone: nn.Module) -> None:
            steering.pin_routes(clone, _routes_of(fed))
            steering.follow_near_ties(clone, {}, other.layer_inputs, limit)

        fed = trace_blocks(model, self.tokens, feed)
        calls = {call.name: call for call in fed.calls()}
        errors = {name: worst_token_error(call.output, other.blocks[name], call.given) for name, call in calls.items()}
        block_limits = dict.fromkeys(calls, limit)
        for name, call in calls.items():
            if is_same_model and errors[name] > limit:
                magnified = _magnified_rounding(call, shared_roundoff(self.facts, other.facts))
                block_limits[name] = max(limit, limits()["rounding_multiple"] * magnified)
        repeated = {name for name, count in counts.items() if count > 1}
        replay = Replay(other, errors, block_limits, repeated, fed.output.cpu())
        if not (is_same_model and (self.routes or self.layer_inputs)):
            return replace(self, replay=replay)
        followed = trace_blocks(model, self.tokens, follow)
        return replace(self._from_run(model, followed, followed.output), facts=self.facts, replay=replay)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Trace":
        try:
            with safe_open(os.fspath(path), framework="pt") as file:
                facts = json.loads((file.metadata() or {})[TRACE_FORMAT])
                tensors = {key: file.get_tensor(key).clone() for key in sorted(file.keys())}
            tolerance("block", getattr(torch, facts["dtype"]))
            blocks = {name: tensors[f"block.{name}"] for name in facts["devices"]}
            routes: steering.Routes = {}
            for key in (key for key in tensors if key.startswith("route.")):
                routes.setdefault(key.split(".", 2)[2], []).append(tensors[key])
            inputs = {key.removeprefix("input."): x for key, x in tensors.items() if key.startswith("input.")}
            module_logits = tensors.get("module_logits")
            return cls(tensors["tokens"], blocks, tensors["logits"], facts, routes, inputs, module_logits)
        except (AttributeError, LookupError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise CheckpointError(f"{os.fspath(path)!r} is not a trace from save_trace: {first_line(error)}") from error


def _tokens_for(model: Any, tokens: Tensor | None) -> Tensor:
    """The tokens given, or the default text's, or seeded random ones, on the device that the model reads from."""
    if not is_text_model(model):
        raise OptionError(f"compare takes transformers models that read text, not {type(model).__name__}.")
    embedding = token_embedding(model)
    if tokens is None:
        tokens = probe_tokens(model)
        with suppress(CheckpointError):
            tokenizer = load_tokenizer(model.name_or_path, {"trust_remote_code": False, "local_files_only": True})
            tokens = torch.tensor([tokenizer(DEFAULT_TEXT)["input_ids"]])
    elif tokens.ndim != 2 or tokens.numel() == 0 or tokens.min() < 0 or tokens.max() >= len(embedding):
        raise OptionError("input_ids must be [batch, tokens], and within both models' vocabularies.")
    return tokens.to(embedding.device)


@torch.no_grad()
def _served_logits(model: Any, tokens: Tensor) -> Tensor:
    """From the model itself, called as a user would, so that its fused step may serve."""
    return first_tensor(run_inputs(model, {"input_ids": tokens}) if model.config.is_encoder_decoder else model(tokens))


def _routes_of(run: BlockTrace) -> steering.Routes:
    return {
        f"{call.name}.{path}": [part.cpu() for part in tree_leaves(route)]
        for call in run.calls()
        for path, route in call.routes.items()
    }


def logit_errors(actual: Tensor, expected: Tensor) -> dict[str, float]:
    """The error of the median token and of the worst."""
    errors = token_errors(actual, expected)
    return {"median": errors.median().item(), "worst": errors.max().item()}


def _measure_drift(model: Any, run: BlockTrace, routes: steering.Routes) -> dict[str, dict[str, float]]:
    """How far each block's output and the logits move when every block's output is jittered, in units of the jitter.

    That is how much this model magnifies rounding on these tokens.
    """
    names = list(dict.fromkeys(call.name for call in run.calls()))
    drift: dict[str, dict[str, float]] = {"blocks": {}, "logits": {}, "tokens": {}}

    def disturb(seed: int, clone: nn.Module) -> None:
        steering.jitter_blocks(clone, names, JITTER, seed)
        steering.pin_routes(clone, routes)

    for seed in range(JITTERED_RUNS):
        jittered = trace_blocks(model, run.tokens, partial(disturb, seed))
        pairs = zip(jittered.calls(), run.calls(), strict=False)
        found = {
            "blocks": {call.name: worst_token_error(moved.output, call.output, call.given) for moved, call in pairs},
            "logits": logit_errors(jittered.output, run.output),
            "tokens": {str(at): x for at, x in enumerate(token_errors(jittered.output, run.output).flatten().tolist())},
        }
        for part, errors in found.items():
            for key, error in errors.items():
                drift[part][key] = max(drift[part].get(key, 0.0), _finite_or_zero(error) / JITTER)
    return drift


@torch.no_grad()
def _magnified_rounding(call: BlockCall, roundoff: float) -> float:
    """How far the CPU reference's output moves when this block's input moves by `roundoff`."""
    change = partial(steering.jitter, size=roundoff, generator=torch.Generator().manual_seed(0))
    moved = replace(call, arguments=steering.replace_first_tensor(call.arguments, change))
    return _finite_or_zero(worst_token_error(moved.reference(torch.float32), call.reference(torch.float32), call.given))


def _finite_or_zero(error: float) -> float:
    return error if math.isfinite(error) else 0.0  # an overflow excuses nothing


def require_comparable(a: Trace, b: Trace) -> None:
    shapes = [{name: x.shape for name, x in (*side.blocks.items(), ("", side.logits))} for side in (a, b)]
    if shapes[0] != shapes[1] or not torch.equal(a.tokens, b.tokens):
        raise OptionError("The two sides differ in their tokens, blocks or shapes, so they cannot be compared.")


def shared_limit(*facts: dict[str, Any]) -> float:
    return max(tolerance("block", getattr(torch, side["dtype"])) for side in facts)


def shared_roundoff(*facts: dict[str, Any]) -> float:
    """The largest relative error of one rounding, in the coarser dtype."""
    return max(torch.finfo(getattr(torch, side["dtype"])).eps for side in facts) / 2


def save_trace(model: nn.Module, path: str | os.PathLike[str], input_ids: Tensor | None = None) -> None:
    """Write a run of the model as a safetensors file, for `compare` on another machine."""
    trace = Trace.of(model, input_ids)
    assert trace.module_logits is not None
    tensors = {"tokens": trace.tokens, "logits": trace.logits, "module_logits": trace.module_logits.clone()}
    tensors |= {f"block.{name}": x for name, x in trace.blocks.items()}
    tensors |= {f"route.{at}.{name}": x for name, route in trace.routes.items() for at, x in enumerate(route)}
    tensors |= {f"input.{name}": x for name, x in trace.layer_inputs.items()}
    try:
        save_file({key: x.contiguous() for key, x in tensors.items()}, path, {TRACE_FORMAT: json.dumps(trace.facts)})
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write the trace {os.fspath(path)!r}: {first_line(error)}") from error
