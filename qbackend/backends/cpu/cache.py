"""Keeps compiled tasks on disk under a checksum. Numba's own files have none, and it runs whatever they hold."""

import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import llvmlite
import numba
from numba.core import caching, serialize

CHECKSUM_BYTES = hashlib.sha256().digest_size


class _CheckedFiles:
    """Takes the place of Numba's index and data files.

    An entry is one file, named after its key and replaced in one step, so processes need no lock.
    """

    def __init__(self, folder: Path, task_name: str) -> None:
        self._folder = folder
        self._task_name = task_name

    def _path(self, key: object) -> Path:
        identity = repr((key, numba.__version__, llvmlite.__version__, sys.implementation.cache_tag))
        digest = hashlib.sha256(identity.encode()).hexdigest()
        return self._folder / f"{self._task_name}.{digest[:16]}.nbc"

    def load(self, key: object) -> object:
        """The entry, or None if it is missing or damaged. Numba then compiles the task and saves it."""
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] != _checksum(path, payload):
            return None
        return pickle.loads(payload)

    def save(self, key: object, entry: object) -> None:
        """Write the entry after its checksum, if the folder allows it."""
        path = self._path(key)
        payload = serialize.dumps(entry)
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        with suppress(OSError):  # a full disk costs only the next process's time
            try:
                draft.write_bytes(_checksum(path, payload) + payload)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)


def _checksum(path: Path, payload: bytes) -> bytes:
    # With the name, so that another task's intact file does not pass.
    return hashlib.sha256(path.name.encode() + payload).digest()


class CheckedCache(caching.FunctionCache):
    """The cache of one task, in the folder that Numba chooses. The task's name must change whenever its code does."""

    def __init__(self, task: Callable[[int], None]) -> None:
        super().__init__(task)
        self._cache_file = _CheckedFiles(Path(self.cache_path), task.__qualname__)
