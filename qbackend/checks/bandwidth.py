"""How fast a device reads memory, and whether a model's weights are really on it."""

import time
import warnings
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qbackend.core.registry import registry
from qbackend.core.weights import ceil_div
from qbackend.nn.narrow import stored

LARGE_BYTES = 2**22  # under this, a launch takes longer than the read
PAGING_GROUPS = 8  # timed apart, since a driver pages out only what does not fit
CEILING_BYTES = 2**30


def _as_words(tensor: Tensor) -> Tensor:
    """The tensor's bytes as int32, less any odd ones at the end."""
    raw = tensor.detach().flatten().view(torch.uint8)
    return raw[: len(raw) // 4 * 4].view(torch.int32)


def _read_seconds(tensors: Sequence[Tensor]) -> float:
    """The time that the device takes to read these tensors once."""
    device = tensors[0].device
    backend = registry().backend(device.type)
    words = [_as_words(tensor) for tensor in tensors]
    backend.synchronize(device)
    started = time.perf_counter()
    results = [tensor.amax() for tensor in words]
    backend.synchronize(device)
    del results  # only now, since a lazy device skips work whose result has been dropped
    return time.perf_counter() - started


def read_rate(tensors: Sequence[Tensor], repeats: int) -> float:
    """How fast the device reads these tensors, in bytes a second: the best of several tries."""
    if registry().backend(tensors[0].device.type).static_shapes:
        repeats += 1  # the first includes compiling
    seconds = min(_read_seconds(tensors) for _ in range(repeats))
    return sum(tensor.nbytes for tensor in tensors) / seconds


def device_read_rate(device: torch.device) -> float:
    """The device's memory bandwidth, which bounds decoding: one pass over a buffer far larger than any cache."""
    buffer = torch.ones(CEILING_BYTES // 4, dtype=torch.int32, device=device)
    return read_rate([buffer], repeats=5)


def _rate_without_waiting(tensors: Sequence[Tensor]) -> float:
    """The read rate, less the wait that even a tiny read has on a device that others use too."""
    size = sum(tensor.nbytes for tensor in tensors)
    tiny_reads = [tensor.flatten()[:4] for tensor in tensors]
    tiny_seconds = []
    full_seconds = []
    # Interleave tiny and full reads, so that a busy GPU slows both and is not taken for paging.
    for _ in range(12):
        tiny_seconds.append(_read_seconds(tiny_reads))
        full_seconds.append(_read_seconds(tensors))
    return size / max(min(full_seconds) - max(tiny_seconds), 1e-6)


def _slowest_rate(tensors: Sequence[Tensor], paging_rate: float) -> float:
    """The read rate of the slowest group of tensors. One that looks paged out is timed again, with more care."""
    group_size = ceil_div(len(tensors), PAGING_GROUPS)
    rates = []
    for start in range(0, len(tensors), group_size):
        group = tensors[start : start + group_size]
        rate = read_rate(group, repeats=1)
        if rate <= paging_rate:
            rate = _rate_without_waiting(group)
        rates.append(rate)
    return min(rates)


def measure_residency(model: nn.Module) -> dict[str, dict[str, float | bool]]:
    """Time reads of the large weights on each device, and warn if the driver seems to have paged some out."""
    by_device = defaultdict(list)
    for tensor in map(stored, (*model.parameters(), *model.buffers())):
        if tensor.nbytes >= LARGE_BYTES:
            by_device[tensor.device].append(tensor)
    residency: dict[str, dict[str, float | bool]] = {}
    for device, tensors in by_device.items():
        paging_rate = registry().backend(device.type).paging_rate(device)
        rate = _slowest_rate(tensors, paging_rate)
        is_paging = rate <= paging_rate
        residency[str(device)] = {"bytes_per_second": rate, "paging": is_paging}
        if is_paging:
            warnings.warn(
                f"Some weights on {device} are read at {rate / 1e9:.1f} GB/s, no faster than its bus. The driver "
                "is probably paging them to system memory. Use a smaller format, or lower max_memory and add a device.",
                RuntimeWarning,
                stacklevel=4,
            )
    return residency
