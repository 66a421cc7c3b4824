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
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qbackend.checkpoints.config_limits import largest_setting, layer_configs
from qbackend.checkpoints.files import Files
from qbackend.checkpoints.key_mapping import KeyNames
from qbackend.checkpoints.source import OpenedModel
from qbackend.core.format import StoredWeight, tensor_fault
from qbackend.core.weights import WeightSpec
from qbackend.errors import CheckpointError
from qbackend.nn.experts import Experts, fused_experts, split_experts
from qbackend.nn.scaled_activation import SCALES_KEY, ScaledActivation
from qbackend.nn.tree import dense_weight, linear_layers
from qbackend.utils.dtypes import dtype_name

EXPERT_KEY = re.compile(r"(.*\.experts)\.\d+\.\w+\.weight")
# Constants that older releases of transformers saved, and that models now compute.
STALE_BUFFERS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias", ".causal_mask", ".position_ids")
PREDICTION_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")

Build = Callable[[dict[str, Tensor], torch.dtype], tuple[nn.Module, dict[str, Any]]]


class Assembly:
    def __init__(
        self,
        files: Files,
        skeleton: nn.Module,
        names: KeyNames,
        build: Build,
        tensors: dict[str, Tensor],
        stored: dict[str, StoredWeight],
    ) -> None:
        self.files = files
        self.skeleton = skeleton
        self.tensors = tensors
        self.stored = {f"{name}.weight": weight for name, weight in stored.items()}
        self._names = names
        self._build = build
        self._unused: set[str] = set()
        self._dequantized: dict[str, str] = {}  # a stored layer's name to the reason
        self._activation_scales = {key: tensors.pop(key) for key in list(tensors) if SCALES_KEY.fullmatch(key)}
        self._drop_added_biases()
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

    @property
    def notes(self) -> list[str]:
        notes = []
        if unused := sorted(self._unused):
            owner = type(self.skeleton).__name__
            notes.append(f"{len(unused)} tensors belong to no part of {owner}, such as {', '.join(unused[:2])}")
        for reason in sorted(set(self._dequantized.values())):
            names = sorted(name for name, why in self._dequantized.items() if why == reason)
            notes.append(f"{len(names)} stored layers were dequantized, such as {names[0]}, since {reason}")
        return notes

    def _drop_added_biases(self) -> None:
        """AutoGPTQ gives every layer a bias, of zeros where the architecture has none."""
        without_bias = {name for name, layer in linear_layers(self.skeleton).items() if layer.bias is None}
        for key in [key for key in self.tensors if key.endswith(".bias")]:
            if self._names.in_memory(key.removesuffix(".bias")) in without_bias and not self.tensors[key].any():
                del self.tensors[key]

    def _key_on_disk(self, key: str) -> str:
        """transformers reports a tensor by its new name."""
        if key in self.files.origins:
            return key
        module, _, part = key.rpartition(".")
        alike = (other for other in self.files.origins if other.endswith(f".{part}"))
        return next((other for other in alike if self._names.in_memory(other.rpartition(".")[0]) == module), key)

    def _fault(self, key: str, problem: str) -> CheckpointError:
        key = self._key_on_disk(key)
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

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        shapes = {(name.rpartition(".")[2], self.skeleton.get_submodule(name).weight.shape) for name in layers}
        likely = {
            key for key in self.tensors if key.endswith(".weight") and (key.split(".")[-2], self._shape(key)) in shapes
        }
        model, landed = self._assemble(dtype, set(self.stored) or likely)
        for name, reason in self._dequantized.items():
            if self._names.in_memory(name) in layers:
                raise self._fault(f"{name}.weight", f"cannot stay quantized in {dtype_name(dtype)}, since {reason}")
        self._scale_activations(model)
        weights: dict[str, Callable[[], Any]] = {
            name: partial(dense_weight, model.get_submodule(name)) for name in layers
        }
        for name, key in landed.items():
            if key in self.stored:
                weights[name] = self.stored[key].read
            else:
                model.get_submodule(name).weight = nn.Parameter(self.tensors[key], False)
        return OpenedModel(model, weights, self._stored_dtypes(set(landed.values())))

    def _stored_dtypes(self, streamed: set[str]) -> dict[str, torch.dtype]:
        """The file's dtype for each floating-point tensor that stays dense, by the model's name for it."""
        dtypes = {}
        for key in self.tensors.keys() - streamed:
            owner, _, leaf = key.rpartition(".")
            module = self._names.in_memory(owner)
            if module is not None and self.tensors[key].is_floating_point():
                dtypes[f"{module}.{leaf}".lstrip(".")] = self.tensors[key].dtype
        return dtypes

    def _scale_activations(self, model: nn.Module) -> None:
        for key, scales in self._activation_scales.items():
            name = self._names.in_memory(key.removesuffix(".scales"))
            if name is None:
                raise self._fault(key, "has no place in the model that the config describes")
            owner, _, attribute = name.rpartition(".")
            mlp = model.get_submodule(owner)
            shapes = [dense_weight(layer).shape for layer in linear_layers(mlp).values()]
            if not shapes or scales.shape != shapes[0][:1] or not (scales.float() > 0).all():
                raise self._fault(key, "must hold one positive number for each channel of the activation")
            setattr(mlp, attribute, ScaledActivation(model.get_submodule(name), scales.float()))

    def _assemble(self, dtype: torch.dtype, held_back: set[str]) -> tuple[nn.Module, dict[str, str]]:
        """The model, and for each linear layer whose weight is still to be filled in, that weight's key."""
        model, landed = self._attempt(dtype, held_back)
        held_back = {key for key in held_back if key in self.tensors or key in self.stored}
        if lost := held_back - set(landed.values()):
            # transformers needs the values of these.
            for key in sorted(lost & self.stored.keys()):
                self._dequantize(key, model, dtype)
            return self._attempt(dtype, held_back - lost)
        return model, landed

    def _dequantize(self, key: str, model: nn.Module, dtype: torch.dtype) -> None:
        name = key.removesuffix(".weight")
        if reason := self._reason_to_dequantize(name, model, dtype):
            self._dequantized[name] = reason
        weight = self.stored.pop(key).read().decode()
        self.tensors[key] = weight.T if key.split(".")[-2] in self._transposed else weight

    def _reason_to_dequantize(self, name: str, model: nn.Module, dtype: torch.dtype) -> str | None:
        """Why a stored layer's stand-in became no linear layer's own weight. None if the model has no such layer."""
        if self._names.is_rearranged(name):
            return "transformers splits, merges or permutes such weights"
        module_name = self._names.in_memory(name)
        if module_name is None:
            return None
        layer = model.get_submodule(module_name)
        if not isinstance(layer, nn.Linear | Conv1D):
            return f"a {type(layer).__name__} is not a linear layer"
        if sum(x is layer.weight for module in model.modules() for x in module.parameters(recurse=False)) > 1:
            return "tied weights stay dense"
        if layer.weight.dtype != dtype:
            return f"the model keeps such layers in {dtype_name(layer.weight.dtype)}"
        raise self._copied(f"{name}.weight")

    def _copied(self, key: str) -> CheckpointError:
        return self._fault(
            key,
            f"did not reach its layer, because transformers {transformers.__version__} builds this model in a way "
            "that qbackend does not know. Try an earlier release of transformers",
        )

    def _expert_groups(self) -> dict[str, set[str]]:
        """Keys of single experts by the name of their list, if the model fuses them."""
        groups = defaultdict(set)
        if any(isinstance(module, Experts) for module in self.skeleton.modules()):
            for key in (*self.tensors, *self.stored):
                if found := EXPERT_KEY.fullmatch(key):
                    groups[found[1]].add(key)
        return {prefix: keys for prefix, keys in groups.items() if not self._is_regrouped(prefix, keys)}

    def _template(self, prefix: str) -> Experts:
        """The list that the experts under `prefix` belong to, or else the model's first."""
        lists = {name: module for name, module in self.skeleton.named_modules() if isinstance(module, Experts)}
        return lists.get(self._names.in_memory(prefix) or "", next(iter(lists.values())))

    def _is_regrouped(self, prefix: str, keys: set[str]) -> bool:
        """Whether only transformers can place these experts: they have other names, or fill several lists."""
        if not keys <= self.tensors.keys() or not all(
            self._names.is_rearranged(x.removesuffix(".weight")) for x in keys
        ):
            return False
        template = self._template(prefix)
        has_other_names = not {key.split(".")[-2] for key in keys} <= set(template.names)
        is_dealt_out = self._names.in_memory(prefix) is None and len(keys) > len(template) * len(template.names)
        return has_other_names or is_dealt_out

    def _attempt(self, dtype: torch.dtype, held_back: set[str]) -> tuple[nn.Module, dict[str, str]]:
        groups = self._expert_groups()
        of_experts = set().union(*groups.values())
        shapes = {key: self._shape(key) for key in held_back - of_experts}
        for prefix in groups:
            template = self._template(prefix)
            if not template:
                raise self._fault(min(groups[prefix]), "has no place in the model that the config describes")
            hidden, inner = template[0][template.names[2]].weight.shape  # type: ignore[index]
            shapes[f"{prefix}.gate_up_proj"] = len(template), 2 * inner, hidden
            shapes[f"{prefix}.down_proj"] = len(template), hidden, inner
        stand_ins = {key: torch.empty(shape, dtype=dtype, device="cpu") for key, shape in shapes.items()}
        keys = {tensor.data_ptr(): key for key, tensor in stand_ins.items()}
        model, info = self._build(
            {key: x for key, x in self.tensors.items() if key not in of_experts} | stand_ins, dtype
        )
        self._account(model, info)

        owners = {name: keys.get(fused.down_proj.data_ptr()) for name, fused in fused_experts(model).items()}
        lists = {key.removesuffix(".down_proj"): name for name, key in owners.items() if key}
        for prefix in sorted(groups.keys() - lists.keys()):
            self._drop_experts(groups.pop(prefix), unfilled_lists=len(owners) - len(lists))
        uses = Counter(tensor.data_ptr() for module in model.modules() for tensor in module.parameters(recurse=False))
        addresses = {name: layer.weight.data_ptr() for name, layer in linear_layers(model).items()}
        landed = {name: keys[at] for name, at in addresses.items() if at in keys and uses[at] == 1}
        split_experts(model)
        for prefix, found in groups.items():
            for name, layer in linear_layers(model.get_submodule(lists[prefix])).items():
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

    def _drop_experts(self, keys: set[str], unfilled_lists: int) -> None:
        """Forget experts that transformers passed over, as it does those of a multi-token prediction layer."""
        stored_fused = sum(key.endswith(".experts.down_proj") for key in self.tensors)
        if unfilled_lists > stored_fused:  # then some list holds a copy of a stand-in
            raise self._copied(min(keys))
        for key in keys:
            self.tensors.pop(key, None)
            self.stored.pop(key, None)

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
        unexpected = [key for key in sorted(info["unexpected_keys"]) if not self._means_nothing(key)]
        predicting = _prediction_layers(model.config)
        for key in unexpected:
            if key.startswith(owners) and not any(layer in f".{key}" for layer in predicting):
                raise self._fault(key, "has no place in the model that the config describes")
        self._unused.update(unexpected)

    def _means_nothing(self, key: str) -> bool:
        is_zero_bias = key.endswith(".bias") and key in self.tensors and not self.tensors[key].any()
        return is_zero_bias or key.endswith(STALE_BUFFERS)


def _prediction_layers(config: Any) -> list[str]:
    """Parts of the keys of multi-token prediction layers, which are stored after the last block and never built."""
    configs = layer_configs(config.get_text_config(decoder=True))
    first = largest_setting(configs, "num_hidden_layers")
    count = max(largest_setting(configs, name) for name in PREDICTION_LAYER_COUNTS)
    return [f".layers.{index}." for index in range(first, first + count)]
