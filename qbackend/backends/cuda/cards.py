"""Facts about the GPU and its Triton, on which the choice of kernels depends."""

import os
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from qbackend.plugin import OptionError

OLDEST_TRITON = (3, 3)  # that of torch 2.7
OLDEST_TRITON_FOR_PTX = (3, 6)

IMITATE_VARIABLE = "QBACKEND_CUDA_IMITATE"
IMITATIONS = ("sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "plain")

AMD = 0  # in place of a compute capability
# KB in each multiprocessor, by compute capability. The others have 100.
SHARED_MEMORY = {AMD: 64, 70: 96, 72: 96, 75: 64, 80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}
AMD_WITH_MATRIX_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class Card(NamedTuple):
    """A GPU, as the kernels see it."""

    multiprocessors: int
    capability: int  # NVIDIA's compute capability, such as 86, or `AMD`
    is_plain: bool  # whether it runs only plain Triton, and none of the kernels that are written in PTX
    has_tensor_cores: bool  # that Triton uses. Such a GPU is also fast in bfloat16
    warp_size: int = 32

    @property
    def generation(self) -> int:
        """8 for Ampere and Ada, 9 for Hopper."""
        return self.capability // 10

    @property
    def shared_memory(self) -> int:
        """The bytes in each multiprocessor."""
        return _shared_memory(self.capability)

    @property
    def has_tf32(self) -> bool:
        return self.generation >= 8

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the previous one ends (programmatic dependent launch)."""
        return self.generation >= 9 and not self.is_plain


def _shared_memory(capability: int) -> int:
    return SHARED_MEMORY.get(capability, 100) * 1024


def program_shared_memory(capability: int) -> int:
    """The most bytes that one program may have. From Ampere on, the driver keeps 1 KB."""
    return _shared_memory(capability) - (1024 if capability >= 80 else 0)


@cache
def triton_version() -> tuple[int, ...]:
    """The major and minor version, or nothing if Triton is not installed."""
    if find_spec("triton") is None:
        return ()
    import triton

    return tuple(int(part) for part in triton.__version__.split(".")[:2])


@cache
def _imitation() -> str | None:
    name = os.environ.get(IMITATE_VARIABLE)
    if name and name not in IMITATIONS:
        raise OptionError(f"{IMITATE_VARIABLE} must be one of {', '.join(IMITATIONS)}, not {name!r}.")
    return name or None


@cache
def imitated_capability() -> int | None:
    """That of the lesser GPU whose kernels and limits the environment asks for, if any."""
    name = _imitation()
    return None if name in (None, "plain") else int(str(name).removeprefix("sm_"))


@cache
def card(device: torch.device) -> Card:
    """Describe a CUDA device, or the one that it imitates."""
    properties = torch.cuda.get_device_properties(device)
    capability = AMD if torch.version.hip else 10 * properties.major + properties.minor
    if imitated := imitated_capability():
        if imitated > capability:
            raise OptionError(f"{IMITATE_VARIABLE} asks for sm_{imitated}, which {properties.name} cannot imitate.")
        capability = imitated
    multiprocessors = properties.multi_processor_count
    if capability == AMD:
        has_matrix_cores = properties.gcnArchName.startswith(AMD_WITH_MATRIX_CORES)
        warp_size = 64 if properties.gcnArchName.startswith("gfx9") else 32
        return Card(multiprocessors, AMD, is_plain=True, has_tensor_cores=has_matrix_cores, warp_size=warp_size)
    is_plain = capability < 80 or triton_version() < OLDEST_TRITON_FOR_PTX or _imitation() == "plain"
    return Card(multiprocessors, capability, is_plain, has_tensor_cores=capability >= 80)


def triton_refusal(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on this device, or None if they can."""
    if AMD < card(device).capability < 70:
        return "needs a GPU of compute capability 7.0 (Volta) or later"
    version = triton_version()
    if not version:
        return "needs Triton, which is not installed"
    if version < OLDEST_TRITON:
        return f"needs Triton {OLDEST_TRITON[0]}.{OLDEST_TRITON[1]} or later, not {version[0]}.{version[1]}"
    return None
