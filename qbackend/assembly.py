"""Puts a checkpoint's tensors into its model, and accounts for every one.

transformers builds the model, since it knows how each architecture's keys are renamed. It is handed
untouched stand-ins for the weights to be streamed, and where one lands says which layer its key means.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qbackend.errors import CheckpointError
from qbackend.experts import Experts, fused_experts, split_experts
from qbackend.files import Files
from qbackend.sources import Opened
from qbackend.stored import StoredWeight, tensor_fault
from qbackend.structure import dense_weight, linear_layers
from qbackend.weights import WeightSpec

EXPERT_KEY = re.compile(r"(.*\.experts)\.\d+\.\w+\.weight")
# Constants that older releases of transformers saved, and that models now compute.
STALE_BUFFERS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias", ".causal_mask", ".position_ids")

Build = Callable[[dict[str, Tensor], torch.dtype], tuple[nn.Module, dict[str, Any]]]


class Assembly:
    def __init__(
        self,
        files: Files,
        skeleton: nn.Module,
        build: Build,
        tensors: dict[str, Tensor],
        stored: dict[str, StoredWeight],
    ) -> None:
        self.files, self.skeleton, self._build = files, skeleton, build
        self.tensors, self.stored = tensors, {f"{name}.weight": weight for name, weight in stored.items()}
        self.notes: list[str] = []
        self._transposed = {
            name.rpartition(".")[2] for name, x in linear_layers(skeleton).items() if isinstance(x, Conv1D)
        }
        float_names = {name.rpartition(".")[2] for name, x in skeleton.named_parameters() if x.is_floating_point()}
        for key, tensor in tensors.items():
            is_parameter = key.rpartition(".")[2] in float_names and not key.endswith(STALE_BUFFERS)
            if is_parameter and (not tensor.is_floating_point() or tensor.itemsize == 1):
                raise self._fault(key, f"is {tensor.dtype}, and the config names no quantization that explains it")
        # transformers would allocate and fill whatever is missing before saying so.
        held = sum(map(Tensor.numel, tensors.values())) + sum(x.spec.rows * x.spec.columns for x in stored.values())
        if (wanted := sum(map(Tensor.numel, skeleton.parameters()))) > 2 * held + 2**26:
            raise CheckpointError(
                f"The config of {files.name!r} describes {wanted} weights, and its files hold {held}."
            )

    def _fault(self, key: str, problem: str) -> CheckpointError:
        layer = key.removesuffix("weight")
        near = (file for other, file in self.files.origins.items() if other.startswith(layer))
        return tensor_fault(key, self.files.origins.get(key) or next(near, self.files.name), problem)

    def _shape(self, key: str) -> tuple[int, ...]:
        """As the dense parameter has it."""
        if key not in self.stored:
            return tuple(self.tensors[key].shape)
        spec = self.stored[key].spec
        return (spec.columns, spec.rows) if key.split(".")[-2] in self._transposed else (spec.rows, spec.columns)

    def stored_specs(self, dtype: torch.dtype) -> dict[str, WeightSpec]:
        landed = self._assemble(dtype, set(self.stored))[1]
        return {name: self.stored[key].spec for name, key in landed.items() if key in self.stored}

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> Opened:
        shapes = {(name.rpartition(".")[2], self.skeleton.get_submodule(name).weight.shape) for name in layers}
        likely = {
            key for key in self.tensors if key.endswith(".weight") and (key.split(".")[-2], self._shape(key)) in shapes
        }
        model, landed = self._assemble(dtype, set(self.stored) or likely)
        weights: dict[str, Callable[[], Any]] = {
            name: partial(dense_weight, model.get_submodule(name)) for name in layers
        }
        for name, key in landed.items():
            if key in self.stored:
                weights[name] = self.stored[key].read
            else:
                model.get_submodule(name).weight = nn.Parameter(self.tensors[key], False)
        return Opened(model, weights)

    def _assemble(self, dtype: torch.dtype, held_back: set[str]) -> tuple[nn.Module, dict[str, str]]:
        """The model, and for each linear layer whose weight is still to be filled in, that weight's key."""
        model, landed = self._attempt(dtype, held_back)
        if lost := held_back - set(landed.values()):
            # transformers ties, splits or merges these, or they are no linear layer's, so it needs their values.
            for key in lost & self.stored.keys():
                weight = self.stored.pop(key).read().decode()
                self.tensors[key] = weight.T if key.split(".")[-2] in self._transposed else weight
            return self._attempt(dtype, held_back - lost)
        return model, landed

    def _expert_groups(self) -> dict[str, set[str]]:
        """Keys of single experts by the name of their list, if the model fuses them."""
        groups = defaultdict(set)
        if any(isinstance(module, Experts) for module in self.skeleton.modules()):
            for key in (*self.tensors, *self.stored):
                if found := EXPERT_KEY.fullmatch(key):
                    groups[found[1]].add(key)
        return groups

    def _attempt(self, dtype: torch.dtype, held_back: set[str]) -> tuple[nn.Module, dict[str, str]]:
        groups = self._expert_groups()
        of_experts = set().union(*groups.values())
        shapes = {key: self._shape(key) for key in held_back - of_experts}
        for prefix in groups:
            template = next(module for module in self.skeleton.modules() if isinstance(module, Experts))
            hidden, inner = template[0][template.names[2]].weight.shape  # type: ignore[index]
            shapes[f"{prefix}.gate_up_proj"] = len(template), 2 * inner, hidden
            shapes[f"{prefix}.down_proj"] = len(template), hidden, inner
        stand_ins = {key: torch.empty(shape, dtype=dtype, device="cpu") for key, shape in shapes.items()}
        keys = {tensor.data_ptr(): key for key, tensor in stand_ins.items()}
        model, info = self._build(
            {key: x for key, x in self.tensors.items() if key not in of_experts} | stand_ins, dtype
        )
        self._account(model, info)

        lists = {
            keys.get(x.down_proj.data_ptr(), "").rpartition(".")[0]: name for name, x in fused_experts(model).items()
        }
        uses = Counter(tensor.data_ptr() for module in model.modules() for tensor in module.parameters(recurse=False))
        addresses = {name: layer.weight.data_ptr() for name, layer in linear_layers(model).items()}
        landed = {name: keys[at] for name, at in addresses.items() if at in keys and uses[at] == 1}
        split_experts(model)
        for prefix, found in groups.items():
            experts = linear_layers(model.get_submodule(lists[prefix])) if prefix in lists else {}
            for name, layer in experts.items():
                if (key := f"{prefix}.{name}.weight") not in found:
                    raise self._fault(key, "is missing")
                if self._shape(key) != layer.weight.shape:
                    raise self._fault(
                        key, f"does not have the shape {list(layer.weight.shape)} that the config implies"
                    )
                landed[f"{lists[prefix]}.{name}"] = key
            if extra := found - set(landed.values()):
                raise self._fault(min(extra), "has no place in the model that the config describes")
        return model, landed

    def _account(self, model: Any, info: dict[str, Any]) -> None:
        for entry in sorted(info["mismatched_keys"]):
            key = entry if isinstance(entry, str) else entry[0]
            raise self._fault(
                key, f"does not have the shape {list(model.state_dict()[key].shape)} that the config implies"
            )
        if missing := sorted(info["missing_keys"]):
            raise CheckpointError(f"{self.files.name!r} lacks tensor {missing[0]!r} ({len(missing)} missing in all).")
        # A tensor for a part that this class does not have is harmless. One inside a part that it has is not.
        parts = [
            name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D | nn.ModuleList)
        ]
        owners = tuple(
            f"{name.removeprefix(prefix)}." for name in parts for prefix in ("", f"{model.base_model_prefix}.")
        )
        unused = [key for key in sorted(info["unexpected_keys"]) if not self._means_nothing(key)]
        for key in unused:
            if key.startswith(owners):
                raise self._fault(key, "has no place in the model that the config describes")
        listed = f"{len(unused)} tensors belong to no part of {type(model).__name__}, such as {', '.join(unused[:2])}"
        self.notes = [listed] if unused else []

    def _means_nothing(self, key: str) -> bool:
        # AutoGPTQ gives every layer a bias, of zeros where the architecture has none.
        return key.endswith(STALE_BUFFERS) or (
            key.endswith(".bias") and key in self.tensors and not self.tensors[key].any()
        )
