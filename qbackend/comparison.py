"""`compare`: where two runs of one model part, block by block, and whether a different token is a fault."""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from rich.table import Table
from torch import Tensor, nn

from qbackend.errors import OptionError
from qbackend.model_check import distance
from qbackend.tables import Result, table
from qbackend.tolerances import limits
from qbackend.traces import Trace, shared_limit, tie_margins

Side = nn.Module | str | os.PathLike[str]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


class Comparison(Result):
    def __init__(self, a: Trace, b: Trace) -> None:
        shapes = [{name: x.shape for name, x in (*side.blocks.items(), ("", side.logits))} for side in (a, b)]
        if shapes[0] != shapes[1] or not torch.equal(a.tokens, b.tokens):
            raise OptionError("The two sides differ in their tokens, blocks or shapes, so they cannot be compared.")
        limit = shared_limit(a.facts, b.facts)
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
        bounds = tie_margins(first, limit)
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
            sides[index] = Trace.of(side, input_ids, next((x for x in sides if isinstance(x, Trace)), None))
    return Comparison(*sides)
