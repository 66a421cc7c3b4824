"""The arguments that people know from transformers, as the options of `load` that mean the same."""

import reprlib
from collections.abc import Mapping
from typing import Any

import torch

from qbackend.errors import OptionError

ALIASES = ("device_map", "low_cpu_mem_usage", "torch_dtype")
SPLITTING_POLICIES = ("balanced", "balanced_low_0", "sequential")  # accelerate's
HOW_TO_SPLIT = "Use 'auto', one device, or a list such as device=['cuda:0', 'cpu'] with a max_memory= for each."


def with_aliases(given: Mapping[str, Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The options in `given`, and those that the `ALIASES` in `kwargs` stand for. None is unset in both."""
    if not isinstance(kwargs.get("low_cpu_mem_usage"), bool | None):  # every load is, so it stands for nothing
        raise OptionError(f"low_cpu_mem_usage must be True or False, not {kwargs['low_cpu_mem_usage']!r}.")
    options = dict(given)
    for alias, name in (("device_map", "device"), ("torch_dtype", "dtype")):
        value = kwargs.get(alias)
        if value is None:
            continue
        if options.get(name) is not None:
            raise OptionError(f"{alias}= and {name}= set the same thing. Pass only one.")
        options[name] = _mapped_device(value) if alias == "device_map" else value
    return options


def _mapped_device(device_map: object) -> object:
    """The one device that a map names, or "auto"."""
    if isinstance(device_map, Mapping):
        devices = {str(named_devices(device)) for device in device_map.values()}
        if len(devices) != 1:
            raise OptionError(f"qbackend places the modules itself, and cannot follow this device_map. {HOW_TO_SPLIT}")
        device_map = devices.pop()
    if not isinstance(device_map, str | int | torch.device) or device_map in (*SPLITTING_POLICIES, "disk"):
        raise OptionError(f"qbackend has no device_map={reprlib.repr(device_map)}. {HOW_TO_SPLIT}")
    return device_map


def named_devices(request: object) -> object:
    """A request for devices, with a name for each integer: an accelerator's index, or -1 for the CPU."""
    if isinstance(request, list | tuple):
        return [named_devices(device) for device in request]
    if type(request) is not int or request < -1:
        return request
    if request == -1:
        return "cpu"
    accelerator = torch.accelerator.current_accelerator()
    return f"{accelerator.type if accelerator else 'cuda'}:{request}"
