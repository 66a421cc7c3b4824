"""Captures work as a CUDA graph."""

import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

Result = TypeVar("Result")

_lock = threading.Lock()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
    """Run `work` once to warm up, then capture it. The function returned replays it, into the same result tensors."""
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream(device)
    caller_stream = torch.cuda.current_stream(device)
    # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
    with _lock, torch.cuda.stream(stream):
        stream.wait_stream(caller_stream)
        work()  # compiles, loads and allocates what cannot be during capture
        caller_stream.wait_stream(stream)
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()

    def replay() -> Result:
        graph.replay()
        return result

    return replay
