"""Copies keys and values between the fused step's KV cache, which holds no padding, and transformers', which does."""

import torch
from torch import Tensor
from transformers import Cache

from qbackend.utils import compat


class CacheBridge:
    """The copies for one call, a block at a time. A block's cache is as `FusedStep.new_cache` makes it."""

    def __init__(self, slots: Tensor, mask: Tensor | None, past: int) -> None:
        """`slots` are those of the new tokens, which follow `past` others. `mask` covers both."""
        self._past = past
        self._new = slice(past, past + slots.shape[1])
        # Without padding the two layouts are the same, and no indices are needed.
        self._past_indices: Tensor | None = None
        self._new_slots: Tensor | None = None
        if mask is not None and not mask.all():
            is_padding = (mask[:, :past] == 0).to(slots.device, torch.uint8)
            self._past_indices = is_padding.argsort(dim=1, stable=True)[:, None, :, None]  # padding goes last
            self._new_slots = slots[None, :, None, :, None]

    def load_past(self, block_cache: Tensor, cache: Cache, index: int) -> None:
        """Copy the past tokens from layer `index` of a transformers cache."""
        sources = compat.cached_keys_and_values(cache, index)
        for target, source in zip(block_cache[:, :, :, : self._past], sources, strict=True):
            if self._past_indices is None:
                target.copy_(source)
            else:
                target.copy_(source.take_along_dim(self._past_indices, dim=2))

    def store_new(self, block_cache: Tensor, cache: Cache, index: int) -> None:
        """Append the new tokens to layer `index` of a transformers cache, with zeros for padding."""
        if self._new_slots is None:
            entries = block_cache[:, :, :, self._new].clone()
        else:
            entries = block_cache.take_along_dim(self._new_slots.clamp(min=0), dim=3)
            entries.masked_fill_(self._new_slots < 0, 0)
        keys, values = entries.unbind()
        cache.update(keys, values, index)
