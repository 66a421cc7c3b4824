"""The CUDA backend. Triton is imported only when a kernel is first needed.

`kernel` and `operations` are what the rest of qbackend calls. Both go through `matmul`, which selects one of the
Triton kernels in `programs`, for `matmul_launches` to size by `tilings` and launch. In the fused step, `linear` puts
`lora` and `fp8` around it. `activations`, `attention`, `experts`, `grouping`, `latent`, `norms` and `recurrent` launch
the step's other kernels. `layout` describes how weights lie in memory, and `cards` what each GPU can run.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import psutil
import torch

from qbackend.backends.cuda.cards import card, triton_refusal, triton_version
from qbackend.backends.cuda.expert_cache import CudaExpertFetcher, pin
from qbackend.backends.cuda.graphs import Result, capture
from qbackend.backends.cuda.kernel import FP8MatmulKernel, TritonKernel
from qbackend.backends.cuda.precompile import compile_in_parallel
from qbackend.backends.cuda.warm_up import finish_warm_up, start_warm_up
from qbackend.plugin import Backend, BackendUnavailableError, DeviceInfo, ExpertFetcher, Kernel, Operations, hookimpl

qbackend_api = 1

PCIE_5_RATE = 64e9  # bytes a second over sixteen lanes
OLDEST_THREADED_TRITON = (3, 5)  # the first that is made to compile on several threads at once


class CudaBackend(Backend):
    """GPUs that torch drives through `torch.cuda`."""

    name = "cuda"
    priority = 100
    runs_ahead = True

    def devices(self) -> list[DeviceInfo]:
        if not torch.backends.cuda.is_built():
            raise BackendUnavailableError(f"torch {torch.__version__} was built without CUDA")
        if not torch.cuda.is_available():
            raise BackendUnavailableError("torch sees no GPU; check the driver and CUDA_VISIBLE_DEVICES")
        devices = []
        for index in range(torch.cuda.device_count()):
            properties = torch.cuda.get_device_properties(index)
            devices.append(DeviceInfo(torch.device("cuda", index), properties.name, properties.total_memory))
        return devices

    def acquire(self, device: torch.device) -> None:
        card(device)  # which raises if it is to imitate a GPU that it cannot

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        if card(device).has_tensor_cores:
            return torch.bfloat16, torch.float16
        return torch.float16, torch.float32

    def free_memory(self, device: torch.device) -> int:
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if torch.cuda.get_device_properties(device).is_integrated and not torch.version.hip:
            # It shares the host's memory, and the driver counts as used the file cache, which gives way when asked.
            return psutil.virtual_memory().available + cached_by_torch
        free, _ = torch.cuda.mem_get_info(device)
        return free + cached_by_torch

    def guard(self, device: torch.device) -> AbstractContextManager[object]:
        # Triton launches on the current device, whichever one the tensors are on.
        return torch.cuda.device(device.index)

    def synchronize(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)

    def fetch(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        copy = tensor.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def wait() -> torch.Tensor:
            copied.synchronize()
            return copy

        return wait

    def prompt_bucket(self, tokens: int) -> int:
        return tokens

    def paging_rate(self, device: torch.device) -> float:
        return 0.0 if torch.cuda.get_device_properties(device).is_integrated else PCIE_5_RATE

    def capture(self, device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
        return capture(device, work)

    def warm_up(self, device: torch.device) -> None:
        if not triton_refusal(device):
            start_warm_up(device)

    def rehearse(self, device: torch.device, work: Callable[[], object]) -> None:
        finish_warm_up()
        if triton_version() >= OLDEST_THREADED_TRITON:
            compile_in_parallel(device, work)

    def work_device(self, device: torch.device) -> torch.device:
        return device

    def pin(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return pin(tensor, device)

    def expert_fetcher(self, device: torch.device) -> ExpertFetcher:
        return ExpertFetcher(device) if triton_refusal(device) else CudaExpertFetcher(device)

    def operations(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations | None:
        if triton_refusal(device):
            return None
        from qbackend.backends.cuda.operations import CudaOperations

        return CudaOperations(device, dtype, batch_invariant)


@hookimpl
def qbackend_backends() -> list[Backend]:
    return [CudaBackend()]


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    return [TritonKernel(), FP8MatmulKernel()]
