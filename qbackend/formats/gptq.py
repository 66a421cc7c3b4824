"""GPTQ: 4- and 8-bit integers in groups of inputs. It is read and written.

A layer's tensors are transposed, and each int32 word holds 32 / bits codes, the first in its lowest bits:

    qweight   int32   [in_features * bits / 32, out_features]   packed along the inputs
    qzeros    int32   [groups, out_features * bits / 32]        packed along the outputs
    scales    float   [groups, out_features]
    g_idx     int32   [in_features]                             the group of each input; older files have none

A weight is `(code - zero) * scale`. Version 1 (`gptq`) stores each zero point less one, and `gptq_v2` stores it
as it is. With `desc_act`, a group's inputs are scattered. Reading sorts the columns by group, and keeps that order.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qbackend.formats.common import (
    INDEX_DTYPES,
    INT32,
    column_order,
    is_positive_int,
    layer_with_suffix,
    prefixed,
    refuse_unless,
    reorder_columns,
)
from qbackend.formats.vllm import GROUP_SIZES, fusion_caveats, group_caveats, with_vllm_groups
from qbackend.plugin import (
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

ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
COLUMN_ORDER_CAVEAT = (
    "vLLM rejects this checkpoint: its weights came with a column order (desc_act), which it no longer "
    "supports. Quantize the dense model to get one that it does."
)


class GPTQFormat(Format):
    """Reads and writes the checkpoints of AutoGPTQ and GPTQModel."""

    name = "gptq"

    def check_config(self, config: Config) -> None:
        refuse_unless(config, "bits", 4, 8)
        for key in ("format", "checkpoint_format"):
            refuse_unless(config, key, None, "gptq", "gptq_v2")
        refuse_unless(config, "pack_dtype", None, "int32")
        for key in ("is_marlin_format", "rotation", "activation"):
            refuse_unless(config, key, None, False)
        if len({config.get("format"), config.get("checkpoint_format")} - {None}) > 1:
            raise CheckpointError("Its format and checkpoint_format disagree, and each means other zero points.")

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        return layer_with_suffix(key, "qweight", "qzeros")

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        scales = tensors.take("scales", SCALE_DTYPES, (None, None))
        num_groups, rows = scales.shape
        qzeros = tensors.take("qzeros", INT32, (num_groups, None))
        qweight = tensors.take("qweight", INT32, (None, rows))
        # From the tensors and not the config, whose per-module overrides each tool matches in its own way.
        bits = 8 if qzeros.shape[1] * 4 == rows else 4
        tensors.require_shape("qzeros", qzeros, (num_groups, ceil_div(rows * bits, 32)))
        if "g_idx" in tensors:
            g_idx = tensors.take("g_idx", INDEX_DTYPES, (None,))
            columns = len(g_idx)
            tensors.require_shape("qweight", qweight, (ceil_div(columns * bits, 32), rows))
            try:
                order, group_size = column_order(g_idx, num_groups)
            except ValueError as error:
                raise tensors.fault("g_idx", str(error)) from error
        else:
            columns = len(qweight) * 32 // bits
            order = None
            group_size = _configured_group_size(config, tensors, columns, num_groups)
        zeros = _read_zeros(config, tensors, qzeros, bits, rows)
        spec = WeightSpec(rows, columns, bits=bits, values="int", block=(1, group_size), has_zeros=zeros is not None)

        def read() -> QuantizedWeight:
            codes = reorder_columns(unpack_fields(qweight.T, bits, columns), order)
            return QuantizedWeight(
                spec, codes=pack_codes(codes, bits), scales=scales.T.float().contiguous(), zeros=zeros, order=order
            )

        return StoredWeight(spec, read)

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        has_order = _has_column_order(weights)
        for name, weight in weights.items():
            spec = weight.spec
            if spec.values != "int" or spec.block[0] != 1 or spec.wraps:
                return "holds only integers in groups of columns"
            if spec.rows * spec.bits % 32 or spec.columns * spec.bits % 32:
                return f"needs whole words, and {name} is {spec.rows} x {spec.columns}"
            # No other format holds a column order, so such weights get float32 scales here.
            if not _fits_float16(weight.scales) and not has_order:
                return f"has float16 scales, which would change {name}"
        # vLLM takes zero points from compressed-tensors only, which in turn has dropped column orders.
        if not _is_symmetric(weights) and not has_order:
            return "is not the one that vLLM takes zero points from"
        return None

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        has_order = _has_column_order(weights)
        if not has_order:
            weights = {name: with_vllm_groups(weight) for name, weight in weights.items()}
        fits_float16 = all(_fits_float16(weight.scales) for weight in weights.values())
        scale_dtype = torch.float16 if fits_float16 else torch.float32
        # Version 1 is the one that every tool reads, but it cannot hold a zero point of 0.
        is_v1 = _is_symmetric(weights)
        tensors: dict[str, Tensor] = {}
        for name, weight in weights.items():
            tensors |= prefixed(name, _layer_tensors(weight, scale_dtype, is_v1))
        config = _quantization_config(weights, dense, is_v1)
        caveats = group_caveats(weights) + fusion_caveats(weights, dense)
        if has_order:
            caveats.append(COLUMN_ORDER_CAVEAT)
        return Written(tensors, config, files={"quantize_config.json": config}, caveats=caveats)


# Reading


def _configured_group_size(config: Config, tensors: LayerTensors, columns: int, num_groups: int) -> int:
    """The group size of a layer that has no `g_idx`."""
    if num_groups == 1:
        return columns
    if config.get("desc_act"):
        raise tensors.fault("g_idx", "is missing, and desc_act needs it")
    size = config.get("group_size", -1)
    if not is_positive_int(size) or ceil_div(columns, size) != num_groups:
        raise tensors.fault("scales", f"has {num_groups} groups, which group_size={size!r} does not give")
    return size


def _read_zeros(config: Config, tensors: LayerTensors, qzeros: Tensor, bits: int, rows: int) -> Tensor | None:
    """The zero points as `QuantizedWeight` holds them, or None if the weight is symmetric."""
    is_v2 = "gptq_v2" in (config.get("format"), config.get("checkpoint_format"))
    if is_v2:
        fields = unpack_fields(qzeros, bits, rows)
    elif "gptqmodel" in str(config.get("meta")).lower():
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        fields = unpack_fields(qzeros + ONE_IN_EACH_FIELD[bits], bits, rows)
    else:
        fields = (unpack_fields(qzeros, bits, rows) + 1) & (2**bits - 1)
    zeros = centred(fields.T, bits)
    is_shifted_throughout = zeros.min() == zeros.max() != 0
    if config.get("sym", True) and is_shifted_throughout:
        version = "gptq_v2" if is_v2 else "gptq"
        raise tensors.fault(
            "qzeros", f"is not what a symmetric {version!r} file holds. The config's format is mislabelled"
        )
    return zeros if zeros.any() else None


# Writing


class _Scheme(NamedTuple):
    """How one layer is quantized, in the config's terms."""

    bits: int
    group_size: int  # -1 for one group in each row


def _has_column_order(weights: Mapping[str, QuantizedWeight]) -> bool:
    return any(weight.order is not None for weight in weights.values())


def _is_symmetric(weights: Mapping[str, QuantizedWeight]) -> bool:
    return all(weight.zeros is None for weight in weights.values())


def _fits_float16(scales: Tensor) -> bool:
    return torch.equal(scales.half().float(), scales)


def _layer_tensors(weight: QuantizedWeight, scale_dtype: torch.dtype, is_v1: bool) -> dict[str, Tensor]:
    spec = weight.spec
    # The file has its columns in the order of the inputs.
    column_of_input = torch.arange(spec.columns, device="cpu") if weight.order is None else weight.order.argsort()
    codes = unpack_codes(weight.codes, spec.bits, spec.columns)[:, column_of_input]
    zeros = weight.zeros
    if zeros is None:
        zeros = torch.zeros(spec.scale_shape, dtype=torch.int8, device="cpu")
    zero_fields = uncentred(zeros.T, spec.bits)
    if is_v1:
        zero_fields = zero_fields - 1
    return {
        "qweight": pack_fields(codes, spec.bits).T,
        "qzeros": pack_fields(zero_fields, spec.bits),
        "scales": weight.scales.T.to(scale_dtype),
        "g_idx": (column_of_input // spec.block[1]).int(),
    }


def _scheme(spec: WeightSpec) -> _Scheme:
    size = spec.block[1]
    if size >= spec.columns and size not in GROUP_SIZES:
        size = -1
    return _Scheme(bits=spec.bits, group_size=size)


def _quantization_config(weights: Mapping[str, QuantizedWeight], dense: Sequence[str], is_v1: bool) -> dict[str, Any]:
    """The config states the most common scheme, and lists the layers that differ under `dynamic`."""
    schemes = {name: _scheme(weight.spec) for name, weight in weights.items()}
    usual, _ = Counter(schemes.values()).most_common(1)[0]
    version = "gptq" if is_v1 else "gptq_v2"
    config = {
        "quant_method": "gptq",
        "format": version,
        "checkpoint_format": version,
        "bits": usual.bits,
        "group_size": usual.group_size,
        "sym": _is_symmetric(weights),
        "desc_act": _has_column_order(weights),
        "lm_head": "lm_head" in weights,
        "pack_dtype": "int32",
    }
    # "-:" excludes a layer, and "+:" overrides its scheme.
    dynamic: dict[str, dict[str, int]] = {}
    for name in dense:
        # Other tools assume that every linear layer in a numbered block is quantized, and none outside.
        if re.search(r"\.\d+\.", name):
            dynamic[f"-:^{re.escape(name)}$"] = {}
    for name, scheme in schemes.items():
        if scheme != usual:
            dynamic[f"+:^{re.escape(name)}$"] = {"bits": scheme.bits, "group_size": scheme.group_size}
    if dynamic:
        config["dynamic"] = dynamic
    return config
