"""Moves activations between the devices of a model that is split by blocks, over links that have been tested."""

import itertools
import warnings
from typing import TypeVar

import torch
from accelerate.utils import send_to_device
from torch import nn

from qbackend.errors import ConsistencyError
from qbackend.nn.tree import block_lists
from qbackend.utils.compat import CACHE

LINK_TEST_BYTES = (64, 2**24)  # drivers route small and large copies differently
HOST = torch.device("cpu")

Values = TypeVar("Values")


def probe_links(devices: list[torch.device]) -> dict[str, str]:
    """Test copies between each pair of devices, and say how they must go: "direct" or "through the host"."""
    links = {}
    for source, target in itertools.permutations(devices, 2):
        hop = f"{source} -> {target}"
        if _copies_intact([source, target]):
            links[hop] = "direct"
        elif _copies_intact([source, HOST, target]):
            links[hop] = "through the host"
            warnings.warn(f"Copies {hop} lose data, so they will go through the host.", RuntimeWarning, stacklevel=4)
        else:
            raise ConsistencyError(f"Copies {hop} lose data, even through the host.")
    return links


def _copies_intact(route: list[torch.device]) -> bool:
    for size in LINK_TEST_BYTES:
        # Fresh bytes, since a dropped copy can leave last time's values in a reused buffer.
        generator = torch.Generator()
        generator.seed()
        sent = torch.randint(256, (size,), dtype=torch.uint8, generator=generator, device=HOST)
        arrived = sent
        for device in route:
            arrived = arrived.to(device)
        if not torch.equal(arrived.cpu(), sent):
            return False
    return True


class _MoveHooks:
    """Forward hooks that move a block's inputs, or its output, to one device."""

    def __init__(self, device: torch.device, through_host: bool) -> None:
        self.route = [HOST, device] if through_host else [device]

    def move_inputs(self, _: nn.Module, args: tuple, kwargs: dict[str, object]) -> tuple[tuple, dict[str, object]]:
        return self._move(args), self._move(kwargs)

    def move_output(self, _: nn.Module, args: tuple, output: Values) -> Values:
        return self._move(output)

    def _move(self, values: Values) -> Values:
        for device in self.route:
            # Each block's KV cache stays where that block made it.
            values = send_to_device(values, device, skip_keys=[CACHE, "past_key_value", "past_key_values"])
        return values


def connect_blocks(
    model: nn.Module, devices: dict[str, torch.device], home: torch.device, links: dict[str, str]
) -> None:
    """Add hooks that move each block's inputs to its device, and the last block's output back to `home`."""
    through_host = any(route != "direct" for route in links.values())
    for blocks in block_lists(model):
        for name, block in blocks.items():
            block.register_forward_pre_hook(_MoveHooks(devices[name], through_host).move_inputs, with_kwargs=True)
        last_block = list(blocks.values())[-1]
        last_block.register_forward_hook(_MoveHooks(home, through_host).move_output)


def disconnect_if_whole(model: nn.Module) -> None:
    """Remove the hooks of `connect_blocks` from a model that has been moved to one device."""
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if len(devices) != 1:
        return
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if isinstance(getattr(hook, "__self__", None), _MoveHooks):
                    del hooks[key]
