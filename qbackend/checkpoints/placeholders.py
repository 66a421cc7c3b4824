"""Tensors that have a weight's shape and an address of their own, but no memory. assembly.py says what they are for."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

SPACING = 64  # bytes, which keeps each as well aligned as any tensor


def make_placeholders(shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> dict[str, Tensor]:
    """A contiguous tensor of each shape. They overlap, so nothing may write to them.

    Untouched memory is not free: it counts against `ulimit -v`, and Windows and strict overcommit back all of it.
    """
    counts = [math.prod(shape) for shape in shapes.values()]
    size = max(counts, default=0) * dtype.itemsize + len(counts) * SPACING
    memory = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
    placeholders = {}
    for index, (key, count) in enumerate(zip(shapes, counts, strict=True)):
        flat = torch.frombuffer(memory, dtype=dtype, count=max(count, 1), offset=index * SPACING)
        placeholders[key] = flat[:count].view(shapes[key])
    return placeholders


def address_of(tensor: Tensor) -> int:
    """What tells placeholders apart. Not `data_ptr()`, by which a slice of one could be taken for another."""
    return tensor.untyped_storage().data_ptr()
