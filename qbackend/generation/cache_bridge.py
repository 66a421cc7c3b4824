"""Copies layers' states from and to a transformers cache, which has a place for each padding token."""

from functools import cached_property

import torch
from torch import Tensor
from transformers import Cache

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.model_spec import Attention, GatedDeltaNet, Layer
from qbackend.generation.fused_step import FusedStep, kv_source
from qbackend.generation.states import LayerState
from qbackend.utils import compat


def _kept_tokens(attention: Attention, past: int) -> int:
    """How many earlier tokens a new one can see."""
    return past if attention.sliding_window is None else min(past, attention.sliding_window - 1)


def require_usable_cache(step: FusedStep, cache: Cache, sequences: int, past: int) -> int:
    """Raise `NotCoveredError` unless a cache holds all that the step needs of `past` tokens. Returns their bytes."""
    if step.is_recurrent and not compat.has_places_for_recurrent_states(cache):
        raise NotCoveredError("the cache has no places for recurrent states, or keeps their history for an assistant")
    total = 0
    for index, layer in enumerate(step.spec.layers):
        mixer = layer.token_mixer
        if not past or kv_source(layer) is not None:
            continue
        if isinstance(mixer, Attention):
            tensors = compat.cached_keys_and_values(cache, index)
            kept = _kept_tokens(mixer, past)
            fits = all(
                x is not None
                and (x.dtype, x.device) == (step.dtype, step.device)
                and (x.shape[:2], x.shape[3:]) == ((sequences, mixer.kv_heads), (mixer.head_size,))
                and x.shape[2] >= kept
                for x in tensors
            )
            total += 2 * sequences * mixer.kv_heads * kept * mixer.head_size * step.dtype.itemsize
        else:
            conv, recurrent = compat.cached_recurrent_state(cache, index)
            fits = conv is not None and len(conv) == sequences
            fits = fits and (recurrent is not None or not isinstance(mixer, GatedDeltaNet))
            total += 0 if recurrent is None else recurrent.nbytes
        if not fits:
            raise NotCoveredError("the cache does not hold what each layer needs, in the model's dtype")
    return total


class CacheBridge:
    """For a call that adds `count` tokens to `past` others. `mask` covers both, and is None without padding."""

    def __init__(self, mask: Tensor | None, past: int, count: int, device: torch.device) -> None:
        self._is_real = None if mask is None or mask.all() else mask.to(device) != 0
        self._past = past
        self._count = count
        self._device = device

    @cached_property
    def _slots(self) -> Tensor:
        """Each token's slot, with -1 for padding."""
        if self._is_real is None:
            return torch.arange(self._past + self._count, device=self._device)[None]
        return (self._is_real.cumsum(1) - 1).masked_fill(~self._is_real, -1)

    def read_all(self, step: FusedStep, states: list[LayerState], cache: Cache) -> None:
        for index, (layer, state) in enumerate(zip(step.spec.layers, states, strict=True)):
            self.read(layer, state, cache, index)

    def write_all(self, step: FusedStep, states: list[LayerState], cache: Cache) -> None:
        for index, (layer, state) in enumerate(zip(step.spec.layers, states, strict=True)):
            self.write(layer, state, cache, index)

    def read(self, layer: Layer, state: LayerState, cache: Cache, index: int) -> None:
        """Fill a state with the `past` tokens of a cache."""
        mixer = layer.token_mixer
        if kv_source(layer) is not None:
            return
        if isinstance(mixer, Attention):
            assert state.kv_cache is not None
            keys, values = compat.cached_keys_and_values(cache, index)
            assert keys is not None and values is not None
            self.fill(mixer, state.kv_cache, keys, values)
            return
        conv, recurrent = compat.cached_recurrent_state(cache, index)
        if state.conv is not None and conv is not None:
            state.conv.copy_(conv[:, :, 1:].transpose(1, 2))  # transformers keeps one token more than it reads
        if state.recurrent is not None and recurrent is not None:
            state.recurrent.copy_(recurrent)

    def fill(self, attention: Attention, kv_cache: Tensor, keys: Tensor, values: Tensor) -> None:
        """Put the latest of the `past` keys and values in their places."""
        past = self._past
        kept = _kept_tokens(attention, past)
        capacity = kv_cache.shape[3]
        sources = [x[:, :, x.shape[2] - kept :] for x in (keys, values)]
        if self._is_real is None and past <= capacity:
            for target, source in zip(kv_cache[:, :, :, past - kept : past], sources, strict=True):
                target.copy_(source)
            return
        slots = self._slots[:, past - kept : past]
        # Padding goes to the place of the next token, which is written before it is read.
        next_slot = self._slots[:, :past].amax(1, keepdim=True) + 1
        places = torch.where(slots < 0, next_slot, slots) % capacity
        for target, source in zip(kv_cache, sources, strict=True):
            target.scatter_(2, places[:, None, :, None].expand_as(source), source)

    def write(self, layer: Layer, state: LayerState, cache: Cache, index: int) -> None:
        """Add the `count` new tokens of a state to a cache."""
        if kv_source(layer) is not None:
            return
        if state.kv_cache is not None:
            keys, values = self._new_entries(state.kv_cache)
            cache.update(keys, values, index)
        elif state.conv is not None:
            compat.store_recurrent_state(cache, index, state.conv.transpose(1, 2), state.recurrent, self._count)

    def _new_entries(self, kv_cache: Tensor) -> Tensor:
        """With zeros for padding. A token that the ring has lost gets a later one's, which its window hides."""
        new = slice(self._past, self._past + self._count)
        if self._is_real is None and new.stop <= kv_cache.shape[3]:
            return kv_cache[:, :, :, new].clone()
        slots = self._slots[None, :, None, new, None]
        return kv_cache.take_along_dim(slots.clamp(min=0) % kv_cache.shape[3], dim=3).masked_fill_(slots < 0, 0)
