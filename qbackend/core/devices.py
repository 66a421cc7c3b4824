"""Turns the `device` and `dtype` arguments into devices and a compute dtype, with the reasons."""

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from qbackend.core.backend import Backend, DeviceInfo
from qbackend.core.registry import registry
from qbackend.errors import BackendUnavailableError, OptionError, first_line, unknown_choice
from qbackend.utils.dtypes import COMPUTE_DTYPES, dtype_name

DeviceRequest = str | torch.device | Sequence[str | torch.device]
# Device types of torch that a backend may be missing for. Asking for one is no spelling mistake.
ACCELERATOR_TYPES = ("cuda", "hpu", "mps", "npu", "xpu")


class DeviceOffer(NamedTuple):
    devices: list[torch.device]
    reason: str
    is_automatic: bool = False  # then the devices are there to choose from, and need not all be used


def list_devices(backend: Backend) -> list[DeviceInfo]:
    try:
        found = backend.devices()
    except BackendUnavailableError:
        raise
    except Exception as error:  # a broken driver must not hide the other backends
        raise BackendUnavailableError(f"{type(error).__name__}: {first_line(error)}") from error
    if not found:
        raise BackendUnavailableError("it found no device")
    return found


def find_devices(request: DeviceRequest, fallback: str | None) -> DeviceOffer:
    """For `"auto"`, every device of the best backend that has any."""
    if request == "auto":
        return _best_devices()
    names = list(request) if isinstance(request, list | tuple) else [request]
    if not names:
        raise OptionError("device is an empty list. Name at least one, or use 'auto'.")
    try:
        devices = [_named_device(name) for name in names]
    except BackendUnavailableError as error:
        if fallback is None:
            raise BackendUnavailableError(f"{error} Pass fallback='cpu' to run on the CPU instead.") from error
        warnings.warn(f"{error} Running on the CPU.", RuntimeWarning, stacklevel=4)
        return DeviceOffer([torch.device("cpu")], f"fallback. {error}")
    if len(set(devices)) < len(devices):
        raise OptionError(f"device lists one device twice: {[str(device) for device in devices]}.")
    return DeviceOffer(devices, "requested")


def own_device(request: DeviceRequest, fallback: str | None) -> DeviceOffer:
    """One rank's device. Given only a kind, the ranks on a host take its devices in order."""
    devices, reason, _ = find_devices(request, fallback)
    if isinstance(request, list | tuple):
        raise OptionError("With parallel='tensor', each rank has one device. Name that, or its kind.")
    kind = devices[0].type
    if ":" in str(request) or len(list_devices(registry().backend(kind))) == 1:
        return DeviceOffer(devices, reason)
    return DeviceOffer([_named_device(f"{kind}:{os.environ.get('LOCAL_RANK', 0)}")], f"{reason}, by local rank")


def _best_devices() -> DeviceOffer:
    passed_over = ""
    for backend in sorted(registry().backends.values(), key=lambda backend: -backend.priority):
        try:
            devices = [info.device for info in list_devices(backend)]
            for device in devices:
                backend.acquire(device)
            return DeviceOffer(devices, f"the best available{passed_over}", is_automatic=True)
        except BackendUnavailableError as error:
            passed_over += f"; no {backend.name}: {error}"
    raise BackendUnavailableError(f"No device can be used{passed_over}.")


def _named_device(name: object) -> torch.device:
    kind, colon, index = str(name).partition(":")
    if not isinstance(name, str | torch.device) or (colon and not index.isdecimal()):
        raise OptionError(f"{name!r} is not a device. Write it as 'cpu', 'cuda' or 'cuda:1'.")
    try:
        if kind in ACCELERATOR_TYPES and kind not in registry().backends:
            raise BackendUnavailableError("no backend for it is installed")
        backend = registry().backend(kind)
        devices = [info.device for info in list_devices(backend)]
        if colon and int(index) >= len(devices):
            present = f"there is only {', '.join(map(str, devices))}"
            raise BackendUnavailableError("; ".join(filter(None, (present, backend.index_hint))))
        backend.acquire(devices[int(index or 0)])
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"Device {str(name)!r} is not available: {error}.") from error
    return devices[int(index or 0)]


def choose_dtype(
    request: str | torch.dtype, saved: torch.dtype, devices: list[torch.device]
) -> tuple[torch.dtype, str]:
    if request != "auto":
        by_name = {dtype_name(dtype): dtype for dtype in COMPUTE_DTYPES}
        name = dtype_name(request) if isinstance(request, torch.dtype) else str(request)
        name = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name)
        if name not in by_name:
            raise unknown_choice("dtype", name, ["auto", *by_name])
        return by_name[name], "requested"
    first, *others = (registry().backend(device.type).dtypes(device) for device in devices)
    fast = [dtype for dtype in first if all(dtype in offered for offered in others)] or list(first)
    if saved in fast:
        return saved, "the model's own, and fast on the device"
    # Activations of a model trained in anything else can overflow float16.
    dtype = next((dtype for dtype in fast if dtype != torch.float16), torch.float32)
    return dtype, f"the device's best with enough range; the model's {dtype_name(saved)} is slow there"
