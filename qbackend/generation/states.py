"""What each layer remembers of a batch of sequences: a KV cache, or a recurrent state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qbackend.core.kv_cache import CAPACITY_STEP, KVCache
from qbackend.core.model_spec import Attention, Convolution, GatedDeltaNet, Mixer, ShortConvolution
from qbackend.core.weights import ceil_div


@dataclass(frozen=True)
class LayerState:
    """In the layouts that `Operations` describes."""

    kv_cache: KVCache | None = None
    conv: Tensor | None = None
    recurrent: Tensor | None = None

    def running_tensors(self) -> list[Tensor]:
        """Those that each token changes, and that start at zero. A KV cache is only added to."""
        return [tensor for tensor in (self.conv, self.recurrent) if tensor is not None]

    def cache_tensors(self) -> list[Tensor]:
        """Those of the KV cache. Each starts with the axes `[pages, kv_heads, page_size]`."""
        cache = self.kv_cache
        if cache is None:
            return []
        return [cache.keys, cache.values, *(() if cache.scales is None else cache.scales)]


def kv_capacity(attention: Attention, length: int, chunk: int) -> int:
    """Places in the KV cache for sequences of up to `length` tokens, that come at most `chunk` at a time."""
    if attention.sliding_window is not None:
        length = min(length, attention.sliding_window + chunk)
    return ceil_div(length, CAPACITY_STEP) * CAPACITY_STEP


def new_kv_cache(attention: Attention, pages: int, page_size: int, like: Tensor, is_fp8: bool) -> KVCache:
    """An unwritten cache on the device of `like`, and unless it is FP8, with its dtype."""
    shape = (2, pages, attention.kv_heads, page_size, attention.head_size)
    keys, values = like.new_empty(shape, dtype=torch.float8_e4m3fn if is_fp8 else like.dtype)
    scales = like.new_empty(shape[:-1], dtype=torch.float32) if is_fp8 else None
    return KVCache(keys, values, scales=scales)


def new_state(mixer: Mixer, sequences: int, length: int, chunk: int, like: Tensor, is_fp8: bool = False) -> LayerState:
    """An empty state. `length` and `chunk` are as for `kv_capacity`, and the rest as for `new_kv_cache`."""

    def conv_state(conv: Convolution) -> Tensor:
        channels, taps = conv.weight.shape
        return like.new_zeros((sequences, taps - 1, channels))

    if isinstance(mixer, Attention):
        return LayerState(kv_cache=new_kv_cache(mixer, sequences, kv_capacity(mixer, length, chunk), like, is_fp8))
    if isinstance(mixer, GatedDeltaNet):
        shape = (sequences, mixer.value_heads, mixer.key_size, mixer.value_size)
        return LayerState(conv=conv_state(mixer.conv), recurrent=like.new_zeros(shape, dtype=torch.float32))
    if isinstance(mixer, ShortConvolution):
        return LayerState(conv=conv_state(mixer.conv))
    return LayerState()


def poison(state: LayerState) -> None:
    """Fill a KV cache with NaN, so that a check sees any read of a place that was never written."""
    for tensor in state.cache_tensors():
        tensor.fill_(torch.nan)
