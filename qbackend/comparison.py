"""`compare`: where two runs of one model part, block by block, and whether a different token is a fault."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from rich.table import Table
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from qbackend.calibration.data import is_text_model
from qbackend.check import dtype_name, limits, tolerance
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.model_check import distance, first_tensor, trace_blocks
from qbackend.sources import load_tokenizer
from qbackend.structure import quantized_layers
from qbackend.tables import Result, table

TRACE_FORMAT = "qbackend-trace-1"
DEFAULT_TEXT = (
    "The ferry left at dawn, and by noon the island had sunk below the horizon. Nobody on deck spoke of the "
    "storm, although the captain checked the barometer twice and wrote 987 in the log."
)

Side = nn.Module | str | os.PathLike[str]


@dataclass
class Trace:
    """One run, on the host."""

    tokens: Tensor
    blocks: dict[str, Tensor]  # each one's output, in order
    logits: Tensor
    facts: dict[str, Any]  # dtype, quant, and each block's device

    @classmethod
    def of(cls, model: Any, tokens: Tensor | None) -> "Trace":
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
        found = trace_blocks(model, tokens)
        with torch.no_grad():  # again, since without hooks a fused step may serve
            output = found.output if model.config.is_encoder_decoder else first_tensor(model(found.tokens))
        facts = {
            "dtype": dtype_name(model.dtype),
            "quant": sorted({layer.spec.label for layer in quantized_layers(model).values()}),
            "devices": {call.name: str(call.output.device) for call in found.calls()},
        }
        return cls(found.tokens.cpu(), {call.name: call.output.cpu() for call in found.calls()}, output.cpu(), facts)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Trace":
        try:
            with safe_open(os.fspath(path), framework="pt") as file:
                facts = json.loads((file.metadata() or {})[TRACE_FORMAT])
                tolerance("block", getattr(torch, facts["dtype"]))
                blocks = {name: file.get_tensor(f"block.{name}").clone() for name in facts["devices"]}
                return cls(file.get_tensor("tokens").clone(), blocks, file.get_tensor("logits").clone(), facts)
        except (AttributeError, LookupError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise CheckpointError(f"{os.fspath(path)!r} is not a trace from save_trace: {first_line(error)}") from error


def save_trace(model: nn.Module, path: str | os.PathLike[str], input_ids: Tensor | None = None) -> None:
    """Write a run of the model as a safetensors file, for `compare` on another machine."""
    trace = Trace.of(model, input_ids)
    tensors = {"tokens": trace.tokens, "logits": trace.logits} | {f"block.{key}": x for key, x in trace.blocks.items()}
    try:
        save_file({key: x.contiguous() for key, x in tensors.items()}, path, {TRACE_FORMAT: json.dumps(trace.facts)})
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write the trace {os.fspath(path)!r}: {first_line(error)}") from error


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


class Comparison(Result):
    def __init__(self, a: Trace, b: Trace) -> None:
        shapes = [{name: x.shape for name, x in (*side.blocks.items(), ("", side.logits))} for side in (a, b)]
        if shapes[0] != shapes[1] or not torch.equal(a.tokens, b.tokens):
            raise OptionError("The two sides differ in their tokens, blocks or shapes, so they cannot be compared.")
        limit = max(tolerance("block", getattr(torch, side.facts["dtype"])) for side in (a, b))
        growth, worst, given = limits()["growth_multiple"], 0.0, None
        blocks: list[dict[str, Any]] = []
        for name, expected in a.blocks.items():
            error, devices = distance(b.blocks[name], expected, given), [side.facts["devices"][name] for side in (a, b)]
            blocks.append(
                {"name": name, "devices": devices, "error": _finite(error), "diverges": error > limit + growth * worst}
            )
            worst, given = max(worst, error), expected
        first, second = a.logits.float().flatten(0, -2), b.logits.float().flatten(0, -2)
        tops, logit_error = (first.argmax(-1), second.argmax(-1)), distance(second, first)
        margins = first.amax(-1) - first.gather(1, tops[1][:, None])[:, 0]
        # Each of the two logits may move by the limit's share of a typical logit.
        bounds = 2 * limit * first.square().mean(-1).sqrt()
        flips = [
            {
                "position": at,
                "tokens": [int(top[at]) for top in tops],
                "margin": _finite(margins[at].item()),
                "near_tie": bool(margins[at] <= bounds[at]),
            }
            for at in (tops[0] != tops[1]).nonzero()[:, 0].tolist()
        ]
        diverged = next((block for block in blocks if block["diverges"]), None)
        self.plots = False
        self._data: dict[str, Any] = {
            "agree": not diverged and logit_error <= limit + growth * worst and all(flip["near_tie"] for flip in flips),
            "same_quantization": a.facts.get("quant") == b.facts.get("quant"),
            "first_divergence": diverged,
            "blocks": blocks,
            "logit_error": _finite(logit_error),
            "top_token_agreement": 1 - len(flips) / len(first),
            "different_tokens": flips,
        }

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def tables(self) -> Iterator[Table]:
        data, diverged = self._data, self._data["first_divergence"]

        def text(error: float | None) -> str:
            return "not finite" if error is None else f"{error:.1e}"

        def bar(error: float | None) -> str:
            return "█" * round(5 * min(8.0, max(0.0, 8 + math.log10(1 if error is None else error or 1e-8))))

        headers = ["block", "devices", "error", *["1e-8 to 1, five marks a decade"] * self.plots]
        rows = ([x["name"], " / ".join(x["devices"]), text(x["error"]), bar(x["error"])] for x in data["blocks"])
        yield table(headers, (row[: len(headers)] for row in rows))
        ties = sum(flip["near_tie"] for flip in data["different_tokens"])
        cause = (
            "a fault" if data["same_quantization"] else "quantization loss, since the sides are quantized differently"
        )
        facts = [
            ("logit error", text(data["logit_error"])),
            ("top token", f"{data['top_token_agreement']:.1%} agree"),
            ("different tokens", f"{ties} near-ties, {len(data['different_tokens']) - ties} beyond rounding"),
            (
                "first divergence",
                f"{diverged['name']} on {' / '.join(diverged['devices'])}" if diverged else "no block",
            ),
            ("verdict", "they agree within rounding" if data["agree"] else f"they differ: {cause}"),
        ]
        yield table(["", ""], facts)


def compare(a: Side, b: Side, input_ids: Tensor | None = None) -> Comparison:
    """Each side is a transformers model, or the path of a trace that `save_trace` wrote."""
    sides: list[Any] = [side if isinstance(side, nn.Module) else Trace.read(side) for side in (a, b)]
    for index, side in enumerate(sides):
        if isinstance(side, nn.Module):
            known = (other.tokens for other in sides if isinstance(other, Trace))
            sides[index] = Trace.of(side, next(known, None) if input_ids is None else input_ids)
    return Comparison(*sides)
