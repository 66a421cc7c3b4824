"""The CPU backend: SIMD kernels that are generated as LLVM IR and compiled for the host on first use.

    kernel.py, operations.py   turn matmuls and the fused step's operations into tasks
    adapters.py, attention.py, dense.py, experts.py, recurrent.py
                               do so for the larger operations; arguments.py has what they share
    program.py                 runs a list of tasks on torch's threads
    recording.py               keeps a step's programs, to run them again
    layout.py, integers.py     how weights are packed, and how the integer kernel rounds
    vectors.py                 the language that tasks are written in; read it before `tasks/`
    tasks/                     the kernels themselves
    compiler.py, cache.py      compile tasks through Numba, and keep them on disk
    isa.py, cgroups.py         what the processor and the container offer

Numba is imported only when it is first needed.
"""

import platform

import psutil
import torch

from qbackend.backends.cpu import cgroups
from qbackend.backends.cpu.isa import instruction_set
from qbackend.backends.cpu.kernel import IntegerKernel, VectorKernel
from qbackend.backends.cpu.operations import CpuOperations
from qbackend.backends.cpu.program import thread_count
from qbackend.plugin import Backend, DeviceInfo, Kernel, Operations, hookimpl

qbackend_api = 1


class CpuBackend(Backend):
    """The host's processors and memory, within any container's limits."""

    name = "cpu"
    priority = 0

    def devices(self) -> list[DeviceInfo]:
        name = f"{platform.machine()} {instruction_set().name}, {thread_count()} threads"
        memory = cgroups.total_memory(psutil.virtual_memory().total)
        return [DeviceInfo(torch.device("cpu"), name, memory)]

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        if instruction_set().has_bf16_dot:
            return (torch.bfloat16, torch.float32)
        return (torch.float32,)

    def free_memory(self, device: torch.device) -> int:
        return cgroups.free_memory(psutil.virtual_memory().available)

    def operations(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
        return CpuOperations(dtype)


@hookimpl
def qbackend_backends() -> list[Backend]:
    return [CpuBackend()]


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    return [IntegerKernel(), VectorKernel()]
