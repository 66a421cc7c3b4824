"""Places a mixture of experts that is larger than the accelerators: its blocks go on them, and its experts do not."""

from dataclasses import replace

from torch import nn

from qbackend.core.stacks import LayerSpec, common_spec
from qbackend.generation.families import in_family
from qbackend.loading.memory import MARGIN, Budgets, DeviceMap, Footprint, Usage
from qbackend.nn.expert_layout import projections
from qbackend.nn.move_hooks import HOST


def offload_experts(
    model: nn.Module, footprint: Footprint, layers: dict[str, LayerSpec], context: int, budgets: Budgets
) -> DeviceMap | None:
    """The routed experts in host memory, and caches of them in all that is left of the accelerators' budgets.

    None unless the CPU is listed after accelerators, the fused step can cache the experts, and all this fits.
    """
    *accelerators, last = budgets
    stacks = _cacheable_stacks(model, layers)
    if not accelerators or last != HOST or not stacks:
        return None
    # Layers whose experts have one layout share a staging stack.
    layouts = {(name.rpartition(".")[2], layers[name]): name for name in stacks}
    staging = {
        device: sum(footprint.layer_bytes(name, layers[name], device) for name in layouts.values())
        for device in accelerators
    }
    smaller_budgets = {device: _less(budgets[device], staging[device]) for device in accelerators}
    placed = footprint.split(layers, context, smaller_budgets, on_host=stacks)

    usage = {}
    num_cached: dict[str, int] = {}
    host_bytes = 0
    for device, used in placed.usage.items():
        own = [name for name in stacks if placed.device_of(name) == device]
        sizes = {name: footprint.layer_bytes(name, layers[name], device) for name in own}
        slot_bytes = sum(size // stacks[name] for name, size in sizes.items())  # for one expert of each layer
        used = replace(used, budget=budgets[device], expert_cache=staging[device] if own else 0)
        num_slots = _affordable_slots(used, slot_bytes, most=min(map(stacks.__getitem__, own), default=0))
        usage[device] = replace(used, expert_cache=used.expert_cache + num_slots * slot_bytes)
        num_cached |= dict.fromkeys(own, num_slots)
        host_bytes += sum(sizes.values())
    usage[HOST] = Usage(weights=host_bytes, budget=budgets[HOST])
    device_map = DeviceMap(placed.blocks, usage, num_cached)
    return device_map if device_map.fits else None


def _cacheable_stacks(model: nn.Module, layers: dict[str, LayerSpec]) -> dict[str, int]:
    """The number of experts in each stack, or nothing if the fused step would refuse any of them."""
    stacks = {}
    for name in projections(model) if in_family(model) else ():
        specs = layers.get(name)
        spec = common_spec(specs) if isinstance(specs, tuple) else None
        if not isinstance(specs, tuple) or spec is None or spec.fp8_inputs:
            return {}
        stacks[name] = len(specs)
    return stacks


def _less(budget: int | None, size: int) -> int | None:
    return None if budget is None else max(0, budget - int(size * (1 + MARGIN)))


def _affordable_slots(usage: Usage, slot_bytes: int, most: int) -> int:
    if usage.budget is None or not slot_bytes:
        return most
    room = int(usage.budget / (1 + MARGIN)) - (usage.total - usage.margin)
    return max(0, min(most, room // slot_bytes))
