"""compressed-tensors, the format of llm-compressor and vLLM: FP8, FP4 and integers. It is read and written.

A layer has its codes in one of two forms:

    weight              int8 or float8_e4m3fn   [out_features, in_features]
    weight_packed       int32                   [out_features, in_features * bits / 32], with `weight_shape`

and beside them:

    weight_scale        float           one for the tensor, or for each channel, group or block
    weight_zero_point   int8 or int32   if asymmetric; beside `weight_packed` it may be packed along the outputs
    weight_g_idx        int32           [in_features], the group of each input, if the groups are scattered

Packed codes are unsigned, with the first in a word's lowest bits. While the config's status is "frozen", `weight`
is still dense, and is rounded here with the stored scales.

MXFP4 and NVFP4 have a uint8 `weight_packed` and a `weight_scale`, as fp4.py describes. NVFP4's scales are divided
by `weight_global_scale`.

The config has `config_groups`. Each has `targets`, which say what layers it covers, and their scheme under `weights`.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from qbackend.formats import fp4
from qbackend.formats.common import (
    INDEX_DTYPES,
    INT32,
    column_order,
    layer_with_suffix,
    prefixed,
    refuse_unless,
    reorder_columns,
)
from qbackend.formats.compressed_tensors_config import config_groups, group_for
from qbackend.formats.vllm import fusion_caveats, group_caveats, with_groups, with_vllm_groups
from qbackend.plugin import (
    E4M3_MAX,
    SCALE_DTYPES,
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
    None, "dense", "fakequant", "float-quantized", "int-quantized", "mixed-precision", "mxfp4-pack-quantized",
    "naive-quantized", "nvfp4-pack-quantized", "pack-quantized",
)  # fmt: skip


class CompressedTensorsFormat(Format):
    """Reads and writes checkpoints whose `quant_method` is `compressed-tensors`."""

    name = "compressed-tensors"
    priority = 40  # below GPTQ, which more tools read
    features = fp4.FEATURES

    def check_config(self, config: Config) -> None:
        refuse_unless(config, "quantization_status", "compressed", "frozen")
        refuse_unless(config, "transform_config", None, {})
        sparsity = config.get("sparsity_config")
        if not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
            refuse_unless(config, "sparsity_config", None, {})
        groups = config_groups(config)
        for section in (config, *groups):
            refuse_unless(section, "format", *LAYOUTS)
        for group in groups:
            scheme = group["weights"]
            refuse_unless(scheme, "type", None, "int", "float")
            refuse_unless(scheme, "num_bits", 4, 8)
            if scheme.get("type") == "float" and scheme["num_bits"] == 4:
                refuse_unless(config, "quantization_status", "compressed")
                refuse_unless(scheme, "symmetric", None, True)
                refuse_unless(scheme, "actorder", None, False, "static", "weight")
                refuse_unless(scheme, "group_size", fp4.NVFP4_BLOCK, fp4.MXFP4_BLOCK)
            else:
                refuse_unless(scheme, "strategy", "tensor", "channel", "group", "block")

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        return layer_with_suffix(key, "weight_scale", "weight_packed")

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        is_packed = "weight_packed" in tensors
        with _config_faults(tensors, "weight_packed" if is_packed else "weight"):
            scheme = group_for(config, tensors)["weights"]
        if scheme.get("type") == "float" and scheme["num_bits"] == 4:
            return _read_fp4(tensors, scheme)
        if is_packed:
            weight_name = "weight_packed"
            stored = tensors.take(weight_name, INT32, (None, None))
            rows, columns = tensors.take("weight_shape", INDEX_DTYPES, (2,)).tolist()
        else:
            weight_name = "weight"
            stored = tensors.take(weight_name, _unpacked_dtypes(config), (None, None))
            rows, columns = stored.shape
        is_dense = stored.dtype in SCALE_DTYPES
        scales = tensors.take("weight_scale", SCALE_DTYPES)

        with _config_faults(tensors, weight_name):
            spec = _spec(scheme, rows, columns)
            if not is_dense and stored.is_floating_point() != (spec.values == "e4m3"):
                raise ValueError("none targets it with that type")

        stored_columns = ceil_div(columns * spec.bits, 32) if is_packed else columns
        tensors.require_shape(weight_name, stored, (rows, stored_columns))
        scales = _scalar_as_matrix(scales)
        tensors.require_shape("weight_scale", scales, spec.scale_shape)
        zeros = _take_zeros(tensors, spec, is_packed)
        order, group_size = _take_column_order(tensors, scheme, spec)
        spec = replace(spec, block=(spec.block[0], group_size))
        tensors.discard("input_scale", "input_zero_point", "output_scale", "output_zero_point")

        def read() -> QuantizedWeight:
            if is_dense:
                if not stored.isfinite().all():
                    raise tensors.fault(weight_name, "holds NaN or infinite values")
                codes = _round(reorder_columns(stored, order), spec, scales, zeros)
            elif is_packed:
                codes = reorder_columns(unpack_fields(stored, spec.bits, columns), order)
            else:
                codes = reorder_columns(_unsigned_codes(tensors, stored, spec), order)
            return QuantizedWeight(
                spec, codes=pack_codes(codes, spec.bits), scales=scales.float(), zeros=zeros, order=order
            )

        return StoredWeight(spec, read)

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        for name, weight in weights.items():
            spec = weight.spec
            if fp4.kind_of(weight) == ("nvfp4" if spec.scales.divides else "mxfp4"):
                continue
            if isinstance(spec.values, tuple) or spec.wraps or spec.features:
                return "holds only FP8, integers, MXFP4 and its own NVFP4"
            if weight.order is not None:
                return f"no longer takes a column order, which {name} has"
        return None

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        weights = {name: _in_whole_groups(weight) for name, weight in weights.items()}
        has_experts = any(".experts." in name for name in weights)
        # As few config groups as can be, since vLLM needs the layers that it fuses to be in the same one.
        popularity: Counter[_Strategy] = Counter()
        for weight in weights.values():
            popularity.update(_strategies(weight.spec))

        tensors: dict[str, Tensor] = {}
        layers_by_group: dict[str, list[str]] = defaultdict(list)  # by the group's JSON, since a dict is no key
        for name, weight in weights.items():
            strategy = max(_strategies(weight.spec), key=lambda candidate: popularity[candidate])
            if has_experts and strategy.name == "tensor":
                # vLLM scales activations by token only if the experts' weights are scaled by channel.
                weight = with_groups(weight, weight.spec.columns)
                strategy = _Strategy("channel")
            tensors |= prefixed(name, _layer_tensors(weight, strategy))
            layers_by_group[json.dumps(_config_group(weight.spec, strategy))].append(name)

        groups = []
        for group_json, names in layers_by_group.items():
            targets = names if len(layers_by_group) > 1 else ["Linear"]
            groups.append({**json.loads(group_json), "targets": targets})
        layouts = {group["format"] for group in groups}
        config = {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": list(dense),
        }
        return Written(tensors, config, caveats=group_caveats(weights) + fusion_caveats(weights, dense))


# Reading a layer's tensors


@contextmanager
def _config_faults(tensors: LayerTensors, weight_name: str) -> Iterator[None]:
    """Turn what a malformed or unsuitable config group raises into an error that names the layer's weight."""
    try:
        yield
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise tensors.fault(weight_name, f"fits none of the config's groups: {error}") from error


def _read_fp4(tensors: LayerTensors, scheme: Config) -> StoredWeight:
    tensors.discard("input_global_scale")
    if scheme["group_size"] == fp4.MXFP4_BLOCK:
        return fp4.read_mxfp4(tensors, "weight_packed", "weight_scale")
    return fp4.read_nvfp4(tensors, "weight_packed", "weight_global_scale", divides=True)


def _spec(scheme: Config, rows: int, columns: int) -> WeightSpec:
    blocks = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, scheme.get("group_size")),
        "block": tuple(scheme.get("block_structure") or ()),
    }
    block = blocks[scheme["strategy"]]
    if len(block) != 2 or type(block[0]) is not int or type(block[1]) is not int:
        raise ValueError(f"its block is {block}")
    values: Literal["e4m3", "int"] = "e4m3" if scheme.get("type") == "float" else "int"
    return WeightSpec(
        rows,
        columns,
        bits=scheme["num_bits"],
        values=values,
        block=(block[0], block[1]),
        has_zeros=not scheme.get("symmetric", True),
    )


def _unpacked_dtypes(config: Config) -> tuple[torch.dtype, ...]:
    """The dtypes that `weight` may have."""
    code_dtypes = (torch.int8, torch.float8_e4m3fn)
    if config["quantization_status"] == "frozen":
        return (*code_dtypes, *SCALE_DTYPES)  # it may still be dense
    return code_dtypes


def _scalar_as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(1, 1) if tensor.numel() == 1 else tensor


def _take_zeros(tensors: LayerTensors, spec: WeightSpec, is_packed: bool) -> Tensor | None:
    """Take the zero points, and give them as `QuantizedWeight` holds them. None if the scheme is symmetric."""
    name = "weight_zero_point"
    if not spec.has_zeros:
        if name in tensors and tensors.take(name).float().any():
            raise tensors.fault(name, "is not zero, though the scheme is symmetric")
        return None
    if is_packed and spec.block[0] == 1:
        words = tensors.take(name, INT32, (ceil_div(spec.rows * spec.bits, 32), spec.scale_shape[1]))
        fields = unpack_fields(words.T, spec.bits, spec.rows).T
        return centred(fields, spec.bits)
    zeros = _scalar_as_matrix(tensors.take(name, (torch.int8,)))
    tensors.require_shape(name, zeros, spec.scale_shape)
    return zeros


def _take_column_order(tensors: LayerTensors, scheme: Config, spec: WeightSpec) -> tuple[Tensor | None, int]:
    """Take `weight_g_idx`, if the layer has or needs one. Returns the column order, if any, and the group size."""
    needs_g_idx = scheme.get("actorder") in ("group", "dynamic", True)
    if "weight_g_idx" not in tensors and not needs_g_idx:
        return None, spec.block[1]
    g_idx = tensors.take("weight_g_idx", INDEX_DTYPES, (spec.columns,))
    if (g_idx == -1).any():  # the library's mark for one that was never filled in
        return None, spec.block[1]
    try:
        return column_order(g_idx, num_groups=spec.scale_shape[1])
    except ValueError as error:
        raise tensors.fault("weight_g_idx", str(error)) from error


def _unsigned_codes(tensors: LayerTensors, stored: Tensor, spec: WeightSpec) -> Tensor:
    """The uint8 codes of an int8 or FP8 `weight`."""
    codes = uncentred(stored, spec.bits) if spec.values == "int" else stored.view(torch.uint8)
    if codes.max().item() >= 2**spec.bits:
        raise tensors.fault("weight", f"holds values that do not fit {spec.bits} bits")
    return codes


def _round(weight: Tensor, spec: WeightSpec, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Round a dense weight to codes. It works in the file's dtypes, as the library does, since they decide some."""
    all_rows = torch.arange(spec.rows, device="cpu")
    scaled = (weight / spec.spread(scales, all_rows)).nan_to_num(0.0)
    if spec.values == "e4m3":
        return scaled.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    if zeros is not None:
        scaled = scaled + spec.spread(zeros, all_rows)
    half_range = 2 ** (spec.bits - 1)
    return uncentred(scaled.clamp(-half_range, half_range - 1).round(), spec.bits)


# Writing


class _Strategy(NamedTuple):
    """The config's description of which weights share a scale."""

    name: str
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None

    def settings(self) -> dict[str, object]:
        settings = {"strategy": self.name, "group_size": self.group_size, "block_structure": self.block_structure}
        return {key: value for key, value in settings.items() if value is not None}


def _in_whole_groups(weight: QuantizedWeight) -> QuantizedWeight:
    """Regroup a weight if need be: the library rejects a short last group, and vLLM integers whose scales span rows."""
    if weight.spec.values == "int":
        weight = with_vllm_groups(weight)
    block_rows, group_size = weight.spec.block
    columns = weight.spec.columns
    if block_rows > 1 or columns % group_size == 0:
        return weight
    return with_groups(weight, math.gcd(min(group_size, columns), columns))


def _strategies(spec: WeightSpec) -> list[_Strategy]:
    """Each way in which the format can describe a weight's blocks, plainest first."""
    if spec.scales.is_8_bit:
        return [_Strategy("tensor_group" if spec.scales.super_block else "group", group_size=spec.block[1])]
    strategies = []
    if spec.block == (1, spec.columns):
        strategies.append(_Strategy("channel"))
    if spec.block == (spec.rows, spec.columns):
        strategies.append(_Strategy("tensor"))
    if spec.block[0] == 1:
        strategies.append(_Strategy("group", group_size=spec.block[1]))
    strategies.append(_Strategy("block", block_structure=spec.block))
    return strategies


def _config_group(spec: WeightSpec, strategy: _Strategy) -> dict[str, Any]:
    """The config group for a layer, without its targets."""
    scheme = {
        "num_bits": spec.bits,
        "type": "int" if spec.values == "int" else "float",
        "symmetric": not spec.has_zeros,
        "dynamic": False,
        **strategy.settings(),
    }
    if spec.values == "int":
        return {"format": "pack-quantized", "weights": scheme, "input_activations": None}
    if spec.scales.is_8_bit:
        is_nvfp4 = spec.scales.values == "e4m3"
        scheme["scale_dtype"] = str(torch.float8_e4m3fn if is_nvfp4 else torch.uint8)
        layout = "nvfp4-pack-quantized" if is_nvfp4 else "mxfp4-pack-quantized"
        return {"format": layout, "weights": scheme, "input_activations": None}
    # Dynamic activation scales need no stored tensor, and let vLLM use its FP8 matmuls.
    input_strategy = _Strategy("group", group_size=spec.block[1]) if strategy.name == "block" else _Strategy("token")
    input_scheme = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True, **input_strategy.settings()}
    return {"format": "float-quantized", "weights": scheme, "input_activations": input_scheme}


def _layer_tensors(weight: QuantizedWeight, strategy: _Strategy) -> dict[str, Tensor]:
    spec = weight.spec
    if spec.scales.values == "e8m0":
        return {"weight_packed": fp4.swap_halves(weight.codes), "weight_scale": weight.scales}
    if spec.scales.values == "e4m3":
        return {
            "weight_packed": fp4.swap_halves(weight.codes),
            "weight_scale": weight.scales.view(torch.float8_e4m3fn),
            "weight_global_scale": fp4.tensor_scale(weight),
        }
    codes = unpack_codes(weight.codes, spec.bits, spec.columns)
    tensors = {"weight_scale": weight.scales.flatten() if strategy.name == "tensor" else weight.scales}
    if spec.values == "e4m3":
        tensors["weight"] = codes.view(torch.float8_e4m3fn)
        return tensors
    if weight.zeros is not None:
        zero_fields = uncentred(weight.zeros.T, spec.bits)
        tensors["weight_zero_point"] = pack_fields(zero_fields, spec.bits).T
    tensors["weight_packed"] = pack_fields(codes, spec.bits)
    tensors["weight_shape"] = torch.tensor([spec.rows, spec.columns], device="cpu")
    return tensors
