"""Recording work as a CUDA graph."""

import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

Result = TypeVar("Result")

_lock = threading.Lock()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
    graph, stream, current = torch.cuda.CUDAGraph(), _stream(device), torch.cuda.current_stream(device)
    # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
    with _lock, torch.cuda.stream(stream):
        stream.wait_stream(current)
        work()  # compiles, loads and allocates what cannot be during capture
        current.wait_stream(stream)
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()

    def replay() -> Result:
        graph.replay()
        return result

    return replay
