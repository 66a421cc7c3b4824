"""Facts about the GPU, and the one place where Triton kernels are launched."""

from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction


class Card(NamedTuple):
    """What the choice of kernel and tiling depends on."""

    multiprocessors: int
    generation: int  # the major compute capability: 8 for Ampere, 9 for Hopper
    shared_memory: int  # bytes in each multiprocessor

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the previous one ends (programmatic dependent launch)."""
        return self.generation >= 9


@cache
def card(device: torch.device) -> Card:
    """Describe a CUDA device."""
    properties = torch.cuda.get_device_properties(device)
    return Card(
        multiprocessors=properties.multi_processor_count,
        generation=properties.major,
        shared_memory=properties.shared_memory_per_multiprocessor,
    )


class Launch(NamedTuple):
    """One call of a Triton kernel."""

    kernel: "JITFunction"
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    constants: dict[str, object]  # the kernel's constexpr parameters, and Triton's options such as `num_warps`

    def run(self, only_compile: bool = False) -> "CompiledKernel":
        """Compile the kernel if need be, and launch it unless `only_compile`."""
        return self.kernel.run(
            *self.arguments,
            grid=self.grid,
            warmup=only_compile,
            launch_pdl=self.constants.get("OVERLAP", False),
            enable_fp_fusion=True,  # Triton's default depends on its version
            **self.constants,
        )


# While this holds a list, launches are added to it instead of being run. See `precompile`.
deferred_launches: ContextVar[list[Launch] | None] = ContextVar("deferred_launches", default=None)


def launch(kernel: "JITFunction", grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    """Launch a kernel, or defer it. Give its run-time arguments by position and its constants by name.

    The constant `OVERLAP` lets the kernel start, and fetch its weights, while the previous one ends.
    """
    call = Launch(kernel, grid, arguments, constants)
    deferred = deferred_launches.get()
    if deferred is None:
        call.run()
    else:
        deferred.append(call)
