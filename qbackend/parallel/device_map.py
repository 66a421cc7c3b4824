"""Carries activations between the devices of a split model, over links that have been tested."""

import itertools
import warnings
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn

from qbackend.errors import ConsistencyError
from qbackend.nn.tree import block_lists
from qbackend.utils.compat import CACHE

LINK_TEST_BYTES = (64, 2**24)  # drivers route small and large copies differently


def _carries(route: list[torch.device]) -> bool:
    for size in LINK_TEST_BYTES:
        # Fresh bytes, since a dropped copy can leave last time's values in a reused buffer.
        generator = torch.Generator()
        generator.seed()
        sent = arrived = torch.randint(256, (size,), dtype=torch.uint8, generator=generator, device="cpu")
        for device in route:
            arrived = arrived.to(device)
        if not torch.equal(arrived.cpu(), sent):
            return False
    return True


def probe_links(devices: list[torch.device]) -> dict[str, str]:
    """How each hop is made: "direct", or "through the host" where a direct copy loses data."""
    links = {}
    for source, target in itertools.permutations(devices, 2):
        hop = f"{source} -> {target}"
        if _carries([source, target]):
            links[hop] = "direct"
        elif _carries([source, torch.device("cpu"), target]):
            links[hop] = "through the host"
            warnings.warn(f"Copies {hop} lose data, so they will go through the host.", RuntimeWarning, stacklevel=4)
        else:
            raise ConsistencyError(f"Copies {hop} lose data, even through the host.")
    return links


class _Carrier:
    """Hooks that bring a block's inputs, or a stack's output, to a device."""

    def __init__(self, device: torch.device, through_host: bool) -> None:
        self.route = [torch.device("cpu")] * through_host + [device]

    def _carry(self, values: Any) -> Any:
        for device in self.route:
            # Each block's share of the cache stays where that block made it.
            values = send_to_device(values, device, skip_keys=[CACHE, "past_key_value", "past_key_values"])
        return values

    def before(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        return self._carry(args), self._carry(kwargs)

    def after(self, _: nn.Module, args: Any, output: Any) -> Any:
        return self._carry(output)


def disconnect_if_whole(model: nn.Module) -> None:
    """Remove the carriers from a model that has been moved to one device."""
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) == 1:
        for hooks in (
            table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)
        ):
            for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), _Carrier)]:
                del hooks[key]


def connect_blocks(
    model: nn.Module, devices: dict[str, torch.device], home: torch.device, links: dict[str, str]
) -> None:
    through_host = any(route != "direct" for route in links.values())
    for stack in block_lists(model):
        for name, block in stack.items():
            block.register_forward_pre_hook(_Carrier(devices[name], through_host).before, with_kwargs=True)
        block.register_forward_hook(_Carrier(home, through_host).after)
