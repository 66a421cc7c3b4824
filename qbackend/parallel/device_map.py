"""Moves activations between the devices of a model that is split by blocks, over links that have been tested."""

import itertools
import warnings

import torch
from torch import nn

from qbackend.errors import ConsistencyError
from qbackend.nn.move_hooks import HOST, MoveHooks
from qbackend.nn.step_hooks import remove_hooks
from qbackend.nn.tree import block_lists

LINK_TEST_BYTES = (64, 2**24)  # drivers route small and large copies differently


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


def connect_blocks(
    model: nn.Module, devices: dict[str, torch.device], home: torch.device, links: dict[str, str]
) -> None:
    """Add hooks that move each block's inputs to its device, and the last block's output back to `home`."""
    through_host = any(route != "direct" for route in links.values())
    for blocks in block_lists(model):
        for name, block in blocks.items():
            block.register_forward_pre_hook(MoveHooks(devices[name], through_host).move_inputs, with_kwargs=True)
        last_block = list(blocks.values())[-1]
        last_block.register_forward_hook(MoveHooks(home, through_host).move_output)


def disconnect_if_whole(model: nn.Module) -> None:
    """Remove the hooks of `connect_blocks` from a model that has been moved to one device."""
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if len(devices) != 1:
        return
    for module in model.modules():
        remove_hooks(module, MoveHooks)
