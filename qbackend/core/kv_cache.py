"""One attention layer's keys and values, and the reference for reading and writing them."""

from dataclasses import dataclass

import torch
from torch import Tensor

CAPACITY_STEP = 128  # divides the capacity of every KV cache that wraps

FLOAT32_EXPONENT = 0x7F800000
SMALLEST_MAGNITUDE = 2.0**-100  # stands in for a head of zeros, so that its scale is a normal number
FP8_HEADROOM = 2.0**-7  # puts a head's largest code in [128, 256]


def quantize_heads(x: Tensor, may_be_rounded: bool = False) -> tuple[Tensor, Tensor]:
    """The E4M3 codes of `x`, and a float32 scale for each head, whose features lie along the last axis.

    A scale is a power of two, so that the dequantized values are exact in 16 bits. With `may_be_rounded`, values
    that this function once gave come through whole, even if their largest was rounded up to a power of two.
    """
    x = x.float()
    largest = x.abs().amax(-1).clamp(min=SMALLEST_MAGNITUDE)
    if may_be_rounded:
        largest = largest.nextafter(torch.zeros_like(largest))
    power_of_two = (largest.view(torch.int32) & FLOAT32_EXPONENT).view(torch.float32)
    scales = power_of_two * FP8_HEADROOM
    return (x / scales[..., None]).to(torch.float8_e4m3fn), scales


@dataclass(frozen=True, eq=False)
class KVCache:
    """A ring for each sequence, in which a token's place is `slot % capacity`.

    It wraps only under a sliding window, and then has room for the window and for all but one of a step's tokens.
    Places not yet written hold anything, NaN included. As in `model_spec`, a field with a default is a feature.
    """

    # `[pages, kv_heads, page_size, head_size]`, with equal strides. Only the last axis is sure to be contiguous.
    keys: Tensor
    values: Tensor  # for latent attention, the very same tensor
    # Contiguous int32 `[sequences, most pages]`: a place is in page `block_table[sequence, place // page_size]`.
    # Entries past a sequence's last token hold anything. Without a table, page i is the whole ring of sequence i.
    block_table: Tensor | None = None
    # Contiguous float32 `[2, pages, kv_heads, page_size]`, keys first, if they are what `quantize_heads` gives.
    scales: Tensor | None = None

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def capacity(self) -> int:
        return self.page_size * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def features(self) -> set[str]:
        """What a backend must know of to use this cache."""
        return {f"KVCache.{name}" for name in ("block_table", "scales") if getattr(self, name) is not None}

    def read(self, sequences: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
        """`[2, *slots.shape, kv_heads, head_size]` keys and values. `sequences` is broadcast against `slots`."""
        index = self._index(sequences, slots)
        entries = torch.stack([stored[index] for stored in self._indexable()])
        if self.scales is None:
            return entries.to(dtype)
        scales = torch.stack([stored[index] for stored in self.scales])
        return (entries.view(torch.float8_e4m3fn).float() * scales[..., None]).to(dtype)

    def write(self, sequences: Tensor, slots: Tensor, entries: Tensor, may_be_rounded: bool = False) -> None:
        """Store keys and values, shaped as `read` gives them. Any that go to the same place must be equal."""
        index = self._index(sequences, slots)
        if self.scales is not None:
            codes, scales = quantize_heads(entries, may_be_rounded)
            entries = codes.view(torch.uint8)
            for stored, new in zip(self.scales, scales, strict=True):
                stored[index] = new
        for stored, new in zip(self._indexable(), entries, strict=True):
            stored[index] = new.to(stored.dtype)

    def _indexable(self) -> tuple[Tensor, Tensor]:
        """The keys and values, as bytes if they are FP8, which not every device can index."""
        if self.scales is None:
            return self.keys, self.values
        return self.keys.view(torch.uint8), self.values.view(torch.uint8)

    def _index(self, sequences: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every head of each token. A slice between two index tensors would break a graph on Gaudi."""
        pages, offsets = self._locate(sequences, slots)
        return pages[..., None], torch.arange(self.keys.shape[1], device=slots.device), offsets[..., None]

    def _locate(self, sequences: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's page, and its offset there."""
        places = slots % self.capacity
        if self.block_table is None:
            return sequences, places
        pages = self.block_table[sequences, places // self.page_size]
        return pages.clamp(0, len(self.keys) - 1), places % self.page_size
