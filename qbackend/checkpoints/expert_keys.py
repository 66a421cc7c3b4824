"""Finds the stack that each expert's weight belongs to. Read the top of assembly.py first.

Most checkpoints have one weight for each projection of each expert, such as `mlp.experts.3.up_proj.weight`.
transformers stacks them into 3-D parameters, such as `gate_up_proj` and `down_proj`, which would copy their
placeholders. So it is given a placeholder for each of those parameters, already stacked. The module that ends up
holding them is the one that the keys belong to, and within it they go by name.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import nn

from qbackend.checkpoints.contents import NO_PLACE, Contents, leaf_name, module_leaf_name
from qbackend.checkpoints.placeholders import address_of
from qbackend.nn.expert_layout import Projection, experts_modules, layer_names, projections_of

EXPERT_KEY = re.compile(r"(?P<prefix>.*)\.\d+\.\w+\.(?P<tensor>weight|bias)")


class ExpertKeys:
    """The keys of single experts' weights, for one build of a model. There are none unless the model stacks them."""

    def __init__(self, contents: Contents, skeleton: nn.Module) -> None:
        self._contents = contents
        self._modules = {name: projections_of(module, name) for name, module in experts_modules(skeleton).items()}
        self._layer_names = layer_names(skeleton) if self._modules else {}
        self._bias_keys: dict[str, set[str]] = defaultdict(set)  # by prefix
        self._keys_by_prefix = self._group_keys() if self._modules else {}

    def all_keys(self) -> set[str]:
        """The keys that the stacked placeholders take the place of."""
        return set().union(*self._keys_by_prefix.values(), *(self._bias_keys[key] for key in self._keys_by_prefix))

    def placeholder_shapes(self) -> dict[str, tuple[int, ...]]:
        """The key and shape of each stacked placeholder."""
        shapes: dict[str, tuple[int, ...]] = {}
        for prefix in self._keys_by_prefix:
            for projection in self._in_skeleton(prefix):
                shapes[f"{prefix}.{projection.parameter}"] = getattr(projection.module, projection.parameter).shape
        return shapes

    def match(self, model: nn.Module, key_by_address: Mapping[int, str]) -> dict[str, list[str]]:
        """The keys of the experts' weights in each projection of a built model, by the projection's name.

        `key_by_address` has the key of each placeholder, by `address_of`.
        """
        matched = {}
        num_unfilled = 0
        for name, module in experts_modules(model).items():
            own = projections_of(module, name)
            keys = [key_by_address.get(address_of(getattr(module, projection.parameter)), "") for projection in own]
            prefixes = {key.rpartition(".")[0] for key in keys}
            if len(prefixes) == 1 and prefixes <= self._keys_by_prefix.keys():
                matched[name] = (prefixes.pop(), own)
            else:
                num_unfilled += 1
        for prefix in sorted(self._keys_by_prefix.keys() - {prefix for prefix, _ in matched.values()}):
            self._drop_unused(prefix, num_unfilled)

        keys_by_projection: dict[str, list[str]] = {}
        for prefix, own in matched.values():
            keys_by_projection |= self._match_experts(own, prefix)
        return keys_by_projection

    def _group_keys(self) -> dict[str, set[str]]:
        leaves = {"experts", *map(leaf_name, self._modules)}
        keys_by_prefix: dict[str, set[str]] = defaultdict(set)
        for key in (*self._contents.dense, *self._contents.quantized):
            match = EXPERT_KEY.fullmatch(key)
            if match and leaf_name(match["prefix"]) in leaves:
                table = keys_by_prefix if match["tensor"] == "weight" else self._bias_keys
                table[match["prefix"]].add(key)
        return {prefix: keys for prefix, keys in keys_by_prefix.items() if not self._needs_transformers(prefix, keys)}

    def _in_skeleton(self, prefix: str) -> list[Projection]:
        """The projections of the module that the experts under `prefix` belong to, or else of the model's first."""
        name = self._contents.names.in_memory(prefix)
        if name is not None and name in self._modules:
            return self._modules[name]
        return next(iter(self._modules.values()))

    def _needs_transformers(self, prefix: str, keys: set[str]) -> bool:
        """Whether only transformers can place these dense experts: they have other names, or fill several modules."""
        names = self._contents.names
        if not keys <= self._contents.dense.keys():
            return False
        own = self._in_skeleton(prefix)
        has_other_names = not set(map(module_leaf_name, keys)) <= set(self._layer_names.values())
        fills_several_modules = names.in_memory(prefix) is None and len(keys) > own[0].shape[0] * len(own)
        if not (has_other_names or fills_several_modules):
            return False
        return all(names.is_rearranged(key.removesuffix(".weight")) for key in keys)

    def _drop_unused(self, prefix: str, num_unfilled: int) -> None:
        """Forget experts that transformers passed over, as it does those of a multi-token prediction layer."""
        keys = self._keys_by_prefix.pop(prefix)
        num_stored_stacked = sum(key.endswith(".experts.down_proj") for key in self._contents.dense)
        if num_unfilled > num_stored_stacked:  # then some module holds a copy of a placeholder
            raise self._contents.copied_placeholder(min(keys))
        for key in keys | self._bias_keys[prefix]:
            self._contents.discard(key)

    def _match_experts(self, own: list[Projection], prefix: str) -> dict[str, list[str]]:
        """Pair the experts of one module with the keys under `prefix`. Raises unless they match exactly."""
        contents = self._contents
        keys = self._keys_by_prefix[prefix]
        # A renaming that is meant for other layers can catch the experts' too.
        stored_names = sorted(set(map(module_leaf_name, keys)) - set(self._layer_names.values()))
        stored_as = {leaf_name(contents.names.renamed(f"{prefix}.0.{name}")): name for name in stored_names}
        keys_by_projection = {}
        for projection in own:
            count, out_features, in_features = projection.shape
            layer = self._layer_names[projection.role]
            wanted = [f"{prefix}.{expert}.{stored_as.get(layer, layer)}.weight" for expert in range(count)]
            for key in wanted:
                if key not in keys:
                    raise contents.fault(key, "is missing")
                if contents.shape(key) != (out_features, in_features):
                    raise contents.wrong_shape(key, (out_features, in_features))
            keys_by_projection[projection.name] = wanted
        extra_keys = keys.difference(*keys_by_projection.values())
        # AutoGPTQ gives biases of zeros to layers that have none in the architecture.
        extra_keys |= {key for key in self._bias_keys[prefix] if not contents.is_zero_bias(key)}
        if extra_keys:
            raise contents.fault(min(extra_keys), NO_PLACE)
        return keys_by_projection
