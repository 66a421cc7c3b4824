"""One case of the suite, and how it ends."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from qbackend.errors import first_line

Status = Literal["passed", "failed", "not run"]


class NotRunError(Exception):
    """The case does not apply, for the reason given. It is counted apart, and never as a pass."""


def require(condition: object, problem: str) -> None:
    """Fail the case unless `condition` holds. Unlike `assert`, this still checks under `python -O`."""
    if not condition:
        raise AssertionError(problem)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are identical bit for bit, NaNs included."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return torch.equal(_as_bytes(a), _as_bytes(b))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


@dataclass(frozen=True)
class Outcome:
    """How one case ended."""

    case: str
    status: Status
    detail: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Case:
    """One named check."""

    name: str  # its parts, between slashes, say what it covers
    check: Callable[[], None]

    def attempt(self, seed: int) -> None:
        """Run the check, and raise if it fails. Its inputs depend only on the seed and the case's name."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {self.name}".encode()))
            self.check()

    def run(self, seed: int) -> Outcome:
        """Run the check, and return how it ended."""
        started = time.perf_counter()
        status: Status = "passed"
        detail = ""
        try:
            self.attempt(seed)
        except NotRunError as reason:
            status = "not run"
            detail = str(reason)
        except Exception as error:
            status = "failed"
            detail = f"{type(error).__name__}: {first_line(error)}"
        return Outcome(self.name, status, detail, time.perf_counter() - started)
