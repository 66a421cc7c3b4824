"""The backend plugin, which finds and drives the devices of one type."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from qbackend.core.fused_ops import Operations

Result = TypeVar("Result")


@dataclass(frozen=True)
class DeviceInfo:
    device: torch.device
    name: str
    memory: int | None = None  # bytes in all


class Backend(ABC):
    """Finds and describes the devices of one torch device type."""

    name: str  # the torch device type
    priority: ClassVar[int] = 50  # device="auto" takes the highest that works; the CPU's is 0
    index_hint: ClassVar[str] = ""  # added to the error for a device index that does not exist
    runs_ahead: ClassVar[bool] = False  # whether generation should queue a step before it knows that it needs it

    @abstractmethod
    def devices(self) -> list[DeviceInfo]:
        """The devices present. Raise `BackendUnavailableError` with the reason if there are none."""

    def acquire(self, device: torch.device) -> None:  # noqa: B027 (optional)
        """Claim a device for use, or raise `BackendUnavailableError`. Listing devices must claim none."""

    @abstractmethod
    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        """The compute dtypes that are fast here, best first."""

    def free_memory(self, device: torch.device) -> int | None:
        """Bytes that a model could take now, if known."""
        return None

    def guard(self, device: torch.device) -> AbstractContextManager[object]:
        """Make `device` current. The core enters this around every call to a kernel."""
        return nullcontext()

    def synchronize(self, device: torch.device) -> None:  # noqa: B027 (optional)
        """Wait for queued work."""

    def fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start copying a tensor to the host. The function returned waits for that copy and for no later work."""
        return tensor.cpu

    def prompt_bucket(self, tokens: int) -> int | None:
        """The length to pad a prompt to for generation at fixed shapes, or None if those gain nothing here."""
        return None

    def paging_rate(self, device: torch.device) -> float:
        """Bytes a second. Weights that are read no faster than this are not really in the device's memory."""
        return 0.0

    def capture(self, device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
        """A quicker way to repeat `work` on the same tensors, such as a graph. Making it may run `work`."""
        return work

    def rehearse(self, device: torch.device, work: Callable[[], object]) -> None:  # noqa: B027 (optional)
        """A chance to compile all that `work` needs at once, before the load check does the same piece by piece.

        Nothing reads the results of `work`, so a backend may call it with its launches held back.
        """

    def collectives(self) -> str:
        """The `torch.distributed` backend that joins such devices, ready for use."""
        return torch.distributed.get_default_backend_for_device(self.name)

    def work_device(self, device: torch.device) -> torch.device:
        """Where to quantize, calibrate and repack weights that are bound for `device`."""
        return torch.device("cpu")

    def operations(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> "Operations | None":
        """The operations of the fused decoding step, if this backend has them."""
        return None
