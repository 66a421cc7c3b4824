"""The kinds of plugin. Authors import these from `qbackend.plugin`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from qbackend.rounding import Hessian
from qbackend.stored import LayerTensors, StoredWeight
from qbackend.weights import QuantizedWeight, WeightSpec

if TYPE_CHECKING:
    from qbackend.decoding.operations import Operations

Packed = Mapping[str, Tensor]
Config = Mapping[str, Any]  # a checkpoint's `quantization_config`
Result = TypeVar("Result")


class Quantizer(ABC):
    """Turns a dense weight into a quantized one. It never asks what device it is on."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    needs_calibration: ClassVar[bool] = False

    def for_widths(self, widths: set[int]) -> "Quantizer":
        """The quantizer to use on a model whose layers have these numbers of columns."""
        return self

    @abstractmethod
    def spec(self, rows: int, columns: int) -> WeightSpec:
        """What `quantize` will give for a weight of this shape."""

    @abstractmethod
    def quantize(self, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
        """Quantize a finite `[rows, columns]` weight of any float dtype, leaving it unchanged."""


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


class Kernel(ABC):
    """Multiplies by quantized weights. It judges a `WeightSpec`, and never a quantizer's name."""

    name: ClassVar[str]
    device_type: ClassVar[str | None] = None  # None serves every device
    priority: ClassVar[int] = 50  # the highest that accepts a layer and passes the check serves it
    batch_invariant: ClassVar[bool] = False  # whether a row's bits are the same at every row count
    rounds_inputs: ClassVar[bool] = False  # whether it applies `spec.fp8_inputs` itself; else the core does

    @abstractmethod
    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this kernel cannot serve such a layer, or None if it can."""

    def prepare(self, weight: QuantizedWeight) -> Packed:
        """Repack a weight, once. The core moves the result to the device and keeps nothing else."""
        return weight.tensors()

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        """The exact inverse of `prepare`."""
        return QuantizedWeight(spec, packed["codes"], packed["scales"], packed.get("zeros"))

    def to_dense(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        """The dense weight, exactly as the reference decodes it and `dtype` rounds it, with any strides."""
        return self.restore(packed, spec).decode().to(dtype)

    @abstractmethod
    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` in x's dtype. `x` is contiguous, `[1 or more, spec.columns]`, and on the device."""

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        """Row `i` of `x` times the weight numbered `groups[i]`, as for a layer's experts.

        Each tensor of `stacked` is one of `prepare`'s, with a first axis over the weights. `groups` is int64,
        in range and in any order. This portable form waits for the device; a tuned one must not.
        """

        def multiply(group: int, rows: Tensor) -> Tensor:
            return self.multiply(rows, {name: part[group] for name, part in stacked.items()}, spec, None)

        return by_group(multiply, x, groups, spec.rows)

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        """Row counts after which `multiply` changes method. The load check probes both sides of each."""
        return ()


def by_group(multiply: Callable[[int, Tensor], Tensor], x: Tensor, groups: Tensor, width: int) -> Tensor:
    """Give each group's rows to `multiply` in turn, and put its results in their places."""
    out = x.new_empty((len(x), width))
    for group, places in enumerate(groups.argsort(stable=True).split(groups.bincount().tolist())):
        if len(places):
            out[places] = multiply(group, x[places]).to(out.dtype)
    return out


@dataclass(frozen=True)
class Stack:
    """One projection of all a layer's experts, as `Kernel.multiply_groups` takes it."""

    kernel: Kernel
    packed: Packed
    spec: WeightSpec

    @property
    def count(self) -> int:
        return len(next(iter(self.packed.values())))


@dataclass(frozen=True)
class Written:
    tensors: Mapping[str, Tensor]  # by their full names
    config: Config
    files: Mapping[str, Config] = field(default_factory=dict)  # further JSON files, by name
    caveats: Sequence[str] = ()  # whole sentences about tools that are known to reject these files


class Format(ABC):
    """Reads and writes one checkpoint layout. It never asks what device it is on."""

    name: ClassVar[str]  # the `quant_method` of the checkpoints that it reads
    priority: ClassVar[int] = 50  # a model is saved in the highest that takes all its weights

    def check_config(self, config: Config) -> None:  # noqa: B027 (optional)
        """Raise `CheckpointError` for a variant that cannot be read."""

    @abstractmethod
    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        """The name of the quantized layer that this tensor gives away, if it does."""

    @abstractmethod
    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        """Take and check all of a layer's tensors but its bias."""

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        """Why these weights cannot be written exactly, or None if they can."""
        return "is only read"

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        """`dense` names the model's other linear layers, and `dtype` is that of its other tensors."""
        raise NotImplementedError
