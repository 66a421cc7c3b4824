"""compressed-tensors: FP8 and integer weights, plain or packed."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qbackend.formats.common import column_order, refuse_unless
from qbackend.formats.vllm import fusion_caveats, group_caveats, with_groups, with_served_groups
from qbackend.plugin import (
    E4M3_MAX,
    SCALE_DTYPES,
    CheckpointError,
    Config,
    Format,
    LayerTensors,
    QuantizedWeight,
    StoredWeight,
    WeightSpec,
    Written,
    ceil_div,
    centred,
    pack_codes,
    pack_fields,
    uncentred,
    unpack_codes,
    unpack_fields,
)

LAYOUTS = (
    None, "dense", "fakequant", "float-quantized", "int-quantized", "mixed-precision", "naive-quantized",
    "pack-quantized",
)  # fmt: skip
INTEGERS = (torch.int32, torch.int64)


def _groups(config: Config) -> list[Config]:
    groups = config.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise CheckpointError("Its quantization config has no valid config_groups.")
    return [group for group in groups.values() if isinstance(group.get("weights"), dict)]


def _closeness(group: Config, name: str) -> int:
    """An exact name beats a pattern, which beats a class. -1 for a group that cannot mean this layer."""

    def of(target: str) -> int:
        if target.startswith("re:"):
            return 1 if re.match(target[3:], name) else -1
        return 2 if target == name else -1 if "." in target else 0

    return max(map(of, group.get("targets") or ()), default=-1)


def _group_for(config: Config, layer: LayerTensors) -> Config:
    """The library matches targets against names in memory, but the writer's may have been those on disk."""

    def rank(group: Config) -> tuple[int, int]:
        in_memory = _closeness(group, layer.module_name)
        return max(in_memory, _closeness(group, layer.name)), in_memory

    group = max(_groups(config), key=rank)
    if rank(group)[0] < 0:
        raise ValueError("none targets it")
    return group


def _spec(scheme: Config, rows: int, columns: int) -> WeightSpec:
    blocks = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, scheme.get("group_size")),
        "block": tuple(scheme.get("block_structure") or ()),
    }
    block: Any = blocks[scheme["strategy"]]
    if [type(size) for size in block] != [int, int]:
        raise ValueError(f"its block is {block}")
    values: Any = "e4m3" if scheme.get("type") == "float" else "int"
    return WeightSpec(rows, columns, scheme["num_bits"], values, block, has_zeros=not scheme.get("symmetric", True))


def _round(weight: Tensor, spec: WeightSpec, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """In the file's own dtypes, as the library does, since their rounding decides some codes."""
    rows, half = torch.arange(spec.rows, device="cpu"), 2 ** (spec.bits - 1)
    scaled = (weight / spec.spread(scales, rows)).nan_to_num(0.0)
    if spec.values == "e4m3":
        return scaled.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    shifted = scaled if zeros is None else scaled + spec.spread(zeros, rows)
    return uncentred(shifted.clamp(-half, half - 1).round(), spec.bits)


class CompressedTensorsFormat(Format):
    name = "compressed-tensors"
    priority = 40

    def check_config(self, config: Config) -> None:
        refuse_unless(config, "quantization_status", "compressed", "frozen")
        refuse_unless(config, "transform_config", None, {})
        sparsity = config.get("sparsity_config")
        if not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
            refuse_unless(config, "sparsity_config", None, {})
        for described in (config, *_groups(config)):
            refuse_unless(described, "format", *LAYOUTS)
        for scheme in (group["weights"] for group in _groups(config)):
            refuse_unless(scheme, "type", None, "int", "float")
            refuse_unless(scheme, "num_bits", *((8,) if scheme.get("type") == "float" else (4, 8)))
            refuse_unless(scheme, "strategy", "tensor", "channel", "group", "block")

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        name, _, part = key.rpartition(".")
        return name if part in ("weight_scale", "weight_packed") else None

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        packed = "weight_packed" in tensors
        part = "weight_packed" if packed else "weight"
        # Until the status is "compressed", a weight is still dense beside its scales.
        plain = torch.int8, torch.float8_e4m3fn, *SCALE_DTYPES * (config["quantization_status"] == "frozen")
        stored = tensors.take(part, (torch.int32,) if packed else plain, (None, None))
        is_dense = stored.dtype in SCALE_DTYPES
        rows, columns = tensors.take("weight_shape", INTEGERS, (2,)).tolist() if packed else stored.shape
        scales, order = tensors.take("weight_scale", SCALE_DTYPES), None
        try:
            group = _group_for(config, tensors)
            spec = _spec(group["weights"], rows, columns)
            has_type = is_dense or (spec.values == "int") != stored.is_floating_point()
            if not has_type:
                raise ValueError("none targets it with that type")
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise tensors.fault(part, f"fits none of the config's groups: {error}") from error
        bits, (scale_rows, scale_columns) = spec.bits, spec.scale_shape
        tensors.require_shape(part, stored, (rows, ceil_div(columns * bits, 32) if packed else columns))
        scales = scales.reshape(1, 1) if scales.numel() == 1 else scales
        tensors.require_shape("weight_scale", scales, spec.scale_shape)

        zeros = None
        if spec.has_zeros and packed and spec.block[0] == 1:
            words = tensors.take("weight_zero_point", (torch.int32,), (ceil_div(rows * bits, 32), scale_columns))
            zeros = centred(unpack_fields(words.T, bits, rows).T, bits)
        elif spec.has_zeros:
            zeros = tensors.take("weight_zero_point", (torch.int8,))
            zeros = zeros.reshape(1, 1) if zeros.numel() == 1 else zeros
            tensors.require_shape("weight_zero_point", zeros, (scale_rows, scale_columns))
        elif "weight_zero_point" in tensors and tensors.take("weight_zero_point").float().any():
            raise tensors.fault("weight_zero_point", "is not zero, though the scheme is symmetric")
        if "weight_g_idx" in tensors or group["weights"].get("actorder") in ("group", "dynamic", True):
            group_of = tensors.take("weight_g_idx", INTEGERS, (columns,))
            try:
                order, size = (None, spec.block[1]) if (group_of == -1).any() else column_order(group_of, scale_columns)
            except ValueError as error:
                raise tensors.fault("weight_g_idx", str(error)) from error
            spec = replace(spec, block=(spec.block[0], size))
        tensors.discard("input_scale", "input_zero_point", "output_scale", "output_zero_point")

        def read() -> QuantizedWeight:
            if is_dense:
                if not stored.isfinite().all():
                    raise tensors.fault(part, "holds NaN or infinite values")
                codes = _round(stored if order is None else stored[:, order], spec, scales, zeros)
                return QuantizedWeight(spec, pack_codes(codes, bits), scales.float(), zeros, order)
            if packed:
                codes = unpack_fields(stored, bits, columns)
            else:
                codes = uncentred(stored, bits) if spec.values == "int" else stored.view(torch.uint8)
                if codes.max().item() >= 2**bits:
                    raise tensors.fault(part, f"holds values that do not fit {bits} bits")
            codes = pack_codes(codes if order is None else codes[:, order], bits)
            return QuantizedWeight(spec, codes, scales.float(), zeros, order)

        return StoredWeight(spec, read)

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        for name, weight in weights.items():
            if isinstance(weight.spec.values, tuple) or weight.spec.wraps:
                return "holds only FP8 and integers"
            if weight.order is not None:
                return f"no longer takes a column order, which {name} has"
        return None

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        tensors: dict[str, Tensor] = {}
        members = defaultdict(list)
        weights = {name: _in_whole_groups(weight) for name, weight in weights.items()}
        has_experts = any(".experts." in name for name in weights)
        # As few groups as can be, since vLLM needs the layers that it fuses to share one.
        popularity = Counter(way for weight in weights.values() for way in _strategies(weight.spec))
        for name, weight in weights.items():
            strategy = dict(max(_strategies(weight.spec), key=popularity.__getitem__))
            if has_experts and strategy["strategy"] == "tensor":
                # vLLM takes activation scales by token only beside experts' scales by channel.
                weight = with_groups(weight, weight.spec.columns)
                strategy = {"strategy": "channel"}
            tensors |= {f"{name}.{part}": tensor for part, tensor in _layer_tensors(weight, strategy).items()}
            members[json.dumps(_group(weight, strategy))].append(name)
        groups = [
            {**json.loads(group), "targets": names if len(members) > 1 else ["Linear"]}
            for group, names in members.items()
        ]
        layouts = {group["format"] for group in groups}
        config = {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": list(dense),
        }
        return Written(tensors, config, caveats=group_caveats(weights) + fusion_caveats(weights, dense))


def _in_whole_groups(weight: QuantizedWeight) -> QuantizedWeight:
    """The library rejects a short last group, and vLLM integers whose scales span rows."""
    if weight.spec.values == "int":
        weight = with_served_groups(weight)
    rows, size = weight.spec.block
    columns = weight.spec.columns
    if rows > 1 or columns % size == 0:
        return weight
    return with_groups(weight, math.gcd(min(size, columns), columns))


def _strategies(spec: WeightSpec) -> list[tuple[tuple[str, Any], ...]]:
    """Each way in which the format can describe a weight's blocks, plainest first."""
    ways = [
        (spec.block == (1, spec.columns), (("strategy", "channel"),)),
        (spec.block == (spec.rows, spec.columns), (("strategy", "tensor"),)),
        (spec.block[0] == 1, (("strategy", "group"), ("group_size", spec.block[1]))),
        (True, (("strategy", "block"), ("block_structure", spec.block))),
    ]
    return [way for fits, way in ways if fits]


def _group(weight: QuantizedWeight, strategy: Config) -> dict[str, Any]:
    spec = weight.spec
    scheme = {"num_bits": spec.bits, "type": "int", "symmetric": not spec.has_zeros, "dynamic": False, **strategy}
    if spec.values == "int":
        return {"format": "pack-quantized", "weights": scheme, "input_activations": None}
    # Dynamic activation scales need no stored tensor, and let vLLM use its FP8 products.
    inputs = (
        {"strategy": "group", "group_size": spec.block[1]} if scheme["strategy"] == "block" else {"strategy": "token"}
    )
    return {
        "format": "float-quantized",
        "weights": {**scheme, "type": "float"},
        "input_activations": {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True, **inputs},
    }


def _layer_tensors(weight: QuantizedWeight, strategy: Config) -> dict[str, Tensor]:
    spec, codes = weight.spec, unpack_codes(weight.codes, weight.spec.bits, weight.spec.columns)
    tensors = {"weight_scale": weight.scales.flatten() if strategy["strategy"] == "tensor" else weight.scales}
    if spec.values == "e4m3":
        return tensors | {"weight": codes.view(torch.float8_e4m3fn)}
    if weight.zeros is not None:
        tensors["weight_zero_point"] = pack_fields(uncentred(weight.zeros.T, spec.bits), spec.bits).T
    shape = torch.tensor([spec.rows, spec.columns], device="cpu")
    return tensors | {"weight_packed": pack_fields(codes, spec.bits), "weight_shape": shape}
