"""What vLLM 0.36 needs of a checkpoint.

The writers regroup a weight's scales where that satisfies vLLM and changes no value. Otherwise they add a caveat,
which the user sees as a warning on saving.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qbackend.plugin import QuantizedWeight, WeightSpec

GROUP_SIZES = (32, 64, 128)
FUSED_LAYERS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def with_groups(weight: QuantizedWeight, size: int) -> QuantizedWeight:
    """The same values, with scales repeated so that each row has one for every `size` columns.

    No such group may span two of the weight's present blocks.
    """
    block_rows, block_columns = weight.spec.block
    block_of_row = torch.arange(weight.spec.rows, device="cpu") // block_rows
    block_of_group = torch.arange(0, weight.spec.columns, size, device="cpu") // block_columns

    def per_group(per_block: Tensor) -> Tensor:
        return per_block[block_of_row][:, block_of_group].contiguous()

    spec = replace(weight.spec, block=(1, size))
    zeros = None if weight.zeros is None else per_group(weight.zeros)
    return replace(weight, spec=spec, scales=per_group(weight.scales), zeros=zeros)


def with_vllm_groups(weight: QuantizedWeight) -> QuantizedWeight:
    """Regroup an integer weight along its rows, in a size that vLLM supports if its blocks can be cut to one."""
    columns = weight.spec.columns
    size = min(weight.spec.block[1], columns)
    common_size = math.gcd(size, columns, max(GROUP_SIZES))
    if size < columns and common_size in GROUP_SIZES:
        size = common_size
    if weight.spec.block == (1, size):
        return weight
    return with_groups(weight, size)


def _has_vllm_groups(spec: WeightSpec) -> bool:
    size = spec.block[1]
    return size >= spec.columns or (size in GROUP_SIZES and spec.columns % size == 0)


def group_caveats(weights: Mapping[str, QuantizedWeight]) -> list[str]:
    """A caveat about the first layer whose groups vLLM rejects, if there is one."""
    for name, weight in weights.items():
        spec = weight.spec
        if spec.values == "int" and not _has_vllm_groups(spec):
            return [
                f"vLLM rejects this checkpoint: {name} has {spec.columns} columns in groups of {spec.block[1]}, "
                "and it supports only whole groups of 32, 64 or 128."
            ]
        if spec.values == "e4m3" and spec.block[0] == 1 and spec.block[1] < spec.columns:
            return [f"vLLM rejects this checkpoint: {name} is FP8 in groups of columns, which it does not support."]
    return []


def fusion_caveats(weights: Mapping[str, QuantizedWeight], dense: Sequence[str]) -> list[str]:
    """A caveat about the first layers that vLLM fuses into one and that are not quantized alike, if there are any."""
    schemes: dict[str, object] = dict.fromkeys(dense)
    for name, weight in weights.items():
        spec = weight.spec
        schemes[name] = (spec.bits, spec.values, spec.block[1], spec.has_zeros)
    parents = {name.rpartition(".")[0] for name in weights}
    for parent in sorted(parents):
        for fused_names in FUSED_LAYERS.values():
            members = [name for name in fused_names if f"{parent}.{name}" in schemes]
            if len({schemes[f"{parent}.{name}"] for name in members}) > 1:
                return [
                    f"vLLM rejects this checkpoint: it fuses {', '.join(members)} of {parent}, "
                    "so they must be all dense or all quantized in the same way."
                ]
    return []


def with_fused_names(dense: Sequence[str]) -> list[str]:
    """The dense layers, and vLLM's name for each set of them that it fuses.

    Its bitsandbytes plugin looks only for that name. Without it, it loads such layers with no error, and wrongly.
    """
    names = set(dense)
    parents = dict.fromkeys(name.rpartition(".")[0] for name in dense)
    fused = [
        f"{parent}.{fused_name}"
        for parent in parents
        for fused_name, members in FUSED_LAYERS.items()
        if names.issuperset(f"{parent}.{member}" for member in members)
    ]
    return [*dense, *fused]
