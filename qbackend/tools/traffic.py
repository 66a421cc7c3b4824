"""Counts the bytes of weights that a decoding step reads, by watching which modules it calls."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from torch import Tensor, nn

from qbackend.errors import SlowPathWarning
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.stack import QuantizedStack


def bytes_per_step(model: nn.Module, generate: Callable[[], object]) -> float:
    """The mean bytes of weights read in each of the steps that `generate` takes after its prefill."""
    steps: list[dict[int, float]] = []  # for each forward pass, the bytes read of each tensor

    def watch(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if inputs and inputs[0].numel():  # some mixtures call their idle experts with no rows
            fraction = _fraction_read(module, inputs)
            steps[-1].update({id(tensor): tensor.nbytes * fraction for tensor in _weights_read(module)})

    with ExitStack() as hooks, warnings.catch_warnings():
        # The hooks turn the fast paths off, which changes the speed and not the weights that are read.
        warnings.simplefilter("ignore", SlowPathWarning)
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: steps.append({})))
        for module in list(model.modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
        generate()
    return statistics.fmean(sum(step.values()) for step in steps[1:])


def _weights_read(module: nn.Module) -> Iterator[Tensor]:
    if isinstance(module, nn.Embedding):  # a lookup reads one row
        return
    yield from module.parameters(recurse=False)
    if isinstance(module, QuantizedLinear | QuantizedStack):
        yield from module.packed.values()


def _fraction_read(module: nn.Module, inputs: list[Tensor]) -> float:
    """For a module that holds a layer's experts and is told which to use, the fraction of them that is used."""
    if isinstance(module, QuantizedStack):
        num_experts = module.shape[0]
    else:
        num_experts = next((len(tensor) for tensor in module.parameters(recurse=False) if tensor.ndim == 3), 0)
    expert_ids = next((tensor for tensor in inputs if not tensor.is_floating_point()), None)
    if not num_experts or expert_ids is None:
        return 1.0
    used = {expert for expert in expert_ids.flatten().tolist() if expert < num_experts}
    return len(used) / num_experts
