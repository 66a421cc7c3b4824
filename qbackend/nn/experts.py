"""Mixture-of-experts layers as one linear layer for each expert's projection, which is how checkpoints hold them."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qbackend.core.kernel import Stack, by_group
from qbackend.core.registry import registry
from qbackend.nn.changes import ChangeCounter, children, fingerprint, has_global_hooks, is_hooked
from qbackend.nn.functional import multiply_groups
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.tree import replace_modules
from qbackend.utils import compat

_stacking = threading.Lock()


@dataclass
class StackedState:
    """What a list of experts held when it was last looked through."""

    stacks: tuple[Stack, ...] = ()
    serial: int = 0  # goes up when they are made again
    is_hooked: bool = False
    changes: int = -1
    children: list[int] = field(default_factory=list)
    fingerprint: list[int] = field(default_factory=list)
    members: tuple[nn.Module, ...] = ()  # kept, so that no other module can take one's id


class Experts(nn.ModuleList):
    """Takes the place of transformers' two 3-D parameters, and is called in the same way."""

    _stacked_state = StackedState()

    def __init__(self, fused: Any, names: tuple[str, str, str]) -> None:
        super().__init__()
        self.names, self._activation = names, (fused.act_fn,)  # in a tuple, so that the list holds only experts
        for gate_up, down in zip(fused.gate_up_proj.detach(), fused.down_proj.detach(), strict=True):
            self.append(
                nn.ModuleDict(dict(zip(names, map(linear_from_weight, (*gate_up.chunk(2), down)), strict=True)))
            )
        self.train(fused.training)

    @property
    def activation(self) -> nn.Module:
        return self._activation[0]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stacked_state": StackedState()}

    def stacked_state(self) -> StackedState:
        """Its `stacks` are the gate, up and down projections, of which the layers' tensors are views, or empty."""
        with _stacking:
            last, changes, layers = self._stacked_state, ChangeCounter.changes, children([self, *self])
            if last.is_hooked or (last.changes, last.children) != (changes, layers):
                members, stacks, serial = tuple(self.modules())[1:], last.stacks, last.serial
                if (last.children, last.fingerprint) != (layers, fingerprint(members)):
                    stacks = _stack_all([[expert[name] for expert in self] for name in self.names])  # type: ignore[index]
                    serial += 1
                self._stacked_state = StackedState(
                    stacks, serial, is_hooked(members), changes, layers, fingerprint(members), members
                )
            return self._stacked_state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        super()._apply(fn, recurse)
        self.stacked_state()  # lets go of the old stacks
        return self

    def _stacks_for(self, x: Tensor) -> tuple[Stack, ...]:
        if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()) or has_global_hooks():
            return ()
        found, first = self.stacked_state(), self[0][self.names[0]]  # type: ignore[index]
        if found.is_hooked or not found.stacks:
            return ()
        return found.stacks if (x.dtype, x.device, x.shape[1]) == (first.dtype, first.device, first.in_features) else ()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (tokens, choices), width = top_k_index.shape, hidden_states.shape[1]
        # transformers marks a choice of no expert by a number past the last.
        groups, weights = top_k_index.clamp(0, len(self) - 1).flatten(), top_k_weights * (top_k_index < len(self))
        x, (activation,) = hidden_states[:, None].expand(tokens, choices, width).flatten(0, 1), self._activation

        def expert(group: int, rows: Tensor) -> Tensor:
            gate, up, down = (self[group][name] for name in self.names)  # type: ignore[index]
            return down(activation(gate(rows)) * up(rows))

        if stacks := self._stacks_for(x):
            gates, ups = (multiply_groups(stack, x, groups) for stack in stacks[:2])
            outputs = multiply_groups(stacks[2], activation(gates) * ups, groups)
        else:
            outputs = by_group(expert, x, groups, width)
        # A sum in the order of choice, where adding into the result would race.
        return (outputs.view(tokens, choices, width) * weights[..., None]).sum(1).to(hidden_states.dtype)


def _can_stack(layers: list[Any]) -> bool:
    if not all(type(layer) is QuantizedLinear and layer.bias is None for layer in layers):
        return False
    kinds = {
        (
            layer.choice.kernel.name,
            layer.spec,
            layer.device,
            layer.dtype,
            *((k, x.shape) for k, x in layer.packed.items()),
        )
        for layer in layers
    }
    device = layers[0].device
    return len(kinds) == 1 and registry().backend(device.type).work_device(device) == device


@torch.inference_mode(False)
@torch.no_grad()
def _stack(layers: list[QuantizedLinear]) -> Stack | None:
    """None if the grouped product fails its check."""
    first = layers[0]
    packed = {name: torch.stack([layer.packed[name] for layer in layers]) for name in first.packed}
    for name, parts in packed.items():
        for layer, part in zip(layers, parts, strict=True):
            layer._buffers[name] = part
    stack = Stack(first.choice.kernel, packed, first.spec)
    passes = first.checker.passes_grouped(first.name, stack, lambda at: layers[at].quantized_weight(), first.dtype)
    return stack if passes else None


def _stack_all(projections: list[list[Any]]) -> tuple[Stack, ...]:
    stacks = tuple(filter(None, map(_stack, projections))) if all(map(_can_stack, projections)) else ()
    return stacks if len(stacks) == len(projections) else ()


def expert_list_of(name: str) -> str | None:
    """The name of the list of experts that a layer is in, or None if it is in none.

    For `layers.0.mlp.experts.3.up_proj` that is `layers.0.mlp.experts`.
    """
    parent, separator, _ = name.rpartition(".experts.")
    return f"{parent}.experts" if separator else None


def outside_experts(module: nn.Module) -> Iterator[nn.Module]:
    """The modules below this one, down to the lists of experts."""
    for child in () if isinstance(module, Experts) else module.children():
        yield child
        yield from outside_experts(child)


def stack_experts(model: nn.Module) -> list[bool]:
    """Whether each list of experts is stacked."""
    return [bool(module.stacked_state().stacks) for module in model.modules() if isinstance(module, Experts)]


def linear_from_weight(weight: Tensor) -> nn.Linear:
    with torch.device("meta"):
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(weight, False)
    return layer


def fused_experts(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if compat.has_plain_fused_experts(module)}


def split_experts(model: nn.Module) -> nn.Module:
    """The layers are views of the fused parameters, so this copies nothing."""
    if fused := fused_experts(model):
        names = compat.expert_layer_names(model)
        replace_modules(model, {module: Experts(module, names) for module in fused.values()})
    return model


def notes_on_experts(model: nn.Module) -> list[str]:
    """What makes such a model slower or larger than its format suggests."""
    notes = []
    lists = sum(isinstance(getattr(module, "experts", None), nn.ModuleList) for module in model.modules())
    if looped := lists - sum(stack_experts(model)):
        notes.append(f"the experts of {looped} layers run one after another, which is slow")
    if dense := [name for name, tensor in model.named_parameters() if "experts." in name and tensor.ndim == 3]:
        notes.append(f"{len(dense)} tensors of experts have a layout of their own and stay dense, such as {dense[0]}")
    return notes
