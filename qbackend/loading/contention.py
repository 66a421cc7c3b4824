"""Shares the processor's cores with other busy processes during a load.

After each operation, OpenMP's threads spin for milliseconds. With a core each, that is the quickest way to wait.
Without, they spin away the time of the very threads that they wait for, and every small operation takes a time slice.

The better cure is to use only as many threads as there are free cores. But that changes the order of sums, and
calibrated codes must not depend on how busy the host is. So only exact work takes a `fair_share`, and for the rest
the threads sleep between operations while they lack cores.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil
import torch

from qbackend.backends.cpu.threads import openmp_region
from qbackend.utils.threads import limited_threads

WATCH_SECONDS = 0.1  # the system counts processor time in hundredths of a second, so less would be noise
NOISE_CORES = 0.6  # less than one busy process takes


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _seconds_used_by_others(cores: set[int]) -> float:
    """The processor time that other processes have had on these cores, from an arbitrary start."""
    times = [spent for core, spent in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    total = sum(spent.user + spent.system for spent in times)
    if os.nice(0) > 0:  # otherwise, processes of low priority give way to this one
        total += sum(spent.nice for spent in times)
    return total - time.process_time()


class _SleepingTeam:
    """Idle OpenMP threads, whose mere number keeps all the others from spinning.

    GNU OpenMP reads its wait policy only at startup, but all but stops spinning while it has more threads than
    there are processors. See GOMP_SPINCOUNT in its manual.
    """

    def __init__(self, size: int) -> None:
        self._dismissed = threading.Event()
        self._leader = threading.Thread(target=self._lead, args=(size,), name="qbackend-sleeping-team", daemon=True)
        self._leader.start()

    def _lead(self, size: int) -> None:
        do_nothing = ctypes.CDLL(torch._C.__file__).omp_get_thread_num
        openmp_region()(do_nothing, None, size, 0)
        self._dismissed.wait()  # a team lives as long as the thread that started it

    def dismiss(self) -> None:
        self._dismissed.set()
        self._leader.join()


def _next_thread_count(current: int, free_cores: int, max_threads: int) -> int:
    """The threads to use next, given how many cores were free in the last interval.

    It halves and doubles, since processes that each took all the cores that look free would collide again.
    """
    if free_cores >= max_threads:
        return max_threads
    if free_cores < current:
        return max(1, min(current // 2, free_cores))
    if free_cores >= 2 * current:
        return 2 * current
    return current


class _Watcher:
    """Measures, from a thread of its own, how many cores are free, and adjusts to that."""

    def __init__(self, threads: int) -> None:
        self.max_threads = threads  # as the user set them
        self.fair_threads = threads  # for work whose results do not depend on their number
        self.threads_in_use = threads
        self.finished = threading.Event()
        self._cores = _allowed_cores()

    def _free_cores(self) -> Iterator[int]:
        """How many cores other processes have left, in each interval until the work is finished."""
        while True:
            started = time.perf_counter()
            before = _seconds_used_by_others(self._cores)
            if self.finished.wait(WATCH_SECONDS):
                return
            busy_seconds = _seconds_used_by_others(self._cores) - before
            busy_cores = busy_seconds / (time.perf_counter() - started)
            yield int(len(self._cores) - busy_cores + NOISE_CORES)

    def watch(self) -> None:
        team = None
        for free_cores in self._free_cores():
            self.fair_threads = _next_thread_count(self.fair_threads, free_cores, self.max_threads)
            lacks_cores = self.threads_in_use > max(1, free_cores)
            if lacks_cores and team is None:
                team = _SleepingTeam(len(self._cores) + 1)
            elif not lacks_cores and team is not None:
                team.dismiss()
                team = None
        if team is not None:
            team.dismiss()


_watcher: ContextVar[_Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def sharing_cores() -> Iterator[None]:
    """While the block runs, watch for other busy processes, and do not spin against them."""
    threads = torch.get_num_threads()
    if threads == 1 or openmp_region() is None:
        yield
        return
    watcher = _Watcher(threads)
    thread = threading.Thread(target=watcher.watch, name="qbackend-contention", daemon=True)
    thread.start()
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
        watcher.finished.set()
        thread.join()


@contextmanager
def fair_share() -> Iterator[None]:
    """Within `sharing_cores`, run a short piece of work on the cores that are free.

    Its results must not depend on the number of threads.
    """
    watcher = _watcher.get()
    if watcher is None:
        yield
        return
    watcher.threads_in_use = watcher.fair_threads
    try:
        with limited_threads(watcher.threads_in_use):
            yield
    finally:
        watcher.threads_in_use = watcher.max_threads
