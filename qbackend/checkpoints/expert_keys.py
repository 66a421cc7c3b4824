"""Finds the layer that each expert's weight belongs to. Read the top of assembly.py first.

A checkpoint has one weight for each projection of each expert, such as `mlp.experts.3.up_proj.weight`.
transformers 5 stacks them into two 3-D parameters, `gate_up_proj` and `down_proj`, which would copy their
placeholders. So it is given two placeholders for the whole list, already stacked. The module that ends up holding
them is that list, and once it is split into single layers again, they match the keys by name.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import nn

from qbackend.checkpoints.contents import NO_PLACE, Contents, module_leaf_name
from qbackend.nn.experts import Experts, fused_experts, split_experts
from qbackend.nn.tree import linear_layers

EXPERT_KEY = re.compile(r"(?P<prefix>.*\.experts)\.\d+\.\w+\.weight")


class ExpertKeys:
    """The keys of single experts' weights, for one build of a model. There are none unless the model stacks them."""

    def __init__(self, contents: Contents, skeleton: nn.Module) -> None:
        self._contents = contents
        self._lists = {name: module for name, module in skeleton.named_modules() if isinstance(module, Experts)}
        self._keys_by_prefix = self._group_keys() if self._lists else {}

    def all_keys(self) -> set[str]:
        """The keys that the stacked placeholders take the place of."""
        return set().union(*self._keys_by_prefix.values())

    def placeholder_shapes(self) -> dict[str, tuple[int, ...]]:
        """The key and shape of each stacked placeholder."""
        shapes: dict[str, tuple[int, ...]] = {}
        for prefix, keys in self._keys_by_prefix.items():
            experts = self._list_in_skeleton(prefix)
            if not experts:
                raise self._contents.fault(min(keys), NO_PLACE)
            _, _, down_name = experts.names
            hidden_size, intermediate_size = linear_layers(experts[0])[down_name].weight.shape
            shapes[f"{prefix}.gate_up_proj"] = (len(experts), 2 * intermediate_size, hidden_size)
            shapes[f"{prefix}.down_proj"] = (len(experts), hidden_size, intermediate_size)
        return shapes

    def split_and_match(self, model: nn.Module, key_by_address: Mapping[int, str]) -> dict[str, str]:
        """Split a built model's stacked experts into layers, and return the key of each such layer's weight.

        `key_by_address` has the key of each placeholder, by its `data_ptr()`.
        """
        stacked_lists = fused_experts(model)
        list_by_prefix = {}
        for list_name, stacked in stacked_lists.items():
            key = key_by_address.get(stacked.get_parameter("down_proj").data_ptr())
            if key is not None:
                list_by_prefix[key.removesuffix(".down_proj")] = list_name
        for prefix in sorted(self._keys_by_prefix.keys() - list_by_prefix.keys()):
            self._drop_unused(prefix, num_unmatched_lists=len(stacked_lists) - len(list_by_prefix))

        split_experts(model)
        key_by_layer: dict[str, str] = {}
        for prefix in self._keys_by_prefix:
            key_by_layer |= self._match_layers(model, list_by_prefix[prefix], prefix)
        return key_by_layer

    def _group_keys(self) -> dict[str, set[str]]:
        keys_by_prefix = defaultdict(set)
        for key in (*self._contents.dense, *self._contents.quantized):
            match = EXPERT_KEY.fullmatch(key)
            if match:
                keys_by_prefix[match["prefix"]].add(key)
        return {prefix: keys for prefix, keys in keys_by_prefix.items() if not self._needs_transformers(prefix, keys)}

    def _list_in_skeleton(self, prefix: str) -> Experts:
        """The list that the experts under `prefix` belong to, or else the model's first."""
        name = self._contents.names.in_memory(prefix)
        if name is not None and name in self._lists:
            return self._lists[name]
        return next(iter(self._lists.values()))

    def _needs_transformers(self, prefix: str, keys: set[str]) -> bool:
        """Whether only transformers can place these dense experts: they have other names, or fill several lists."""
        names = self._contents.names
        if not keys <= self._contents.dense.keys():
            return False
        if not all(names.is_rearranged(key.removesuffix(".weight")) for key in keys):
            return False
        experts = self._list_in_skeleton(prefix)
        has_other_names = any(module_leaf_name(key) not in experts.names for key in keys)
        fills_several_lists = names.in_memory(prefix) is None and len(keys) > len(experts) * len(experts.names)
        return has_other_names or fills_several_lists

    def _drop_unused(self, prefix: str, num_unmatched_lists: int) -> None:
        """Forget experts that transformers passed over, as it does those of a multi-token prediction layer."""
        keys = self._keys_by_prefix.pop(prefix)
        num_stored_stacked = sum(key.endswith(".experts.down_proj") for key in self._contents.dense)
        if num_unmatched_lists > num_stored_stacked:  # then some list holds a copy of a placeholder
            raise self._contents.copied_placeholder(min(keys))
        for key in keys:
            self._contents.discard(key)

    def _match_layers(self, model: nn.Module, list_name: str, prefix: str) -> dict[str, str]:
        """Pair the layers of one list of experts with the keys under `prefix`. Raises unless they match exactly."""
        keys = self._keys_by_prefix[prefix]
        key_by_layer = {}
        for name, layer in linear_layers(model.get_submodule(list_name)).items():
            key = f"{prefix}.{name}.weight"
            if key not in keys:
                raise self._contents.fault(key, "is missing")
            if self._contents.shape(key) != layer.weight.shape:
                raise self._contents.wrong_shape(key, layer.weight.shape)
            key_by_layer[f"{list_name}.{name}"] = key
        extra_keys = keys - set(key_by_layer.values())
        if extra_keys:
            raise self._contents.fault(min(extra_keys), NO_PLACE)
        return key_by_layer
