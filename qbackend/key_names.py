"""What a model calls the modules that its checkpoint names, since transformers renames some as it loads them."""

import re
from typing import Any

from torch import nn

from qbackend import compat


class KeyNames:
    def __init__(self, skeleton: nn.Module, key_mapping: dict[str, str] | None) -> None:
        self._modules = {name for name, _ in skeleton.named_modules(remove_duplicate=False)}
        self._prefix = f"{getattr(skeleton, 'base_model_prefix', '')}."
        self._patterns: dict[str, str] = {}
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if compat.IS_V5:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter

            rules = get_model_conversion_mapping(skeleton, key_mapping)
            self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
            self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        else:
            self._patterns = key_mapping or getattr(skeleton, "_checkpoint_conversion_mapping", {})

    def in_memory(self, name: str) -> str | None:
        """The model's name for a module of the checkpoint, or None if it has no such module."""
        renamed = self._renamed(f"{name}.weight").removesuffix(".weight")
        candidates = (
            x for base in (renamed, name) for x in (base, self._prefix + base, base.removeprefix(self._prefix))
        )
        return next((candidate for candidate in candidates if candidate in self._modules), None)

    def is_rearranged(self, name: str) -> bool:
        """Whether transformers splits, merges or permutes this module's weight."""
        key = self._renamed(f"{name}.weight")
        return any(rule.rename_source_key(key)[1] is not None for rule in self._converters)

    def _renamed(self, key: str) -> str:
        for pattern, replacement in self._patterns.items():
            if re.search(pattern, key):
                return re.sub(pattern, replacement, key)
        for rule in self._renamings:
            key = rule.rename_source_key(key)[0]
        return key
