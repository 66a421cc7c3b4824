"""How transformers' modules hold a layer's experts in 3-D parameters, and the projections within those."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from qbackend.utils import compat

Roles = dict[str, tuple[str, ...]]  # the projections in each parameter, by its name

STACK_SUFFIX = "_stack"
GATED: Roles = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
UNGATED: Roles = {"up_proj": ("up",), "down_proj": ("down",)}
SINGLE: Roles = {"weight": ("linear",)}
# By the name of one expert's linear layer.
ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}

# The arguments of a module's forward. `expert_forward.py` has a function for each.
Call = Literal["interface", "every_token", "dense_scores", "sorted_tokens"]


@dataclass(frozen=True)
class ExpertsLayout:
    """How one class holds its experts."""

    roles: Roles
    call: Call
    is_transposed: bool = False  # whether the parameters are [experts, in_features, out_features]
    is_interleaved: bool = False  # whether the outputs of gate and up alternate, and are not two halves

    def oriented(self, tensor: Tensor) -> Tensor:
        """Turn a parameter to `[experts, out_features, in_features]`, or back."""
        return tensor.mT if self.is_transposed else tensor

    def oriented_shape(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The shape that `oriented` gives."""
        count, first, second = shape
        return (count, second, first) if self.is_transposed else (count, first, second)

    def split(self, tensor: Tensor, parameter: str) -> tuple[Tensor, ...]:
        """Views of each projection in a parameter's oriented weight or its bias, whose second axis is the outputs."""
        count = len(self.roles[parameter])
        if self.is_interleaved:
            return tuple(tensor[:, start::count] for start in range(count))
        return tensor.chunk(count, dim=1)

    def merge(self, projections: Sequence[Tensor]) -> Tensor:
        """Undo `split`."""
        if len(projections) == 1:
            return projections[0]
        if self.is_interleaved:
            return torch.stack(tuple(projections), dim=2).flatten(1, 2)
        return torch.cat(tuple(projections), dim=1)


# The classes that have no `ExpertsInterface`, in some or all versions of transformers.
OTHER_LAYOUTS = {
    "AriaGroupedExpertsGemm": ExpertsLayout(SINGLE, "sorted_tokens", is_transposed=True),
    "GptOssExperts": ExpertsLayout(GATED, "dense_scores", is_transposed=True, is_interleaved=True),
    "GraniteMoeHybridParallelExperts": ExpertsLayout(SINGLE, "sorted_tokens"),
    "GraniteMoeParallelExperts": ExpertsLayout(SINGLE, "sorted_tokens"),
    "GraniteMoeSharedParallelExperts": ExpertsLayout(SINGLE, "sorted_tokens"),
    "JetMoeParallelExperts": ExpertsLayout(SINGLE, "sorted_tokens"),
    "Llama4TextExperts": ExpertsLayout(GATED, "every_token", is_transposed=True),
}


def layout_of_experts(module: nn.Module) -> ExpertsLayout | None:
    """The layout of a module that holds a layer's experts in a known way, or None for any other module."""
    layout = None
    if compat.has_experts_interface(module):
        layout = ExpertsLayout(
            roles=GATED if getattr(module, "has_gate", True) else UNGATED,
            call="interface",
            is_transposed=bool(module.is_transposed),
            is_interleaved=not getattr(module, "is_concatenated", True),
        )
    elif type(module).__module__.startswith("transformers.models."):
        layout = OTHER_LAYOUTS.get(type(module).__name__)
    if layout is None:
        return None
    weights = [module._parameters.get(name) for name in layout.roles]
    return layout if all(weight is not None and weight.ndim == 3 for weight in weights) else None


@dataclass(frozen=True)
class Projection:
    """One projection of all a layer's experts, whether it is dense or quantized."""

    module: nn.Module
    module_name: str
    layout: ExpertsLayout
    parameter: str  # the one that holds it in the stock module
    role: str  # "gate", "up" or "down", or "linear" in a module that has only one

    @property
    def attribute(self) -> str:
        """The name of the module's child that holds it once it is quantized."""
        return self.role + STACK_SUFFIX

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}".lstrip(".")

    @property
    def parameter_name(self) -> str:
        return f"{self.module_name}.{self.parameter}".lstrip(".")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of experts, and each one's `out_features` and `in_features`."""
        count, out_features, in_features = self.layout.oriented_shape(getattr(self.module, self.parameter).shape)
        return count, out_features // len(self.layout.roles[self.parameter]), in_features

    def within(self, parameter: Tensor) -> Tensor:
        """A view, of that shape, of a tensor that is laid out as the parameter is."""
        views = self.layout.split(self.layout.oriented(parameter), self.parameter)
        return views[self.layout.roles[self.parameter].index(self.role)]

    def dense(self) -> Tensor:
        """That view of the module's own parameter, which must be dense."""
        return self.within(getattr(self.module, self.parameter).detach())

    def expert_names(self, layer_names: dict[str, str]) -> list[str]:
        """Each expert's name as a linear layer, such as `mlp.experts.3.up_proj`, given the last part for each role."""
        return [f"{self.module_name}.{expert}.{layer_names[self.role]}" for expert in range(self.shape[0])]


def experts_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that hold a layer's experts in a known way, by name."""
    return {name: module for name, module in model.named_modules() if layout_of_experts(module)}


def projections_of(module: nn.Module, name: str) -> list[Projection]:
    """The projections of one of the `experts_modules`."""
    layout = layout_of_experts(module)
    assert layout is not None
    return [
        Projection(module, name, layout, parameter, role) for parameter, roles in layout.roles.items() for role in roles
    ]


def projections(model: nn.Module) -> dict[str, Projection]:
    """The projections of all the model's experts, by name."""
    modules = experts_modules(model).items()
    return {projection.name: projection for name, module in modules for projection in projections_of(module, name)}


def stacked_projections(model: nn.Module, layers: Collection[str]) -> dict[str, Projection]:
    """The projections that become stacks if `layers` are quantized: those, and any other in the same parameter."""
    every = projections(model)
    replaced = {projection.parameter_name for name, projection in every.items() if name in layers}
    return {name: projection for name, projection in every.items() if projection.parameter_name in replaced}


def layer_names(model: nn.Module) -> dict[str, str]:
    """For each role, what this architecture's checkpoints call one expert's linear layer."""
    gate, up, down = compat.expert_layer_names(model)
    return {"gate": gate, "up": up, "down": down, "linear": "linear"}


def is_expert(name: str) -> bool:
    """Whether a name is that of one expert's weight: in a stack, or in one of transformers 4's lists of experts."""
    return f"{STACK_SUFFIX}." in name or ".experts." in name
