"""Which layers are shared out, by the model's own transformers plan, and how a weight is cut and joined."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import OptionError
from qbackend.nn.experts import Experts
from qbackend.nn.tree import linear_layers
from qbackend.utils import compat

OUTPUTS, INPUTS = 0, 1  # a weight's axes


@dataclass(frozen=True)
class Shard:
    axis: int
    whole_outside: bool = False  # whether the layer's neighbours see all of that axis


STYLES = {
    "colwise": Shard(OUTPUTS),
    "rowwise": Shard(INPUTS),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), Shard(OUTPUTS, whole_outside=True)),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), Shard(INPUTS, whole_outside=True)),
}


def plan_shards(model: Any, layers: Mapping[str, WeightSpec], ranks: int) -> dict[str, Shard]:
    """The linear layers to cut. Raises `OptionError` if the model cannot be cut into so many equal parts."""
    shards, linear = _from_plan(model), linear_layers(model)
    config = model.config.get_text_config()
    if shards.get(next((name for name in shards if name.endswith(".q_proj")), "")) == Shard(OUTPUTS):
        for setting in ("num_attention_heads", "num_key_value_heads"):
            if (heads := getattr(config, setting, None) or 0) % ranks:
                raise OptionError(f"{ranks} ranks cannot share the model's {setting}={heads} equally.")
    owners = Counter(id(tensor) for module in model.modules() for tensor in module.parameters(recurse=False))
    for name, share in list(shards.items()):
        weight = linear[name].weight
        is_uneven = weight.shape[share.axis] % ranks != 0
        if share.whole_outside and name not in layers and (is_uneven or owners[id(weight)] > 1):
            del shards[name]  # an output head, which is as right whole
        elif is_uneven:
            raise OptionError(f"{ranks} ranks cannot share layer {name!r}, which is {list(weight.shape)}, equally.")
        elif name in layers and (reason := _refusal(layers[name], share.axis, ranks)):
            raise OptionError(f"{ranks} ranks cannot share layer {name!r}: {reason}.")
    return shards


def _from_plan(model: Any) -> dict[str, Shard]:
    base = getattr(getattr(model, "config", None), "base_model_tp_plan", None)
    if not base:
        raise OptionError(f"transformers has no tensor-parallel plan for {type(model).__name__}.")
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    plan = {prefix + pattern: style for pattern, style in base.items()} | compat.tensor_parallel_plan(model)
    modules, shards = dict(model.named_modules()), {}
    lists = {name: module for name, module in modules.items() if isinstance(module, Experts)}
    for name in (*modules, *dict(model.named_parameters())):
        style, module = plan.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", name)), modules.get(name)
        if owner := next((x for x in (name, *(name.rsplit(".", up)[0] for up in (2, 3))) if x in lists), None):
            if isinstance(module, nn.Linear):  # every expert is cut as a plain MLP is
                shards[name] = Shard(INPUTS if name.endswith(lists[owner].names[2]) else OUTPUTS)
        elif isinstance(module, nn.Linear) and style in STYLES:
            shards[name] = STYLES[style]
        elif style and not style.startswith(("replicated", "embedding")):
            raise OptionError(f"The tensor-parallel plan has {style!r} for {name!r}, which qbackend cannot do.")
    return shards


def _refusal(spec: WeightSpec, axis: int, ranks: int) -> str | None:
    size, block = (spec.rows, spec.columns)[axis], spec.block[axis]
    if spec.wraps:
        return "its quantization blocks cross rows"
    if block < size and size // ranks % block:
        return f"shares of {size // ranks} would cut its quantization groups of {block}"
    if axis == INPUTS and spec.fp8_inputs:
        return "FP8 activations take their scales from whole rows"
    return f"shares of {size // ranks} would cut a byte" if axis == INPUTS and size // ranks * spec.bits % 8 else None


def _resized(spec: WeightSpec, axis: int, size: int, block: int) -> WeightSpec:
    if axis == OUTPUTS:
        return replace(spec, rows=size, block=(block, spec.block[1]))
    return replace(spec, columns=size, block=(spec.block[0], block))


def cut_spec(spec: WeightSpec, axis: int, ranks: int) -> WeightSpec:
    size = (spec.rows, spec.columns)[axis] // ranks
    return _resized(spec, axis, size, min(size, spec.block[axis]))


def cut(name: str, weight: QuantizedWeight, axis: int, rank: int, ranks: int) -> QuantizedWeight:
    """One rank's part of the very codes and scales that a single process has."""
    if axis == INPUTS and weight.order is not None:
        raise OptionError(f"Layer {name!r} is stored in activation order, so each of its groups spans every rank.")
    parts = {
        part: (x if part == "order" or x.shape[axis] == 1 else x.chunk(ranks, axis)[rank]).contiguous().clone()
        for part, x in weight.tensors().items()
    }
    return QuantizedWeight(cut_spec(weight.spec, axis, ranks), extras={}, **parts)


def join(pieces: Sequence[QuantizedWeight], axis: int) -> QuantizedWeight:
    spec = pieces[0].spec
    parts = {
        part: x if part == "order" else torch.cat([piece.tensors()[part] for piece in pieces], axis)
        for part, x in pieces[0].tensors().items()
    }
    whole = _resized(spec, axis, (spec.rows, spec.columns)[axis] * len(pieces), spec.block[axis])
    return QuantizedWeight(whole, extras={}, **parts)
