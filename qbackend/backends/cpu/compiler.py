"""Compiles tasks through Numba, which also keeps them on disk for each processor model.

Numba compiles none of the tasks' Python. It is given a stub whose whole body is one intrinsic, and while
it lowers that intrinsic, the task's function runs and emits the IR.
"""

import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import numba
import torch
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.types.misc import StringLiteral
from numba.core.types.scalars import Integer
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from qbackend.backends.cpu.cache import CheckedCache
from qbackend.backends.cpu.isa import instruction_set
from qbackend.backends.cpu.vectors import Emitter, Value
from qbackend.plugin import working

MICROTASK = "scheduler.microtask"  # the one function that is given two pointers before its address

# Each task's emitting function, by its key: a stub can pass a string to the intrinsic, but not a function.
_emitters: dict[str, Callable[[ir.IRBuilder, ir.Value], None]] = {}
# Two threads can compile the same task, and programs then hold the bare addresses of both copies.
_keep_alive: list[CFunc] = []
_lock = threading.Lock()


@intrinsic(prefer_literal=True)
def _task_body(_: Context, key: StringLiteral, frame: Integer) -> tuple[Signature, Callable[..., ir.Value]]:
    emit = _emitters[key.literal_value]

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]) -> ir.Value:
        emit(builder, arguments[1])
        return context.get_dummy_value()

    return numba.void(key, frame), lower


@cache
def _source_digest() -> bytes:
    """A hash of this package's source. The disk cache knows a task only by its key, so that includes this."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


@cache
def compile_task(name: str, dtype: torch.dtype, constants: tuple[Hashable, ...]) -> CFunc:
    """Compile the function `name` of the `tasks` package, given as "module.function", or load it from disk."""
    module_name, function_name = name.split(".")
    function = getattr(import_module(f"{__package__}.tasks.{module_name}"), function_name)
    variant = repr((name, dtype, constants, instruction_set()))
    digest = hashlib.sha256(_source_digest() + variant.encode()).hexdigest()
    key = f"{function_name}_{digest[:16]}"

    def emit(builder: ir.IRBuilder, frame: ir.Value) -> None:
        function(Emitter(builder, instruction_set(), dtype), Value(builder, frame), *constants)

    def task_stub(frame: int) -> None:
        _task_body(key, frame)

    def microtask_stub(_thread: int, _thread_in_team: int, frame: int) -> None:
        _task_body(key, frame)

    stub: Callable[..., None] = microtask_stub if name == MICROTASK else task_stub
    arguments = (numba.int64,) * stub.__code__.co_argcount
    _emitters[key] = emit
    stub.__qualname__ = key
    with _lock, working("Compiling CPU kernels"):
        # What `numba.cfunc` does, with another cache.
        compiled = CFunc(stub, (arguments, numba.void), locals={}, options={})
        with suppress(RuntimeError):  # Numba found no folder that it can write to
            compiled._cache = CheckedCache(stub)  # type: ignore[attr-defined]
        compiled.compile()
    _keep_alive.append(compiled)
    return compiled
