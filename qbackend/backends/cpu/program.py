"""Runs lists of compiled tasks on torch's own threads, in one parallel region.

A task is cut into items. Threads draw item numbers from one counter, and an item waits only until the
items before its task are done, never for a thread to arrive. So a thread that has lost its core to
another process holds up the rest only while it has an item in hand.
"""

import ctypes
import os
import threading
from array import array
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qbackend.backends.cpu import cgroups

# Words of a task's record. Its arguments follow.
FUNCTION, FIRST_ITEM, ITEMS, AFTER, WARM_START, WARM_BYTES, ARGUMENTS = range(7)
RECORD_WORDS = 24
# Words of a program's header. Each counter has a cache line to itself.
TOTAL, SCRATCH, SCRATCH_BYTES, THREADS_SEEN, DRAWN, DONE, HEADER_WORDS = 0, 1, 2, 3, 16, 32, 48
# A task gets the address of its thread's frame: its record, its item, and then scratch memory.
FRAME_BYTES = 64

_per_thread = threading.local()
_process = os.getpid()


@cache
def openmp_region() -> Any:
    """The entry to torch's OpenMP pool. A second pool would spin against it for the same cores."""
    with suppress(AttributeError):
        region = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        region.argtypes, region.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
        return region
    return None


@cache
def _cpu_quota() -> int:
    return cgroups.cpu_quota(os.cpu_count() or 1)


def thread_count() -> int:
    # OpenMP's threads do not survive a fork, and a region in the child would wait for them forever.
    if os.getpid() != _process or openmp_region() is None:
        return 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _cpu_quota()
    return min(torch.get_num_threads(), allowed, _cpu_quota())


@cache
def compiled(name: str, dtype: torch.dtype, *form: object) -> Any:
    from qbackend.backends.cpu.compiler import compile_task

    return compile_task(name, dtype, form)


def _scratch(size: int) -> int:
    if getattr(_per_thread, "size", 0) < size:
        _per_thread.memory, _per_thread.size = torch.empty(size, dtype=torch.uint8, device="cpu"), size
    return _per_thread.memory.data_ptr()


class Program:
    """Tasks, and the tensors that they point into. One Python thread runs it at a time."""

    def __init__(self) -> None:
        self.threads = thread_count()
        self._words = array("q", bytes(8 * HEADER_WORDS))
        self._tensors: list[Tensor] = []
        self._after = 0

    def address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._tensors.append(tensor)
        return tensor.data_ptr()

    def add(
        self,
        task: Any,
        items: int,
        *arguments: int,
        scratch: int = 0,
        alongside: bool = False,
        warm: Tensor | None = None,
    ) -> None:
        """Append a task. It waits for all earlier ones, unless it runs `alongside` the last.

        While an item waits, it fetches the start of its share of `warm` into the cache.
        """
        words = self._words
        first = words[TOTAL]
        self._after = self._after if alongside else first
        warm_start, warm_bytes = (0, 0) if warm is None else (warm.data_ptr(), warm.nbytes)
        words.extend((task.address, first, items, self._after, warm_start, warm_bytes, *arguments))
        words.extend((0,) * (RECORD_WORDS - ARGUMENTS - len(arguments)))
        words[TOTAL] = first + items
        words[SCRATCH_BYTES] = max(words[SCRATCH_BYTES], FRAME_BYTES + scratch + -scratch % FRAME_BYTES)

    def run(self) -> None:
        words, worker = self._words, compiled("scheduler.work", torch.float32)
        threads = thread_count() if words[TOTAL] > 1 else 1
        words[SCRATCH] = _scratch(threads * words[SCRATCH_BYTES])
        words[THREADS_SEEN] = words[DRAWN] = words[DONE] = 0
        if threads == 1:
            worker.ctypes(words.buffer_info()[0])
        else:
            openmp_region()(worker.address, words.buffer_info()[0], threads, 0)
