"""A backend for whichever device `torch.accelerator` offers: XPU, MPS, NPU. The portable code does the work."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from qbackend.plugin import Backend, BackendUnavailableError, DeviceInfo, Operations, PortableOperations, hookimpl

qbackend_api = 1
BUILT_IN = ("cuda", "hpu")


class AcceleratorBackend(Backend):
    """One device type, driven through its module in torch, such as `torch.xpu`."""

    static_shapes = True  # the libraries behind these devices build a program for each shape

    def __init__(self, device_type: str) -> None:
        self.name = device_type
        self.module = torch.get_device_module(device_type)

    def devices(self) -> list[DeviceInfo]:
        if not self.module.is_available():
            raise BackendUnavailableError(f"torch finds no {self.name} device")
        indices = range(self.module.device_count())
        return [DeviceInfo(torch.device(self.name, index), self.name.upper()) for index in indices]

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        """The compute dtypes, best first. A small matmul shows whether the device has bfloat16."""
        with suppress(RuntimeError, TypeError):
            ones = torch.ones(2, 2, dtype=torch.bfloat16, device=device)
            (ones @ ones).cpu()
            return torch.bfloat16, torch.float16
        return torch.float16, torch.float32

    def free_memory(self, device: torch.device) -> int | None:
        if not hasattr(self.module, "mem_get_info"):
            return None
        free, _total = self.module.mem_get_info(device)
        return free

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

    def operations(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
        return PortableOperations()


@hookimpl
def qbackend_backends() -> list[Backend]:
    """Offer a backend for this machine's accelerator, unless qbackend has its own."""
    device = torch.accelerator.current_accelerator()
    if device is None or device.type in BUILT_IN:
        return []
    return [AcceleratorBackend(device.type)]
