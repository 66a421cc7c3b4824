"""A record of one run of a model, and its file."""

import json
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qbackend.calibration.data import is_text_model
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.model_check import first_tensor, trace_blocks
from qbackend.sources import load_tokenizer
from qbackend.structure import quantized_layers, routers
from qbackend.tolerances import dtype_name, tolerance

TRACE_FORMAT = "qbackend-trace-1"
DEFAULT_TEXT = (
    "The ferry left at dawn, and by noon the island had sunk below the horizon. Nobody on deck spoke of the "
    "storm, although the captain checked the barometer twice and wrote 987 in the log."
)


@dataclass
class Trace:
    """One run, on the host."""

    tokens: Tensor
    blocks: dict[str, Tensor]  # each one's output, in order
    logits: Tensor
    facts: dict[str, Any]  # dtype, quant, and each block's device
    routes: dict[str, list[Tensor]] = field(default_factory=dict)  # what each router gave

    @classmethod
    def of(cls, model: Any, tokens: Tensor | None, other: "Trace | None" = None) -> "Trace":
        """The run takes the tokens of `other` if it has none, and its experts wherever a router is near a tie."""
        tokens = other.tokens if other and tokens is None else tokens
        if not is_text_model(model):
            raise OptionError(f"compare takes transformers models that read text, not {type(model).__name__}.")
        if tokens is None:
            with suppress(CheckpointError):  # then the tokens are seeded random ones
                tokenizer = load_tokenizer(model.name_or_path, {"trust_remote_code": False, "local_files_only": True})
                tokens = torch.tensor([tokenizer(DEFAULT_TEXT)["input_ids"]])
        elif tokens.ndim != 2 or tokens.min() < 0 or tokens.max() >= len(model.get_input_embeddings().weight):
            raise OptionError("input_ids must be [batch, tokens], and within both models' vocabularies.")
        if any(module.training for module in model.modules()):
            raise OptionError("A model in training mode gives other numbers each time. Call .eval() first.")
        facts: dict[str, Any] = {
            "dtype": dtype_name(model.dtype),
            "quant": sorted({layer.spec.label for layer in quantized_layers(model).values()}),
        }
        with ExitStack() as hooks:
            if other and other.facts.get("quant") == facts["quant"]:
                for name, router in routers(model).items():
                    follow = partial(_follow_near_ties, other.routes.get(name, []), shared_limit(facts, other.facts))
                    hooks.enter_context(router.register_forward_hook(follow))
            found = trace_blocks(model, tokens)
        calls, output = found.calls(), found.output
        routes = {
            f"{call.name}.{path}": [part.cpu() for part in tree_leaves(route)]
            for call in calls
            for path, route in call.routes.items()
        }
        if not (model.config.is_encoder_decoder or routes):
            with torch.no_grad():  # again, since without hooks a fused step may serve
                output = first_tensor(model(found.tokens))
        facts["devices"] = {call.name: str(call.output.device) for call in calls}
        return cls(found.tokens.cpu(), {call.name: call.output.cpu() for call in calls}, output.cpu(), facts, routes)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Trace":
        try:
            with safe_open(os.fspath(path), framework="pt") as file:
                facts = json.loads((file.metadata() or {})[TRACE_FORMAT])
                tolerance("block", getattr(torch, facts["dtype"]))
                blocks = {name: file.get_tensor(f"block.{name}").clone() for name in facts["devices"]}
                routes: dict[str, list[Tensor]] = {}
                for key in sorted(key for key in file.keys() if key.startswith("route.")):  # noqa: SIM118 (no mapping)
                    routes.setdefault(key.split(".", 2)[2], []).append(file.get_tensor(key).clone())
                return cls(file.get_tensor("tokens").clone(), blocks, file.get_tensor("logits").clone(), facts, routes)
        except (AttributeError, LookupError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise CheckpointError(f"{os.fspath(path)!r} is not a trace from save_trace: {first_line(error)}") from error


def shared_limit(*facts: dict[str, Any]) -> float:
    return max(tolerance("block", getattr(torch, side["dtype"])) for side in facts)


def tie_margins(scores: Tensor, limit: float) -> Tensor:
    """Each row's gap that rounding explains: two scores may each move by the limit's share of a typical one."""
    return 2 * limit * scores.square().mean(-1).sqrt()


def _follow_near_ties(theirs: list[Tensor], limit: float, _: nn.Module, __: Any, output: Any) -> Any:
    """Rounding can tip a router to another expert, which is no fault, but moves a token far more than rounding.

    A router gives its scores alone, or scores, weights and choices.
    """
    ours = tree_leaves(output)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return output
    scores = ours[0].cpu().float()
    if isinstance(output, Tensor):
        follows = (scores - theirs[0]).abs().amax(-1) <= tie_margins(scores, limit)
        return theirs[0].to(output).where(follows[..., None].to(output.device), output)
    if [x.is_floating_point() for x in ours] != [True, True, False]:
        return output
    choices = torch.stack([ours[2].cpu(), theirs[2]]).long()
    chosen = scores.expand(2, *scores.shape).gather(-1, choices.clamp(0, scores.shape[-1] - 1))
    gaps, differ = chosen.sort().values.diff(dim=0)[0].abs().amax(-1), choices.sort().values.diff(dim=0)[0].any(-1)
    follows = (differ & (gaps <= tie_margins(scores, limit)))[..., None].to(ours[0].device)
    return ours[0], *(other.to(own).where(follows, own) for own, other in zip(ours[1:], theirs[1:], strict=True))


def save_trace(model: nn.Module, path: str | os.PathLike[str], input_ids: Tensor | None = None) -> None:
    """Write a run of the model as a safetensors file, for `compare` on another machine."""
    trace = Trace.of(model, input_ids)
    tensors = {"tokens": trace.tokens, "logits": trace.logits} | {f"block.{key}": x for key, x in trace.blocks.items()}
    tensors |= {f"route.{at}.{name}": x for name, route in trace.routes.items() for at, x in enumerate(route)}
    try:
        save_file({key: x.contiguous() for key, x in tensors.items()}, path, {TRACE_FORMAT: json.dumps(trace.facts)})
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write the trace {os.fspath(path)!r}: {first_line(error)}") from error
