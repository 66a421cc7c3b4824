"""Unsigned fields packed in 32-bit words along the last axis, the first in the lowest bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.plugin import CheckpointError, Config


def unpack_fields(words: Tensor, bits: int, count: int) -> Tensor:
    data = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return (data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2))[..., :count]


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    fields = F.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    data = fields if bits == 8 else fields[..., 0::2] + fields[..., 1::2] * 16
    return data.contiguous().flatten().view(torch.int32).view(*data.shape[:-1], -1)


def centred(fields: Tensor, bits: int) -> Tensor:
    """Unsigned zero points as the weight description has them."""
    return (fields.short() - 2 ** (bits - 1)).to(torch.int8).contiguous()


def uncentred(zeros: Tensor, bits: int) -> Tensor:
    return (zeros.short() + 2 ** (bits - 1)).to(torch.uint8)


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
