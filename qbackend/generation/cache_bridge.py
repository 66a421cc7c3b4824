"""Copies layers' states from and to a transformers cache, which has a place for each padding token."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.kv_cache import KVCache
from qbackend.core.model_spec import Attention, GatedDeltaNet
from qbackend.generation.batches import Mask, slots_of
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.segments import kv_source
from qbackend.generation.states import LayerState
from qbackend.utils import cache_compat, compat


def require_usable_cache(step: FusedStep, cache: Cache, num_sequences: int, past: int) -> None:
    """Raise `NotCoveredError` unless a cache holds all that the step needs of `past` tokens."""
    if step.is_recurrent and not compat.has_places_for_recurrent_states(cache):
        raise NotCoveredError("the cache has no places for recurrent states, or keeps their history for an assistant")
    for index, layer in enumerate(step.spec.layers):
        mixer = layer.token_mixer
        if not past or kv_source(layer) is not None:
            continue
        if isinstance(mixer, Attention):
            visible = past if mixer.sliding_window is None else min(past, mixer.sliding_window - 1)
            stock_sizes = step.cache_spec(layer).stock_sizes
            fits = all(
                x is not None
                and (x.dtype, x.device) == (step.dtype, step.segment_of(layer).device)
                and (x.shape[:2], x.shape[3:]) == ((num_sequences, mixer.kv_heads), (size,))
                and visible <= x.shape[2] <= past
                for x, size in zip(compat.cached_keys_and_values(cache, index), stock_sizes, strict=True)
            )
        else:
            conv, recurrent = compat.cached_recurrent_state(cache, index)
            fits = conv is not None and len(conv) == num_sequences
            fits = fits and (recurrent is not None or not isinstance(mixer, GatedDeltaNet))
        if not fits:
            raise NotCoveredError("the cache does not hold what each layer needs, in the model's dtype")


def keeps_all_tokens(step: FusedStep, cache: Cache | None) -> bool:
    """Whether a cache keeps tokens that one of the step's windows has passed, so that it could roll back to them."""
    if cache is None or not step.windows:
        return False
    return any(
        cache_compat.window_of(cache, index) != mixer.sliding_window
        for index, mixer in enumerate(layer.token_mixer for layer in step.spec.layers)
        if isinstance(mixer, Attention) and mixer.sliding_window and mixer.shares_kv_of is None
    )


class CacheBridge:
    """For sequences whose tokens `mask` covers, in a model that computes in `dtype`."""

    def __init__(self, mask: Mask, dtype: torch.dtype) -> None:
        self._mask = mask
        self._length = mask.shape[1]
        self._is_padded = not mask.all()
        self._dtype = dtype
        self._indices: dict[tuple[int, torch.device], Tensor] = {}

    def _real_tokens(self, start: int, device: torch.device) -> Tensor:
        """The sequence, the column counted from `start`, and the slot of each real token from there on."""
        if (start, device) not in self._indices:
            sequences, columns = np.nonzero(self._mask[:, start:])
            slots = slots_of(self._mask)[sequences, start + columns]
            self._indices[start, device] = torch.from_numpy(np.stack([sequences, columns, slots])).to(device)
        return self._indices[start, device]

    def _is_plain(self, kv_cache: KVCache) -> bool:
        """Whether each token's place is its column, and holds its very numbers."""
        return not self._is_padded and self._length <= kv_cache.capacity and kv_cache.scales is None

    def read(self, states: Mapping[int, LayerState], cache: Cache) -> None:
        """Fill these layers' states from a cache that holds all the tokens."""
        for index, state in states.items():
            if state.kv_cache is not None:
                keys, values = compat.cached_keys_and_values(cache, index)
                assert keys is not None and values is not None
                if state.latent is not None:
                    keys = values = state.latent.join(keys, values)
                self.fill(state.kv_cache, keys, values)
                continue
            conv, recurrent = compat.cached_recurrent_state(cache, index)
            if state.conv is not None and conv is not None:
                state.conv.copy_(conv[:, :, 1:].transpose(1, 2))  # transformers keeps one token more than it reads
            if state.recurrent is not None and recurrent is not None:
                state.recurrent.copy_(recurrent)

    def fill(self, kv_cache: KVCache, keys: Tensor, values: Tensor) -> None:
        """Store the keys and values of the latest tokens, or as many of them as the ring holds."""
        count = min(keys.shape[2], kv_cache.capacity)
        start = self._length - count
        latest = [x[:, :, x.shape[2] - count :] for x in (keys, values)]
        if self._is_plain(kv_cache):
            kv_cache.keys[:, :, start : self._length] = latest[0]
            kv_cache.values[:, :, start : self._length] = latest[1]
            return
        sequences, columns, slots = self._real_tokens(start, keys.device)
        kv_cache.write(sequences, slots, torch.stack([x[sequences, :, columns] for x in latest]), may_be_rounded=True)

    def write(self, states: Mapping[int, LayerState], cache: Cache, past: int) -> None:
        """Add the rest of these layers' tokens to a cache that holds the first `past`."""
        count = self._length - past
        for index, state in states.items():
            if state.kv_cache is not None:
                kept = min(count, cache_compat.window_of(cache, index) or count)
                keys, values = self._entries(state.kv_cache, self._length - kept)
                if state.latent is not None:
                    keys, values = state.latent.split(keys)
                cache.update(keys, values, index)
                if kept < count:
                    cache_compat.skip_tokens(cache, index, count - kept)
            elif state.conv is not None:
                compat.store_recurrent_state(cache, index, state.conv.transpose(1, 2), state.recurrent, count)

    def _entries(self, kv_cache: KVCache, start: int) -> Tensor:
        """A copy of the keys and values from column `start` on, with zeros for padding."""
        if self._is_plain(kv_cache):
            return torch.stack([x[:, :, start : self._length] for x in (kv_cache.keys, kv_cache.values)])
        num_sequences, kv_heads, _, head_size = kv_cache.keys.shape
        sequences, columns, slots = self._real_tokens(start, kv_cache.keys.device)
        shape = (2, num_sequences, self._length - start, kv_heads, head_size)
        entries = kv_cache.keys.new_zeros(shape, dtype=self._dtype)
        entries[:, sequences, columns] = kv_cache.read(sequences, slots, self._dtype)
        return entries.transpose(2, 3)
