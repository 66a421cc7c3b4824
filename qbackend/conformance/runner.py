"""Runs the suite in a worker process, so that a kernel that crashes or hangs is a reported failure."""

import multiprocessing
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from typing import Any
from xml.etree import ElementTree

from rich.table import Table

from qbackend.conformance.case import Outcome
from qbackend.errors import ConsistencyError, QBackendError
from qbackend.utils.progress import working
from qbackend.utils.tables import Result, printable, table

CASE_SECONDS = 600


@dataclass(frozen=True)
class Selection:
    device: str | None = None
    quant: str | None = None
    only: str = "*"
    seed: int = 0


def _work(pipe: Connection, selection: Selection, start: int) -> None:
    # Only here, since a card may serve one process at a time.
    from qbackend.conformance.suite import cases, chosen_quantizers
    from qbackend.core.registry import registry

    try:
        chosen = cases(selection.device, selection.quant, selection.only)
    except QBackendError as error:
        return pipe.send(error)
    pipe.send(([case.name for case in chosen], list(chosen_quantizers(selection.quant)), registry().broken))
    for case in chosen[start:]:
        pipe.send(outcome := case.run(selection.seed))
        if outcome.status == "failed" and not outcome.detail.startswith("AssertionError"):
            break  # an error on a device can spoil every later call in its process
    return None


def run_suite(selection: Selection) -> "Verdict":
    outcomes: list[Outcome] = []
    names, context = None, multiprocessing.get_context("spawn")
    with ExitStack() as progress:
        while names is None or len(outcomes) < len(names):
            ours, theirs = context.Pipe(duplex=False)
            worker = context.Process(target=_work, args=(theirs, selection, len(outcomes)), daemon=True)
            worker.start()
            theirs.close()
            try:
                messages = _messages(ours)
                listing = next(messages, ConsistencyError("The suite's process died while loading the plugins."))
                if isinstance(listing, QBackendError):
                    raise listing
                if names is None:
                    advance = progress.enter_context(working("Conformance", len(listing[0])))
                (names, quantizers, broken), last = listing, None
                for last in messages:
                    outcomes.append(last)
                    advance()
                worker.join(10)
                if len(outcomes) < len(names) and (worker.exitcode != 0 or last is None or last.status != "failed"):
                    ending = f"ended with code {worker.exitcode}" if worker.exitcode is not None else "hung"
                    outcomes.append(Outcome(names[len(outcomes)], "failed", f"the process {ending}"))
            finally:
                worker.kill()
    outcomes += [Outcome(f"plugin/any/any/{name}", "failed", reason) for name, reason in broken.items()]
    return Verdict(outcomes, quantizers, selection.seed)


def _messages(pipe: Connection) -> Iterator[Any]:
    try:
        while pipe.poll(CASE_SECONDS):
            yield pipe.recv()
    except EOFError:
        return


class Verdict(Result):
    def __init__(self, outcomes: list[Outcome], quantizers: list[str], seed: int) -> None:
        self.outcomes, self.quantizers, self.seed = outcomes, quantizers, seed
        self.counts = Counter(outcome.status for outcome in outcomes)
        self.passed = self.counts["passed"] > 0 and not self.counts["failed"]

    def _replay(self, outcome: Outcome) -> str:
        return f"qbackend conformance --seed {self.seed} --only {shlex.quote(outcome.case)}"

    def _support(self, device: str, quantizer: str) -> str:
        parts = ((outcome.case.split("/"), outcome.status) for outcome in self.outcomes)
        found = [(name, status) for name, status in parts if name[1:3] == [device, quantizer]]
        kernels = {name[3] for name, status in found if name[0] == "kernel" and status == "passed"}
        if any(status == "failed" for _, status in found):
            return "failed"
        return "native" if kernels - {"portable"} else "portable" if kernels else "not run"

    def to_dict(self) -> dict[str, Any]:
        devices = dict.fromkeys(outcome.case.split("/")[1] for outcome in self.outcomes)
        return {
            "passed": self.passed,
            "seed": self.seed,
            "counts": {status: self.counts[status] for status in ("passed", "failed", "not run")},
            "support": {x: {name: self._support(x, name) for name in self.quantizers} for x in devices if x != "any"},
            "failures": [{**asdict(x), "replay": self._replay(x)} for x in self.outcomes if x.status == "failed"],
            "cases": [asdict(outcome) for outcome in self.outcomes],
        }

    def junit(self) -> bytes:
        totals = {"tests": len(self.outcomes), "failures": self.counts["failed"], "skipped": self.counts["not run"]}
        suite = ElementTree.Element("testsuite", {"name": "qbackend", **{key: str(x) for key, x in totals.items()}})
        for outcome in self.outcomes:
            group, _, name = printable(outcome.case).rpartition("/")
            case = ElementTree.SubElement(suite, "testcase", classname=group, name=name, time=f"{outcome.seconds:.3f}")
            if tag := {"failed": "failure", "not run": "skipped"}.get(outcome.status):
                ElementTree.SubElement(case, tag, message=printable(outcome.detail)).text = printable(
                    self._replay(outcome)
                )
        return ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True)

    def tables(self) -> Iterator[Table]:
        data = self.to_dict()
        yield table(["device", *self.quantizers], ([name, *row.values()] for name, row in data["support"].items()))
        for failure in data["failures"]:
            yield table(["", ""], [("failed", failure["case"]), ("", failure["detail"]), ("replay", failure["replay"])])
        summary = ", ".join(f"{count} {status}" for status, count in data["counts"].items())
        yield table(
            [""], [[summary if self.counts["passed"] or self.counts["failed"] else "Nothing ran, which is a failure."]]
        )
