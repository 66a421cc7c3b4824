"""Goes through work with its launches held back: to compile them side by side, or to repeat them with less Python."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from qbackend.backends.cuda.launch import Launch, held_back

Result = TypeVar("Result")
Routine = Callable[[Sequence[Tensor]], Tensor]

MOST_ROUTINES = 4096

_routines: dict[Hashable, Routine] = {}


def _rehearse(work: Callable[[], Result]) -> tuple[Result, list[Launch]]:
    launches: list[Launch] = []
    token = held_back.set(launches)
    try:
        return work(), launches
    finally:
        held_back.reset(token)


def _launcher(launch: Launch) -> Callable[..., None]:
    """It takes all the program's parameters in order, and looks at none."""
    return launch.run(only_compile=True)[(*launch.grid, 1, 1)[:3]]


def compile_ahead(device: torch.device, work: Callable[[], object]) -> None:
    def build(launch: Launch) -> None:
        with torch.cuda.device(device):
            _launcher(launch)

    distinct = {(x.program, *x.constants.values(), *map(type, x.arguments)): x for x in _rehearse(work)[1]}
    # Triton changes the warning filters and puts them back, which several threads at once get wrong.
    with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for launch in distinct.values():
            pool.submit(build, launch)  # an error comes again at the real launch


def repeat(key: Hashable, work: Callable[[], Tensor], given: Sequence[Tensor]) -> Tensor:
    """`work()`, in less time than it takes Python to choose its programs and Triton to look them up.

    `work` must only allocate and launch, and pass its programs only the very tensors `given` and the whole of
    those that it allocates. `key` must settle everything else about it.
    """
    if held_back.get() is not None or any(tensor.data_ptr() % 16 for tensor in given):  # Triton compiles for that
        return work()
    if (routine := _routines.get(key)) is None:
        if len(_routines) >= MOST_ROUTINES:
            _routines.clear()
        routine = _routines[key] = _learn(work, given)
    return routine(given)


def _learn(work: Callable[[], Tensor], given: Sequence[Tensor]) -> Routine:
    # `finder` refers to itself, so it would keep any tensor that it names until a garbage collection.
    places, count = {id(tensor): at for at, tensor in enumerate(given)}, len(given)
    fresh: dict[int, tuple[int, torch.Size, torch.dtype]] = {}  # by address, which a view shares

    def finder(value: Any) -> Callable[[list[Tensor]], Any]:
        if isinstance(value, tuple):
            parts = [*map(finder, value)]
            return lambda tensors: tuple([part(tensors) for part in parts])
        if not isinstance(value, Tensor):
            return lambda _: value
        if id(value) in places:
            return itemgetter(places[id(value)])
        return itemgetter(fresh.setdefault(value.data_ptr(), (count + len(fresh), value.shape, value.dtype))[0])

    result, launches = _rehearse(work)
    find_result = finder(result)
    steps = [
        (_launcher(x), finder(x.arguments), [x.constants[name] for name in x.program.arg_names[len(x.arguments) :]])
        for x in launches
    ]

    def routine(given: Sequence[Tensor]) -> Tensor:
        tensors = [*given, *[given[0].new_empty(shape, dtype=dtype) for _, shape, dtype in fresh.values()]]
        for run, find_arguments, constants in steps:
            run(*find_arguments(tensors), *constants)
        return find_result(tensors)

    return routine
