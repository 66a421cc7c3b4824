"""Every layer's state for one batch of sequences, which can grow, roll back and be reordered in place."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qbackend.core.model_spec import Attention
from qbackend.generation.batches import Mask
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.segments import kv_source
from qbackend.generation.states import CacheSpec, LayerState, StackedCaches

STACKED_LAYERS = 8  # the most in one allocation, since growing holds its old and new memory at once


class BatchStates:
    """It refers to no weight, so a cache that outlives its model can keep it.

    Its tensors are made outside inference mode, so that a later call can update them from either side.
    """

    @torch.inference_mode(False)
    def __init__(self, step: FusedStep, num_sequences: int, room: int, chunk: int, keeps_all_tokens: bool) -> None:
        """For sequences of up to `room` tokens, that come at most `chunk` at a time.

        With `keeps_all_tokens`, a sliding window's cache never wraps, so it can roll back any distance.
        """
        self.num_sequences = num_sequences
        self.room = room
        self.dtype = step.dtype
        self.keeps_all_tokens = keeps_all_tokens
        self._chunk = chunk
        self.length = 0  # tokens so far, padding included
        self._mask: Mask = np.ones((num_sequences, 0), dtype=np.bool_)  # tokens past its end are real
        # For each token up to the last reordering, the sequence that computed it.
        self._origins = np.zeros((num_sequences, 0), dtype=np.int32)
        self.layers = [LayerState()] * len(step.spec.layers)
        self.cache_specs: dict[int, CacheSpec] = {}  # of the layers that have a KV cache of their own
        self._sources: dict[int, int] = {}  # of those that read another's
        alike = defaultdict(list)
        for index, layer in enumerate(step.spec.layers):
            if (source := kv_source(layer)) is not None:
                self._sources[index] = source
            elif isinstance(layer.token_mixer, Attention):
                self.cache_specs[index] = step.cache_spec(layer)
                alike[self.cache_specs[index]].append(index)
            else:
                self.layers[index] = step.new_state(layer, num_sequences, room, chunk)
        self._stacks: dict[tuple[int, ...], StackedCaches] = {}
        for indices in alike.values():
            for start in range(0, len(indices), STACKED_LAYERS):
                self._allocate(tuple(indices[start : start + STACKED_LAYERS]), room)
        self._running = [tensor for state in self.layers for tensor in state.running_tensors()]

    def own_states(self) -> dict[int, LayerState]:
        """By index, those of the layers that do not read another's."""
        return {index: state for index, state in enumerate(self.layers) if index not in self._sources}

    @property
    def nbytes(self) -> int:
        states = self.own_states().values()
        return sum(tensor.nbytes for state in states for tensor in (*state.cache_tensors(), *state.running_tensors()))

    @property
    def can_roll_back(self) -> bool:
        return not self._running

    def _allocate(self, indices: tuple[int, ...], room: int) -> None:
        """A cache that must grow has never wrapped, so its tokens keep their places."""
        spec = self.cache_specs[indices[0]]
        old = self._stacks.get(indices)
        capacity = spec.capacity(room, room if self.keeps_all_tokens else self._chunk)
        if old is not None and old.capacity >= capacity:
            return
        stack = StackedCaches(spec, len(indices), self.num_sequences, capacity)
        if old is not None:
            for target, source in zip(stack.tensors, old.tensors, strict=True):
                target[:, :, :, :, : old.capacity] = source
        self._stacks[indices] = stack
        for index, cache in zip(indices, stack.caches, strict=True):
            self.layers[index] = LayerState(cache, latent=spec.latent)
        for index, source_index in self._sources.items():
            self.layers[index] = self.layers[source_index]

    @torch.inference_mode(False)
    def grow(self, room: int) -> None:
        for indices in self._stacks:
            self._allocate(indices, room)
        self.room = room

    def clear(self) -> None:
        self.truncate(0)
        for tensor in self._running:
            tensor.zero_()

    def truncate(self, length: int) -> None:
        """Forget the tokens from `length` on. Recurrent states do not."""
        self.length = length
        self._mask = self._mask[:, :length]
        self._origins = self._origins[:, :length]

    def mask(self) -> Mask:
        """Which of the tokens so far are real."""
        mask = np.ones((self.num_sequences, self.length), dtype=np.bool_)
        mask[:, : self._mask.shape[1]] = self._mask
        return mask

    def mark_written(self, mask: Mask) -> None:
        """Note that the states now hold the tokens that `mask` covers."""
        self._mask = mask
        self.length = mask.shape[1]

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """Put the recurrent states back afterwards, so that a step run meanwhile can be run again."""
        saved = [tensor.clone() for tensor in self._running]
        try:
            yield
        finally:
            for tensor, before in zip(self._running, saved, strict=True):
                tensor.copy_(before)

    def reorder(self, sources: NDArray[np.integer]) -> None:
        """Make sequence i what sequence `sources[i]` was. Beams share a long start, which is not copied again."""
        origins = np.empty((self.num_sequences, self.length), dtype=np.int32)
        origins[:] = np.arange(self.num_sequences)[:, None]
        origins[:, : self._origins.shape[1]] = self._origins
        self._origins = origins[sources]
        self._mask = self.mask()[sources]
        targets, columns = np.nonzero((self._origins != origins) & self._mask)
        if not len(targets):
            return
        context_lens = self._mask.cumsum(1)
        slots = context_lens[targets, columns] - 1
        ages = context_lens[targets, -1] - slots
        moves: dict[tuple[int, torch.device], Tensor] = {}
        for stack in self._stacks.values():
            key = (stack.capacity, stack.spec.device)
            if key not in moves:
                table = np.stack([targets, sources[targets], slots % stack.capacity])[:, ages <= stack.capacity]
                moves[key] = torch.from_numpy(table).to(stack.spec.device)
            to_rows, from_rows, places = moves[key]
            for tensor in stack.tensors:
                tensor[:, :, to_rows, :, places] = tensor[:, :, from_rows, :, places]
        orders = {device: torch.tensor(sources, device=device) for device in {x.device for x in self._running}}
        for tensor in self._running:
            tensor.copy_(tensor[orders[tensor.device]])
