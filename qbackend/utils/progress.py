"""Progress on standard error, shown only on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_lock = threading.Lock()
_display: Progress | None = None  # shared, because a terminal holds one live display


def _new_display() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def working(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a progress bar while the block runs. Yields a function that advances it by one of `total` steps."""
    global _display
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    with _lock:
        if _display is None:
            _display = _new_display()
            _display.start()
        display = _display
        task = display.add_task(description, total=total)
    try:
        yield lambda: display.advance(task)
    finally:
        with _lock:
            display.remove_task(task)
            if not display.tasks:
                display.stop()
                _display = None
