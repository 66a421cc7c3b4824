"""Records a step's tasks, so that it can be run again without its Python.

Ordinarily each operation's tasks run at once, as a program of their own. While a step is recorded, they all go into
one program, so replaying the step is one native call. Plain torch code cannot be a task, so it splits the recording:

    program -> result.copy_(work()) -> program -> ...

Later tasks hold the address of `result`, which is why each replay copies into it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from qbackend.backends.cpu.program import Program


class _Recording:
    def __init__(self) -> None:
        self.stages: list[Callable[[], object]] = []
        self.program = Program()  # the one being added to, which is not yet a stage

    def end_program(self) -> Program:
        ended = self.program
        self.stages.append(ended.run)
        self.program = Program()
        return ended


class _ThreadState(threading.local):
    recording: _Recording | None = None


_thread = _ThreadState()


@contextmanager
def _recording_into(recording: _Recording | None) -> Iterator[None]:
    previous = _thread.recording
    _thread.recording = recording
    try:
        yield
    finally:
        _thread.recording = previous


@contextmanager
def current_program() -> Iterator[Program]:
    """The program being recorded, or else a new one that runs when the block ends."""
    if _thread.recording is not None:
        yield _thread.recording.program
        return
    program = Program()
    yield program
    program.run()


def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A function that repeats `step`. Recording runs only what comes up to its last `run_torch`."""
    recording = _Recording()
    with _recording_into(recording):
        result = step()
    recording.end_program()

    def replay() -> Tensor:
        for stage in recording.stages:
            stage()
        return result

    return replay


def run_torch(work: Callable[[], Tensor]) -> Tensor:
    """Run `work`, and make it a stage of the recording if there is one."""
    recording = _thread.recording
    if recording is None:
        return work()
    # Only running it tells its result's shape, and it must not be given memory that nothing has written.
    recording.end_program().run()
    with _recording_into(None):
        first_result = work()
    with torch.inference_mode(False):  # so that a replay may write to it in either mode
        result = first_result.detach().clone(memory_format=torch.contiguous_format)
    recording.stages.append(lambda: result.copy_(work().detach()))
    return result
