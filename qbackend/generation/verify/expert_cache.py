"""Checks that experts in host memory reach the device intact: as misses, as hits, and after an eviction."""

import torch
from torch import Tensor

from qbackend.core.expert_cache import ExpertCache
from qbackend.errors import ConsistencyError
from qbackend.generation.fused_step import FusedStep


def check_expert_caches(step: FusedStep) -> None:
    """Check one layer's cache for each staging stack."""
    for segment in step.segments:
        by_staging = {tuple(map(id, cache.staged)): cache for cache in segment.expert_caches}
        for cache in by_staging.values():
            with segment.guard():
                try:
                    _check(cache)
                finally:
                    cache.clear()


def _check(cache: ExpertCache) -> None:
    cache.clear()
    every = list(range(cache.num_experts))
    _require_staged(cache, every, num_hits=0)  # the highest win a tie, so they fill the slots
    had_slot = cache.num_slots == cache.num_experts
    _require_staged(cache, [0], num_hits=int(had_slot))  # its second use earns it the slot of another
    _require_staged(cache, [0], num_hits=min(1, cache.num_slots))
    _require_staged(cache, every, num_hits=cache.num_slots)


def _require_staged(cache: ExpertCache, experts: list[int], num_hits: int) -> None:
    """Fetch one token's experts, and compare their bytes with the host's."""
    device = cache.fetcher.device
    span = slice(experts[0], experts[-1] + 1)
    for host, staged in zip(cache.host, cache.staged, strict=True):  # or an earlier fetch could stand in for this one
        staged[span].copy_(_as_bytes(host[span]).bitwise_not().view(host.dtype).view(host[span].shape))
    cache.counts.zero_()
    cache.fetch(torch.tensor([experts], device="cpu").to(device))
    for host, staged in zip(cache.host, cache.staged, strict=True):
        if not torch.equal(_as_bytes(staged[span].cpu()), _as_bytes(host[span])):
            raise ConsistencyError(f"Experts do not reach {device} intact from host memory or from its cache.")
    if cache.counts.cpu().sum(1).tolist() != [num_hits, len(experts) - num_hits]:
        raise ConsistencyError(f"The cache on {device} does not keep the most used experts.")


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)
