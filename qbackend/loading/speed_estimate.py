"""Estimates how fast a model decodes when part of it is in host memory, from the bytes that each token reads.

A plan touches no device, so the rates are those of a modest desktop. docs/scaling.md gives the method.
"""

import torch

from qbackend.core.stacks import LayerSpec
from qbackend.loading.memory import OUTSIDE_BLOCKS, DeviceMap, Footprint

# In bytes a second.
ACCELERATOR_RATE = 300e9
HOST_RATE = 40e9  # two channels of DDR4
LINK_RATE = 25e9  # sixteen lanes of PCIe 4
STAGED_PASSES = 3  # an expert is read from its slot, written to the staging stack, and read from there


def estimate_speed(footprint: Footprint, layers: dict[str, LayerSpec], device_map: DeviceMap) -> float | None:
    """Tokens a second for one sequence, if the routing is even. None unless it spans an accelerator and the CPU."""
    if {device.type == "cpu" for device in device_map.usage} != {True, False}:
        return None
    stacks = {name: specs for name, specs in layers.items() if isinstance(specs, tuple)}
    home = next(iter(device_map.usage))
    dense = footprint.weight_bytes(layers, home, leave_out=stacks)
    dense[OUTSIDE_BLOCKS] = footprint.head_bytes()
    seconds = sum(size / _read_rate(device_map.device_of(name)) for name, size in dense.items())

    top_k = footprint.setting("num_experts_per_tok") or footprint.setting("top_k_experts") or 1
    for name, specs in stacks.items():
        device = device_map.device_of(name)
        size = footprint.layer_bytes(name, specs, device) * top_k / len(specs)
        if name in device_map.num_cached:
            miss_rate = 1 - device_map.num_cached[name] / len(specs)
            seconds += size * (miss_rate / LINK_RATE + STAGED_PASSES / ACCELERATOR_RATE)
        else:
            seconds += size / _read_rate(device)
    return 1 / seconds


def speed_text(tokens_per_second: float) -> str:
    """To two digits, which is more than the estimate deserves."""
    return f"an estimated {float(f'{tokens_per_second:.2g}'):g} tokens/s"


def _read_rate(device: torch.device) -> float:
    return HOST_RATE if device.type == "cpu" else ACCELERATOR_RATE
