"""What the ranks of a tensor-parallel model exchange, and how they keep to the same sequence of exchanges.

A collective pairs up with whichever one the other ranks make next. So a rank that took another path than the rest
would wait for ever, or add up numbers that do not belong together.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Literal, NamedTuple, TypeVar

from torch import Tensor

from qbackend.errors import ConsistencyError, OptionError, first_line

Value = TypeVar("Value")


class CallPath(IntEnum):
    """What a rank is about to run. One that cannot have its way falls back on a lower one."""

    MODULES = 0
    FUSED_FORWARD = 1
    FUSED_LOOP = 2
    BUILD = 3


class RanksDifferError(ConsistencyError):
    """The ranks have not all come to the same point. The message is the reason, as a clause."""


class _Message(NamedTuple):
    path: CallPath
    subject: object  # equal on ranks that do the same
    refusal: str | None = None


class Collectives(ABC):
    """One rank's end of a model's collectives. A subclass calls `confirm` before each of them."""

    rank: int
    count: int
    num_calls = 0  # that the ranks have agreed on
    _is_building = False
    _difference: str | None = None

    @abstractmethod
    def all_reduce(self, tensor: Tensor, add: Tensor | None = None) -> Tensor:
        """The sum of every rank's tensor, plus `add`."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, concatenated along the last axis."""

    @abstractmethod
    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with rank 0's, and return it."""

    @abstractmethod
    def _exchange(self, value: Value) -> list[Value]:
        """Every rank's Python value, through the host."""

    def all_gather_object(self, value: Value) -> list[Value]:
        """Every rank's Python value, through the host."""
        self.confirm("objects")
        return self._exchange(value)

    def local_chunk(self, tensor: Tensor, axis: int) -> Tensor:
        """This rank's part of a tensor."""
        return tensor.chunk(self.count, axis)[self.rank]

    def agree_on_call(self, path: CallPath, inputs: object) -> bool:
        """Wait until the ranks are all on this path, or return False if one is on a lower path.

        Raises `OptionError` if their inputs differ.
        """
        self.confirm(path)
        while True:
            messages = self._exchange(_Message(path, inputs))
            if any(message.path < path for message in messages):
                return False
            if all(message.path == path for message in messages):
                break
        if any(message.subject != inputs for message in messages):
            raise OptionError("The ranks were given different inputs. Every rank must make the same calls.")
        self.num_calls += 1
        return True

    @contextmanager
    def building(self) -> Iterator[None]:
        """For a while the ranks confirm each collective on the host, since a check may stop on one rank alone.

        The block must end in a `confirm` of its outcome.
        """
        self._is_building = True
        try:
            yield
        except Exception as error:
            with suppress(RanksDifferError):
                self.confirm(None, refusal=first_line(error).rstrip("."))
            raise
        finally:
            self._is_building = False
            self._difference = None

    def confirm(self, subject: object, refusal: str | None = None) -> None:
        """While `building`, raise `RanksDifferError` on every rank unless all have given the same arguments so far."""
        if not self._is_building:
            return
        if self._difference is None:
            own = _Message(CallPath.BUILD, subject, refusal)
            messages = self._exchange(own)
            if all(message == own for message in messages):
                return
            reasons = (f"on rank {rank}, {each.refusal}" for rank, each in enumerate(messages) if each.refusal)
            self._difference = next(reasons, "the ranks' models or kernels differ")
        raise RanksDifferError(self._difference)


class Collective(NamedTuple):
    """What makes one rank's shard of a layer act as the whole layer."""

    ranks: Collectives
    # The outputs are summed or set side by side. "split_and_sum" first takes the rank's own part of the input.
    kind: Literal["sum", "split_and_sum", "gather"]

    @property
    def input_parts(self) -> int:
        """How many times wider the layer's input is than the shard's."""
        return self.ranks.count if self.kind == "split_and_sum" else 1

    @property
    def output_parts(self) -> int:
        """How many times wider the layer's output is than the shard's."""
        return self.ranks.count if self.kind == "gather" else 1
