"""Runs the suite in a worker process, so that a kernel that crashes or hangs is a reported failure."""

import multiprocessing
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from typing import Any
from xml.etree import ElementTree

from rich.table import Table

from qbackend.conformance.case import Outcome, Status
from qbackend.errors import ConsistencyError, QBackendError
from qbackend.utils.progress import working
from qbackend.utils.tables import Result, printable, table

CASE_SECONDS = 600  # after which a worker counts as hung
EXIT_SECONDS = 10
STATUSES: tuple[Status, ...] = ("passed", "failed", "not run")
JUNIT_TAGS = {"failed": "failure", "not run": "skipped"}


@dataclass(frozen=True)
class Selection:
    """Which cases to run, as `suite.cases` takes them, and the seed of their inputs."""

    device: str | None = None
    quant: str | None = None
    only: str = "*"
    seed: int = 0
    kernel: str | None = None


@dataclass(frozen=True)
class _Listing:
    """A worker's first message. One `Outcome` follows for each case that it runs."""

    case_names: list[str]
    quantizers: list[str]
    broken_plugins: dict[str, str]


def _work(pipe: Connection, selection: Selection, start: int) -> None:
    """The worker's main function: run the cases from index `start` on."""
    # Imported only here, since a card may admit one process at a time.
    from qbackend.conformance.suite import cases, chosen_quantizers
    from qbackend.core.registry import registry

    try:
        chosen = cases(selection.device, selection.quant, selection.only, selection.kernel)
    except QBackendError as error:
        pipe.send(error)
        return
    listing = _Listing(
        case_names=[case.name for case in chosen],
        quantizers=list(chosen_quantizers(selection.quant)),
        broken_plugins=registry().broken,
    )
    pipe.send(listing)
    for case in chosen[start:]:
        outcome = case.run(selection.seed)
        pipe.send(outcome)
        if outcome.status == "failed" and not outcome.detail.startswith("AssertionError"):
            break  # an error on a device can spoil every later call in its process


class _Worker:
    """The parent's side of one worker process."""

    def __init__(self, selection: Selection, start: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._start = start
        self._pipe, sending_end = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(sending_end, selection, start), daemon=True)
        self._process.start()
        sending_end.close()

    def _receive(self) -> object:
        """The next message, or None if the worker has ended or hangs."""
        try:
            return self._pipe.recv() if self._pipe.poll(CASE_SECONDS) else None
        except EOFError:
            return None

    def listing(self) -> _Listing:
        message = self._receive()
        if isinstance(message, QBackendError):
            raise message
        if not isinstance(message, _Listing):
            raise ConsistencyError("The suite's process died while loading the plugins.")
        return message

    def outcomes(self, case_names: list[str]) -> Iterator[Outcome]:
        """Each outcome as it comes, and then a failure for the case at which the worker crashed or hung, if it did."""
        next_case = self._start
        last_failed = False
        while isinstance(outcome := self._receive(), Outcome):
            yield outcome
            next_case += 1
            last_failed = outcome.status == "failed"
        self._process.join(EXIT_SECONDS)
        exit_code = self._process.exitcode
        stopped_on_purpose = exit_code == 0 and last_failed
        if next_case < len(case_names) and not stopped_on_purpose:
            ending = "hung" if exit_code is None else f"ended with code {exit_code}"
            yield Outcome(case_names[next_case], "failed", f"the process {ending}")

    def close(self) -> None:
        self._process.kill()


def run_suite(selection: Selection) -> "Verdict":
    """Run the selected cases. Whenever a worker stops early, a new one goes on from the next case."""
    outcomes: list[Outcome] = []
    advance = None
    with ExitStack() as progress:
        while True:
            with closing(_Worker(selection, start=len(outcomes))) as worker:
                listing = worker.listing()
                if advance is None:
                    advance = progress.enter_context(working("Conformance", len(listing.case_names)))
                for outcome in worker.outcomes(listing.case_names):
                    outcomes.append(outcome)
                    advance()
            if len(outcomes) >= len(listing.case_names):
                break
    for name, reason in listing.broken_plugins.items():
        outcomes.append(Outcome(f"plugin/any/any/{name}", "failed", reason))
    return Verdict(outcomes, listing.quantizers, selection.seed)


class Verdict(Result):
    """The outcomes of one run of the suite. It has passed if some case passed and none failed."""

    def __init__(self, outcomes: list[Outcome], quantizers: list[str], seed: int) -> None:
        self.outcomes = outcomes
        self.quantizers = quantizers
        self.seed = seed
        self.counts = Counter(outcome.status for outcome in outcomes)
        self.failures = [outcome for outcome in outcomes if outcome.status == "failed"]
        self.passed = self.counts["passed"] > 0 and not self.failures

    def _replay_command(self, outcome: Outcome) -> str:
        return f"qbackend conformance --seed {self.seed} --only {shlex.quote(outcome.case)}"

    def _support(self, device: str, quantizer: str) -> str:
        """How a device runs a quantizer's weights: "native", "portable", "failed" or "not run"."""
        passed_kernels = set()
        for outcome in self.outcomes:
            kind, case_device, encoding, subject, *_ = outcome.case.split("/")
            if case_device != device or encoding != quantizer:
                continue
            if outcome.status == "failed":
                return "failed"
            if kind == "kernel" and outcome.status == "passed":
                passed_kernels.add(subject)
        if not passed_kernels:
            return "not run"
        return "portable" if passed_kernels == {"portable"} else "native"

    def _support_matrix(self) -> dict[str, dict[str, str]]:
        devices = dict.fromkeys(outcome.case.split("/")[1] for outcome in self.outcomes)
        devices.pop("any", None)
        return {device: {name: self._support(device, name) for name in self.quantizers} for device in devices}

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "seed": self.seed,
            "counts": {status: self.counts[status] for status in STATUSES},
            "support": self._support_matrix(),
            "failures": [{**asdict(failure), "replay": self._replay_command(failure)} for failure in self.failures],
            "cases": [asdict(outcome) for outcome in self.outcomes],
        }

    def junit(self) -> bytes:
        """The outcomes as JUnit XML."""
        suite = ElementTree.Element(
            "testsuite",
            name="qbackend",
            tests=str(len(self.outcomes)),
            failures=str(self.counts["failed"]),
            skipped=str(self.counts["not run"]),
        )
        for outcome in self.outcomes:
            group, _, name = printable(outcome.case).rpartition("/")
            case = ElementTree.SubElement(suite, "testcase", classname=group, name=name, time=f"{outcome.seconds:.3f}")
            if outcome.status in JUNIT_TAGS:
                detail = ElementTree.SubElement(case, JUNIT_TAGS[outcome.status], message=printable(outcome.detail))
                detail.text = printable(self._replay_command(outcome))
        return ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True)

    def tables(self) -> Iterator[Table]:
        rows = [[device, *support.values()] for device, support in self._support_matrix().items()]
        yield table(["device", *self.quantizers], rows)
        for failure in self.failures:
            facts = [("failed", failure.case), ("", failure.detail), ("replay", self._replay_command(failure))]
            yield table(["", ""], facts)
        if self.counts["passed"] or self.failures:
            summary = ", ".join(f"{self.counts[status]} {status}" for status in STATUSES)
        else:
            summary = "Nothing ran, which is a failure."
        yield table([""], [[summary]])
