"""What several formats read or write in the same way."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qbackend.plugin import CheckpointError, Config

INT32 = (torch.int32,)
INDEX_DTYPES = (torch.int32, torch.int64)


def layer_with_suffix(key: str, *suffixes: str) -> str | None:
    """The name of the layer that a tensor belongs to, if the last part of its key is one of `suffixes`."""
    layer, _, suffix = key.rpartition(".")
    return layer if suffix in suffixes else None


def column_order(g_idx: Tensor, num_groups: int) -> tuple[Tensor | None, int]:
    """The column order that makes each group contiguous, and the group size, given the group of each column.

    The order is None if the groups are contiguous already. Raises `ValueError` for groups that no order can fix.
    """
    if g_idx.min() < 0 or g_idx.max() >= num_groups:
        raise ValueError(f"names a group outside 0 to {num_groups - 1}")
    sorted_groups, order = g_idx.sort(stable=True)
    group_size = int((g_idx == 0).sum())
    columns = torch.arange(len(g_idx), device="cpu")
    has_both_ends = group_size > 0 and sorted_groups[-1] == num_groups - 1
    if not has_both_ends or not torch.equal(sorted_groups.long(), columns // group_size):
        raise ValueError("gives groups of unequal size")
    if torch.equal(order, columns):
        return None, group_size
    return order.int(), group_size


def reorder_columns(matrix: Tensor, order: Tensor | None) -> Tensor:
    """Put a matrix's columns in the order that `column_order` gave."""
    return matrix if order is None else matrix[:, order]


def is_positive_int(value: object) -> bool:
    """Whether a value from JSON is a whole number above zero. `True` is not."""
    return type(value) is int and value > 0


def prefixed(layer: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One layer's tensors under their full keys."""
    return {f"{layer}.{suffix}": tensor for suffix, tensor in tensors.items()}


def refuse_unless(config: Config, key: str, *allowed: object) -> None:
    """Raise `CheckpointError` unless a setting has one of the allowed values. A missing one counts as None."""
    if config.get(key) not in allowed:
        choices = " or ".join(repr(choice) for choice in allowed if choice is not None) or "none"
        raise CheckpointError(f"Its quantization config has {key}={config.get(key)!r}, and only {choices} can be read.")
