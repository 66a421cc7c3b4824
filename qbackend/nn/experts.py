"""Mixture-of-experts layers as one linear layer for each expert's projection, which is how checkpoints hold them."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from qbackend.core.kernel import Stack, by_group
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight
from qbackend.nn.changes import ChangeCounter, children, fingerprint, has_global_hooks, is_hooked
from qbackend.nn.functional import multiply_groups
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.tree import replace_modules
from qbackend.utils import compat

_stacking_lock = threading.Lock()


class FusedExperts(nn.Module):
    """For annotations only: the module in which transformers 5 holds all of a layer's experts."""

    gate_up_proj: nn.Parameter  # [num_experts, 2 * intermediate_size, hidden_size]
    down_proj: nn.Parameter  # [num_experts, hidden_size, intermediate_size]
    act_fn: nn.Module


@dataclass
class StackedState:
    """The stacked weights of a list of experts, and what is needed to tell when they are out of date."""

    stacks: tuple[Stack, ...] = ()  # the gate, up and down projections, or empty if they cannot be stacked
    serial: int = 0  # goes up each time the stacks are rebuilt
    is_hooked: bool = False
    changes: int = -1  # `ChangeCounter.changes` at the time
    children: list[int] = field(default_factory=list)  # the ids of the experts and of their layers
    fingerprint: list[int] = field(default_factory=list)
    members: tuple[nn.Module, ...] = ()  # kept alive, so that no other module can take one's id


class Experts(nn.ModuleList):
    """A layer's experts, each a `ModuleDict` of three linear layers. It is called as `FusedExperts` is.

    Once all the layers are quantized alike, each projection's tensors are stacked over the experts, and the layers
    keep views of the stacks. A forward is then three grouped matmuls. Otherwise it loops over the experts.
    """

    _stacked_state = StackedState()

    def __init__(self, fused: FusedExperts, names: tuple[str, str, str]) -> None:
        """`names` are those to give each expert's gate, up and down projections."""
        super().__init__()
        self.names = names
        self._activation = (fused.act_fn,)  # in a tuple, or it would be registered as one more item of the list
        for gate_up, down in zip(fused.gate_up_proj.detach(), fused.down_proj.detach(), strict=True):
            gate, up = gate_up.chunk(2)
            layers = {name: linear_from_weight(weight) for name, weight in zip(names, (gate, up, down), strict=True)}
            self.append(nn.ModuleDict(layers))
        self.train(fused.training)

    @property
    def activation(self) -> nn.Module:
        return self._activation[0]

    def _projection(self, expert: int, name: str) -> nn.Module:
        return cast(nn.ModuleDict, self[expert])[name]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stacked_state": StackedState()}

    def stacked_state(self) -> StackedState:
        """The stacked weights, which are first rebuilt if a layer or a tensor has been replaced."""
        with _stacking_lock:
            last = self._stacked_state
            changes = ChangeCounter.changes
            child_ids = children([self, *self])
            # Removing a hook is not counted as a change, so hooked experts are inspected every time.
            if last.is_hooked or last.changes != changes or last.children != child_ids:
                self._stacked_state = self._refreshed(last, changes, child_ids)
            return self._stacked_state

    def _refreshed(self, last: StackedState, changes: int, child_ids: list[int]) -> StackedState:
        members = tuple(self.modules())[1:]
        stacks = last.stacks
        serial = last.serial
        if last.children != child_ids or last.fingerprint != fingerprint(members):
            projections = [[self._projection(expert, name) for expert in range(len(self))] for name in self.names]
            stacks = _stack_all(projections)
            serial += 1
        return StackedState(
            stacks=stacks,
            serial=serial,
            is_hooked=is_hooked(members),
            changes=changes,
            children=child_ids,
            fingerprint=fingerprint(members),  # taken again, since stacking moves the tensors
            members=members,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        super()._apply(fn, recurse)
        self.stacked_state()  # frees the old stacks
        return self

    def _stacks_for(self, x: Tensor) -> tuple[Stack, ...]:
        """The stacks to multiply `x` by, or none if each expert's own layers must be called."""
        needs_grad = x.requires_grad and torch.is_grad_enabled()
        if torch.compiler.is_compiling() or needs_grad or has_global_hooks():
            return ()
        state = self.stacked_state()
        if state.is_hooked or not state.stacks:
            return ()
        gate = self._projection(0, self.names[0])
        if x.dtype != gate.dtype or x.device != gate.device or x.shape[1] != gate.in_features:
            return ()  # the layers will cast it, or raise
        return state.stacks

    def _run_expert(self, expert: int, x: Tensor) -> Tensor:
        gate, up, down = (self._projection(expert, name) for name in self.names)
        return down(self.activation(gate(x)) * up(x))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each token, the weighted sum of the outputs of the `top_k` experts that the router chose."""
        num_tokens, top_k = top_k_index.shape
        hidden_size = hidden_states.shape[1]
        # transformers marks a choice of no expert by an index past the last.
        expert_ids = top_k_index.clamp(0, len(self) - 1).flatten()
        weights = top_k_weights * (top_k_index < len(self))
        # One row for each pair of a token and a chosen expert.
        x = hidden_states[:, None].expand(num_tokens, top_k, hidden_size).flatten(0, 1)
        stacks = self._stacks_for(x)
        if stacks:
            gate, up, down = stacks
            gates = multiply_groups(gate, x, expert_ids)
            ups = multiply_groups(up, x, expert_ids)
            outputs = multiply_groups(down, self.activation(gates) * ups, expert_ids)
        else:
            outputs = by_group(self._run_expert, x, expert_ids, hidden_size)
        # Summed in the router's order, since the atomics of `index_add_` would not be deterministic.
        weighted = outputs.view(num_tokens, top_k, hidden_size) * weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)


def _layout(layer: QuantizedLinear) -> tuple[object, ...]:
    """All that layers must have in common to be stacked."""
    shapes = tuple((name, tensor.shape) for name, tensor in layer.packed.items())
    return layer.choice.kernel.name, layer.spec, layer.device, layer.dtype, shapes


def _can_stack(modules: list[nn.Module]) -> bool:
    if not all(type(module) is QuantizedLinear and module.bias is None for module in modules):
        return False
    layers = cast("list[QuantizedLinear]", modules)
    if len({_layout(layer) for layer in layers}) != 1:
        return False
    device = layers[0].device
    return registry().backend(device.type).work_device(device) == device


@torch.inference_mode(False)
@torch.no_grad()
def _stack(layers: list[QuantizedLinear]) -> Stack | None:
    """Stack the layers' tensors, and leave the layers views of them. None if the grouped matmul fails its check."""
    example = layers[0]
    packed = {name: torch.stack([layer.packed[name] for layer in layers]) for name in example.packed}
    for name, stacked in packed.items():
        for layer, view in zip(layers, stacked, strict=True):
            layer._buffers[name] = view
    stack = Stack(example.choice.kernel, packed, example.spec)

    def weight_of(expert: int) -> QuantizedWeight:
        return layers[expert].quantized_weight()

    return stack if example.checker.passes_grouped(example.name, stack, weight_of, example.dtype) else None


def _stack_all(projections: list[list[nn.Module]]) -> tuple[Stack, ...]:
    """A stack for each projection, or none at all."""
    if not all(_can_stack(layers) for layers in projections):
        return ()
    attempts = [_stack(cast("list[QuantizedLinear]", layers)) for layers in projections]
    stacks = tuple(stack for stack in attempts if stack is not None)
    return stacks if len(stacks) == len(projections) else ()


def expert_list_of(name: str) -> str | None:
    """The name of the list of experts that a layer is in, or None if it is in none.

    For `layers.0.mlp.experts.3.up_proj` that is `layers.0.mlp.experts`.
    """
    parent, separator, _ = name.rpartition(".experts.")
    return f"{parent}.experts" if separator else None


def outside_experts(module: nn.Module) -> Iterator[nn.Module]:
    """The modules below this one, including each `Experts` but nothing inside it."""
    if isinstance(module, Experts):
        return
    for child in module.children():
        yield child
        yield from outside_experts(child)


def stack_experts(model: nn.Module) -> list[bool]:
    """Stack each of the model's lists of experts where that is possible, and return whether each is stacked."""
    return [bool(module.stacked_state().stacks) for module in model.modules() if isinstance(module, Experts)]


def linear_from_weight(weight: Tensor) -> nn.Linear:
    """A frozen linear layer with no bias, whose weight shares this tensor's memory."""
    out_features, in_features = weight.shape
    with torch.device("meta"):
        layer = nn.Linear(in_features, out_features, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def fused_experts(model: nn.Module) -> dict[str, FusedExperts]:
    """The modules that `split_experts` would replace, by name."""
    return {
        name: cast(FusedExperts, module)
        for name, module in model.named_modules()
        if compat.has_plain_fused_experts(module)
    }


def split_experts(model: nn.Module) -> nn.Module:
    """Replace transformers' fused experts by `Experts`, in place. The new layers are views, so nothing is copied."""
    fused = fused_experts(model)
    if fused:
        names = compat.expert_layer_names(model)
        replace_modules(model, {module: Experts(module, names) for module in fused.values()})
    return model


def notes_on_experts(model: nn.Module) -> list[str]:
    """Notes for the report, on experts that make the model slower or larger than its format suggests."""
    notes = []
    num_lists = sum(isinstance(getattr(module, "experts", None), nn.ModuleList) for module in model.modules())
    num_unstacked = num_lists - sum(stack_experts(model))
    if num_unstacked:
        notes.append(f"the experts of {num_unstacked} layers run one after another, which is slow")
    dense = [name for name, tensor in model.named_parameters() if "experts." in name and tensor.ndim == 3]
    if dense:
        notes.append(f"{len(dense)} tensors of experts have a layout of their own and stay dense, such as {dense[0]}")
    return notes
