"""Counts the bytes of weights that a decoding step reads, by watching which modules it calls."""

import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from qbackend.errors import SlowPathWarning
from qbackend.nn.experts import Experts, outside_experts
from qbackend.nn.linear import QuantizedLinear


def bytes_per_step(model: nn.Module, generate: Callable[[], object]) -> float:
    """The mean over the steps that `generate` takes after its prefill."""
    steps: list[dict[int, float]] = []  # for each forward pass, the bytes read of each tensor

    def watch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if inputs and inputs[0].numel():  # some mixtures call their idle experts with no rows
            share = _share_read(module, inputs)
            steps[-1].update({id(tensor): tensor.nbytes * share for tensor in _weights_read(module)})

    with ExitStack() as hooks, warnings.catch_warnings():
        # The hooks turn the fast paths off, which changes the speed and not the weights that are read.
        warnings.simplefilter("ignore", SlowPathWarning)
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: steps.append({})))
        for module in outside_experts(model):
            hooks.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
        generate()
    return statistics.fmean(sum(step.values()) for step in steps[1:])


def _weights_read(module: nn.Module) -> Iterator[Tensor]:
    if isinstance(module, nn.Embedding):  # a lookup reads one row
        return
    parts: Iterable[nn.Module] = module.modules() if isinstance(module, Experts) else [module]
    for part in parts:
        yield from part.parameters(recurse=False)
        if isinstance(part, QuantizedLinear):
            yield from part.packed.values()


def _share_read(module: nn.Module, inputs: list[Tensor]) -> float:
    """For a module that holds a layer's experts and is told which to use, the share of them that is used."""
    if isinstance(module, Experts):
        count = len(module)
    else:
        count = next((len(tensor) for tensor in module.parameters(recurse=False) if tensor.ndim == 3), 0)
    choices = next((tensor for tensor in inputs if not tensor.is_floating_point()), None)
    if not count or choices is None:
        return 1.0
    return len({choice for choice in choices.flatten().tolist() if choice < count}) / count
