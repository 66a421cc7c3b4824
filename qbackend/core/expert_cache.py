"""Experts that live in host memory, of which an accelerator caches the most used.

Just before a layer's experts run, the chosen ones are copied into a staging stack on the device:

    host memory --- a miss ---> staging stack <--- a hit --- the layer's slots
                         '--- and into a slot, if it is used more than one there ---^

The staging stack has a place for every expert, and the matmuls read nothing else. So they are those of a model that
is all on the device, and what is cached cannot show in a result. Layers take turns with one staging stack.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# In each step an expert's score loses a 32nd, and gains this much times the fraction of tokens that chose it.
SCORE_GAIN = 1024
SCORE_DECAY = 32


class ExpertCache:
    """One layer's. `host`, `staged` and `slots` list the same tensors, each with a first axis over experts or slots.

    Attributes:
        slot_of: Each expert's slot, or -1. Slots are filled in order, and are never emptied.
        scores: How much each expert has been used of late.
        counts: For each expert, the steps in which it was a hit, and below them those in which it was a miss.
    """

    @torch.inference_mode(False)
    def __init__(
        self, fetcher: "ExpertFetcher", host: Sequence[Tensor], staged: Sequence[Tensor], num_slots: int
    ) -> None:
        self.fetcher = fetcher
        self.host = tuple(host)
        self.staged = tuple(staged)
        self.slots = tuple(tensor.new_empty((num_slots, *tensor.shape[1:])) for tensor in staged)
        self.num_experts = len(host[0])
        self.num_slots = num_slots
        self.slot_of = torch.full((self.num_experts,), -1, dtype=torch.int32, device=fetcher.table_device)
        self.scores = torch.zeros_like(self.slot_of)
        self.counts = torch.zeros((2, self.num_experts), dtype=torch.int64, device=fetcher.table_device)

    def fetch(self, chosen: Tensor) -> Tensor:
        """Stage the experts of a `[tokens, top_k]` choice, and return it. The caller must have the fetcher's turn."""
        try:
            self.fetcher.fetch(self, chosen)
        except BaseException:  # an interrupt may leave a slot assigned and not yet filled
            self.clear()
            raise
        return chosen

    def clear(self) -> None:
        self.slot_of.fill_(-1)
        self.scores.zero_()
        self.counts.zero_()


class ExpertFetcher:
    """Stages experts for the layers on one device. This one works anywhere, and is the reference for a backend's own.

    It reads each choice on the host, so a step that uses it is never recorded.
    """

    is_recordable = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.table_device = torch.device("cpu")  # where its caches keep their bookkeeping
        self._lock = threading.RLock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For a while, no other thread's work touches the staging stack or the caches."""
        with self._lock:
            yield

    def fetch(self, cache: ExpertCache, chosen: Tensor) -> None:
        """Update the cache's bookkeeping, and copy each chosen expert to its place in `cache.staged`."""
        uses = chosen.cpu().flatten().bincount(minlength=cache.num_experts)
        is_needed = uses > 0
        is_hit = is_needed & (cache.slot_of >= 0)
        cache.counts += torch.stack([is_hit, is_needed & ~is_hit])
        cache.scores += uses * SCORE_GAIN // len(chosen) - cache.scores // SCORE_DECAY
        _admit(cache, is_needed.tolist())
        for expert in is_needed.nonzero().flatten().tolist():
            slot = int(cache.slot_of[expert])
            for host, slots, staged in zip(cache.host, cache.slots, cache.staged, strict=True):
                if is_hit[expert]:
                    staged[expert].copy_(slots[slot])
                    continue
                staged[expert].copy_(host[expert])
                if slot >= 0:
                    slots[slot].copy_(staged[expert])


def _admit(cache: ExpertCache, is_needed: list[bool]) -> None:
    """Give missing experts, the best first, a free slot or that of a worse expert which this step does not need."""
    slot_of = cache.slot_of.tolist()
    ranks = [(score, expert) for expert, score in enumerate(cache.scores.tolist())]
    best_first = [expert for _, expert in sorted(ranks, reverse=True)]
    missing = [expert for expert in best_first if is_needed[expert] and slot_of[expert] < 0]
    idle = [expert for expert in best_first if not is_needed[expert] and slot_of[expert] >= 0]
    num_filled = sum(slot >= 0 for slot in slot_of)
    for expert in missing:
        if num_filled < cache.num_slots:
            cache.slot_of[expert] = num_filled
            num_filled += 1
        elif idle and ranks[idle[-1]] < ranks[expert]:
            evicted = idle.pop()
            cache.slot_of[expert] = slot_of[evicted]
            cache.slot_of[evicted] = -1
