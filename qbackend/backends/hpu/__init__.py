"""The Intel Gaudi backend. The bridge, Intel's PyTorch plugin, is imported only when devices are asked for."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module, metadata
from typing import TypeVar

import torch

from qbackend.backends.hpu import bridge
from qbackend.backends.hpu.kernels import FP8Kernel, FP8MatmulKernel, Int4Kernel, Int8Kernel, NF4Kernel
from qbackend.plugin import (
    Backend,
    BackendUnavailableError,
    DeviceInfo,
    Kernel,
    Operations,
    PortableOperations,
    first_line,
    hookimpl,
)

qbackend_api = 1

Result = TypeVar("Result")


class HpuOperations(PortableOperations):
    def feature_refusal(self, needed: Collection[str]) -> str | None:
        if "KVCache.scales" in needed:  # Gaudi 2 cannot hold its codes, which reach 256
            return "the hpu backend has no FP8 KV cache"
        return None


class HpuBackend(Backend):
    """One Gaudi card, in the bridge's eager or lazy mode."""

    name = "hpu"
    priority = 90
    index_hint = "a process has one Gaudi card, and HABANA_VISIBLE_MODULES chooses which"
    static_shapes = True

    def devices(self) -> list[DeviceInfo]:
        # Only these two calls leave the card unclaimed, so its model and memory stay unknown here.
        hpu = bridge.runtime()
        if not (hpu.is_available() and hpu.device_count()):
            raise BackendUnavailableError("the Gaudi bridge finds no card")
        return [DeviceInfo(torch.device("hpu", 0), f"Gaudi, software {bridge.software()}")]

    def acquire(self, device: torch.device) -> None:
        try:
            bridge.runtime().init()
        except RuntimeError as error:
            raise BackendUnavailableError(
                f"the card cannot be claimed, most likely because another process has it ({first_line(error)}); "
                "hl-smi shows which are busy, and HABANA_VISIBLE_MODULES chooses another"
            ) from error
        # Asking makes transformers install its workarounds for the card, such as for gathers of int64 data.
        import_module("transformers.utils").is_torch_hpu_available()

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return (torch.bfloat16,)

    def free_memory(self, device: torch.device) -> int:
        free_bytes, _ = bridge.runtime().mem_get_info()
        return free_bytes

    @contextmanager
    def guard(self, device: torch.device) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "PT_DEVMEM Allocation failed" in str(error):
                raise torch.OutOfMemoryError(f"The Gaudi card is out of memory: {first_line(error)}") from error
            raise

    def synchronize(self, device: torch.device) -> None:
        if bridge.is_lazy():
            import_module("habana_frameworks.torch.core").mark_step()
        bridge.runtime().synchronize()

    def collectives(self) -> str:
        import_module("habana_frameworks.torch.distributed.hccl")  # registers it
        return "hccl"

    def capture(self, device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
        from qbackend.backends.hpu import graphs  # here, since torch's tracer is slow to import

        return graphs.capture(work)

    def operations(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
        return HpuOperations(partial(self.capture, device))


def use_optimum_habana() -> None:
    """Have transformers build optimum-habana's Gaudi models from now on, in the whole process and for good."""
    bridge.runtime()
    # Look at the metadata, since importing it fails obscurely when anything is amiss.
    if not any(metadata.distributions(name="optimum-habana")):
        raise BackendUnavailableError("optimum-habana is not installed. Install qbackend's 'optimum-habana' extra.")
    import_module("optimum.habana.transformers.modeling_utils").adapt_transformers_to_gaudi()


@hookimpl
def qbackend_backends() -> list[Backend]:
    return [HpuBackend()]


@hookimpl
def qbackend_kernels() -> list[Kernel]:
    return [NF4Kernel(), Int4Kernel(), Int8Kernel(), FP8Kernel(), FP8MatmulKernel()]
