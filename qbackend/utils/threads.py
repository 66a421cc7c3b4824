"""Limits torch's threads for the calling thread alone. `torch.set_num_threads` would reach other threads too."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def _setter(name: str) -> Callable[[int], int]:
    """A function of one of torch's libraries, or one that does nothing if this build lacks the library."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, lambda _: 0)


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """While the block runs, this thread's operations on the CPU use at most `count` threads."""
    previous = torch.get_num_threads()
    if count >= previous:
        yield
        return
    set_for_openmp = _setter("omp_set_num_threads")
    set_for_mkl = _setter("MKL_Set_Num_Threads_Local")
    set_for_openmp(count)
    previous_for_mkl = set_for_mkl(count)
    try:
        yield
    finally:
        set_for_mkl(previous_for_mkl)
        set_for_openmp(previous)
