"""What the tasks of several operations are given in the same way."""

from qbackend.backends.cpu.program import Program, float_argument
from qbackend.plugin import Norm

MIN_PARALLEL_ELEMENTS = 2**14  # below this, a task that is not a matmul is quicker on one thread


def count_small_items(program: Program, elements: int) -> int:
    """How many items to cut a task over so many elements into."""
    return 1 if elements < MIN_PARALLEL_ELEMENTS else program.threads


def norm_arguments(program: Program, norm: Norm | None) -> tuple[int, ...]:
    """The task arguments that `tasks.norms.RowNorm` reads, in its order."""
    if norm is None:
        return (0,) * 6
    weight_offset = 0.0 if norm.weight is None else norm.weight_offset
    return (
        True,
        norm.centered,
        program.address(norm.weight),
        program.address(norm.bias),
        float_argument(norm.eps),
        float_argument(weight_offset),
    )
