"""What vLLM 0.36 needs of a checkpoint: exact changes that meet it, and caveats where none does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qbackend.plugin import QuantizedWeight, WeightSpec

GROUP_SIZES = (32, 64, 128)
FUSED_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def with_groups(weight: QuantizedWeight, size: int) -> QuantizedWeight:
    """The same values, with a scale for each `size` columns of each row. No such group may span two blocks."""
    block_rows, block_columns = weight.spec.block
    rows = torch.arange(weight.spec.rows, device="cpu") // block_rows
    columns = torch.arange(0, weight.spec.columns, size, device="cpu") // block_columns

    def repeated(per_block: Tensor) -> Tensor:
        return per_block[rows][:, columns].contiguous()

    zeros = None if weight.zeros is None else repeated(weight.zeros)
    return replace(weight, spec=replace(weight.spec, block=(1, size)), scales=repeated(weight.scales), zeros=zeros)


def with_served_groups(weight: QuantizedWeight) -> QuantizedWeight:
    """An integer weight with groups along its rows, of a size that vLLM serves if its blocks can be cut to one."""
    size = min(weight.spec.block[1], weight.spec.columns)
    smaller = math.gcd(size, weight.spec.columns, max(GROUP_SIZES))
    if size < weight.spec.columns and smaller in GROUP_SIZES:
        size = smaller
    return weight if weight.spec.block == (1, size) else with_groups(weight, size)


def _has_served_groups(spec: WeightSpec) -> bool:
    size = spec.block[1]
    return size >= spec.columns or (size in GROUP_SIZES and spec.columns % size == 0)


def group_caveats(weights: Mapping[str, QuantizedWeight]) -> list[str]:
    for name, weight in weights.items():
        spec = weight.spec
        if spec.values == "int" and not _has_served_groups(spec):
            return [
                f"vLLM rejects this checkpoint: {name} has {spec.columns} columns in groups of {spec.block[1]}, "
                "and it serves only whole groups of 32, 64 or 128."
            ]
        if spec.values == "e4m3" and spec.block[0] == 1 and spec.block[1] < spec.columns:
            return [f"vLLM rejects this checkpoint: {name} is FP8 in groups of columns, which it does not serve."]
    return []


def fusion_caveats(weights: Mapping[str, QuantizedWeight], dense: Sequence[str]) -> list[str]:
    """vLLM joins some layers into one, which must then be quantized alike."""
    schemes: dict[str, object] = dict.fromkeys(dense)
    schemes |= {name: (x.spec.bits, x.spec.values, x.spec.block[1], x.spec.has_zeros) for name, x in weights.items()}
    for owner in sorted({name.rpartition(".")[0] for name in weights}):
        for leaves in FUSED_LAYERS:
            members = [leaf for leaf in leaves if f"{owner}.{leaf}" in schemes]
            if len({schemes[f"{owner}.{leaf}"] for leaf in members}) > 1:
                return [
                    f"vLLM rejects this checkpoint: it fuses {', '.join(members)} of {owner}, "
                    "so they must be all dense or all quantized in the same way."
                ]
    return []
