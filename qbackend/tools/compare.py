"""`compare`: where two runs of one model diverge, block by block, and whether a different token is a fault."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.table import Table
from torch import Tensor, nn

from qbackend.checks.near_ties import tie_margins
from qbackend.checks.tolerances import limits, worst_token_error
from qbackend.tools.trace_file import (
    DriftKind,
    Replay,
    Trace,
    logit_errors,
    require_comparable,
    shared_limit,
    shared_roundoff,
)
from qbackend.utils.tables import Result, table

Side = nn.Module | str | os.PathLike[str]


@dataclass(frozen=True)
class Stage:
    """How far apart the two sides are at one block, or at something that follows the blocks."""

    name: str
    devices: list[str]
    error: float | None  # None if it is not finite
    diverges: bool


@dataclass(frozen=True)
class DifferentToken:
    """A position at which the two sides would pick different tokens."""

    position: int
    tokens: list[int]  # each side's choice
    margin: float | None  # between those two tokens' logits, on the first side
    near_tie: bool  # whether rounding explains that margin


def _error_text(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"


def _error_bar(error: float | None) -> str:
    """A bar on a log scale from 1e-8 to 1, with five marks a decade."""
    clamped = 1.0 if error is None else min(max(error, 1e-8), 1.0)
    return "█" * round(5 * (8 + math.log10(clamped)))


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

    def drift_limit(self, kind: DriftKind, key: str) -> float:
        """How far rounding can carry a result over a whole run, by what jitter did to it."""
        # The lesser of the two sides', since a fault can make its own side erratic.
        gain = min((drift[kind].get(key, 0.0) for drift in self.drifts), default=0.0)
        roundoff = shared_roundoff(self.a.facts, self.b.facts)
        return max(self.limit, limits()["rounding_multiple"] * gain * roundoff)

    def blocks(self) -> list[Stage]:
        """Each block's error: from the replay if there is one, and else with room for earlier blocks' errors."""
        stages = []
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
            stages.append(Stage(name=name, devices=devices, error=_finite(error), diverges=diverges))
            worst = max(worst, error)
            given = expected
        return stages

    def drifted_too_far(self, actual: Tensor, expected: Tensor, floor: float = 0.0) -> bool:
        """Whether two sets of logits differ by more than both `floor` and the drift that rounding causes."""
        errors = logit_errors(actual, expected)
        return any(error > max(floor, self.drift_limit("logits", key)) for key, error in errors.items())

    def _head_differs(self) -> bool:
        if self.replay is None:
            return False
        source = self.replay.source
        if source.module_logits is None:  # its logits may be those of its fused step, which rounds in its own way
            return self.drifted_too_far(self.replay.logits, source.logits)
        return worst_token_error(self.replay.logits, source.module_logits) > self.limit

    def first_divergence(self, blocks: list[Stage], logit_error: float | None) -> Stage | None:
        """The first of the blocks, the head, a fused step and the logits that rounding does not explain."""
        for block in blocks:
            if block.diverges:
                return block

        last_devices = [next(reversed(side.facts["devices"].values()), "cpu") for side in (self.a, self.b)]
        if self._head_differs():
            return Stage("output head", last_devices, logit_error, diverges=True)
        for side, device in zip((self.a, self.b), last_devices, strict=True):
            if side.module_logits is not None and self.drifted_too_far(side.logits, side.module_logits):
                return Stage("fused step", [device], logit_error, diverges=True)
        worst_block = max((block.error for block in blocks if block.error is not None), default=0.0)
        floor = self.limit + limits()["growth_multiple"] * worst_block
        if self.drifted_too_far(self.b.logits, self.a.logits, floor):
            return Stage("logits", last_devices, logit_error, diverges=True)
        return None

    def different_tokens(self) -> list[DifferentToken]:
        """The positions at which the top tokens differ."""
        a_logits = self.a.logits.float().flatten(0, -2)
        b_logits = self.b.logits.float().flatten(0, -2)
        a_tokens = a_logits.argmax(-1)
        b_tokens = b_logits.argmax(-1)
        margins = a_logits.amax(-1) - a_logits.gather(1, b_tokens[:, None])[:, 0]
        differences = []
        for position in (a_tokens != b_tokens).nonzero()[:, 0].tolist():
            tie_margin = tie_margins(a_logits[position], self.drift_limit("tokens", str(position)))
            difference = DifferentToken(
                position=position,
                tokens=[int(a_tokens[position]), int(b_tokens[position])],
                margin=_finite(margins[position].item()),
                near_tie=bool(margins[position] <= tie_margin),
            )
            differences.append(difference)
        return differences

    def can_tell(self, blocks: list[Stage]) -> bool:
        """Whether a difference shows a fault. Without a replay it may be rounding, magnified or tipping a choice."""
        if self.replay or any(block.error is None for block in blocks):
            return True
        if any(side.routes or side.layer_inputs for side in (self.a, self.b)):
            return False
        # Float32's limit leaves room for any magnification, and the first block has no earlier rounding to magnify.
        is_exact = self.a.facts["dtype"] == self.b.facts["dtype"] == "float32"
        first_block_diverges = bool(blocks) and blocks[0].diverges
        return bool(self.drifts) or is_exact or first_block_diverges


class Comparison(Result):
    """Whether two traces agree within rounding, and where they first diverge if not."""

    def __init__(self, a: Trace, b: Trace) -> None:
        require_comparable(a, b)
        judge = _Judge(a, b)
        self.blocks = judge.blocks()
        self.different_tokens = judge.different_tokens()
        self.logit_error = _finite(worst_token_error(b.logits, a.logits))
        self.first_divergence = judge.first_divergence(self.blocks, self.logit_error)
        self.top_token_agreement = 1 - len(self.different_tokens) / a.logits.shape[:-1].numel()
        self.agree = self.first_divergence is None and all(token.near_tie for token in self.different_tokens)
        self.conclusive = self.agree or judge.can_tell(self.blocks)
        self.same_inputs = judge.replay is not None
        self.same_quantization = a.facts.get("quant") == b.facts.get("quant")
        self.plots = False  # whether printing draws each block's error

    def to_dict(self) -> dict[str, Any]:
        return {
            "agree": self.agree,
            "conclusive": self.conclusive,
            "same_inputs": self.same_inputs,
            "same_quantization": self.same_quantization,
            "first_divergence": asdict(self.first_divergence) if self.first_divergence else None,
            "blocks": [asdict(block) for block in self.blocks],
            "logit_error": self.logit_error,
            "top_token_agreement": self.top_token_agreement,
            "different_tokens": [asdict(token) for token in self.different_tokens],
        }

    def tables(self) -> Iterator[Table]:
        yield self._block_table()
        near_ties = sum(token.near_tie for token in self.different_tokens)
        divergence = "none"
        if self.first_divergence:
            divergence = f"{self.first_divergence.name} on {' / '.join(self.first_divergence.devices)}"
        facts = [
            ("logit error", _error_text(self.logit_error)),
            ("top token", f"{self.top_token_agreement:.1%} agree"),
            ("different tokens", f"{near_ties} near-ties, {len(self.different_tokens) - near_ties} beyond rounding"),
            ("first divergence", divergence),
            ("verdict", self._verdict()),
        ]
        yield table(["", ""], facts)

    def _block_table(self) -> Table:
        headers = ["block", "devices", "error"]
        if self.plots:
            headers.append("1e-8 to 1, five marks a decade")
        rows = []
        for block in self.blocks:
            row = [block.name, " / ".join(block.devices), _error_text(block.error)]
            if self.plots:
                row.append(_error_bar(block.error))
            rows.append(row)
        return table(headers, rows)

    def _verdict(self) -> str:
        if self.agree:
            return "they agree within rounding"
        if not self.same_quantization:
            return "they differ: quantization loss, since the sides are quantized differently"
        if self.conclusive:
            return "they differ: a fault"
        return "they differ, perhaps only by rounding: compare the model itself with one of the traces to tell"


def compare(a: Side, b: Side, input_ids: Tensor | None = None) -> Comparison:
    """Compare two runs block by block. Each side is a transformers model, or the path of a trace from `save_trace`.

    The side that runs later is also fed the other's block inputs, so that each block is judged by itself.
    """
    if isinstance(a, nn.Module) and not isinstance(b, nn.Module):
        b_trace = Trace.read(b)
        return Comparison(Trace.of(a, input_ids, b_trace), b_trace)
    a_trace = Trace.of(a, input_ids) if isinstance(a, nn.Module) else Trace.read(a)
    b_trace = Trace.of(b, input_ids, a_trace) if isinstance(b, nn.Module) else Trace.read(b)
    return Comparison(a_trace, b_trace)
