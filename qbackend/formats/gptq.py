"""GPTQ: 4- and 8-bit integers, in both conventions for zero points."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qbackend.formats.common import column_order, refuse_unless
from qbackend.formats.vllm import fusion_caveats, group_caveats, with_served_groups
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

INT32 = (torch.int32,)
ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class GPTQFormat(Format):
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
        name, _, part = key.rpartition(".")
        return name if part in ("qweight", "qzeros") else None

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        scales = tensors.take("scales", SCALE_DTYPES, (None, None))
        (groups, rows), order = scales.shape, None
        zero_words, words = tensors.take("qzeros", INT32, (groups, None)), tensors.take("qweight", INT32, (None, rows))
        # From the tensors and not the config, whose per-module overrides each tool matches in its own way.
        bits = 8 if zero_words.shape[1] * 4 == rows else 4
        tensors.require_shape("qzeros", zero_words, (groups, ceil_div(rows * bits, 32)))
        if "g_idx" in tensors:
            group_of = tensors.take("g_idx", (torch.int32, torch.int64), (None,))
            columns = len(group_of)
            tensors.require_shape("qweight", words, (ceil_div(columns * bits, 32), rows))
            try:
                order, size = column_order(group_of, groups)
            except ValueError as error:
                raise tensors.fault("g_idx", str(error)) from error
        else:
            columns = len(words) * 32 // bits
            size = columns if groups == 1 else config.get("group_size", -1)
            if config.get("desc_act") and groups > 1:
                raise tensors.fault("g_idx", "is missing, and desc_act needs it")
            if type(size) is not int or size < 1 or ceil_div(columns, size) != groups:
                raise tensors.fault("scales", f"has {groups} groups, which group_size={size!r} does not give")
        zeros = _read_zeros(config, tensors, zero_words, bits, rows)
        spec = WeightSpec(rows, columns, bits, "int", (1, size), has_zeros=zeros is not None)

        def read() -> QuantizedWeight:
            codes = unpack_fields(words.T, bits, columns)
            codes = pack_codes(codes if order is None else codes[:, order], bits)
            return QuantizedWeight(spec, codes, scales.T.float().contiguous(), zeros, order)

        return StoredWeight(spec, read)

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        is_ordered = _has_column_order(weights)
        for name, weight in weights.items():
            spec = weight.spec
            if spec.values != "int" or spec.block[0] != 1 or spec.wraps:
                return "holds only integers in groups of columns"
            if spec.rows * spec.bits % 32 or spec.columns * spec.bits % 32:
                return f"needs whole words, and {name} is {spec.rows} x {spec.columns}"
            # No other format holds a column order, so such weights get float32 scales here.
            if not _fits_float16(weight.scales) and not is_ordered:
                return f"has float16 scales, which would change {name}"
        # vLLM takes zero points from compressed-tensors only, which in turn has dropped column orders.
        if any(w.zeros is not None for w in weights.values()) and not is_ordered:
            return "is not the one that vLLM takes zero points from"
        return None

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        is_ordered = _has_column_order(weights)
        if not is_ordered:
            weights = {name: with_served_groups(weight) for name, weight in weights.items()}
        scale_dtype = torch.float16 if all(_fits_float16(x.scales) for x in weights.values()) else torch.float32
        # Version 1 is the one that every tool reads, but it cannot hold a zero point of 0.
        symmetric = all(weight.zeros is None for weight in weights.values())
        tensors: dict[str, Tensor] = {}
        for name, weight in weights.items():
            spec, bits = weight.spec, weight.spec.bits
            stored_at = torch.arange(spec.columns, device="cpu") if weight.order is None else weight.order.argsort()
            zeros = (
                torch.zeros(spec.scale_shape, dtype=torch.int8, device="cpu") if weight.zeros is None else weight.zeros
            )
            tensors |= {
                f"{name}.qweight": pack_fields(unpack_codes(weight.codes, bits, spec.columns)[:, stored_at], bits).T,
                f"{name}.qzeros": pack_fields(uncentred(zeros.T, bits) - int(symmetric), bits),
                f"{name}.scales": weight.scales.T.to(scale_dtype),
                f"{name}.g_idx": (stored_at // spec.block[1]).int(),
            }
        config = _describe(weights, dense, symmetric)
        caveats = group_caveats(weights) + fusion_caveats(weights, dense)
        if is_ordered:
            caveats.append(
                "vLLM rejects this checkpoint: its weights came with a column order (desc_act), which it no longer "
                "serves. Quantize the dense model to get one that it does."
            )
        return Written(tensors, config, {"quantize_config.json": config}, caveats)


def _has_column_order(weights: Mapping[str, QuantizedWeight]) -> bool:
    return any(weight.order is not None for weight in weights.values())


def _fits_float16(scales: Tensor) -> bool:
    return torch.equal(scales.half().float(), scales)


def _read_zeros(config: Config, tensors: LayerTensors, words: Tensor, bits: int, rows: int) -> Tensor | None:
    """None if the weight is symmetric."""
    is_v1 = "gptq_v2" not in (config.get("format"), config.get("checkpoint_format"))
    if is_v1 and "gptqmodel" in str(config.get("meta")).lower():
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        fields = unpack_fields(words + ONE_IN_EACH_FIELD[bits], bits, rows)
    else:
        fields = (unpack_fields(words, bits, rows) + int(is_v1)) & (2**bits - 1)
    zeros = centred(fields.T, bits)
    if config.get("sym", True) and zeros.min() == zeros.max() != 0:
        label = "gptq" if is_v1 else "gptq_v2"
        raise tensors.fault(
            "qzeros", f"is not what a symmetric {label!r} file holds. The config's format is mislabelled"
        )
    return zeros if zeros.any() else None


def _describe(weights: Mapping[str, QuantizedWeight], dense: Sequence[str], symmetric: bool) -> dict[str, Any]:
    def size_of(spec: WeightSpec) -> int:
        return spec.block[1] if spec.block[1] < spec.columns or spec.block[1] in (32, 64, 128) else -1

    schemes = {name: (weight.spec.bits, size_of(weight.spec)) for name, weight in weights.items()}
    usual = Counter(schemes.values()).most_common(1)[0][0]
    # Other tools assume that every linear layer in a numbered block is quantized, and none outside.
    dynamic: dict[str, Any] = {f"-:^{re.escape(name)}$": {} for name in dense if re.search(r"\.\d+\.", name)}
    dynamic |= {
        f"+:^{re.escape(name)}$": {"bits": bits, "group_size": size}
        for name, (bits, size) in schemes.items()
        if (bits, size) != usual
    }
    version = "gptq" if symmetric else "gptq_v2"
    return {
        "quant_method": "gptq",
        "format": version,
        "checkpoint_format": version,
        "bits": usual[0],
        "group_size": usual[1],
        "sym": symmetric,
        "desc_act": _has_column_order(weights),
        "lm_head": "lm_head" in weights,
        "pack_dtype": "int32",
        **({"dynamic": dynamic} if dynamic else {}),
    }
