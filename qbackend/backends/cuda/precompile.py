"""Two uses of running a function with its kernel launches deferred, so that they are listed and not run.

`compile_in_parallel` compiles the listed kernels. `run_cached` keeps the list, and replays it on other tensors
with far less Python than it took to choose the launches.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from qbackend.backends.cuda.launch import Launch, deferred_launches

Result = TypeVar("Result")
CachedLaunch = Callable[[Sequence[Tensor]], Tensor]

MAX_CACHED_LAUNCHES = 4096

_cached_launches: dict[Hashable, CachedLaunch] = {}


def _run_deferred(work: Callable[[], Result]) -> tuple[Result, list[Launch]]:
    """Return what `work` returns, and the launches that it asked for, none of which has run."""
    launches: list[Launch] = []
    token = deferred_launches.set(launches)
    try:
        return work(), launches
    finally:
        deferred_launches.reset(token)


def _compile(launch: Launch) -> Callable[..., None]:
    """Compile and load a kernel. Its launcher takes all the kernel's parameters in order, and checks none."""
    from triton.runtime import driver

    compiled = launch.run(only_compile=True)
    run = compiled.run  # which loads it
    grid_3d = (*launch.grid, 1, 1)[:3]
    device = driver.active.get_current_device()
    current_stream = driver.active.get_current_stream
    # The last three are for profilers' hooks. Triton's own launcher spends as long on them as on the launch.
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    return lambda *parameters: run(*grid_3d, current_stream(device), *handles, *parameters)


def compile_in_parallel(device: torch.device, work: Callable[[], object]) -> None:
    """Compile, in parallel, the kernels that `work` would launch."""

    def compile_on_device(launch: Launch) -> None:
        with torch.cuda.device(device):
            _compile(launch)

    _, launches = _run_deferred(work)
    distinct = {}
    for launch in launches:
        signature = (launch.kernel, *launch.constants.values(), *map(type, launch.arguments))
        distinct[signature] = launch
    # Triton changes the warning filters and puts them back, which several threads at once get wrong.
    with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for launch in distinct.values():
            pool.submit(compile_on_device, launch)  # an error comes again at the real launch


def run_cached(key: Hashable, work: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Return `work()`, by replaying the launches that it made the first time that this `key` was seen.

    `work` must only allocate and launch. It may pass its kernels only the very tensors in `inputs`, and the whole of
    those that it allocates. `key` must settle everything else about it.
    """
    # Triton compiles a different kernel for a pointer that is not aligned to 16 bytes.
    if deferred_launches.get() is not None or any(tensor.data_ptr() % 16 for tensor in inputs):
        return work()
    cached_launch = _cached_launches.get(key)
    if cached_launch is None:
        if len(_cached_launches) >= MAX_CACHED_LAUNCHES:
            _cached_launches.clear()
        cached_launch = _record(work, inputs)
        _cached_launches[key] = cached_launch
    return cached_launch(inputs)


class _TensorSlots:
    """Numbers the tensors of some launches: first the inputs, then those that were allocated. It keeps none alive."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._num_inputs = len(inputs)
        self._input_slots = {id(tensor): slot for slot, tensor in enumerate(inputs)}
        self._allocated_slots: dict[int, int] = {}  # by address, which a view shares
        self.allocations: list[tuple[torch.Size, torch.dtype]] = []

    def slot_of(self, tensor: Tensor) -> int:
        if id(tensor) in self._input_slots:
            return self._input_slots[id(tensor)]
        address = tensor.data_ptr()
        if address not in self._allocated_slots:
            self._allocated_slots[address] = self._num_inputs + len(self.allocations)
            self.allocations.append((tensor.shape, tensor.dtype))
        return self._allocated_slots[address]

    def tuple_getter(self, arguments: tuple[object, ...]) -> Callable[[list[Tensor]], tuple[object, ...]]:
        """A function that rebuilds a kernel's arguments from the tensors of a later call."""
        fixed: list[object] = []
        getters: list[tuple[int, Callable[[list[Tensor]], object]]] = []
        for index, argument in enumerate(arguments):
            if isinstance(argument, tuple):
                getters.append((index, self.tuple_getter(argument)))
            elif isinstance(argument, Tensor):
                getters.append((index, itemgetter(self.slot_of(argument))))
            fixed.append(None if isinstance(argument, tuple | Tensor) else argument)

        def rebuild(tensors: list[Tensor]) -> tuple[object, ...]:
            rebuilt = fixed.copy()
            for index, get in getters:
                rebuilt[index] = get(tensors)
            return tuple(rebuilt)

        return rebuild


def _record(work: Callable[[], Tensor], inputs: Sequence[Tensor]) -> CachedLaunch:
    """Compile the launches of `work`, and return a function that makes them on other inputs."""
    slots = _TensorSlots(inputs)
    result, launches = _run_deferred(work)
    result_slot = slots.slot_of(result)
    steps = []
    for launch in launches:
        constant_names = launch.kernel.arg_names[len(launch.arguments) :]
        constants = [launch.constants[name] for name in constant_names]
        steps.append((_compile(launch), slots.tuple_getter(launch.arguments), constants))
    allocations = slots.allocations

    def cached_launch(new_inputs: Sequence[Tensor]) -> Tensor:
        tensors = list(new_inputs)
        for shape, dtype in allocations:
            tensors.append(new_inputs[0].new_empty(shape, dtype=dtype))
        for launcher, get_arguments, constants in steps:
            launcher(*get_arguments(tensors), *constants)
        return tensors[result_slot]

    return cached_launch
