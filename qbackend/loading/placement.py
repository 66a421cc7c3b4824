"""Decides what goes where, from shapes alone, and refuses a model that would not fit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import torch
from torch import nn

from qbackend.checkpoints.source import Source
from qbackend.core.devices import DeviceOffer, choose_dtype
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.core.stacks import LayerSpec, count_specs, single_specs
from qbackend.core.weights import WeightSpec
from qbackend.errors import OptionError, PlacementError
from qbackend.loading.embeddings import tied_heads
from qbackend.loading.memory import Budgets, DeviceMap, Footprint, Usage
from qbackend.loading.offload import offload_experts
from qbackend.loading.options import MemoryLimits, Options
from qbackend.loading.speed_estimate import estimate_speed, speed_text
from qbackend.nn.expert_layout import projections
from qbackend.nn.move_hooks import HOST
from qbackend.nn.narrow import NARROW_DTYPES
from qbackend.nn.narrow_matmul import narrow_operations
from qbackend.nn.tree import SKIPPED, dense_weight, linear_layers, reasons_to_stay_dense
from qbackend.parallel.ranks import rank_count
from qbackend.parallel.shard_plan import Shard, plan_shards
from qbackend.quantizers import Int8GPTQ
from qbackend.utils.compat import float32_patterns
from qbackend.utils.tables import size_text

DEFAULT_CONTEXT = 2048
SHORTEST_SUGGESTED_CONTEXT = 16
SIZE_PATTERN = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[KMGT])(?P<binary>i?))?B?", re.IGNORECASE)
PREFIX_POWERS = {"K": 1, "M": 2, "G": 3, "T": 4}

HEAD_QUANTIZER = Int8GPTQ()  # without calibration, which needs every logit of every token


@dataclass(frozen=True)
class Placement:
    """All that is decided about a model before any weight is read."""

    quantizer: Quantizer | None  # None if the weights stay as they are stored
    dtype: torch.dtype
    weight_dtype: torch.dtype  # of dense embeddings and linear layers, where that rounds nothing
    precision: torch.dtype | None  # the model's own dtype, if float32 took its place only to be faster
    reasons: dict[str, str]  # for "device" and "dtype"
    layers: dict[str, LayerSpec]  # the quantized linear layers and stacks of experts
    dense: dict[str, str]  # the other linear layers, with reasons
    blocks: dict[str, torch.device]
    usage: dict[torch.device, Usage]
    num_cached: dict[str, int]  # as in `DeviceMap`
    estimated_speed: float | None  # in tokens a second, if the model spans an accelerator and the CPU
    context: int
    head: str  # the output head's name, if it is quantized
    shards: dict[str, Shard]  # the layers that are sharded over ranks; `layers` describes them whole
    screen_bytes: int = 0  # the part of the first device's workspace that is for a screen of the output head
    no_screen: str | None = "none was planned"  # why there is no screen

    @property
    def home(self) -> torch.device:
        """The first device, which also holds all that is outside the blocks."""
        return next(iter(self.usage))

    @property
    def quant_name(self) -> str | None:
        """The format in words, or None for a dense model."""
        if self.quantizer:
            return self.quantizer.name
        labels = sorted({spec.label for spec in count_specs(self.layers.values())})
        return f"{' and '.join(labels)}, as stored" if labels else None

    @property
    def num_quantized_weights(self) -> int:
        return sum(count * spec.rows * spec.columns for spec, count in count_specs(self.layers.values()).items())

    def device_of(self, name: str) -> torch.device:
        """The device of a module or a tensor."""
        return DeviceMap(self.blocks, self.usage).device_of(name)


@dataclass(frozen=True)
class _LayerPlan:
    """The format of each linear layer. The fields are those of `Placement`."""

    quantizer: Quantizer | None
    layers: dict[str, LayerSpec]
    dense: dict[str, str]
    head: str


def place(source: Source, options: Options, offer: DeviceOffer) -> Placement:
    """Choose the dtype, each layer's format and each block's device. Raises `PlacementError` if nothing fits."""
    dtype, dtype_reason = choose_dtype(options.dtype, source.dtype, offer.devices)
    budgets = _budgets(offer.devices, options.max_memory)
    layer_plan = _plan_layers(source, options, dtype)

    num_ranks = rank_count() if options.parallel else 1
    shards = plan_shards(source.skeleton, layer_plan.layers, num_ranks) if options.parallel else {}
    weight_dtype = _weight_dtype(source.dtype, dtype, offer.devices)
    footprint = Footprint(
        source.skeleton, dtype, weight_dtype, shards, num_ranks, has_fp8_cache=options.kv_cache == "fp8"
    )
    max_positions = footprint.setting("max_position_embeddings") or DEFAULT_CONTEXT
    context = options.context or min(DEFAULT_CONTEXT, max_positions)

    device_map = _map_devices(source.skeleton, footprint, layer_plan.layers, context, budgets, offer.is_automatic)
    if not device_map.fits:
        needed = sum(usage.total for usage in device_map.usage.values())
        available = sum(budget or 0 for budget in budgets.values())
        remedies = _remedies(source, options, dtype, layer_plan, footprint, context, budgets)
        raise PlacementError(
            f"{source.name} needs {size_text(needed)} with a context of {context} tokens, and does not fit in the "
            f"{size_text(available)} on {', '.join(map(str, budgets))}. What would fit: {'; '.join(remedies)}."
        )
    return Placement(
        quantizer=layer_plan.quantizer,
        dtype=dtype,
        weight_dtype=weight_dtype,
        precision=source.dtype if options.dtype == "auto" and dtype == torch.float32 else None,
        reasons={"device": offer.reason, "dtype": dtype_reason},
        layers=layer_plan.layers,
        dense=layer_plan.dense,
        blocks=device_map.blocks,
        usage=device_map.usage,
        num_cached=device_map.num_cached,
        estimated_speed=estimate_speed(footprint, layer_plan.layers, device_map),
        context=context,
        head=layer_plan.head,
        shards=shards,
    )


def _weight_dtype(saved: torch.dtype, dtype: torch.dtype, devices: list[torch.device]) -> torch.dtype:
    """The dtype that the model was saved in if every device widens that as it reads, or else the compute dtype."""
    is_narrower = saved in NARROW_DTYPES and dtype == torch.float32
    return saved if is_narrower and all(map(narrow_operations, devices)) else dtype


def _plan_layers(source: Source, options: Options, dtype: torch.dtype) -> _LayerPlan:
    """Which linear layers are quantized and how, and why the others are not."""
    model = source.skeleton
    head = _head_to_quantize(source, options)
    # This also refuses a skip pattern that matches nothing, so it runs for stored weights too.
    dense = reasons_to_stay_dense(model, options.skip, float32_patterns(model, dtype))

    layers: dict[str, LayerSpec]
    if source.quantized_specs or not options.quant:
        skipped = [name for name, reason in dense.items() if reason == SKIPPED]
        layers = _as_stored(source, options.quant, skipped)
        quantized = {*layers, *tied_heads(model, layers).values()}
        dense = {
            name: "dense as stored" for name in (*linear_layers(model), *projections(model)) if name not in quantized
        }
        return _LayerPlan(quantizer=None, layers=layers, dense=dense, head=head)

    shapes = {name: dense_weight(layer).shape for name, layer in linear_layers(model).items() if name not in dense}
    stacks = {name: projection.shape for name, projection in projections(model).items() if name not in dense}
    if not shapes and not stacks:
        raise OptionError(f"{source.name} has no linear layer left to quantize.")
    quantizer = options.quant.for_widths({shape[-1] for shape in (*shapes.values(), *stacks.values())})
    layers = {name: quantizer.spec(*shape) for name, shape in shapes.items()}
    for name, (count, rows, columns) in stacks.items():
        spec = quantizer.spec(rows, columns)
        layers[name] = tuple(None if f"{name}.{expert}" in dense else spec for expert in range(count))
    if head:
        layers[head] = HEAD_QUANTIZER.spec(*dense_weight(model.get_submodule(head)).shape)
        dense.pop(head, None)
    return _LayerPlan(quantizer=quantizer, layers=layers, dense=dense, head=head)


def _head_to_quantize(source: Source, options: Options) -> str:
    """The name of the output head if `quantize_head` asks for it, and otherwise ""."""
    if not options.quantize_head:
        return ""
    head = getattr(source.skeleton, "get_output_embeddings", lambda: None)()
    name = next((name for name, layer in linear_layers(source.skeleton).items() if layer is head), "")
    if not name or options.quant is None or source.quantized_specs:
        raise OptionError("quantize_head=True needs quant= and an unquantized model with an output head.")
    return name


def _as_stored(source: Source, quantizer: Quantizer | None, skipped: Sequence[str]) -> dict[str, LayerSpec]:
    """The specs of the layers that come quantized. Raises if the options contradict them."""
    layers = source.quantized_specs
    for name in skipped:
        stack = name.rpartition(".")[0]
        if name in layers or (stack in layers and name in single_specs({stack: layers[stack]})):
            raise OptionError(f"skip cannot leave {name!r} dense, since the checkpoint holds it quantized.")
    if quantizer is None:
        return dict(layers)
    wanted = {stored: _as_wanted(source, stored, quantizer) for stored in count_specs(layers.values())}
    return {
        name: wanted[layer] if isinstance(layer, WeightSpec) else tuple(spec and wanted[spec] for spec in layer)
        for name, layer in layers.items()
    }


def _as_wanted(source: Source, stored: WeightSpec, quantizer: Quantizer) -> WeightSpec:
    """A stored spec, with the one thing that `quant` can change in it: whether inputs are rounded."""
    wanted = quantizer.spec(stored.rows, stored.columns)
    if (wanted.bits, wanted.values) != (stored.bits, stored.values):
        raise OptionError(
            f"{source.name} is already quantized, as {stored.label} and not {quantizer.name}. "
            "Leave quant out to keep that, or start from the dense model."
        )
    note = f"the checkpoint is already quantized, so it keeps its own blocks and not those of {quantizer}"
    if wanted.block != stored.block and note not in source.notes:
        source.notes.append(note)
    return replace(stored, fp8_inputs=wanted.fp8_inputs)


def _map_devices(
    model: nn.Module,
    footprint: Footprint,
    layers: dict[str, LayerSpec],
    context: int,
    budgets: Budgets,
    is_automatic: bool = False,
) -> DeviceMap:
    """Spread the blocks over the devices. `device="auto"` takes only the roomiest, if the model fits there."""
    if is_automatic:
        roomiest = max(budgets, key=lambda device: budgets[device] or 0)
        on_one_device = footprint.split(layers, context, {roomiest: budgets[roomiest]})
        if on_one_device.fits:
            return on_one_device
    by_blocks = footprint.split(layers, context, budgets)
    if HOST not in by_blocks.usage:
        return by_blocks
    return offload_experts(model, footprint, layers, context, budgets) or by_blocks


def _remedies(
    source: Source,
    options: Options,
    dtype: torch.dtype,
    layer_plan: _LayerPlan,
    footprint: Footprint,
    context: int,
    budgets: Budgets,
) -> list[str]:
    """The changes that would each make the model fit: another format, a shorter context, or more memory."""
    remedies = []
    if not source.quantized_specs:  # a quantized checkpoint keeps its format
        quantizers = {quantizer.name: quantizer for quantizer in registry().quantizers.values()}
        for name, quantizer in quantizers.items():
            try:
                layers = _plan_layers(source, replace(options, quant=quantizer), dtype).layers
            except OptionError:  # this quantizer cannot take the model
                continue
            if footprint.split(layers, context, budgets).fits:
                remedies.append(f"quant={name!r}")

    shorter = context // 2
    while shorter >= SHORTEST_SUGGESTED_CONTEXT:
        if footprint.split(layer_plan.layers, shorter, budgets).fits:
            remedies.append(f"context={shorter}")
            break
        shorter //= 2

    if HOST not in budgets and not options.parallel:
        with_host = budgets | _budgets([HOST], max_memory=None)
        device_map = _map_devices(source.skeleton, footprint, layer_plan.layers, context, with_host)
        speed = estimate_speed(footprint, layer_plan.layers, device_map)
        if device_map.fits and speed is not None:
            remedies.append(f"device={[str(device) for device in with_host]}, at {speed_text(speed)}")
    return [*remedies, "more memory or more devices"]


def _budgets(devices: list[torch.device], max_memory: MemoryLimits | None) -> Budgets:
    """Each device's free memory, or its limit in `max_memory` if that is less."""
    budgets = {device: registry().backend(device.type).free_memory(device) for device in devices}
    for key, size in (max_memory or {}).items():
        named = [device for device in devices if str(key) in (str(device), device.type, str(device.index))]
        if not named:
            raise OptionError(f"max_memory names {key!r}, which is not among {[str(device) for device in devices]}.")
        limit = _parse_size(size)
        for device in named:
            free = budgets[device]
            budgets[device] = limit if free is None else min(limit, free)
    return budgets


def _parse_size(size: int | str) -> int:
    match = SIZE_PATTERN.fullmatch(str(size).strip())
    if match is None:
        raise OptionError(f"{size!r} is not a size. Write bytes, or a text such as '20GiB' or '500MB'.")
    base = 1024 if match["binary"] else 1000
    power = PREFIX_POWERS[match["prefix"].upper()] if match["prefix"] else 0
    return int(Decimal(match["number"]) * base**power)
