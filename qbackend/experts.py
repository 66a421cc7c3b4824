"""Mixture-of-experts layers as one linear layer for each expert's projection, which is how checkpoints hold them."""

from typing import Any

import torch
from torch import Tensor, nn

from qbackend import compat
from qbackend.structure import replace_modules


class Experts(nn.ModuleList):
    """Takes the place of transformers' two 3-D parameters, and is called in the same way."""

    def __init__(self, fused: Any, names: tuple[str, str, str]) -> None:
        super().__init__()
        self.names, self._activation = names, (fused.act_fn,)  # in a tuple, so that the list holds only experts
        for gate_up, down in zip(fused.gate_up_proj.detach(), fused.down_proj.detach(), strict=True):
            self.append(nn.ModuleDict(dict(zip(names, map(_linear, (*gate_up.chunk(2), down)), strict=True))))
        self.train(fused.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, choices = top_k_index.shape
        chosen = top_k_index.flatten()
        order, outputs = (
            chosen.argsort(stable=True),
            hidden_states.new_zeros((tokens * choices, hidden_states.shape[1])),
        )
        for expert, places in zip(self, order.split(chosen.bincount(minlength=len(self)).tolist()), strict=False):
            if len(places):
                (gate, up, down), x = (expert[name] for name in self.names), hidden_states[places // choices]  # type: ignore[index]
                outputs[places] = down(self._activation[0](gate(x)) * up(x))
        # A sum in the order of choice, where adding into the result would race.
        return (outputs.view(tokens, choices, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _linear(weight: Tensor) -> nn.Linear:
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
    if any(isinstance(module, Experts) for module in model.modules()):
        notes.append("experts run one after another, which is slow")
    if dense := [name for name, tensor in model.named_parameters() if "experts." in name and tensor.ndim == 3]:
        notes.append(f"{len(dense)} tensors of experts have a layout of their own and stay dense, such as {dense[0]}")
    return notes
