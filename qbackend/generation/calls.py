"""Counts a model's calls by the path that ran them, and warns once of each reason for a slow one."""

import threading
import warnings
from collections import Counter
from typing import Literal

from qbackend.errors import SlowPathWarning

Path = Literal["fused", "static", "stock"]

OTHER_SEARCH = "searches with beams or an assistant run in transformers' own loop"
STOCK_MANAGER = "the continuous batching manager did not come from the model's init_continuous_batching"


class CallLog:
    """A `generate()` in qbackend's own loop is one call. In transformers' loops, each step is one."""

    def __init__(self, warns: bool = True) -> None:
        self.warns = warns
        self._lock = threading.Lock()
        self._counts: dict[str, int] = {"fused": 0, "static": 0, "stock": 0}
        self.last_fallback: str | None = None
        self.tokens: Counter[str] = Counter()  # by what the generation loop did with them
        self.batching_refusal = STOCK_MANAGER  # why the latest manager that runs the modules does so
        self._warned: set[str] = set()

    def count(self, path: Path) -> None:
        """Count one call that took `path`."""
        with self._lock:
            self._counts[path] += 1

    def count_tokens(self, **counts: int) -> None:
        with self._lock:
            self.tokens.update(counts)

    @property
    def total(self) -> int:
        return sum(self._counts.values())

    def note_fallback(self, reason: str, warn: bool) -> None:
        """Record why a call left the fast paths."""
        with self._lock:
            self.last_fallback = reason
            if not (warn and self.warns) or reason in self._warned:
                return
            self._warned.add(reason)
        warnings.warn(f"This call takes a slower path, because {reason}.", SlowPathWarning, stacklevel=2)

    def to_dict(self) -> dict[str, int | str | None]:
        """The counts by path, and the latest reason for a slow call."""
        with self._lock:
            return {**self._counts, "last_fallback": self.last_fallback}
