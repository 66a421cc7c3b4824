"""The CPU backend. Numba is imported only when a kernel is first needed."""

import platform

import psutil
import torch

from qbackend.backends.cpu import cgroups
from qbackend.backends.cpu.isa import instruction_set
from qbackend.backends.cpu.kernel import VectorKernel
from qbackend.backends.cpu.operations import CpuOperations
from qbackend.backends.cpu.program import thread_count
from qbackend.plugin import Backend, DeviceInfo, Kernel, Operations, hookimpl

qbackend_api = 1


class CpuBackend(Backend):
    name = "cpu"
    priority = 0

    def devices(self) -> list[DeviceInfo]:
        name = f"{platform.machine()} {instruction_set().name}, {thread_count()} threads"
        return [DeviceInfo(torch.device("cpu"), name, cgroups.total_memory(psutil.virtual_memory().total))]

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return (torch.bfloat16, torch.float32) if instruction_set().has_bf16_dot else (torch.float32,)

    def free_memory(self, device: torch.device) -> int:
        return cgroups.free_memory(psutil.virtual_memory().available)

    def operations(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
        return CpuOperations(dtype)


@hookimpl
def qbackend_backends() -> list[Backend]:
    return [CpuBackend()]


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    return [VectorKernel()]
