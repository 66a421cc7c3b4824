"""`compare`: where two runs of one model part, block by block, and whether a different token is a fault."""

import math
import os
from collections.abc import Iterator
from typing import Any

from rich.table import Table
from torch import Tensor, nn

from qbackend.checks.blocks import worst_token_error
from qbackend.checks.steering import tie_margins
from qbackend.checks.tolerances import limits
from qbackend.tools.trace_file import Replay, Trace, logit_errors, require_comparable, shared_limit, shared_roundoff
from qbackend.utils.tables import Result, table

Side = nn.Module | str | os.PathLike[str]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


class _Judge:
    """Holds two traces to what rounding explains."""

    def __init__(self, a: Trace, b: Trace) -> None:
        self.a = a
        self.b = b
        self.limit = shared_limit(a.facts, b.facts)
        self.replay: Replay | None = None
        for side, other in ((a, b), (b, a)):
            if side.replay and side.replay.source is other:
                self.replay = side.replay
        self.drifts = [side.facts["drift"] for side in (a, b) if "drift" in side.facts]

    def drift_limit(self, part: str, key: str) -> float:
        """How far rounding can carry a result over a whole run, by what jitter did to it."""
        # The lesser of the two sides', since a fault can make its own side erratic.
        gain = min((drift[part].get(key, 0.0) for drift in self.drifts), default=0.0)
        roundoff = shared_roundoff(self.a.facts, self.b.facts)
        return max(self.limit, limits()["rounding_multiple"] * gain * roundoff)

    def blocks(self) -> list[dict[str, Any]]:
        rows = []
        worst = 0.0
        given = None
        for name, expected in self.a.blocks.items():
            if self.replay and name not in self.replay.repeated:
                error = self.replay.errors[name]
                limit = self.replay.block_limits[name]
            else:
                error = worst_token_error(self.b.blocks[name], expected, given)
                limit = max(self.limit + limits()["growth_multiple"] * worst, self.drift_limit("blocks", name))
            devices = [side.facts["devices"][name] for side in (self.a, self.b)]
            diverges = not math.isfinite(error) or error > limit
            rows.append({"name": name, "devices": devices, "error": _finite(error), "diverges": diverges})
            worst = max(worst, error)
            given = expected
        return rows

    def drifted_too_far(self, actual: Tensor, expected: Tensor, floor: float = 0.0) -> bool:
        errors = logit_errors(actual, expected)
        return any(error > max(floor, self.drift_limit("logits", key)) for key, error in errors.items())

    def _head_differs(self) -> bool:
        if self.replay is None:
            return False
        source = self.replay.source
        if source.module_logits is None:  # its logits may be those of its fused step, which rounds in its own way
            return self.drifted_too_far(self.replay.logits, source.logits)
        return worst_token_error(self.replay.logits, source.module_logits) > self.limit

    def fault_after_blocks(self, worst_block: float) -> dict[str, Any] | None:
        """The first of the head, a fused step and the logits as a whole that rounding does not explain."""
        devices = [next(reversed(side.facts["devices"].values()), "cpu") for side in (self.a, self.b)]
        if self._head_differs():
            return {"name": "output head", "devices": devices}
        for side, device in zip((self.a, self.b), devices, strict=True):
            if side.module_logits is not None and self.drifted_too_far(side.logits, side.module_logits):
                return {"name": "fused step", "devices": [device]}
        if self.drifted_too_far(self.b.logits, self.a.logits, self.limit + limits()["growth_multiple"] * worst_block):
            return {"name": "logits", "devices": devices}
        return None

    def different_tokens(self) -> list[dict[str, Any]]:
        first, second = (side.logits.float().flatten(0, -2) for side in (self.a, self.b))
        tops = first.argmax(-1), second.argmax(-1)
        margins = first.amax(-1) - first.gather(1, tops[1][:, None])[:, 0]
        return [
            {
                "position": at,
                "tokens": [int(top[at]) for top in tops],
                "margin": _finite(margins[at].item()),
                "near_tie": bool(margins[at] <= tie_margins(first[at], self.drift_limit("tokens", str(at)))),
            }
            for at in (tops[0] != tops[1]).nonzero()[:, 0].tolist()
        ]

    def can_tell(self, blocks: list[dict[str, Any]]) -> bool:
        """Whether a difference shows a fault. Without a replay it may be rounding, magnified or tipping a choice."""
        if self.replay or any(block["error"] is None for block in blocks):
            return True
        if any(side.routes or side.layer_inputs for side in (self.a, self.b)):
            return False
        # Float32's limit leaves room for any magnification, and the first block has no earlier rounding to magnify.
        is_exact = self.a.facts["dtype"] == self.b.facts["dtype"] == "float32"
        return bool(self.drifts) or is_exact or any(block["diverges"] for block in blocks[:1])


class Comparison(Result):
    def __init__(self, a: Trace, b: Trace) -> None:
        require_comparable(a, b)
        judge = _Judge(a, b)
        blocks = judge.blocks()
        flips = judge.different_tokens()
        logit_error = _finite(worst_token_error(b.logits, a.logits))
        diverged = next((block for block in blocks if block["diverges"]), None)
        if diverged is None and (fault := judge.fault_after_blocks(max((x["error"] for x in blocks), default=0.0))):
            diverged = fault | {"error": logit_error, "diverges": True}
        agree = diverged is None and all(flip["near_tie"] for flip in flips)
        self.plots = False
        self._data: dict[str, Any] = {
            "agree": agree,
            "conclusive": agree or judge.can_tell(blocks),
            "same_inputs": judge.replay is not None,
            "same_quantization": a.facts.get("quant") == b.facts.get("quant"),
            "first_divergence": diverged,
            "blocks": blocks,
            "logit_error": logit_error,
            "top_token_agreement": 1 - len(flips) / a.logits.shape[:-1].numel(),
            "different_tokens": flips,
        }

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def _verdict(self) -> str:
        if self._data["agree"]:
            return "they agree within rounding"
        if not self._data["same_quantization"]:
            return "they differ: quantization loss, since the sides are quantized differently"
        if self._data["conclusive"]:
            return "they differ: a fault"
        return "they differ, perhaps only by rounding: compare the model itself with one of the traces to tell"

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
        facts = [
            ("logit error", text(data["logit_error"])),
            ("top token", f"{data['top_token_agreement']:.1%} agree"),
            ("different tokens", f"{ties} near-ties, {len(data['different_tokens']) - ties} beyond rounding"),
            (
                "first divergence",
                f"{diverged['name']} on {' / '.join(diverged['devices'])}" if diverged else "none",
            ),
            ("verdict", self._verdict()),
        ]
        yield table(["", ""], facts)


def compare(a: Side, b: Side, input_ids: Tensor | None = None) -> Comparison:
    """Each side is a transformers model, or the path of a trace that `save_trace` wrote.

    The side that runs later is also fed the other's block inputs, so that each block is judged by itself.
    """
    sides: list[Any] = [side if isinstance(side, nn.Module) else Trace.read(side) for side in (a, b)]
    for index, side in enumerate(sides):
        if isinstance(side, nn.Module):
            sides[index] = Trace.of(side, input_ids, next((x for x in sides if isinstance(x, Trace)), None))
    return Comparison(*sides)
