"""How fast a device reads memory, and whether a model's weights are really on it."""

import time
import warnings
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qbackend.core.registry import registry
from qbackend.core.weights import ceil_div

LARGE_BYTES = 2**22  # under this, a launch takes longer than the read
PAGING_PARTS = 8  # timed apart, since a driver pages out only what does not fit
CEILING_BYTES = 2**30


def read_rate(tensors: Sequence[Tensor], repeats: int) -> float:
    """The best of several tries, in bytes a second."""
    device = tensors[0].device
    backend, best = registry().backend(device.type), float("inf")
    words = [tensor.detach().flatten().view(torch.uint8) for tensor in tensors]
    words = [raw[: len(raw) // 4 * 4].view(torch.int32) for raw in words]
    for _ in range(repeats):
        backend.synchronize(device)
        started = time.perf_counter()
        for tensor in words:
            tensor.amax()
        backend.synchronize(device)
        best = min(best, time.perf_counter() - started)
    return sum(tensor.nbytes for tensor in words) / best


def device_read_rate(device: torch.device) -> float:
    """The ceiling for decoding: one pass over a buffer far larger than any cache."""
    return read_rate([torch.ones(CEILING_BYTES // 4, dtype=torch.int32, device=device)], 5)


def _rate_without_waiting(tensors: Sequence[Tensor]) -> float:
    """On a device that others use too, even reading nothing takes time, and that is no sign of paging."""
    size, crumbs = sum(tensor.nbytes for tensor in tensors), [tensor.flatten()[:4] for tensor in tensors]
    crumb_size = sum(crumb.nbytes for crumb in crumbs)
    # In turns, so that chance alone makes every read slower than every wait only once in millions.
    waits, reads = zip(
        *((crumb_size / read_rate(crumbs, 1), size / read_rate(tensors, 1)) for _ in range(12)), strict=True
    )
    return size / max(min(reads) - max(waits), 1e-6)


def measure_residency(model: nn.Module) -> dict[str, dict[str, float | bool]]:
    """For each device that holds large weights: the slowest rate at which a part of them is read."""
    by_device = defaultdict(list)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.nbytes >= LARGE_BYTES:
            by_device[tensor.device].append(tensor)
    found: dict[str, dict[str, float | bool]] = {}
    for device, tensors in by_device.items():
        size, floor = ceil_div(len(tensors), PAGING_PARTS), registry().backend(device.type).paging_rate(device)
        parts = [tensors[start : start + size] for start in range(0, len(tensors), size)]
        rates = [rate if (rate := read_rate(part, 1)) > floor else _rate_without_waiting(part) for part in parts]
        found[str(device)] = {"bytes_per_second": min(rates), "paging": min(rates) <= floor}
        if min(rates) <= floor:
            warnings.warn(
                f"Some weights on {device} are read at {min(rates) / 1e9:.1f} GB/s, no faster than its bus. The driver "
                "is probably paging them to system memory. Use a smaller format, or lower max_memory and add a device.",
                RuntimeWarning,
                stacklevel=4,
            )
    return found
