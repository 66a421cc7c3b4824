"""Gives each layer whose experts are in host memory a cache, and stacks on the device into which that stages them."""

from collections.abc import Hashable
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from qbackend.core.expert_cache import ExpertCache, ExpertFetcher
from qbackend.core.model_spec import MoE
from qbackend.core.registry import registry

# By the addresses of the experts, which a cache keeps alive. A model has a description for each state of its
# adapters, and the device has room for only one set of caches.
_caches: WeakValueDictionary[Hashable, ExpertCache] = WeakValueDictionary()


class ExpertCaches:
    """For one reading of a model, whose layers share a staging stack wherever their experts have one layout."""

    def __init__(self) -> None:
        self._fetchers: dict[torch.device, ExpertFetcher] = {}
        self._staging: dict[Hashable, Tensor] = {}

    def cached(self, moe: MoE, device: torch.device, num_slots: int) -> MoE:
        """The description of a mixture whose stacks are in host memory, as it runs on `device`."""
        host = [tensor for stack in moe.stacks for tensor in stack.packed.values()]
        key = (device, num_slots, *(tensor.data_ptr() for tensor in host))
        cache = _caches.get(key) or self._new_cache(host, device, num_slots)
        _caches[key] = cache
        staged = iter(cache.staged)
        gate, up, down = (replace(stack, packed={name: next(staged) for name in stack.packed}) for stack in moe.stacks)
        return replace(moe, gate=gate, up=up, down=down, cache=cache)

    @torch.inference_mode(False)
    def _new_cache(self, host: list[Tensor], device: torch.device, num_slots: int) -> ExpertCache:
        if device not in self._fetchers:
            self._fetchers[device] = registry().backend(device.type).expert_fetcher(device)
        layouts = [(device, tensor.shape, tensor.dtype) for tensor in host]
        staged = []
        for index, (tensor, layout) in enumerate(zip(host, layouts, strict=True)):
            key = (layout, layouts[:index].count(layout))  # gate and up have one layout, and each needs its own
            if key not in self._staging:
                self._staging[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            staged.append(self._staging[key])
        return ExpertCache(self._fetchers[device], [tensor.detach() for tensor in host], staged, num_slots)
