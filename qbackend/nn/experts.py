"""Gives transformers' own experts module its quantized stacks, through a subclass that bears its class's name.

The module keeps its name, its biases and its gating. Each projection becomes a child, such as `up_stack`, and the
parameter that held it becomes a `LazyParameter`, which takes no memory.
"""

import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from qbackend.core.kernel import Stack
from qbackend.nn.changes import is_stock
from qbackend.nn.expert_adapters import convert_loading_adapter
from qbackend.nn.expert_forward import FORWARDS, routed_forward
from qbackend.nn.expert_layout import (
    ROLES,
    STACK_SUFFIX,
    ExpertsLayout,
    experts_modules,
    layout_of_experts,
    projections_of,
)
from qbackend.nn.lazy import LazyParameter, lazy_parameter
from qbackend.nn.stack import QuantizedStack
from qbackend.utils import compat

# A tensor of one expert's linear layer, within its module, as the first release's state dicts name it.
SINGLE_EXPERT_KEY = re.compile(r"(?P<expert>\d+)\.(?P<layer>\w+)\.(?P<tensor>.+)")


@dataclass(frozen=True)
class _StackedParameter:
    """The stacks that took one parameter's place."""

    layout: ExpertsLayout
    stacks: tuple[QuantizedStack, ...]

    @property
    def name(self) -> str:
        return self.stacks[0].name

    def dequantize(self) -> Tensor:
        return self.layout.oriented(self.layout.merge([stack.dequantize() for stack in self.stacks]))

    def as_parameter(self) -> nn.Parameter:
        first = self.stacks[0]
        count, out_features, in_features = first.shape
        shape = self.layout.oriented_shape((count, out_features * len(self.stacks), in_features))
        return lazy_parameter(self, shape, first.dtype, first.device)


class StackedExperts(nn.Module):
    """What is added to the class of a module that holds a layer's experts. Some or all may stay dense."""

    stock_class: type[nn.Module]
    layout: ExpertsLayout
    runs_one_by_one = False  # whether each expert gets its tokens in a call of its own, as calibration needs
    act_fn: nn.Module
    alpha: float  # these two are GPT-OSS's
    limit: float

    def stacks(self) -> dict[str, QuantizedStack]:
        """The stacks by role. A parameter in which no expert is quantized has none."""
        children = self._modules.items()
        stacks = {name.removesuffix(STACK_SUFFIX): child for name, child in children if name.endswith(STACK_SUFFIX)}
        return cast("dict[str, QuantizedStack]", stacks)

    def stack_shape(self) -> tuple[int, int, int]:
        """The number of experts, and the `out_features` and `in_features` of each one's last projection."""
        parameter, (role,) = list(self.layout.roles.items())[-1]
        stack = self.stacks().get(role)
        return self.layout.oriented_shape(getattr(self, parameter).shape) if stack is None else stack.shape

    def quantized_parameters(self) -> list[str]:
        """The names of the parameters whose place stacks have taken."""
        return [name for name, roles in self.layout.roles.items() if roles[0] + STACK_SUFFIX in self._modules]

    def _renew_parameters(self) -> None:
        stacks = self.stacks()
        for name in self.quantized_parameters():
            own_stacks = tuple(stacks[role] for role in self.layout.roles[name])
            self._parameters[name] = _StackedParameter(self.layout, own_stacks).as_parameter()

    @contextmanager
    def _without_lazy_parameters(self) -> Iterator[None]:
        self._parameters.update(dict.fromkeys(self.quantized_parameters()))
        try:
            yield
        finally:
            self._renew_parameters()

    def dense_copy(self) -> nn.Module:
        """A module like this one, with dequantized weights in place of its stacks. It shares the other tensors."""
        dense = copy.copy(self)
        dense._parameters = dict(self._parameters)
        dense._modules = {name: child for name, child in self._modules.items() if not name.endswith(STACK_SUFFIX)}
        for name in self.quantized_parameters():
            dense._parameters[name] = nn.Parameter(getattr(self, name).clone(), requires_grad=False)
        compat.use_stock_experts_forward(dense)
        return dense

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        current = self._parameters.get(name)
        if isinstance(current, LazyParameter) and not current.is_alias_of(param):
            current.refuse_write()
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StackedExperts":
        with self._without_lazy_parameters():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.quantized_parameters():
            destination.pop(prefix + name, None)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for name in self.quantized_parameters():
            if prefix + name in state_dict:  # with `strict=False`, as PEFT loads, it would be silently dropped
                error_msgs.append(
                    f"{prefix}{name} is quantized, and cannot take a dense weight. Load the model with skip='experts'"
                )
        self._gather_single_experts(state_dict, prefix, error_msgs)
        with self._without_lazy_parameters():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )

    def _gather_single_experts(self, state_dict: dict[str, Any], prefix: str, error_msgs: list[str]) -> None:
        """Rewrite, in place, the entries of a state dict in which each expert is a module of its own."""
        stacks = self.stacks()
        dense: dict[tuple[str, int], Tensor] = {}
        for key in list(state_dict):
            match = SINGLE_EXPERT_KEY.fullmatch(key.removeprefix(prefix))
            role = ROLES.get(match["layer"]) if match else None
            if match is None or role is None or "." in match["tensor"]:
                continue
            if role in stacks:
                state_dict[f"{prefix}{role}{STACK_SUFFIX}.{match['expert']}.{match['tensor']}"] = state_dict.pop(key)
            elif match["tensor"] == "weight":
                dense[role, int(match["expert"])] = state_dict.pop(key)
        experts = range(self.stack_shape()[0])
        for name, roles in self.layout.roles.items():
            if not any(role in roles for role, _ in dense):
                continue
            try:
                merged = self.layout.merge([torch.stack([dense[role, expert] for expert in experts]) for role in roles])
            except (KeyError, RuntimeError):
                error_msgs.append(f"{prefix}{name} needs a weight of the same shape for each of its experts")
            else:
                state_dict[prefix + name] = self.layout.oriented(merged)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # pickle finds a class by its name, which would give the original.
        return _blank, (self.stock_class,), self.__getstate__()


@functools.cache
def _subclass(base: Any) -> type[StackedExperts]:
    """The one subclass of `base` that can hold stacks."""
    compat.register_experts_forward(routed_forward)

    def forward(self: StackedExperts, *args: Any, **kwargs: Any) -> Tensor:
        if self.layout.call == "interface" or not self.stacks():
            return base.forward(self, *args, **kwargs)
        return FORWARDS[self.layout.call](self, *args, **kwargs)

    members = {
        "forward": forward,
        "stock_class": base,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    return type(base.__name__, (base, StackedExperts), members)


def _blank(base: type) -> nn.Module:
    """An empty instance, for unpickling."""
    return object.__new__(_subclass(base))


def set_stacks(model: nn.Module, stacks: Mapping[str, nn.Module], one_by_one: bool = False) -> None:
    """Give a model's experts these stacks, in place. They go by name, and must replace whole parameters."""
    modules = experts_modules(model)
    if modules:
        model.register_load_state_dict_pre_hook(convert_loading_adapter)
    for name, module in modules.items():
        own = {each.attribute: stacks[each.name] for each in projections_of(module, name) if each.name in stacks}
        if not isinstance(module, StackedExperts):
            vars(module)["layout"] = layout_of_experts(module)
            module.__class__ = _subclass(cast(type, type(module)))
        experts = cast(StackedExperts, module)
        if not own:
            continue
        experts._modules.update(own)
        experts._renew_parameters()
        experts.runs_one_by_one = one_by_one
        if experts.layout.call == "interface":
            compat.use_own_experts_forward(experts)


class ExpertStacks(NamedTuple):
    """A layer's gated experts. Each stack is `[experts, out_features, in_features]`, whatever the stock layout."""

    gate: Stack
    up: Stack
    down: Stack
    gate_bias: Tensor | None  # each is a contiguous [experts, out_features]
    up_bias: Tensor | None
    down_bias: Tensor | None


def expert_stacks(module: nn.Module) -> ExpertStacks | None:
    """A module's gate, up and down stacks and their biases, or None unless it runs as three such grouped matmuls.

    The biases of gate and up are copies, since the module holds both in one parameter. How the module combines gate
    and up, and whether it norms each expert's output, is for the caller to read from it.
    """
    if not isinstance(module, StackedExperts) or module.stacks().keys() != {"gate", "up", "down"}:
        return None
    if not is_stock(module.stock_class.forward):  # a patch may compute anything
        return None
    gate, up, down = (module.stacks()[role].as_kernel_stack() for role in ("gate", "up", "down"))
    if gate is None or up is None or down is None:
        return None
    biases: list[Tensor | None] = []
    for name, roles in module.layout.roles.items():
        bias = getattr(module, f"{name}_bias", None)
        if bias is None:
            biases += [None] * len(roles)
        else:
            biases += [view.contiguous() for view in module.layout.split(bias.detach(), name)]
    return ExpertStacks(gate, up, down, *biases)


def notes_on_experts(model: nn.Module) -> list[str]:
    """Notes for the report, on experts that make the model slower or larger than its format suggests."""
    notes = []
    num_slow = sum(map(_runs_experts_in_turn, model.modules()))
    if num_slow:
        notes.append(f"the experts of {num_slow} layers run one after another, which is slow")
    dense = [
        f"{name}.{leaf}"
        for name, module in model.named_modules()
        if "experts." in f"{name}." and "norm" not in name and not isinstance(module, StackedExperts | nn.Linear)
        for leaf, tensor in module.named_parameters(recurse=False)
        if tensor.ndim > 1
    ]
    if dense:
        notes.append(f"{len(dense)} tensors of experts have a layout of their own and stay dense, such as {dense[0]}")
    return notes


def _runs_experts_in_turn(module: nn.Module) -> bool:
    if not isinstance(module, StackedExperts):
        return isinstance(getattr(module, "experts", None), nn.ModuleList)
    num_grouped = sum(stack.as_kernel_stack() is not None for stack in module.stacks().values())
    return bool(module.stacks()) and num_grouped < sum(map(len, module.layout.roles.values()))
