"""A pytest plugin under which every CPU task is compiled for 64-bit Arm with NEON, and runs in qemu-user.

Emulated torch would take many minutes, so Python, torch and the references stay native. The guest is a small server
that calls functions for us. It shares one file of memory with us, through which each program's tensors are copied:

    | mailbox | text | the program's words | frames | a slot for each storage that the program points into ...
"""

import atexit
import ctypes
import mmap
import platform
import subprocess
import tempfile
import threading
from array import array
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from cross_compiling import INSTRUCTION_SETS, optimized, task_module
from llvmlite import ir

from qbackend.backends.cpu import compiler, isa, program
from qbackend.backends.cpu.vectors import I64

SYSROOT = "/usr/aarch64-linux-gnu"  # of Debian's libc6-arm64-cross
BASE = 2**36  # the shared memory's address in the guest
SIZE = 2**32  # the file is sparse
# Offsets in it.
TEXT = 2**12
THREAD_IDS = 2**13
WORDS = 2**16
FRAMES = 2**24
SLOTS = 2**28
# The words of the mailbox: a function, four arguments, its result, and two functions that the guest announces.
RESULT = 5
DLOPEN = 6
DLSYM = 7
RTLD_NOW = 2


def server_module(descriptor):
    """Maps the memory. Then for each byte that it reads, it makes the mailbox's call and writes a byte back."""
    module = ir.Module()

    def libc(name, count):
        return ir.Function(module, ir.FunctionType(I64, [I64] * count), name)

    def word(index):
        return builder.inttoptr(I64(BASE + 8 * index), I64.as_pointer())

    start = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "_start")
    builder = ir.IRBuilder(start.append_basic_block())
    wait, serve, leave = (start.append_basic_block() for _ in range(3))
    map_shared_fixed = 0x11
    arguments = (BASE, SIZE, mmap.PROT_READ | mmap.PROT_WRITE, map_shared_fixed, descriptor, 0)
    builder.call(libc("mmap", 6), list(map(I64, arguments)))
    builder.store(builder.ptrtoint(libc("dlopen", 2), I64), word(DLOPEN))
    builder.store(builder.ptrtoint(libc("dlsym", 2), I64), word(DLSYM))
    builder.branch(wait)

    builder.position_at_end(wait)
    one_byte = [I64(BASE + TEXT - 1), I64(1)]
    builder.call(libc("write", 3), [I64(1), *one_byte])
    received = builder.call(libc("read", 3), [I64(0), *one_byte])
    builder.cbranch(builder.icmp_signed(">", received, I64(0)), serve, leave)

    builder.position_at_end(serve)
    function, *arguments = (builder.load(word(index)) for index in range(RESULT))
    callee = builder.inttoptr(function, ir.FunctionType(I64, [I64] * 4).as_pointer())
    builder.store(builder.call(callee, arguments), word(RESULT))
    builder.branch(wait)

    builder.position_at_end(leave)
    builder.call(libc("_exit", 1), [I64(0)])
    builder.unreachable()
    return module


class Guest:
    """The emulated process. It ends when ours closes its input."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.libraries = 0
        self.programs = 0
        with tempfile.TemporaryFile() as file:
            file.truncate(SIZE)
            self.memory = mmap.mmap(file.fileno(), SIZE)
            server = self.link(server_module(file.fileno()), "--dynamic-linker=/lib/ld-linux-aarch64.so.1")
            # The oldest kind of core, so that no later instruction goes unnoticed.
            command = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", SYSROOT, server]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self.process = subprocess.Popen(command, pass_fds=[file.fileno()], cwd=self.folder.name, **pipes)
        atexit.register(self.process.communicate)
        self.host_base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.mailbox = memoryview(self.memory)[:TEXT].cast("q")
        self.wait()

    def link(self, module, option):
        machine, parsed = optimized("neon", module)
        self.libraries += 1
        path = Path(self.folder.name, str(self.libraries))
        path.with_suffix(".o").write_bytes(machine.emit_object(parsed))
        inputs = [
            path.with_suffix(".o"),
            f"{SYSROOT}/lib/libc.so.6",
            f"{SYSROOT}/lib/libm.so.6",
            f"-rpath-link={SYSROOT}/lib",
        ]
        subprocess.run(["aarch64-linux-gnu-ld", option, "--no-undefined", "-o", path, *inputs], check=True)
        return path

    def wait(self):
        if not self.process.stdout.read(1):
            pytest.exit(f"The Arm process died with the status {self.process.wait()}.", returncode=1)

    def call(self, function, *arguments):
        self.mailbox[: 1 + len(arguments)] = array("q", (function, *arguments))
        self.process.stdin.write(b".")
        self.wait()
        return self.mailbox[RESULT]

    def text(self, value):
        encoded = f"{value}\0".encode()
        self.memory[TEXT : TEXT + len(encoded)] = encoded
        return BASE + TEXT

    def symbol(self, name, library=0):
        address = self.call(self.mailbox[DLSYM], library, self.text(name))
        assert address, name
        return address

    def load(self, module):
        library = self.call(self.mailbox[DLOPEN], self.text(self.link(module, "-shared")), RTLD_NOW)
        return self.symbol("task", library)

    def run_on_threads(self, function, argument, count):
        ids = [THREAD_IDS + 8 * index for index in range(count - 1)]
        for offset in ids:
            self.call(self.symbol("pthread_create"), BASE + offset, 0, function, argument)
        self.call(function, argument)
        for offset in ids:
            self.call(self.symbol("pthread_join"), int.from_bytes(self.memory[offset : offset + 8], "little"), 0)
        self.programs += 1


guest = Guest()
lock = threading.RLock()


@cache
def compile_task(name, dtype, constants):
    with lock:
        return SimpleNamespace(address=guest.load(task_module("neon", name, dtype, *constants)))


def address(self, tensor):
    """The tensor's address in the guest. Its whole storage gets a slot, so views and guard bytes stay in place."""
    if tensor is None:
        return 0
    self._tensors.append(tensor)
    storage = tensor.untyped_storage()
    slots = vars(self).setdefault("slots", {})
    memory = (storage.data_ptr(), storage.nbytes())
    if memory not in slots:
        end = vars(self).get("end_of_slots", SLOTS)
        slots[memory] = end + (storage.data_ptr() - end) % 64  # aligned as it is here
        self.end_of_slots = slots[memory] + storage.nbytes()
        assert self.end_of_slots <= SIZE
    return BASE + slots[memory] + tensor.storage_offset() * tensor.itemsize


def run(self):
    words = self._words[:]
    threads = program.thread_count()
    slots = vars(self).get("slots", {})
    assert WORDS + 8 * len(words) <= FRAMES
    assert FRAMES + threads * words[program.FRAME_BYTES] <= SLOTS
    with lock:
        words[program.THREADS_STARTED] = 0
        words[program.FRAMES] = BASE + FRAMES
        words[program.YIELD_FUNCTION] = guest.symbol("sched_yield")
        guest.memory[WORDS : WORDS + 8 * len(words)] = words.tobytes()
        for (start, size), offset in slots.items():
            ctypes.memmove(guest.host_base + offset, start, size)
        guest.run_on_threads(program._scheduler(is_microtask=False).address, BASE + WORDS, threads)
        for (start, size), offset in slots.items():
            ctypes.memmove(start, guest.host_base + offset, size)
        self._words[program.THREADS_STARTED] = memoryview(guest.memory)[WORDS:].cast("q")[program.THREADS_STARTED]


compiler.compile_task = compile_task
program.Program.address = address
program.Program.run = run
isa.instruction_set.cache_clear()
with mock.patch.object(platform, "machine", return_value="aarch64"), mock.patch("numba.core.config.CPU_FEATURES", ""):
    assert isa.instruction_set() is INSTRUCTION_SETS["neon"]  # and it is cached from here on


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that passes must have run Arm code."""
    before = guest.programs
    result = yield
    assert guest.programs > before
    return result
