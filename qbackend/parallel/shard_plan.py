"""Which layers are sharded, by the model's own transformers plan, and how a quantized weight is cut and joined."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel

from qbackend.core.packing import packing_unit
from qbackend.core.scales import ScaleSpec
from qbackend.core.stacks import LayerSpec, count_specs
from qbackend.core.weights import Weight, WeightSpec
from qbackend.core.widening import widen
from qbackend.errors import OptionError
from qbackend.nn.expert_layout import experts_modules, projections, projections_of
from qbackend.nn.tree import linear_layers, tied_parameters
from qbackend.utils import compat

# A weight's axes.
OUTPUTS = 0  # cut by a column-parallel layer
INPUTS = 1  # cut by a row-parallel layer


@dataclass(frozen=True)
class Shard:
    """How one layer is sharded."""

    axis: int
    whole_outside: bool = False  # whether the layer gathers its output, or splits its input, for itself


# By transformers' names for them.
STYLES = {
    "colwise": Shard(OUTPUTS),
    "colwise_gather_output": Shard(OUTPUTS, whole_outside=True),
    "colwise_rep": Shard(OUTPUTS, whole_outside=True),
    "rowwise": Shard(INPUTS),
    "rowwise_split_input": Shard(INPUTS, whole_outside=True),
    "rowwise_rep": Shard(INPUTS, whole_outside=True),
}


def plan_shards(model: nn.Module, layers: Mapping[str, LayerSpec], num_ranks: int) -> dict[str, Shard]:
    """The layers and stacks to shard, where `layers` are the quantized ones. Raises unless the shards are equal."""
    if not getattr(getattr(model, "config", None), "base_model_tp_plan", None):
        raise OptionError(f"transformers has no tensor-parallel plan for {type(model).__name__}.")
    model = cast(PreTrainedModel, model)
    planned = _read_transformers_plan(model)
    if any(getattr(module, "is_kv_shared_layer", False) for module in model.modules()):
        # The check runs a block as a whole, so the keys and values that it takes from another must be whole too.
        planned = {name: shard for name, shard in planned.items() if ".self_attn." not in name}
    _require_whole_heads(model, planned, num_ranks)

    weights = {name: layer.weight for name, layer in linear_layers(model).items()}
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    shapes |= {name: projection.shape[1:] for name, projection in projections(model).items()}
    tied = tied_parameters(model)
    shards = {}
    for name, shard in planned.items():
        is_uneven = shapes[name][shard.axis] % num_ranks != 0
        if shard.whole_outside and name not in layers and (is_uneven or weights[name] in tied):
            continue  # a dense output head, which gives the same result unsharded
        if is_uneven:
            raise OptionError(f"{num_ranks} ranks cannot shard layer {name!r}, which is {list(shapes[name])}, equally.")
        specs = count_specs([layers[name]] if name in layers else [])
        refusal = next(filter(None, (_refusal(spec, shard.axis, num_ranks) for spec in specs)), None)
        if refusal:
            raise OptionError(f"{num_ranks} ranks cannot shard layer {name!r}: {refusal}.")
        shards[name] = shard
    return shards


def _read_transformers_plan(model: PreTrainedModel) -> dict[str, Shard]:
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    base_plan = model.config.base_model_tp_plan or {}
    styles = {prefix + pattern: style for pattern, style in base_plan.items()} | compat.tensor_parallel_plan(model)

    modules = dict(model.named_modules())
    shards = {}
    names = dict.fromkeys((*modules, *dict(model.named_parameters())))
    # Whatever the plan says of experts, each is sharded as a plain MLP is, where its output is then a plain sum.
    for name, experts in experts_modules(model).items():
        own = projections_of(experts, name)
        has_bias = any(hasattr(experts, f"{projection.parameter}_bias") for projection in own)
        if len(own) == 1 or has_bias or compat.norms_expert_outputs(experts):
            continue
        names.pop(name)
        for projection in own:
            names.pop(projection.parameter_name, None)
            shards[projection.name] = Shard(INPUTS if projection.role == "down" else OUTPUTS)
    for name in names:
        module = modules.get(name)
        style = styles.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", name))  # the plan writes layers.*.mlp for layers.3.mlp
        if isinstance(module, nn.Linear) and style in STYLES:
            shards[name] = STYLES[style]
        elif style and not style.startswith(("replicated", "embedding")):
            raise OptionError(f"The tensor-parallel plan has {style!r} for {name!r}, which qbackend cannot do.")
    return shards


def _require_whole_heads(model: PreTrainedModel, shards: dict[str, Shard], num_ranks: int) -> None:
    """Where attention is sharded by heads, every rank must get the same number of them."""
    q_proj = next((shard for name, shard in shards.items() if name.endswith(".q_proj")), None)
    if q_proj != Shard(OUTPUTS):
        return
    config = model.config.get_text_config()
    for setting in ("num_attention_heads", "num_key_value_heads"):
        num_heads = getattr(config, setting, None) or 0
        if num_heads % num_ranks:
            raise OptionError(f"{num_ranks} ranks cannot shard the model's {setting}={num_heads} equally.")


def _refusal(spec: WeightSpec, axis: int, num_ranks: int) -> str | None:
    """Why a quantized weight cannot be cut along an axis, or None if it can."""
    size = _size(spec, axis)
    shard_size = size // num_ranks
    block = spec.block[axis]
    if spec.wraps:
        return "its quantization blocks cross rows"
    if block < size and shard_size % block:
        return f"shards of {shard_size} would cut its quantization groups of {block}"
    if axis == INPUTS and spec.fp8_inputs:
        return "FP8 activations take their scales from whole rows"
    if axis == INPUTS and shard_size % packing_unit(spec.bits):
        return f"shards of {shard_size} would cut a byte"
    return None


def form_to_cut(spec: WeightSpec, axis: int, num_ranks: int) -> WeightSpec:
    """The form in which a weight is sharded: its own, or with float32 scales if shards would cut its super-blocks."""
    super_blocks = [encoding.super_block for encoding in (spec.scales, spec.offsets) if encoding]
    shard_size = spec.columns // num_ranks
    is_cut = axis == INPUTS and any(size and size < spec.columns and shard_size % size for size in super_blocks)
    return spec.with_float32_scales() if is_cut or spec.scales.flat else spec


def cut(name: str, weight: Weight, axis: int, rank: int, num_ranks: int) -> Weight:
    """One rank's shard of the very codes and scales that a single process has, of one weight or of a stack."""
    if axis == INPUTS and weight.order is not None:
        raise OptionError(f"Layer {name!r} is stored in activation order, so each of its groups spans every rank.")
    weight = widen(weight, form_to_cut(weight.spec, axis, num_ranks))
    dim = axis - 2
    tensors = {}
    for key, tensor in weight.tensors().items():
        is_replicated = key == "order" or tensor.shape[dim] == 1
        shard = tensor if is_replicated else tensor.chunk(num_ranks, dim)[rank]
        tensors[key] = shard.contiguous().clone()
    size = _size(weight.spec, axis) // num_ranks
    spec = _resized(weight.spec, axis, size, block=min(size, weight.spec.block[axis]))
    return type(weight)(spec, extras={}, **tensors)


def join(shards: Sequence[Weight], axis: int) -> Weight:
    """The whole weight or stack, from every rank's shard in order."""
    tensors = {}
    for key, tensor in shards[0].tensors().items():
        tensors[key] = tensor if key == "order" else torch.cat([shard.tensors()[key] for shard in shards], axis - 2)
    shard_spec = shards[0].spec
    spec = _resized(shard_spec, axis, _size(shard_spec, axis) * len(shards), block=shard_spec.block[axis])
    return type(shards[0])(spec, extras={}, **tensors)


def _size(spec: WeightSpec, axis: int) -> int:
    return spec.rows if axis == OUTPUTS else spec.columns


def _resized(spec: WeightSpec, axis: int, size: int, block: int) -> WeightSpec:
    if axis == OUTPUTS:
        return replace(spec, rows=size, block=(block, spec.block[1]))
    offsets = spec.offsets and _within(spec.offsets, size)
    return replace(spec, columns=size, block=(spec.block[0], block), scales=_within(spec.scales, size), offsets=offsets)


def _within(encoding: ScaleSpec, columns: int) -> ScaleSpec:
    """The same scales in rows that may be shorter than a super-block."""
    return replace(encoding, super_block=encoding.super_block and min(encoding.super_block, columns))
