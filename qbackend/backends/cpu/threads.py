"""Runs the scheduler on several threads: those of torch's OpenMP runtime, if it has one.

A pool of our own would compete for the cores with that one, whose threads spin between operations.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

import torch

# Where torch's own calls end up. Except on Windows, a lookup in a library also searches those that it depends on.
OPENMP_LIBRARIES: dict[str, list[str | None]] = {
    "linux": [None, torch._C.__file__],  # None is the whole process, where a preloaded runtime comes first
    "win32": ["libiomp5md.dll"],
}
KMP_IDENT_KMPC = 2


class CompiledTask(Protocol):
    """A native function of one address."""

    address: int
    ctypes: Callable[[int], None]  # calls it from Python


class _SourceLocation(ctypes.Structure):
    """The `ident_t` that each call to LLVM's and Intel's runtimes begins with."""

    _fields_ = (("words", ctypes.c_int32 * 4), ("text", ctypes.c_char_p))


_LOCATION = _SourceLocation((0, KMP_IDENT_KMPC, 0, 0), b";unknown;unknown;0;0;;")


@cache
def _openmp_function(name: str) -> Any:
    """A function of torch's OpenMP runtime, or None."""
    for library in OPENMP_LIBRARIES.get(sys.platform, [torch._C.__file__]):
        with suppress(OSError, AttributeError):
            return getattr(ctypes.CDLL(library), name)
    return None


@cache
def openmp_region() -> Any:
    """`GOMP_parallel(function, argument, threads, flags)`, or None. LLVM's runtime has it too, except on Windows."""
    region = _openmp_function("GOMP_parallel")
    if region is not None:
        region.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return region


@cache
def yield_address() -> int:
    """That of the system's function with which a thread offers its core to others."""
    if sys.platform == "win32":
        function = ctypes.WinDLL("kernel32").SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def run_on_threads(get_scheduler: Callable[[bool], CompiledTask], header: int, count: int) -> None:
    """Call the scheduler on up to `count` threads, this one included, and return once none is running it.

    `get_scheduler(True)` must take two pointers before the header, as a "microtask" of LLVM's runtime does.
    """
    if count == 1:
        get_scheduler(False).ctypes(header)
    elif openmp_region() is not None:
        openmp_region()(get_scheduler(False).address, header, count, 0)
    elif _openmp_function("__kmpc_fork_call") is not None:
        _fork_call(get_scheduler(True), header, count)
    else:
        _run_on_own_pool(get_scheduler(False), header, count)


def _fork_call(microtask: CompiledTask, header: int, count: int) -> None:
    location = ctypes.byref(_LOCATION)
    thread = _openmp_function("__kmpc_global_thread_num")(location)
    _openmp_function("__kmpc_push_num_threads")(location, thread, count)
    fork_call = _openmp_function("__kmpc_fork_call")
    # Only the fixed arguments are listed, since Apple's processors pass the rest in another way.
    fork_call.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    fork_call(location, 1, microtask.address, ctypes.c_void_p(header))


@cache
def _own_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="qbackend")


def _run_on_own_pool(scheduler: CompiledTask, header: int, count: int) -> None:
    helpers = []
    try:
        for _ in range(count - 1):
            helpers.append(_own_pool().submit(scheduler.ctypes, header))
        scheduler.ctypes(header)
    finally:
        # One that has not started by now would find no item left.
        wait([helper for helper in helpers if not helper.cancel()])
