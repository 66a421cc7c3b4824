"""Builds a checkpoint's model, and finds out which layer each weight in the files belongs to.

The large weights are read later, one at a time, as each layer is quantized. That needs each layer's key in the
files, and the key is often not the layer's name: transformers renames keys as it loads, by rules that differ with
the architecture and the release. We do not copy those rules. We let transformers apply them, and look at the result:

1. For each weight that will be read later, make a placeholder: a tensor of the weight's shape, in the model's
   dtype, with an address but no memory of its own.
2. Have `from_pretrained` build the model from the placeholders and the checkpoint's other tensors. It uses a tensor
   of the right dtype as it is, without a copy.
3. A linear layer whose weight has a placeholder's address is the layer that this placeholder's key belongs to:

       key in the file                  placeholder      layer in the model
       language_model.lm_head.weight -> at 0x7f00...  <- lm_head

A placeholder may turn up in no linear layer, or in several. Then transformers split, merged, cast or tied that
weight, and needs its real values. The model is built a second time with those, dequantized if they were quantized.
A quantized weight that goes astray for no such reason is an error, so that no model silently loses its quantization.

expert_keys.py does the same for MoE experts, and validation.py checks that every tensor is accounted for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qbackend.checkpoints.contents import NO_PLACE, Contents, leaf_name
from qbackend.checkpoints.expert_keys import ExpertKeys
from qbackend.checkpoints.placeholders import address_of, make_placeholders
from qbackend.checkpoints.quantized import read_experts
from qbackend.checkpoints.source import OpenedModel, dense_weight_readers
from qbackend.checkpoints.validation import LoadingInfo, check_dtypes, check_loading_info, check_size
from qbackend.core.stacks import LayerSpec
from qbackend.nn.expert_layout import projections, stacked_projections
from qbackend.nn.scaled_activation import SCALES_KEY, ScaledActivation
from qbackend.nn.tree import dense_weight, linear_layers, tied_parameters
from qbackend.utils.dtypes import dtype_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Build = Callable[[dict[str, Tensor], torch.dtype], tuple["PreTrainedModel", LoadingInfo]]


@dataclass(frozen=True)
class _Built:
    """A model that holds placeholders, and the keys that they stand for."""

    model: nn.Module
    key_by_layer: dict[str, str]  # of linear layers
    key_by_parameter: dict[str, str]  # of experts that the files hold stacked
    keys_by_projection: dict[str, list[str]]  # of experts that the files hold one by one

    def keys(self) -> set[str]:
        return {*self.key_by_layer.values(), *self.key_by_parameter.values()}.union(*self.keys_by_projection.values())


class Assembly:
    """Puts a checkpoint's contents into its model. `build` makes the model from a state dict, in a dtype."""

    def __init__(self, contents: Contents, skeleton: nn.Module, build: Build) -> None:
        self._contents = contents
        self._names = contents.names
        self._skeleton = skeleton
        self._build = build
        self._unused_keys: set[str] = set()
        self._dequantized: dict[str, str] = {}  # a stored layer's name to the reason

        scale_keys = [key for key in contents.dense if SCALES_KEY.fullmatch(key)]
        self._activation_scales = {key: contents.dense.pop(key) for key in scale_keys}
        self._drop_added_biases()
        check_dtypes(contents, skeleton)
        check_size(contents, skeleton)

    @property
    def notes(self) -> list[str]:
        """Lines for the report, about tensors that were left out or dequantized."""
        notes = []
        if self._unused_keys:
            class_name = type(self._skeleton).__name__
            examples = ", ".join(sorted(self._unused_keys)[:2])
            notes.append(f"{len(self._unused_keys)} tensors belong to no part of {class_name}, such as {examples}")
        for reason in sorted(set(self._dequantized.values())):
            names = [name for name in self._dequantized if self._dequantized[name] == reason]
            notes.append(f"{len(names)} stored layers were dequantized, such as {min(names)}, since {reason}")
        return notes

    def quantized_specs(self, dtype: torch.dtype) -> dict[str, LayerSpec]:
        """The layers that are stored quantized and can stay so, by their names in the model."""
        stored = {key: layer.spec for key, layer in self._contents.quantized.items()}
        built = self._assemble(dtype, set(stored))
        specs: dict[str, LayerSpec] = {name: stored[key] for name, key in built.key_by_layer.items() if key in stored}
        for name, keys in built.keys_by_projection.items():
            if not stored.keys().isdisjoint(keys):
                specs[name] = tuple(map(stored.get, keys))
        return specs

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        """The model in `dtype`, with the weights of `layers` still in the files."""
        contents = self._contents
        deferred_keys = set(contents.quantized) or self._likely_keys(layers)
        built = self._assemble(dtype, deferred_keys | self._keys_to_leave_narrow(dtype))
        model = built.model
        for name, reason in self._dequantized.items():
            if self._names.in_memory(name) in layers:
                raise contents.fault(f"{name}.weight", f"cannot stay quantized in {dtype_name(dtype)}, since {reason}")
        self._scale_activations(model)

        # The files' own tensors, which are mapped into memory and not yet read.
        dense_keys = {f"{name}.weight": key for name, key in built.key_by_layer.items() if key in contents.dense}
        for name, key in (dense_keys | built.key_by_parameter).items():
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, nn.Parameter(contents.dense[key], requires_grad=False))
        readers = dense_weight_readers(model, layers)
        for name, key in built.key_by_layer.items():
            if key in contents.quantized:
                readers[name] = contents.quantized[key].read
        staying_dense = {key for name, key in built.key_by_layer.items() if name not in readers}
        opened = OpenedModel(model, readers, self._stored_dtypes(exclude=built.keys() - staying_dense))
        self._open_single_experts(built, opened)
        return opened

    def _open_single_experts(self, built: _Built, opened: OpenedModel) -> None:
        """Have each stack read from its experts' own keys, and fill in the experts that stay dense."""
        contents = self._contents
        allocated = set()
        for name, projection in projections(built.model).items():
            if name not in built.keys_by_projection:
                continue
            keys = built.keys_by_projection[name]
            if name in opened.weights:
                experts = [contents.quantized.get(key) or contents.dense[key] for key in keys]
                opened.weights[name] = partial(read_experts, experts)
                continue
            if projection.parameter_name not in allocated:  # the gate and the up projection can share one
                allocated.add(projection.parameter_name)
                placeholder = getattr(projection.module, projection.parameter)
                own = nn.Parameter(torch.empty_like(placeholder), requires_grad=False)
                setattr(projection.module, projection.parameter, own)
            for weight, key in zip(projection.dense(), keys, strict=True):
                weight.copy_(contents.dense[key])
            opened.stored_dtypes[projection.parameter_name] = contents.dense[keys[0]].dtype

    def _likely_keys(self, layers: Collection[str]) -> set[str]:
        """The dense weights that may belong to `layers`, going by shape and by the last part of the name.

        A wrong guess costs only time or memory, since the placeholders show which key is whose.
        """
        stacks = stacked_projections(self._skeleton, layers)
        wanted = {(stack.parameter, getattr(stack.module, stack.parameter).shape) for stack in stacks.values()}
        for name in layers:
            if name not in stacks:
                layer = cast(nn.Linear, self._skeleton.get_submodule(name))
                wanted.add((leaf_name(name), layer.weight.shape))
        return {
            key
            for key, tensor in self._contents.dense.items()
            if (leaf_name(key.removesuffix(".weight")), tensor.shape) in wanted
        }

    def _keys_to_leave_narrow(self, dtype: torch.dtype) -> set[str]:
        """The 16-bit weights of linear layers, which transformers would widen to float32 all at once."""
        if dtype != torch.float32:
            return set()
        tied = tied_parameters(self._skeleton)
        untied = [name for name, layer in linear_layers(self._skeleton).items() if layer.weight not in tied]
        keys = {key for key in self._likely_keys(untied) if self._contents.dense[key].itemsize == 2}
        return {key for key in keys if not self._names.is_rearranged(key.removesuffix(".weight"))}

    def _assemble(self, dtype: torch.dtype, deferred_keys: set[str]) -> _Built:
        """Build the model with placeholders for as many of `deferred_keys` as transformers leaves alone."""
        built = self._build_with_placeholders(dtype, deferred_keys)
        deferred_keys = deferred_keys & self._contents.all_keys()  # unused experts have been dropped
        unmatched_keys = deferred_keys - built.keys()
        if not unmatched_keys:
            return built
        # transformers needs the values of these.
        for key in sorted(unmatched_keys & self._contents.quantized.keys()):
            name = key.removesuffix(".weight")
            reason = self._reason_to_dequantize(name, built.model, dtype)
            if reason:
                self._dequantized[name] = reason
            self._contents.dequantize(key)
        return self._build_with_placeholders(dtype, deferred_keys - unmatched_keys)

    def _build_with_placeholders(self, dtype: torch.dtype, deferred_keys: set[str]) -> _Built:
        """Steps 1 to 3 at the top of this file."""
        experts = ExpertKeys(self._contents, self._skeleton)
        expert_keys = experts.all_keys()
        shapes = {key: self._contents.shape(key) for key in deferred_keys - expert_keys}
        shapes |= experts.placeholder_shapes()
        placeholders = make_placeholders(shapes, dtype)
        key_by_address = {address_of(placeholder): key for key, placeholder in placeholders.items()}

        tensors = {key: tensor for key, tensor in self._contents.dense.items() if key not in expert_keys}
        model, info = self._build(tensors | placeholders, dtype)
        self._unused_keys.update(check_loading_info(self._contents, model, info))

        sole_keys = _held_once(model, key_by_address)
        key_by_layer = {
            name: sole_keys[address_of(layer.weight)]
            for name, layer in linear_layers(model).items()
            if address_of(layer.weight) in sole_keys
        }
        key_by_parameter = {}
        for projection in projections(model).values():
            parameter = getattr(projection.module, projection.parameter)
            key = sole_keys.get(address_of(parameter), "")
            if key in deferred_keys and parameter.shape == shapes[key] and parameter.is_contiguous():  # not transposed
                key_by_parameter[projection.parameter_name] = key
        return _Built(model, key_by_layer, key_by_parameter, experts.match(model, key_by_address))

    def _reason_to_dequantize(self, name: str, model: nn.Module, dtype: torch.dtype) -> str | None:
        """Why a quantized layer's placeholder became no linear layer's own weight.

        Returns None if the model has no such layer, and raises if nothing explains it.
        """
        if self._names.is_rearranged(name):
            return "transformers splits, merges or permutes such weights"
        module_name = self._names.in_memory(name)
        if module_name is None:
            return None
        layer = model.get_submodule(module_name)
        if not isinstance(layer, nn.Linear | Conv1D):
            return f"a {type(layer).__name__} is not a linear layer"
        if layer.weight in tied_parameters(model):
            return "tied weights stay dense"
        if layer.weight.dtype != dtype:
            return f"the model keeps such layers in {dtype_name(layer.weight.dtype)}"
        raise self._contents.copied_placeholder(f"{name}.weight")

    def _stored_dtypes(self, exclude: set[str]) -> dict[str, torch.dtype]:
        """The file's dtype for each floating-point tensor that stays dense, by the model's name for it."""
        dtypes = {}
        for key, tensor in self._contents.dense.items():
            if key in exclude or not tensor.is_floating_point():
                continue
            name_on_disk, _, leaf = key.rpartition(".")
            module_name = self._names.in_memory(name_on_disk)
            if module_name is not None:
                dtypes[f"{module_name}.{leaf}".lstrip(".")] = tensor.dtype
        return dtypes

    def _drop_added_biases(self) -> None:
        """Drop the biases of zeros that AutoGPTQ gives to layers which have none in the architecture."""
        without_bias = {name for name, layer in linear_layers(self._skeleton).items() if layer.bias is None}
        bias_keys = [key for key in self._contents.dense if key.endswith(".bias")]
        for key in bias_keys:
            if self._names.in_memory(key.removesuffix(".bias")) in without_bias and self._contents.is_zero_bias(key):
                self._contents.discard(key)

    def _scale_activations(self, model: nn.Module) -> None:
        """Wrap each MLP activation for which an AWQ checkpoint has scales."""
        for key, scales in self._activation_scales.items():
            name = self._names.in_memory(key.removesuffix(".scales"))
            if name is None:
                raise self._contents.fault(key, NO_PLACE)
            mlp_name, _, attribute = name.rpartition(".")
            mlp = model.get_submodule(mlp_name)
            up_proj = next(iter(linear_layers(mlp).values()), None)
            has_right_shape = up_proj is not None and scales.shape == dense_weight(up_proj).shape[:1]
            if not has_right_shape or not (scales.float() > 0).all():
                raise self._contents.fault(key, "must hold one positive number for each channel of the activation")
            setattr(mlp, attribute, ScaledActivation(model.get_submodule(name), scales.float()))


def _held_once(model: nn.Module, key_by_address: Mapping[int, str]) -> dict[int, str]:
    """Those of the placeholders that exactly one module holds."""
    # By address, since two separate parameters can wrap the same placeholder.
    holders: Counter[int] = Counter()
    for module in model.modules():
        holders.update(map(address_of, module.parameters(recurse=False)))
    return {address: key for address, key in key_by_address.items() if holders[address] == 1}
