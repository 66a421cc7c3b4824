"""One case of the suite, and how it ends."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from qbackend.errors import first_line


class NotRunError(Exception):
    """The case does not apply, for the reason given. It is counted apart, and never as a pass."""


def require(condition: object, problem: str) -> None:
    """Unlike `assert`, this still checks under `python -O`."""
    if not condition:
        raise AssertionError(problem)


@dataclass(frozen=True)
class Outcome:
    case: str
    status: str  # "passed", "failed" or "not run"
    detail: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Case:
    name: str  # its parts, between slashes, say what it covers
    check: Callable[[], None]

    def attempt(self, seed: int) -> None:
        """Raises on failure. The inputs depend on the seed and the name alone, so a case can be replayed by itself."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {self.name}".encode()))
            self.check()

    def run(self, seed: int) -> Outcome:
        started, status, detail = time.perf_counter(), "passed", ""
        try:
            self.attempt(seed)
        except NotRunError as reason:
            status, detail = "not run", str(reason)
        except Exception as error:
            status, detail = "failed", f"{type(error).__name__}: {first_line(error)}"
        return Outcome(self.name, status, detail, time.perf_counter() - started)
