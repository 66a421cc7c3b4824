"""Keeps torch's threads from spinning while other processes need their cores.

After each operation, OpenMP's threads spin for milliseconds. With a core each, that is the quickest way to wait.
Without, they spin away the time of the very threads that they wait for, and every small operation takes a time slice.

GNU OpenMP reads its wait policy only at startup, but all but stops spinning while it has more threads than there
are processors (see GOMP_SPINCOUNT in its manual). So a team of sleeping threads turns spinning off for as long as
it lives. Fewer threads would help too, but then sums, and so calibrated codes, would depend on how busy the host is.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from qbackend.backends.cpu.program import openmp_region

WATCH_SECONDS = 0.1  # the system counts processor time in hundredths of a second, so less would be noise
SLEEP_SECONDS = 0.5  # between looks at whether the other processes have finished
CONTENDED_CORES = 0.6  # less than one busy process takes, and more than the noise


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _seconds_used_by_others(cores: set[int]) -> float:
    """The processor time that other processes have had on these cores, from an arbitrary start."""
    times = psutil.cpu_times(percpu=True)
    return sum(spent.user + spent.system for core, spent in enumerate(times) if core in cores) - time.process_time()


class _Watcher:
    def __init__(self, threads: int) -> None:
        self.finished = threading.Event()
        self._cores = _allowed_cores()
        self._spare_cores = len(self._cores) - threads

    def _is_contended(self, seconds: float) -> bool:
        """Wait, and say whether torch's threads lacked cores meanwhile. False as soon as the work has finished."""
        started = time.perf_counter()
        before = _seconds_used_by_others(self._cores)
        if self.finished.wait(seconds):
            return False
        taken = (_seconds_used_by_others(self._cores) - before) / (time.perf_counter() - started)
        return taken - self._spare_cores > CONTENDED_CORES

    def _hold_sleeping_team(self) -> None:
        """A team lives as long as the thread that started it."""
        do_nothing = ctypes.CDLL(torch._C.__file__).omp_get_thread_num
        openmp_region()(do_nothing, None, len(self._cores) + 1, 0)
        contended = True
        while contended:
            contended = self._is_contended(SLEEP_SECONDS)

    def watch(self) -> None:
        while not self.finished.is_set():
            if self._is_contended(WATCH_SECONDS):
                holder = threading.Thread(target=self._hold_sleeping_team, name="qbackend-sleeping-team", daemon=True)
                holder.start()
                holder.join()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """While the block runs and other processes compete for the cores, torch's threads sleep between operations."""
    threads = torch.get_num_threads()
    if threads == 1 or openmp_region() is None:
        yield
        return
    watcher = _Watcher(threads)
    thread = threading.Thread(target=watcher.watch, name="qbackend-contention", daemon=True)
    thread.start()
    try:
        yield
    finally:
        watcher.finished.set()
        thread.join()
