"""The backend plugin, which finds and drives the devices of one type."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

import torch
from torch import Tensor

from qbackend.core.expert_cache import ExpertFetcher

if TYPE_CHECKING:
    from qbackend.core.fused_ops import Operations

SHORTEST_BUCKET = 32

Result = TypeVar("Result")


@dataclass(frozen=True)
class DeviceInfo:
    """One device, as `qbackend.devices()` lists it."""

    device: torch.device
    name: str  # the product's name, such as "NVIDIA H200"
    memory: int | None = None  # total bytes, if known


class Backend(ABC):
    """Finds and drives the devices of one torch device type.

    A subclass needs only `name`, `devices` and `dtypes`: the portable kernel then runs every quantized weight on
    its devices. The other methods have safe defaults, and most are there for speed.
    """

    name: str  # the torch device type, such as "cuda"
    priority: ClassVar[int] = 50  # device="auto" takes the highest that has a device; the CPU's is 0
    index_hint: ClassVar[str] = ""  # added to the error for a device index that does not exist
    # Whether generation should queue the next decode step before it has read the last token on the host.
    runs_ahead: ClassVar[bool] = False
    # Whether the device compiles a program for each new shape. Generation then pads its work to a few shapes, and
    # allows a captured step to round otherwise than the step itself.
    static_shapes: ClassVar[bool] = False

    @abstractmethod
    def devices(self) -> list[DeviceInfo]:
        """List the devices, in the order of their indices, without claiming any.

        Raise `BackendUnavailableError` with the reason if there are none.
        """

    def acquire(self, device: torch.device) -> None:  # noqa: B027 (optional)
        """Claim a device for this process, or raise `BackendUnavailableError`."""

    @abstractmethod
    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        """The compute dtypes that are fast on the device, best first."""

    def free_memory(self, device: torch.device) -> int | None:
        """The bytes that a model could take on the device now, or None if that is unknown."""
        return None

    def guard(self, device: torch.device) -> AbstractContextManager[object]:
        """A context in which `device` is the current device. qbackend enters it around every call to a kernel."""
        return nullcontext()

    def synchronize(self, device: torch.device) -> None:  # noqa: B027 (optional)
        """Wait until the work that is queued on the device has finished."""

    def fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start copying a tensor to the host, and return a function that gives the copy.

        That function should wait for the copy alone, and not for work that was queued after it.
        """
        return tensor.cpu

    def prompt_bucket(self, tokens: int) -> int | None:
        """The length to which a prompt of `tokens` tokens is padded, for generation with a static KV cache.

        None turns that path off. With `static_shapes`, the default is a power of two, and the fused step's prompts and
        caches are padded in the same way.
        """
        if not self.static_shapes:
            return None
        return max(SHORTEST_BUCKET, 1 << (tokens - 1).bit_length())

    def paging_rate(self, device: torch.device) -> float:
        """The read speed, in bytes a second, at or below which weights must have been paged out to the host."""
        return 0.0

    def capture(self, device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
        """Return a function that repeats `work` on the same tensors more quickly, such as a CUDA graph's replay.

        Capturing may itself run `work`.
        """
        return work

    def warm_up(self, device: torch.device) -> None:  # noqa: B027 (optional)
        """Start, in the background, any slow setup that the device's first kernel would wait for. A load calls it."""

    def rehearse(self, device: torch.device, work: Callable[[], object]) -> None:  # noqa: B027 (optional)
        """Precompile, all at once, the programs that `work` launches. The load check would compile them one by one.

        Nothing reads the results of `work`, so a backend may call it with its launches skipped.
        """

    def collectives(self) -> str:
        """The name of the `torch.distributed` backend for these devices, such as "nccl", ready for use."""
        return torch.distributed.get_default_backend_for_device(self.name)

    def work_device(self, device: torch.device) -> torch.device:
        """The device on which to quantize, calibrate and repack weights that will run on `device`."""
        return torch.device("cpu")

    def pin(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A contiguous tensor's values in the host memory from which `device` reads fastest, for experts to live in."""
        return tensor.cpu()

    def expert_fetcher(self, device: torch.device) -> ExpertFetcher:
        """A new object that brings experts from such memory to the device, and caches them there."""
        return ExpertFetcher(device)

    def operations(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> "Operations | None":
        """The operations from which the fused decode step is built, or None if this backend has none.

        `PortableOperations(partial(self.capture, device))` runs on any device.
        """
        return None
