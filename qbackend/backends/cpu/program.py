"""Runs a list of compiled tasks on torch's own threads, in one OpenMP parallel region.

A program is the CPU's counterpart of a CUDA graph: a whole decode step can run without returning to Python.

    task      a compiled function with its arguments, like a kernel launch
    item      one call of that function, which does a slice of the work, like a thread block
    program   tasks in order, whose items are numbered consecutively

Threads draw item numbers from one counter. An item waits only until the items before its task are done,
never for a thread to arrive at a barrier. So a thread that has lost its core to another process holds up
the rest only while it has an item in hand. `tasks/scheduler.py` is the loop that each thread runs.

A program is one array of 64-bit words, which this module writes and the scheduler reads:

    | header | record of task 0 | record of task 1 | ...

Each thread also has a frame, whose address is the one argument of a task's function:

    byte 0                  8                           64
    | address of the record | item's index in its task | the task's scratch memory ...
"""

import os
import struct
import threading
from array import array
from collections.abc import Hashable
from functools import cache
from typing import cast

import torch
from torch import Tensor

from qbackend.backends.cpu import cgroups
from qbackend.backends.cpu.threads import CompiledTask, run_on_threads, yield_address

# The words of the header. The three busy ones each have a cache line to themselves.
TOTAL_ITEMS = 0
FRAMES = 1  # the address of the threads' frames
FRAME_BYTES = 2  # the size of each
THREADS_STARTED = 3
YIELD_FUNCTION = 4
ITEMS_DRAWN = 16
ITEMS_DONE = 32
ITEMS_RELEASED = 48  # what `ITEMS_DONE` was when it last reached a task's `WAIT_FOR`
HEADER_WORDS = 64

# The words of a task's record.
FUNCTION = 0
FIRST_ITEM = 1
NUM_ITEMS = 2
WAIT_FOR = 3  # how many items must be done before this task's may start
RELEASE_AT = 4  # what the first later task that waits for this one waits for
PREFETCH_START = 5
PREFETCH_BYTES = 6
ARGUMENTS = 7  # from here to the end
RECORD_WORDS = 48

# Byte offsets in a frame, after the address of the record.
ITEM_OFFSET = 8
SCRATCH_OFFSET = 64

_per_thread = threading.local()
_importing_process = os.getpid()


@cache
def _cpu_quota() -> int:
    return cgroups.cpu_quota(os.cpu_count() or 1)


def thread_count() -> int:
    """The threads that a program runs on: torch's number, within the process's affinity and CPU quota."""
    # A pool's threads do not survive a fork, and the child would wait for them forever.
    if os.getpid() != _importing_process:
        return 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _cpu_quota()
    return min(torch.get_num_threads(), allowed, _cpu_quota())


@cache
def get_task(name: str, dtype: torch.dtype, *constants: Hashable) -> CompiledTask:
    """The function `name` of the `tasks` package, as "module.function", compiled on first use."""
    from qbackend.backends.cpu.compiler import compile_task  # imports Numba, which is slow

    return cast(CompiledTask, compile_task(name, dtype, constants))


def _scheduler(is_microtask: bool) -> CompiledTask:
    return get_task("scheduler.microtask" if is_microtask else "scheduler.work", torch.float32)


def float_argument(number: float) -> int:
    """A float32's bits as a task's argument, which `Item.next_floats` reads."""
    return int.from_bytes(struct.pack("<f", number), "little")


def _frame_memory(size: int) -> int:
    """The address of at least `size` bytes, which all programs of the calling Python thread reuse."""
    if getattr(_per_thread, "size", 0) < size:
        _per_thread.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        _per_thread.size = size
    return _per_thread.memory.data_ptr()


class Program:
    """A list of tasks, and the tensors that they point into. One Python thread runs it at a time."""

    def __init__(self) -> None:
        self.threads = thread_count()
        self._words = array("q", bytes(8 * HEADER_WORDS))
        self._tensors: list[Tensor] = []
        self._wait_for = 0
        self._concurrent_records: list[int] = []  # where those of the latest tasks that run side by side begin
        self._workspace: Tensor | None = None

    def address(self, tensor: Tensor | None) -> int:
        """A tensor's address, or 0 for None, as a task's argument. The program keeps the tensor alive."""
        if tensor is None:
            return 0
        self._tensors.append(tensor)
        return tensor.data_ptr()

    def workspace(self, size: int) -> Tensor:
        """At least `size` bytes for one operation's tasks to pass on to each other. Later operations reuse them."""
        if self._workspace is None or len(self._workspace) < size:
            self._workspace = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._workspace

    def add(
        self,
        task: CompiledTask,
        num_items: int,
        *arguments: int,
        scratch_bytes: int = 0,
        concurrent: bool = False,
        prefetch: Tensor | None = None,
    ) -> None:
        """Append a task, which reads `arguments` in this order with `Item.next_arguments`.

        It waits for all earlier tasks. If `concurrent`, it waits only for what the previous task waits for.
        While an item waits, it fetches the start of its slice of `prefetch` into the cache.
        """
        assert len(arguments) <= RECORD_WORDS - ARGUMENTS
        words = self._words
        first_item = words[TOTAL_ITEMS]
        if not concurrent:
            self._wait_for = first_item
            self._concurrent_records.clear()
        self._concurrent_records.append(len(words))
        if prefetch is None:
            prefetch_start = prefetch_bytes = 0
        else:
            prefetch_start = prefetch.data_ptr()
            prefetch_bytes = prefetch.nbytes
        words.extend((task.address, first_item, num_items, self._wait_for, 0, prefetch_start, prefetch_bytes))
        words.extend(arguments)
        words.extend((0,) * (RECORD_WORDS - ARGUMENTS - len(arguments)))
        words[TOTAL_ITEMS] = first_item + num_items
        for record in self._concurrent_records:
            words[record + RELEASE_AT] = words[TOTAL_ITEMS]
        padding = -scratch_bytes % 64  # so that no two threads' frames meet in a cache line
        words[FRAME_BYTES] = max(words[FRAME_BYTES], SCRATCH_OFFSET + scratch_bytes + padding)

    def run(self) -> None:
        """Run every task, and return when all are done. A program can be run again."""
        words = self._words
        if words[TOTAL_ITEMS] == 0:
            return
        threads = thread_count() if words[TOTAL_ITEMS] > 1 else 1
        words[FRAMES] = _frame_memory(threads * words[FRAME_BYTES])
        words[YIELD_FUNCTION] = yield_address()
        words[THREADS_STARTED] = words[ITEMS_DRAWN] = words[ITEMS_DONE] = words[ITEMS_RELEASED] = 0
        header, _ = words.buffer_info()
        run_on_threads(_scheduler, header, threads)
