"""The processes of one job: how they exchange tensors, and how one's failure reaches the rest."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qbackend.core.registry import registry
from qbackend.errors import ConsistencyError, OptionError, QBackendError, first_line

PROBE_SIZES = (3, 2**21)  # libraries route small and large messages differently

_loads = itertools.count()


def rank_count() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    if "WORLD_SIZE" not in os.environ:
        raise OptionError("parallel='tensor' needs a job of several processes. Start the program with torchrun.")
    return int(os.environ["WORLD_SIZE"])


class Ranks:
    """In groups of their own, which can be closed without touching the program's."""

    def __init__(self) -> None:
        self.count, self._failure_key = rank_count(), f"qbackend/failure/{next(_loads)}"
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank, self._store = dist.get_rank(), dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        self._groups: dict[str, Any] = {"cpu": dist.new_group(backend="gloo")}

    def __deepcopy__(self, _: object) -> "Ranks":
        return self

    def __reduce__(self) -> Any:
        raise OptionError("A tensor-parallel model is one rank's share, and cannot be pickled.")

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all, with the first one's reason."""
        try:
            yield
            self.gather(None)
        except Exception as error:
            first = own = f"Rank {self.rank} failed: {type(error).__name__}: {first_line(error)}"
            with suppress(RuntimeError):  # the store may have ended with the rank that held it
                first = self._store.compare_set(self._failure_key, "", own).decode()
            # Closing the connections wakes the ranks that wait for this one.
            while self._groups:
                dist.destroy_process_group(self._groups.popitem()[1])
            if first == own:
                raise
            raise QBackendError(first) from error

    def gather(self, value: Any) -> list[Any]:
        """Every rank's Python value, through the host."""
        values = [None] * self.count
        dist.all_gather_object(values, value, self._groups["cpu"])
        return values

    def from_first(self, value: Any) -> Any:
        values = [value]
        dist.broadcast_object_list(values, 0, self._groups["cpu"])
        return values[0]

    def sum(self, part: Tensor) -> Tensor:
        # In float32, so that the result is rounded once however many ranks there are.
        total = part.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._groups[part.device.type])
        return total.to(part.dtype)

    def concatenate(self, part: Tensor) -> Tensor:
        """Along the last axis."""
        parts = [part.new_empty(part.shape) for _ in range(self.count)]
        dist.all_gather(parts, part.contiguous(), self._groups[part.device.type])
        return torch.cat(parts, -1)

    def connect(self, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
        """Open the device's collectives, and prove them on numbers whose sums are exact."""
        name = registry().backend(device.type).collectives()
        if len(kinds := set(self.gather((device.type, dtype)))) > 1:
            raise OptionError(f"The ranks differ in their kind of device or their dtype: {sorted(map(str, kinds))}.")
        if device.type != "cpu":
            self._groups[device.type] = dist.new_group(backend=name)
        # Fresh numbers, since a dropped message can leave last time's in a reused buffer.
        generator = torch.Generator().manual_seed(self.from_first(torch.Generator().seed()))
        for size in PROBE_SIZES:
            parts = torch.randint(-100, 100, (self.count, size), dtype=torch.int8, generator=generator, device="cpu")
            own = parts[self.rank].to(device, dtype)
            results = {"sum": (self.sum(own), parts.sum(0)), "gather": (self.concatenate(own), parts.flatten())}
            for kind, (found, expected) in results.items():
                if not torch.equal(found.cpu(), expected.to(dtype)):
                    raise ConsistencyError(f"A {kind} of {size} numbers over {name} is wrong on {device}.")
        return {f"{self.count} ranks": f"{name}, sums and gathers exact"}
