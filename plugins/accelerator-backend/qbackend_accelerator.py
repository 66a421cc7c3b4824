"""A backend for whichever device `torch.accelerator` offers: XPU, MPS, NPU. The portable kernel does the work."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from qbackend.plugin import Backend, BackendUnavailableError, DeviceInfo, hookimpl

qbackend_api = 1
BUILT_IN = ("cuda", "hpu")


class AcceleratorBackend(Backend):
    def __init__(self, device_type: str) -> None:
        self.name, self.module = device_type, torch.get_device_module(device_type)

    def devices(self) -> list[DeviceInfo]:
        if not self.module.is_available():
            raise BackendUnavailableError(f"torch finds no {self.name} device")
        return [DeviceInfo(torch.device(self.name, at), self.name.upper()) for at in range(self.module.device_count())]

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        with suppress(RuntimeError, TypeError):
            ones = torch.ones(2, 2, dtype=torch.bfloat16, device=device)
            (ones @ ones).cpu()
            return torch.bfloat16, torch.float16
        return torch.float16, torch.float32

    def free_memory(self, device: torch.device) -> int | None:
        return self.module.mem_get_info(device)[0] if hasattr(self.module, "mem_get_info") else None

    @contextmanager
    def guard(self, device: torch.device) -> Iterator[None]:
        before = torch.accelerator.current_device_index()
        torch.accelerator.set_device_index(device.index)
        try:
            yield
        finally:
            torch.accelerator.set_device_index(before)

    def synchronize(self, device: torch.device) -> None:
        self.module.synchronize()


@hookimpl
def qbackend_backends() -> list[Backend]:
    device = torch.accelerator.current_accelerator()
    return [] if device is None or device.type in BUILT_IN else [AcceleratorBackend(device.type)]
