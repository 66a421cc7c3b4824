"""The processes of one job: how they exchange tensors, and how one's failure reaches the rest."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from qbackend.core.collectives import Collectives
from qbackend.core.registry import registry
from qbackend.errors import ConsistencyError, OptionError, QBackendError, first_line

PROBE_SIZES = (3, 2**21)  # libraries route small and large messages differently
SHORT_MESSAGE = 2**14  # numbers, up to which a sum over gloo takes as long as its rounds of messages

Value = TypeVar("Value")

_load_numbers = itertools.count()


def rank_count() -> int:
    """The job's world size, which is known even before `torch.distributed` is initialized."""
    if dist.is_initialized():
        return dist.get_world_size()
    if "WORLD_SIZE" not in os.environ:
        raise OptionError("parallel='tensor' needs a job of several processes. Start the program with torchrun.")
    return int(os.environ["WORLD_SIZE"])


def _new_group(backend: str) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend=backend))


class Ranks(Collectives):
    """One model's collectives. Its process groups are its own, so they can be closed without touching the program's."""

    def __init__(self) -> None:
        self.count = rank_count()
        self._failure_key = f"qbackend/failure/{next(_load_numbers)}"
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank = dist.get_rank()
        world = dist.group.WORLD
        assert world is not None
        self._store = world.get_group_store()
        self._groups = {"cpu": _new_group("gloo")}  # by device type

    def __deepcopy__(self, _: object) -> "Ranks":
        return self

    def __reduce__(self) -> NoReturn:
        raise OptionError("A tensor-parallel model is one rank's shard, and cannot be pickled.")

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all, with the reason of the one that failed first."""
        try:
            yield
            self.all_gather_object(None)  # a barrier
        except Exception as error:
            local_failure = f"Rank {self.rank} failed: {type(error).__name__}: {first_line(error)}"
            first_failure = local_failure
            with suppress(RuntimeError):  # the store may have ended with the rank that held it
                first_failure = self._store.compare_set(self._failure_key, "", local_failure).decode()
            # Closing the connections wakes the ranks that wait for this one.
            while self._groups:
                dist.destroy_process_group(self._groups.popitem()[1])
            if first_failure == local_failure:
                raise
            raise QBackendError(first_failure) from error

    def _exchange(self, value: Value) -> list[Value]:
        values = [value] * self.count
        dist.all_gather_object(values, value, self._groups["cpu"])
        return values

    def broadcast(self, value: Value) -> Value:
        """Rank 0's Python value."""
        self.confirm("broadcast")
        values = [value]
        dist.broadcast_object_list(values, 0, self._groups["cpu"])
        return values[0]

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        self.confirm(("broadcast", tensor.shape))
        dist.broadcast(tensor, 0, self._groups[tensor.device.type])
        return tensor

    def all_reduce(self, tensor: Tensor, add: Tensor | None = None) -> Tensor:
        self.confirm(("sum", tensor.shape))
        # In float32, so that the result is rounded once however many ranks there are.
        if tensor.is_cpu and tensor.numel() <= SHORT_MESSAGE:
            total = self._sum_in_one_round(tensor.float())
        else:
            total = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=self._groups[tensor.device.type])
        if add is not None:
            total += add
        return total.to(tensor.dtype)

    def _sum_in_one_round(self, tensor: Tensor) -> Tensor:
        """Each rank sends its tensor to all the others, where gloo's own sum would go around a ring twice."""
        sent = torch.stack([tensor] * self.count)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._groups["cpu"])
        return functools.reduce(torch.add, received)

    def all_gather(self, tensor: Tensor) -> Tensor:
        self.confirm(("gather", tensor.shape))
        tensors = [tensor.new_empty(tensor.shape) for _ in range(self.count)]
        dist.all_gather(tensors, tensor.contiguous(), self._groups[tensor.device.type])
        return torch.cat(tensors, -1)

    def connect(self, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
        """Open the device's collectives and test them. Returns a line for the report."""
        backend = registry().backend(device.type).collectives()
        setups = set(self.all_gather_object((device.type, dtype)))
        if len(setups) > 1:
            raise OptionError(f"The ranks differ in their kind of device or their dtype: {sorted(map(str, setups))}.")
        if device.type != "cpu":
            self._groups[device.type] = _new_group(backend)
        self._test_collectives(backend, device, dtype)
        return {f"{self.count} ranks": f"{backend}, sums and gathers exact"}

    def _test_collectives(self, backend: str, device: torch.device, dtype: torch.dtype) -> None:
        """Every rank draws all the ranks' small integers, so it knows the exact results."""
        # Fresh numbers, since a dropped message can leave last time's in a reused buffer.
        seed = self.broadcast(torch.Generator().seed())
        generator = torch.Generator().manual_seed(seed)
        for size in PROBE_SIZES:
            numbers = torch.randint(-100, 100, (self.count, size), dtype=torch.int8, generator=generator, device="cpu")
            local = numbers[self.rank].to(device, dtype)
            results = {
                "sum": (self.all_reduce(local), numbers.sum(0)),
                "gather": (self.all_gather(local), numbers.flatten()),
            }
            for operation, (actual, expected) in results.items():
                if not torch.equal(actual.cpu(), expected.to(dtype)):
                    raise ConsistencyError(f"A {operation} of {size} numbers over {backend} is wrong on {device}.")
