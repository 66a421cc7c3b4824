"""Times a request's steps, to learn how long a draft is worth verifying."""

import statistics
import time
from collections import deque

FIRST_GUESS = 0.15
FIRST_GUESS_ROWS = 4.0  # it weighs as much as so many timed rows
LEAST_COST = 0.02
DECAY = 0.95


class RowCost:
    """What one more token adds to a step, as a share of a step of one.

    It is next to nothing where weights take longer to read than to multiply, and large for experts or a busy CPU.
    """

    def __init__(self) -> None:
        self._single_seconds: deque[float] = deque(maxlen=5)
        self._extra_cost = FIRST_GUESS * FIRST_GUESS_ROWS
        self._extra_rows = FIRST_GUESS_ROWS
        self._timed_rows = 0  # of the step that is being timed, if one is
        self._started = 0.0

    @property
    def value(self) -> float:
        return max(self._extra_cost / self._extra_rows, LEAST_COST)

    def start(self, rows: int) -> None:
        self._timed_rows = rows
        self._started = time.perf_counter()

    def stop(self) -> None:
        if self._timed_rows:
            self.note(self._timed_rows, time.perf_counter() - self._started)
        self._timed_rows = 0

    def note(self, rows: int, seconds: float) -> None:
        if rows == 1:
            self._single_seconds.append(seconds)
        elif self._single_seconds:
            # No row costs more than a step, so a longer time was an interruption.
            cost = min(seconds / statistics.median(self._single_seconds), rows)
            self._extra_cost = DECAY * self._extra_cost + cost - 1
            self._extra_rows = DECAY * self._extra_rows + rows - 1
