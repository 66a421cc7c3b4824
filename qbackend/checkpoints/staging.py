"""Writes files into a folder all together, or not at all."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from qbackend.errors import CheckpointError, first_line

# What an earlier save may have left, and a reader would prefer to the new files or mix with them.
STALE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(hf_)?quant(ize)?_config\.json")

Moves = list[tuple[Path, Path]]  # each is (source, target)


def require_writable(directory: Path) -> None:
    """Raise `CheckpointError` if nothing can be saved to a folder, so that no long job finds that out at its end."""
    with _staging_folder(directory) as staging:
        (staging / "probe").write_bytes(b"\0")


def replace_files(directory: Path, write: Callable[[Path], Moves | None]) -> None:
    """Have `write` fill a new folder, then move its files into `directory`. A failure leaves that as it was.

    `write` may return moves to be made first, which are undone with the rest.
    """
    with _staging_folder(directory) as staging:
        new = staging / "new"
        old = staging / "old"
        new.mkdir()
        old.mkdir()
        moves = dict(write(new) or [])
        _flush_to_disk(new)
        new_names = sorted(path.name for path in new.iterdir())
        # The old files go into the staging folder, and are deleted with it.
        for path in directory.iterdir():
            if path.name in new_names or STALE.fullmatch(path.name):
                moves.setdefault(path, old / path.name)
        for name in new_names:
            moves[new / name] = directory / name
        _move_all(list(moves.items()))


def _flush_to_disk(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextmanager
def _staging_folder(directory: Path) -> Iterator[Path]:
    """A temporary folder inside `directory`. Any folder made on the way to it is removed if it stays empty."""
    missing = [folder for folder in (directory, *directory.parents) if not os.path.lexists(folder)]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=directory) as staging:
            yield Path(staging)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot save to {str(directory)!r}, which is unchanged: {first_line(error)}") from error
    finally:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()


def _move_all(moves: Moves) -> None:
    """Make the moves in order. On any failure or interrupt, undo those that were made."""
    try:
        for source, target in moves:
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        raise
