"""The memory that a model will need, and how its blocks spread over devices."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from qbackend.checkpoints.config_limits import largest_setting, layer_configs
from qbackend.core.kernel import Kernel
from qbackend.core.registry import registry
from qbackend.core.stacks import LayerSpec, count_specs
from qbackend.core.weights import WeightSpec
from qbackend.core.widening import form_for, host_bytes
from qbackend.errors import ConsistencyError
from qbackend.generation.families import in_family
from qbackend.generation.session import PREFILL_TOKENS
from qbackend.loading.block_state import cached_tokens, latent_features, recurrent_bytes
from qbackend.loading.embeddings import tied_heads
from qbackend.nn.expert_layout import is_expert, projections
from qbackend.nn.tree import block_lists, narrowable_weights
from qbackend.parallel.shard_plan import Shard, form_to_cut

MARGIN = 0.03  # for the allocator's rounding and fragments
OUTSIDE_BLOCKS = ""  # stands for all that is in no block, such as the embedding and the output head

Budgets = dict[torch.device, int | None]  # in bytes; None if the device cannot say


@dataclass(frozen=True)
class Usage:
    """Bytes on one device."""

    weights: int = 0
    cache: int = 0
    workspace: int = 0
    expert_cache: int = 0  # with its staging stack
    budget: int | None = None

    @property
    def margin(self) -> int:
        return int(MARGIN * (self.weights + self.cache + self.workspace + self.expert_cache))

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace + self.expert_cache + self.margin

    @property
    def fits(self) -> bool:
        return self.budget is None or self.total <= self.budget

    def plus(self, weights: int, cache: int = 0) -> "Usage":
        return replace(self, weights=self.weights + weights, cache=self.cache + cache)


@dataclass(frozen=True)
class DeviceMap:
    """Each block's device, and the memory that this takes on each."""

    blocks: dict[str, torch.device]
    usage: dict[torch.device, Usage]
    # For each stack of experts that is in host memory, how many of them its block's device caches.
    num_cached: dict[str, int] = field(default_factory=dict)

    @property
    def fits(self) -> bool:
        return all(usage.fits for usage in self.usage.values())

    def device_of(self, name: str) -> torch.device:
        """Where a module computes, or a tensor is."""
        while name and name not in self.blocks:
            name = _parent(name)
        return self.blocks.get(name, next(iter(self.usage)))


def packed_bytes(spec: WeightSpec) -> int:
    """The size of a quantized weight as a kernel holds it."""
    by_row = replace(spec, block=(1, spec.block[1]))  # kernels repeat a scale that several rows have in common
    return sum(by_row.tensor_bytes().values())


def _selection(
    spec: WeightSpec, device: torch.device, dtype: torch.dtype, must_look_up: bool = False
) -> tuple[Kernel, WeightSpec]:
    """The first kernel that accepts a weight, and the form that it takes."""
    for kernel in registry().kernels_for(device):
        if must_look_up and not kernel.looks_up:
            continue
        with suppress(Exception):  # a kernel that cannot run gives way
            form = form_for(kernel, spec, device, dtype)
            if isinstance(form, WeightSpec):
                return kernel, form
    raise ConsistencyError(f"No kernel takes {spec.label} weights on {device}.")


def held_bytes(spec: WeightSpec, device: torch.device, dtype: torch.dtype, must_look_up: bool = False) -> int:
    """What a quantized weight takes on a device, in the form that the first kernel to accept it needs."""
    if not spec.features:
        return packed_bytes(spec)
    _, form = _selection(spec, device, dtype, must_look_up)
    return packed_bytes(form) + (host_bytes(spec, form) if device.type == "cpu" else 0)


def _embedding_bytes(spec: WeightSpec, device: torch.device, dtype: torch.dtype, is_tied: bool) -> int:
    """What a quantized embedding takes, together with a head that is tied to it."""
    own_bytes = held_bytes(spec, device, dtype, must_look_up=True)
    if not is_tied:
        return own_bytes
    head_kernel, _ = _selection(spec, device, dtype)
    return own_bytes if head_kernel.looks_up else own_bytes + held_bytes(spec, device, dtype)


class Footprint:
    """Estimates the memory that one process needs for a model, from its shapes and its config."""

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        weight_dtype: torch.dtype,
        shards: dict[str, Shard],
        num_ranks: int,
        has_fp8_cache: bool,
    ) -> None:
        self._has_fp8_cache = has_fp8_cache
        self._model = model
        self._dtype = dtype
        self._itemsize = dtype.itemsize
        self._weight_itemsize = weight_dtype.itemsize
        self._narrowable = narrowable_weights(model)
        self._shards = shards
        self._num_ranks = num_ranks
        self._config = _text_config(model)
        self._layer_configs = [] if self._config is None else layer_configs(self._config)
        self._block_lists = block_lists(model)
        self._projections = projections(model)

    def setting(self, name: str) -> int:
        """A number from the config: the largest where layers differ, and 0 if there is none."""
        return largest_setting(self._layer_configs, name)

    def split(
        self, layers: dict[str, LayerSpec], context: int, budgets: Budgets, on_host: Collection[str] = ()
    ) -> DeviceMap:
        """Assign the blocks in order: to accelerators in proportion to their budgets, and the overflow to the CPU.

        The layers named in `on_host` take no memory here, but count in the proportions, since their caches will.
        """
        weights = {device: self.weight_bytes(layers, device, on_host) for device in budgets}
        caches = self._cache_bytes(context)

        home, *later_devices = budgets
        usage = {
            device: Usage(workspace=self._workspace_bytes(layers, context, device), budget=budget)
            for device, budget in budgets.items()
        }
        usage[home] = usage[home].plus(weights[home].pop(OUTSIDE_BLOCKS))

        accelerators = [device for device in budgets if device.type != "cpu"]
        room = sum(budgets[device] or 1 for device in accelerators)
        whole = self.weight_bytes(layers, home, leave_out=())
        left_out = {name: whole[name] - size for name, size in weights[home].items()}
        needed = sum(weights[home].values()) + sum(left_out.values()) + sum(caches.values())
        needed += sum(usage[device].total for device in accelerators)
        # The last accelerator has no quota, so that it is full before the CPU gets anything.
        quotas = {device: needed * (1 + MARGIN) * (budgets[device] or 1) / room for device in accelerators[:-1]}

        blocks = {}
        device = home
        for name in weights[home]:
            cache = caches.get(name, 0)
            while later_devices:
                is_under_quota = usage[device].total < quotas.get(device, math.inf)
                if is_under_quota and usage[device].plus(weights[device][name], cache).fits:
                    break
                device = later_devices.pop(0)
            blocks[name] = device
            if device in quotas:
                quotas[device] -= left_out[name] * (1 + MARGIN)
            usage[device] = usage[device].plus(weights[device][name], cache)
        return DeviceMap(blocks, {device: used for device, used in usage.items() if used.weights or device == home})

    def weight_bytes(
        self, layers: dict[str, LayerSpec], device: torch.device, leave_out: Collection[str]
    ) -> dict[str, int]:
        """For each block, and for `OUTSIDE_BLOCKS`."""
        tensor_bytes = {name: self._dense_bytes(tensor) for name, tensor in self._model.named_parameters()}
        for name, projection in self._projections.items():
            tensor_bytes.pop(projection.parameter_name, None)
            tensor_bytes[f"{name}.weight"] = math.prod(projection.shape) * self._itemsize
        # The fused step keeps a dense copy of latent attention's expansion.
        expansions = [name for name in layers if name.endswith(".kv_b_proj") and in_family(self._model)]
        tensor_bytes |= {f"{name}.copy": tensor_bytes[f"{name}.weight"] for name in expansions}
        tensor_bytes |= {f"{name}.weight": self.layer_bytes(name, layer, device) for name, layer in layers.items()}
        tensor_bytes |= {f"{name}.weight": 0 for name in leave_out}

        block_bytes = {OUTSIDE_BLOCKS: 0} | {name: 0 for blocks in self._block_lists for name in blocks}
        for name, size in tensor_bytes.items():
            owner = _parent(name)
            if owner in self._shards:
                size //= self._num_ranks
            while owner not in block_bytes:
                owner = _parent(owner)
            block_bytes[owner] += size
        return block_bytes

    def head_bytes(self) -> int:
        """The size of a dense output head."""
        return self.setting("vocab_size") * self.setting("hidden_size") * self._weight_itemsize

    def _dense_bytes(self, tensor: Tensor) -> int:
        return tensor.numel() * (self._weight_itemsize if tensor in self._narrowable else self._itemsize)

    def layer_bytes(self, name: str, layer: LayerSpec, device: torch.device) -> int:
        """The size of a quantized layer or stack, as a kernel of the device holds it."""

        def size(spec: WeightSpec) -> int:
            if name in self._shards:
                spec = form_to_cut(spec, self._shards[name].axis, self._num_ranks)
            return held_bytes(spec, device, self._dtype)

        if isinstance(layer, WeightSpec):
            if isinstance(self._model.get_submodule(name), nn.Embedding):
                return _embedding_bytes(layer, device, self._dtype, is_tied=bool(tied_heads(self._model, [name])))
            return size(layer)
        counts = count_specs([layer])
        _, rows, columns = self._projections[name].shape
        dense_bytes = (len(layer) - counts.total()) * rows * columns * self._itemsize
        return dense_bytes + sum(count * size(spec) for spec, count in counts.items())

    def _workspace_bytes(self, layers: dict[str, LayerSpec], context: int, device: torch.device) -> int:
        """A prefill's widest activations and one layer dequantized for a large matmul, or what loading needs."""
        tables = [
            name for name, module in self._model.named_modules() if isinstance(module, nn.Embedding) and name in layers
        ]
        specs = count_specs(layer for name, layer in layers.items() if name not in tables)
        shapes = [(spec.rows, spec.columns) for spec in specs]
        # The output head, which is in no block, runs only on a prefill's last token.
        inner = count_specs(layer for name, layer in layers.items() if name not in (*tables, "lm_head"))
        widths = [spec.rows + spec.columns for spec in inner]
        widest_layer = max(widths, default=self.setting("intermediate_size"))
        stacks = [name for name in layers if name in self._projections]
        experts = count_specs(layer for name, layer in layers.items() if name in self._projections or is_expert(name))
        widest_expert = max((spec.rows + spec.columns for spec in experts), default=0)
        per_token = max(3 * widest_layer, 2 * self.setting("num_experts_per_tok") * widest_expert)
        activations = min(context, PREFILL_TOKENS) * per_token
        largest_weight = max(map(math.prod, shapes), default=0)
        # A stack or an embedding is held twice while a kernel repacks it.
        repacked = max((self.layer_bytes(name, layers[name], device) for name in (*stacks, *tables)), default=0)
        return max((activations + largest_weight) * self._itemsize, repacked)

    def _cache_bytes(self, context: int) -> dict[str, int]:
        """The KV cache and the recurrent state of each decoder block, in a model that generates."""
        if not hasattr(self._model, "generate"):
            return {}
        sizes = {}
        for index, (name, config) in enumerate(zip(self._decoder_blocks(), cycle(self._layer_configs))):
            block = self._model.get_submodule(name)
            token_bytes = latent_features(block) * self._itemsize or self._token_bytes(config)
            kv_cache = token_bytes * cached_tokens(block, config, index, context)
            sizes[name] = kv_cache + recurrent_bytes(block, self._itemsize)
        return sizes

    def _token_bytes(self, config: PretrainedConfig) -> int:
        """What one block caches for one token, keys and values together."""

        def setting(name: str) -> int:
            return largest_setting([config], name)

        num_heads = setting("num_attention_heads")
        if not num_heads:
            return 0
        head_dim = setting("head_dim") or setting("hidden_size") // num_heads
        cached_heads = 2 * (setting("num_key_value_heads") or num_heads)
        if any(name.endswith(".k_proj") for name in self._shards):
            cached_heads //= self._num_ranks
        head_bytes = head_dim + torch.float32.itemsize if self._has_fp8_cache else head_dim * self._itemsize
        return cached_heads * head_bytes

    def _decoder_blocks(self) -> list[str]:
        """The text model's last list of blocks. A vision or audio tower may come after it."""

        def is_text(blocks: dict[str, nn.Module]) -> bool:
            list_name = _parent(next(iter(blocks)))
            owner = self._model.get_submodule(_parent(list_name))
            return type(getattr(owner, "config", None)) is type(self._config)

        candidates = [blocks for blocks in self._block_lists if is_text(blocks)] or self._block_lists
        return list(candidates[-1]) if candidates else []


def _text_config(model: nn.Module) -> PretrainedConfig | None:
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "get_text_config"):
        return None
    return config.get_text_config(decoder=True)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
