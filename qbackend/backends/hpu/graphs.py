"""Runs a step as one graph: an HPU graph in lazy mode, and one that `hpu_backend` has compiled in eager mode."""

from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from qbackend.backends.hpu import bridge

Result = TypeVar("Result")

# By a trace's source and the layouts of its tensors. None holds a tensor, so every session and model can share them.
_compiled: dict[Hashable, Callable[[SimpleNamespace], Any]] = {}


class _FunctionModule(torch.nn.Module, Generic[Result]):
    """A function as a module, since HPU graphs wrap only modules."""

    def __init__(self, work: Callable[[], Result]) -> None:
        super().__init__()
        self.work = work

    def forward(self) -> Result:
        return self.work()


def _in_fixed_modes(work: Callable[[], Result]) -> Callable[[], Result]:
    """Another mode of autograd would be another graph."""
    return torch.inference_mode(False)(torch.no_grad()(work))


def capture(work: Callable[[], Result]) -> Callable[[], Result]:
    work = _in_fixed_modes(work)
    work()  # so that what is set up on first use is not part of the graph
    if bridge.is_lazy():
        return bridge.runtime().wrap_in_hpu_graph(_FunctionModule(work))
    return _in_fixed_modes(_compile(work))


def _compile(work: Callable[[], Result]) -> Callable[[], Result]:
    """`torch.compile` gets a trace of the operations, and not the Python code, at which it could break the graph."""
    trace = make_fx(work)()
    tensors = {node.target: getattr(trace, node.target) for node in trace.graph.find_nodes(op="get_attr")}
    key = (trace.code, *((tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors.values()))
    if key not in _compiled:
        options: dict[str, Any] = {"keep_input_mutations": True}
        _compiled[key] = torch.compile(type(trace).forward, backend="hpu_backend", dynamic=False, options=options)
    compiled = _compiled[key]
    attributes = SimpleNamespace(**tensors)  # in the place of the trace, whose forward only reads them
    return lambda: compiled(attributes)
