"""Turns the `device` and `dtype` arguments of `load` into devices and a compute dtype, with the reasons."""

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from qbackend.core.backend import Backend, DeviceInfo
from qbackend.core.fused_ops import NotCoveredError, Operations
from qbackend.core.registry import registry
from qbackend.errors import BackendUnavailableError, OptionError, first_line, unknown_choice
from qbackend.utils.dtypes import COMPUTE_DTYPES, dtype_name

DeviceRequest = str | torch.device | Sequence[str | torch.device]
# Real torch device types. Asking for one that has no backend is not reported as a spelling mistake.
ACCELERATOR_TYPES = ("cuda", "hpu", "mps", "npu", "xpu")
DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class DeviceOffer(NamedTuple):
    """The devices that a model may be placed on."""

    devices: list[torch.device]
    reason: str  # why these, for the report
    is_automatic: bool = False  # then the devices are there to choose from, and need not all be used


def list_devices(backend: Backend) -> list[DeviceInfo]:
    """A backend's devices. Raises `BackendUnavailableError` if it has none, or fails in any way."""
    try:
        devices = backend.devices()
    except BackendUnavailableError:
        raise
    except Exception as error:  # a broken driver must not hide the other backends
        raise BackendUnavailableError(f"{type(error).__name__}: {first_line(error)}") from error
    if not devices:
        raise BackendUnavailableError("it found no device")
    return devices


def find_devices(request: DeviceRequest, fallback: str | None) -> DeviceOffer:
    """Acquire the devices that were asked for. `"auto"` gives every device of the best backend that has any."""
    if request == "auto":
        return _best_devices()
    names = list(request) if isinstance(request, list | tuple) else [request]
    if not names:
        raise OptionError("device is an empty list. Name at least one device, or use 'auto'.")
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


def rank_device(request: DeviceRequest, fallback: str | None) -> DeviceOffer:
    """Acquire the device of this tensor-parallel rank. Given no index, it takes the one numbered `LOCAL_RANK`."""
    offer = find_devices(request, fallback)
    if isinstance(request, list | tuple):
        raise OptionError(
            "With parallel='tensor', each rank has one device. Name that device, or only its type, such as 'cuda'."
        )
    device_type = offer.devices[0].type
    has_index = ":" in str(request)
    if has_index or len(list_devices(registry().backend(device_type))) == 1:
        return DeviceOffer(offer.devices, offer.reason)
    local_rank = os.environ.get("LOCAL_RANK", 0)
    return DeviceOffer([_named_device(f"{device_type}:{local_rank}")], f"{offer.reason}, by local rank")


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
    device_type, colon, index = str(name).partition(":")
    if not isinstance(name, str | torch.device) or (colon and not index.isdecimal()):
        raise OptionError(f"{name!r} is not a device. Write it as 'cpu', 'cuda' or 'cuda:1'.")
    try:
        return _acquire(device_type, int(index or 0))
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"Device {str(name)!r} is not available: {error}.") from error


def _acquire(device_type: str, index: int) -> torch.device:
    if device_type in ACCELERATOR_TYPES and device_type not in registry().backends:
        raise BackendUnavailableError("no backend for it is installed")
    backend = registry().backend(device_type)
    devices = [info.device for info in list_devices(backend)]
    if index >= len(devices):
        reason = f"there is only {', '.join(map(str, devices))}"
        if backend.index_hint:
            reason += f"; {backend.index_hint}"
        raise BackendUnavailableError(reason)
    backend.acquire(devices[index])
    return devices[index]


def backend_operations(device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
    """Raises `NotCoveredError` if the device's backend has none."""
    backend = registry().backend(device.type)
    try:
        operations = backend.operations(device, dtype, batch_invariant)
    except TypeError as error:
        if "abstract" not in str(error):
            raise
        raise NotCoveredError(
            f"the {backend.name} backend's operations were written for qbackend 0.1, and must be ported to sublayers"
        ) from error
    if operations is None:
        raise NotCoveredError(f"the {backend.name} backend has no fused decode step")
    return operations


def choose_dtype(
    request: str | torch.dtype, saved: torch.dtype, devices: list[torch.device]
) -> tuple[torch.dtype, str]:
    """The compute dtype and the reason for it. `saved` is the dtype in which the model was saved."""
    if request != "auto":
        return _named_dtype(request), "requested"
    fast_dtypes = _fast_dtypes(devices)
    if saved in fast_dtypes:
        return saved, "the model's own, and fast on the device"
    # Activations of a model trained in anything else can overflow float16.
    dtype = next((dtype for dtype in fast_dtypes if dtype != torch.float16), torch.float32)
    return dtype, f"the device's best with enough range; the model's {dtype_name(saved)} is slow there"


def _named_dtype(request: str | torch.dtype) -> torch.dtype:
    by_name = {dtype_name(dtype): dtype for dtype in COMPUTE_DTYPES}
    name = dtype_name(request) if isinstance(request, torch.dtype) else str(request)
    name = DTYPE_ALIASES.get(name, name)
    if name not in by_name:
        raise unknown_choice("dtype", name, ["auto", *by_name])
    return by_name[name]


def _fast_dtypes(devices: list[torch.device]) -> list[torch.dtype]:
    """The dtypes that are fast on all the devices, best first, or else those of the first device.

    Float16 is then left out, since the CPU has no fused step in it.
    """
    per_device = [registry().backend(device.type).dtypes(device) for device in devices]
    common = [dtype for dtype in per_device[0] if all(dtype in offered for offered in per_device)]
    return common or [dtype for dtype in per_device[0] if dtype != torch.float16]
