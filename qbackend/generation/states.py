"""What each layer remembers of a batch of sequences: a KV cache, or a recurrent state."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qbackend.core.kv_cache import CAPACITY_STEP, KVCache
from qbackend.core.model_spec import Attention, Convolution, GatedDeltaNet, Mixer, ShortConvolution
from qbackend.core.weights import ceil_div


class LatentLayout(NamedTuple):
    """How transformers caches latent attention: with the latents as its keys, and the rotary keys as its values."""

    rank: int
    caches_halves: bool  # as in `Latent`

    def split(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """transformers' keys and values, from the heads that a `KVCache` holds."""
        rotary_keys = entries[..., : -self.rank]
        if self.caches_halves:
            rotary_keys = rotary_keys.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return entries[..., -self.rank :], rotary_keys

    def join(self, latents: Tensor, rotary_keys: Tensor) -> Tensor:
        """The inverse of `split`."""
        if self.caches_halves:
            rotary_keys = rotary_keys.unflatten(-1, (2, -1)).mT.flatten(-2)
        return torch.cat([rotary_keys, latents], dim=-1)


@dataclass(frozen=True)
class LayerState:
    """In the layouts that `Operations` describes."""

    kv_cache: KVCache | None = None
    conv: Tensor | None = None
    recurrent: Tensor | None = None
    latent: LatentLayout | None = None  # if the KV cache is that of latent attention

    def running_tensors(self) -> list[Tensor]:
        """Those that each token changes, and that start at zero. A KV cache is only added to."""
        return [tensor for tensor in (self.conv, self.recurrent) if tensor is not None]

    def cache_tensors(self) -> list[Tensor]:
        """Those of the KV cache."""
        cache = self.kv_cache
        if cache is None:
            return []
        if self.latent is not None:
            return [cache.keys]
        return [tensor for tensor in (cache.keys, cache.values, cache.scales) if tensor is not None]


@dataclass(frozen=True)
class CacheSpec:
    """What a layer's KV cache is like, whatever its size."""

    kv_heads: int
    head_size: int
    sliding_window: int | None
    device: torch.device
    dtype: torch.dtype  # that the model computes in
    is_fp8: bool
    latent: LatentLayout | None = None

    @classmethod
    def of(cls, attention: Attention, device: torch.device, dtype: torch.dtype, is_fp8: bool) -> "CacheSpec":
        latent = attention.latent
        layout = None if latent is None else LatentLayout(latent.rank, latent.caches_halves)
        return cls(attention.kv_heads, attention.head_size, attention.sliding_window, device, dtype, is_fp8, layout)

    @property
    def stock_sizes(self) -> tuple[int, int]:
        """Those of a key and of a value in transformers' cache."""
        if self.latent is None:
            return self.head_size, self.head_size
        return self.latent.rank, self.head_size - self.latent.rank

    def capacity(self, length: int, chunk: int) -> int:
        """Places for sequences of up to `length` tokens, that come at most `chunk` at a time."""
        if self.sliding_window is not None:
            length = min(length, self.sliding_window + chunk)
        return ceil_div(length, CAPACITY_STEP) * CAPACITY_STEP


class StackedCaches:
    """The unwritten KV caches of several layers in one allocation, so that one copy moves a token in them all."""

    def __init__(self, spec: CacheSpec, num_layers: int, num_sequences: int, capacity: int) -> None:
        self.spec = spec
        self.capacity = capacity
        shape = (num_layers, 2 if spec.latent is None else 1, num_sequences, spec.kv_heads, capacity)
        dtype = torch.float8_e4m3fn if spec.is_fp8 else spec.dtype
        entries = torch.empty((*shape, spec.head_size), dtype=dtype, device=spec.device)
        self.caches = [KVCache(keys=own[0], values=own[-1]) for own in entries]
        self.tensors = [entries]  # each starts with the axes of `shape`
        if spec.is_fp8:
            scales = torch.empty(shape, dtype=torch.float32, device=spec.device)
            self.caches = [replace(cache, scales=own) for cache, own in zip(self.caches, scales, strict=True)]
            self.tensors = [entries.view(torch.uint8), scales]


def new_state(
    mixer: Mixer, num_sequences: int, length: int, chunk: int, like: Tensor, is_fp8: bool = False
) -> LayerState:
    """An empty state on the device of `like`, and for its dtype. `length` and `chunk` are as for `capacity`."""

    def conv_state(conv: Convolution) -> Tensor:
        channels, taps = conv.weight.shape
        return like.new_zeros((num_sequences, taps - 1, channels))

    if isinstance(mixer, Attention):
        spec = CacheSpec.of(mixer, like.device, like.dtype, is_fp8)
        (cache,) = StackedCaches(spec, 1, num_sequences, spec.capacity(length, chunk)).caches
        return LayerState(kv_cache=cache, latent=spec.latent)
    if isinstance(mixer, GatedDeltaNet):
        shape = (num_sequences, mixer.value_heads, mixer.key_size, mixer.value_size)
        return LayerState(conv=conv_state(mixer.conv), recurrent=like.new_zeros(shape, dtype=torch.float32))
    if isinstance(mixer, ShortConvolution):
        return LayerState(conv=conv_state(mixer.conv))
    return LayerState()


def poison(state: LayerState) -> None:
    """Fill a KV cache with NaN, so that a check sees any read of a place that was never written."""
    for tensor in state.cache_tensors():
        tensor.fill_(torch.nan)
