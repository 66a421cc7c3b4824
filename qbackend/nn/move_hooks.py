"""The forward hooks that move activations between the devices of a model that is split by blocks."""

from typing import TypeVar

import torch
from accelerate.utils import send_to_device
from torch import nn

from qbackend.nn.step_hooks import StepHooks
from qbackend.utils.compat import CACHE

HOST = torch.device("cpu")

Values = TypeVar("Values")


class MoveHooks(StepHooks):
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
