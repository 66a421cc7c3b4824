"""Compiles tasks through Numba, which also keeps them on disk for each processor model."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from qbackend.backends.cpu.cache import CheckedCache
from qbackend.backends.cpu.isa import instruction_set
from qbackend.backends.cpu.vectors import Emitter, Value
from qbackend.plugin import working

_recipes: dict[str, tuple[Callable[..., None], torch.dtype, tuple[object, ...]]] = {}
_lock = threading.Lock()


@intrinsic(prefer_literal=True)
def _emit(_: Any, key: Any, frame: Any) -> Any:
    write, dtype, form = _recipes[key.literal_value]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        write(Emitter(builder, instruction_set(), dtype), Value(builder, arguments[1]), *form)
        return context.get_dummy_value()

    return numba.void(key, frame), generate


@cache
def _source_digest() -> bytes:
    # The cache knows a task only by its key, so every file that writes code goes into that.
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))).digest()


@cache
def compile_task(name: str, dtype: torch.dtype, form: tuple[object, ...]) -> Any:
    """Compile the function `name` of the `tasks` package, as `module.function`, for the constants in `form`."""
    module, function = name.split(".")
    write = getattr(import_module(f"{__package__}.tasks.{module}"), function)
    digest = hashlib.sha256(_source_digest() + repr((name, dtype, form, instruction_set())).encode())
    key = f"{function}_{digest.hexdigest()[:16]}"
    _recipes[key] = write, dtype, form

    def task(frame: int) -> None:
        _emit(key, frame)

    task.__qualname__ = key
    with _lock, working("Compiling CPU kernels"):
        # What `numba.cfunc` does, with another cache.
        compiled = CFunc(task, ((numba.int64,), numba.void), locals={}, options={})
        with suppress(RuntimeError):  # Numba found no folder that it can write to
            compiled._cache = CheckedCache(task)  # type: ignore[attr-defined]
        compiled.compile()
    _keep_alive.append(compiled)
    return compiled


_keep_alive: list[Any] = []  # two threads can compile one task; programs hold bare addresses of both
