"""What several formats read in the same way."""

import torch
from torch import Tensor

from qbackend.plugin import CheckpointError, Config


def column_order(groups: Tensor, count: int) -> tuple[Tensor | None, int]:
    """From each column's group: the order that puts groups together, if they are not, and their size."""
    if groups.min() < 0 or groups.max() >= count:
        raise ValueError(f"names a group outside 0 to {count - 1}")
    ascending, order = groups.sort(stable=True)
    size, columns = int((groups == 0).sum()), torch.arange(len(groups), device="cpu")
    if size == 0 or ascending[-1] != count - 1 or not torch.equal(ascending.long(), columns // size):
        raise ValueError("gives groups of unequal size")
    return None if torch.equal(order, columns) else order.int(), size


def refuse_unless(config: Config, key: str, *allowed: object) -> None:
    """A missing key counts as None."""
    if config.get(key) not in allowed:
        choices = " or ".join(repr(choice) for choice in allowed if choice is not None) or "none"
        raise CheckpointError(f"Its quantization config has {key}={config.get(key)!r}, and only {choices} can be read.")
