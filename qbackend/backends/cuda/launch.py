"""The one place where Triton kernels are launched."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from qbackend.backends.cuda.cards import imitated_capability, program_shared_memory

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction


def next_power_of_2(size: int) -> int:
    """Triton's own takes microseconds, which add up over a prompt's launches."""
    return 1 << (size - 1).bit_length() if size else 0


class Launch(NamedTuple):
    """One call of a Triton kernel."""

    kernel: "JITFunction"
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    constants: dict[str, object]  # the kernel's constexpr parameters, and Triton's options such as `num_warps`

    def run(self, only_compile: bool = False) -> "CompiledKernel":
        """Compile the kernel if need be, and launch it unless `only_compile`."""
        options = {"enable_fp_fusion": True, **self.constants}  # Triton's default depends on its version
        if options.get("OVERLAP"):  # only NVIDIA's Triton knows the option, from 3.4 on
            options["launch_pdl"] = True
        if capability := imitated_capability():
            options["arch"] = f"sm{capability}"  # Triton writes that GPU's code, and assembles it for the real one
        compiled = self.kernel.run(*self.arguments, grid=self.grid, warmup=only_compile, **options)
        if capability and compiled.metadata.shared > program_shared_memory(capability):
            needs = f"{compiled.name} needs {compiled.metadata.shared} bytes of shared memory"
            raise RuntimeError(f"{needs}, which is more than sm_{capability} has")
        return compiled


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
