"""Decides what goes where, from shapes alone, and refuses a model that would not fit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import torch

from qbackend.checkpoints.source import Source
from qbackend.core.devices import DeviceOffer, choose_dtype
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import registry
from qbackend.core.weights import WeightSpec
from qbackend.errors import OptionError, PlacementError
from qbackend.loading.memory import Footprint, Usage
from qbackend.loading.options import MemoryLimits, Options
from qbackend.nn.tree import dense_weight, linear_layers, matches, reasons_to_stay_dense
from qbackend.parallel.ranks import rank_count
from qbackend.parallel.shard_plan import Shard, plan_shards
from qbackend.quantizers import Int8GPTQ
from qbackend.utils.compat import float32_patterns
from qbackend.utils.tables import size_text

DEFAULT_CONTEXT = 2048

HEAD_QUANTIZER = Int8GPTQ()  # without calibration, which needs every logit of every token


@dataclass(frozen=True)
class Placement:
    quantizer: Quantizer | None
    dtype: torch.dtype
    reasons: dict[str, str]  # for "device" and "dtype"
    layers: dict[str, WeightSpec]  # the quantized ones
    dense: dict[str, str]  # the other linear layers, with reasons
    blocks: dict[str, torch.device]
    usage: dict[torch.device, Usage]  # the first device also holds all that is outside the blocks
    context: int
    head: str  # the output head's name, if it is quantized
    shards: dict[str, Shard]  # the layers of which each rank holds a part; `layers` describes them whole

    @property
    def home(self) -> torch.device:
        return next(iter(self.usage))

    @property
    def quant_name(self) -> str | None:
        stored = " and ".join(sorted({spec.label for spec in self.layers.values()}))
        return self.quantizer.name if self.quantizer else f"{stored}, as stored" if stored else None

    def device_of(self, name: str) -> torch.device:
        while name and name not in self.blocks:
            name = name.rpartition(".")[0]
        return self.blocks.get(name, self.home)


def place(source: Source, options: Options, offer: DeviceOffer) -> Placement:
    (devices, device_reason, is_automatic), quantizer, skip = offer, options.quant, options.skip
    compute_dtype, dtype_reason = choose_dtype(options.dtype, source.dtype, devices)
    model, budgets = source.skeleton, _budgets(devices, options.max_memory)
    footprint = Footprint(model, compute_dtype)
    context = options.context or min(DEFAULT_CONTEXT, footprint.setting("max_position_embeddings") or DEFAULT_CONTEXT)
    head = _head_to_quantize(source, options)

    dense = reasons_to_stay_dense(model, skip, float32_patterns(model, compute_dtype))
    shapes = {name: dense_weight(layer).shape for name, layer in linear_layers(model).items() if name not in dense}

    widths = {columns for _, columns in shapes.values()}

    def specs_from(quantizer: Quantizer) -> dict[str, WeightSpec]:
        fitted = quantizer.for_widths(widths)
        head_spec = {head: HEAD_QUANTIZER.spec(*dense_weight(model.get_submodule(head)).shape)} if head else {}
        return {name: fitted.spec(*shape) for name, shape in shapes.items()} | head_spec

    if source.stored_specs or not quantizer:
        layers = _as_stored(source, quantizer, skip)
        quantizer, dense = None, {name: "dense as stored" for name in linear_layers(model) if name not in layers}
    elif not shapes:
        raise OptionError(f"{source.name} has no linear layer left to quantize.")
    else:
        quantizer, layers = quantizer.for_widths(widths), specs_from(quantizer)
        dense.pop(head, None)

    if options.parallel:
        footprint.ranks = rank_count()
        footprint.shards = plan_shards(model, layers, footprint.ranks)

    # "auto" prefers the one roomiest device, and splits only when it must.
    roomiest = max(budgets, key=lambda device: budgets[device] or 0)
    for offered in [{roomiest: budgets[roomiest]}] * is_automatic + [budgets]:
        blocks, usage = footprint.split(layers, context, offered)
        if all(used.fits for used in usage.values()):
            reasons = {"device": device_reason, "dtype": dtype_reason}
            return Placement(
                quantizer, compute_dtype, reasons, layers, dense, blocks, usage, context, head, footprint.shards
            )

    def fits(layers: dict[str, WeightSpec], context: int) -> bool:
        return all(used.fits for used in footprint.split(layers, context, budgets)[1].values())

    offered_quantizers = {} if source.stored_specs else {q.name: q for q in registry().quantizers.values()}
    remedies = [f"quant={name!r}" for name, other in offered_quantizers.items() if fits(specs_from(other), context)]
    shorter = (context >> halvings for halvings in range(1, context.bit_length() - 4))
    remedies += [f"context={tokens}" for tokens in shorter if fits(layers, tokens)][:1]
    spill = "" if any(device.type == "cpu" for device in devices) else f", such as device=['{devices[0]}', 'cpu']"
    needed, available = sum(used.total for used in usage.values()), sum(filter(None, budgets.values()))
    raise PlacementError(
        f"{source.name} needs {size_text(needed)} with a context of {context} tokens, and does not fit in the "
        f"{size_text(available)} on {', '.join(map(str, devices))}. "
        f"What would fit: {'; '.join([*remedies, f'more memory or more devices{spill}'])}."
    )


def _head_to_quantize(source: Source, options: Options) -> str:
    if not options.quantize_head:
        return ""
    head = getattr(source.skeleton, "get_output_embeddings", lambda: None)()
    name = next((name for name, layer in linear_layers(source.skeleton).items() if layer is head), "")
    if not name or options.quant is None or source.stored_specs:
        raise OptionError("quantize_head needs a dense model with an output head, and a quant to make of it.")
    return name


def _as_stored(source: Source, quantizer: Quantizer | None, skip: Sequence[str]) -> dict[str, WeightSpec]:
    layers = {}
    for name, stored in source.stored_specs.items():
        if any(matches(name, pattern) for pattern in skip):
            raise OptionError(f"skip cannot leave {name!r} dense, since the checkpoint holds it quantized.")
        wanted = quantizer.spec(stored.rows, stored.columns) if quantizer else stored
        if quantizer and (wanted.bits, wanted.values) != (stored.bits, stored.values):
            raise OptionError(
                f"{source.name} is already quantized, as {stored.label} and not {quantizer.name}. "
                "Leave quant out to keep that, or start from the dense model."
            )
        layers[name] = replace(stored, fp8_inputs=wanted.fp8_inputs)
        note = f"the checkpoint is already quantized, so it keeps its own blocks and not those of {quantizer}"
        if wanted.block != stored.block and note not in source.notes:
            source.notes.append(note)
    return layers


def _budgets(devices: list[torch.device], max_memory: MemoryLimits | None) -> dict[torch.device, int | None]:
    budgets = {device: registry().backend(device.type).free_memory(device) for device in devices}
    for key, size in (max_memory or {}).items():
        named = [device for device in devices if str(key) in (str(device), device.type, str(device.index))]
        if not named:
            raise OptionError(f"max_memory names {key!r}, which is not among {[str(device) for device in devices]}.")
        for device in named:
            budgets[device] = min(limit for limit in (_parse_size(size), budgets[device]) if limit is not None)
    return budgets


def _parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", str(size).strip(), re.IGNORECASE)
    if found is None:
        raise OptionError(f"{size!r} is not a size. Write bytes, or a text such as '20GiB' or '500MB'.")
    return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index((found[2] or " ").upper()))
