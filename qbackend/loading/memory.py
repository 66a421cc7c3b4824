"""The memory that a model will need, and how its blocks spread over devices."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import nn

from qbackend.checkpoints.config_limits import largest_setting, layer_configs
from qbackend.core.weights import WeightSpec
from qbackend.generation.session import PREFILL_ROWS
from qbackend.nn.tree import block_lists
from qbackend.parallel.shard_plan import Shard

MARGIN = 0.03  # for the allocator's rounding and fragments


@dataclass(frozen=True)
class Usage:
    """Bytes on one device."""

    weights: int = 0
    cache: int = 0
    workspace: int = 0
    budget: int | None = None

    @property
    def margin(self) -> int:
        return int(MARGIN * (self.weights + self.cache + self.workspace))

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace + self.margin

    @property
    def fits(self) -> bool:
        return self.budget is None or self.total <= self.budget

    def plus(self, weights: int, cache: int) -> "Usage":
        return replace(self, weights=self.weights + weights, cache=self.cache + cache)


def packed_bytes(spec: WeightSpec) -> int:
    # Kernels repeat a scale that several rows share.
    scales = spec.scale_shape[0] if spec.wraps else spec.rows * spec.scale_shape[1]
    return math.prod(spec.code_shape) + scales * (4 + spec.has_zeros)


class Footprint:
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model, self.itemsize = model, dtype.itemsize
        config = getattr(model, "config", None)
        self.config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else None  # type: ignore[union-attr]
        self._layer_configs = layer_configs(self.config)
        self.stacks = block_lists(model)
        self.shards: dict[str, Shard] = {}
        self.ranks = 1

    def setting(self, name: str) -> int:
        """The largest, where layers differ, and 0 if the config has none."""
        return largest_setting(self._layer_configs, name)

    def _decoder_blocks(self) -> list[str]:
        """The last stack of the text model. A vision or audio tower may come after it."""

        def is_text(stack: dict[str, nn.Module]) -> bool:
            owner = self.model.get_submodule(".".join(next(iter(stack)).split(".")[:-2]))
            return type(getattr(owner, "config", None)) is type(self.config)

        stacks = list(filter(is_text, self.stacks)) or self.stacks
        return list(stacks[-1]) if stacks else []

    def _caches(self, context: int) -> dict[str, int]:
        """Bytes of keys and values for each block of a model that generates."""
        if not hasattr(self.model, "generate"):
            return {}
        blocks = zip(self._decoder_blocks(), cycle(self._layer_configs))
        return {name: self._cache_bytes(config, context) for name, config in blocks}

    def _cache_bytes(self, config: Any, context: int) -> int:
        setting = partial(largest_setting, [config])
        heads = setting("num_attention_heads")
        if not heads:
            return 0
        head_size = setting("head_dim") or setting("hidden_size") // heads
        return (
            2 * (setting("num_key_value_heads") or heads) // self._cache_sharers * head_size * context * self.itemsize
        )

    @property
    def _cache_sharers(self) -> int:
        return self.ranks if any(name.endswith(".k_proj") for name in self.shards) else 1

    def split(
        self, layers: dict[str, WeightSpec], context: int, budgets: dict[torch.device, int | None]
    ) -> tuple[dict[str, torch.device], dict[torch.device, Usage]]:
        """Deal blocks out in order: evenly over accelerators, and to the CPU only what they cannot hold."""
        weights = dict.fromkeys(["", *(name for stack in self.stacks for name in stack)], 0)
        held = {f"{name}.weight": packed_bytes(spec) for name, spec in layers.items()}
        held = {name: tensor.numel() * self.itemsize for name, tensor in self.model.named_parameters()} | held
        for owner, size in held.items():
            size //= self.ranks if owner.rpartition(".")[0] in self.shards else 1
            while owner not in weights:
                owner = owner.rpartition(".")[0]
            weights[owner] += size
        shapes = [(spec.rows, spec.columns) for spec in layers.values()] or [(self.setting("intermediate_size"), 0)]
        # A prefill's widest activations, and one layer decoded for a large product.
        routed = [(spec.rows + spec.columns) for name, spec in layers.items() if ".experts." in name]
        widest = max(3 * max(map(sum, shapes)), 2 * self.setting("num_experts_per_tok") * max(routed, default=0))
        activations = min(context, PREFILL_ROWS) * widest
        workspace = (activations + max(map(math.prod, shapes))) * self.itemsize

        devices = list(budgets)
        usage = {device: Usage(workspace=workspace, budget=budgets[device]) for device in devices}
        usage[devices[0]] = usage[devices[0]].plus(weights.pop(""), 0)
        caches = self._caches(context)
        accelerators = [device for device in devices if device.type != "cpu"]
        room = sum(budgets[device] or 1 for device in accelerators)
        needed = sum(weights.values()) + sum(caches.values()) + sum(usage[device].total for device in accelerators)
        blocks, (current, *later) = {}, devices
        for name, size in weights.items():
            while later:
                even_share = needed * (1 + MARGIN) * (budgets[current] or 1) / max(room, 1)
                has_its_share = current in accelerators[:-1] and usage[current].total >= even_share
                if usage[current].plus(size, caches.get(name, 0)).fits and not has_its_share:
                    break
                current, *later = later
            blocks[name], usage[current] = current, usage[current].plus(size, caches.get(name, 0))
        return blocks, {device: used for device, used in usage.items() if used.weights or device == devices[0]}
