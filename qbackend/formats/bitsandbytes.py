"""bitsandbytes: NF4 and FP4, which are read and written, and the weights of LLM.int8, which are only read.

A 4-bit weight is flattened, and then cut into blocks that each have a scale. Its tensors:

    weight                                  uint8     [ceil(weights / 2), 1]   the first code in a byte's high half
    weight.absmax                           float32   [blocks]                 the scales
    weight.quant_map                        float32   [16]                     the value of each code
    weight.quant_state.bitsandbytes__nf4    uint8     JSON with the shape and block size (or ...__fp4)

With double quantization, `weight.absmax` holds uint8 codes, and `weight.nested_absmax`, `weight.nested_quant_map`
and the JSON's `nested_offset` turn them into scales. They are a weight's `super_scales`, table and `scale_constant`.

An LLM.int8 layer has `weight` (int8 [out_features, in_features]) and `SCB` (each row's largest magnitude).
"""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qbackend.formats.common import is_positive_int, prefixed
from qbackend.formats.vllm import fusion_caveats, with_fused_names
from qbackend.plugin import (
    NF4_VALUES,
    BitsAndBytesScales,
    Config,
    Format,
    LayerTensors,
    QuantizedWeight,
    StoredWeight,
    WeightSpec,
    Written,
    ceil_div,
    pack_codes,
    unpack_codes,
)

TABLES = {"nf4": NF4_VALUES, "fp4": BitsAndBytesScales.FP4_VALUES}
STATE = "weight.quant_state.bitsandbytes__"  # followed by the quant type
FLOAT32 = (torch.float32,)
UINT8 = (torch.uint8,)
SAMPLE_SPACING = 32  # one block in so many is checked for zeros


class BitsAndBytesFormat(Format):
    """Reads and writes what transformers saves for a `BitsAndBytesConfig`."""

    name = "bitsandbytes"
    features = frozenset({"8-bit scales", "flat super-blocks"})

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        for marker in (".weight.absmax", f".{STATE}", ".SCB"):
            if marker in key:
                return key.partition(marker)[0]
        return None

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        return _read_int8(tensors) if "SCB" in tensors else _read_4bit(tensors)

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        quant_types = {_quant_type(weight.spec) for weight in weights.values()}
        if len(quant_types) > 1 or None in quant_types:
            return "holds only NF4 or only FP4"
        for name, weight in weights.items():
            if not _has_flat_blocks(weight.spec) or weight.order is not None:
                return f"has no place for the blocks of {name}"
        return None

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        tensors: dict[str, Tensor] = {}
        dtype_name = str(dtype).removeprefix("torch.")
        for name, weight in weights.items():
            tensors |= prefixed(name, _layer_tensors(weight, dtype_name))
        example = list(weights.values())[-1]
        config = {
            "quant_method": self.name,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": _quant_type(example.spec),
            "bnb_4bit_use_double_quant": example.spec.scales.flat,
            "bnb_4bit_compute_dtype": dtype_name,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": with_fused_names(dense),
        }
        return Written(tensors, config, caveats=fusion_caveats(weights, dense))


# Reading


def _read_4bit(tensors: LayerTensors) -> StoredWeight:
    quant_type = "fp4" if f"{STATE}fp4" in tensors else "nf4"
    state = _read_state(tensors, quant_type)
    rows, columns = state["shape"]
    block_size = state["blocksize"]
    wraps = columns % block_size != 0
    spec = WeightSpec(rows, columns, bits=4, values=TABLES[quant_type], block=(1, block_size), wraps=wraps)

    # Whatever the storage dtype, these are the same bytes, padded to a whole element.
    storage = tensors.take("weight")
    num_bytes = ceil_div(rows * columns, 2)
    tensors.require_shape("weight", storage, (ceil_div(num_bytes, storage.itemsize), 1))
    table = tensors.take("weight.quant_map", FLOAT32, (16,))
    if not torch.allclose(table, spec.table(), atol=1e-4, rtol=0):
        raise tensors.fault("weight.quant_map", f"is not the {quant_type} table")
    spec, scale_tensors = _take_scales(tensors, state, spec)

    def read() -> QuantizedWeight:
        data = storage.flatten().view(torch.uint8)
        codes = data[:num_bytes]
        if columns % 2:  # then a byte can hold the end of one row and the start of the next
            unpacked = unpack_codes(codes, 4, rows * columns)
            codes = pack_codes(unpacked.view(rows, columns), 4)
        weight = QuantizedWeight(spec, codes=codes.view(spec.code_shape), extras={}, **scale_tensors)
        if _has_unwritten_blocks(data, weight.block_scales().flatten(), block_size):
            raise tensors.fault("weight", "holds a run of zeros, as a download that stopped leaves")
        return weight

    return StoredWeight(spec, read)


def _read_state(tensors: LayerTensors, quant_type: str) -> dict[str, Any]:
    """Take and parse the JSON that describes a 4-bit weight."""
    data = tensors.take(STATE + quant_type, UINT8, (None,))
    with suppress(LookupError, TypeError, ValueError):
        state = json.loads(data.numpy().tobytes())
        if _is_valid_state(state, quant_type):
            return state
    raise tensors.fault(STATE + quant_type, f"is not a valid description of an {quant_type} weight")


def _is_valid_state(state: dict[str, Any], quant_type: str) -> bool:
    rows, columns = state["shape"]
    nested_block_size = BitsAndBytesScales.NESTED_BLOCK_SIZE
    return (
        all(is_positive_int(size) for size in (rows, columns, state["blocksize"]))
        and state["blocksize"] in BitsAndBytesScales.BLOCK_SIZES
        and state["quant_type"] == quant_type
        and state.get("nested_blocksize", nested_block_size) == nested_block_size
        and isinstance(state.get("nested_offset", 0.0), float)
    )


def _take_scales(
    tensors: LayerTensors, state: dict[str, Any], spec: WeightSpec
) -> tuple[WeightSpec, dict[str, Tensor]]:
    """Take a 4-bit weight's scales, plain or double-quantized. Returns its whole spec, and those of its tensors."""
    is_double = "nested_offset" in state
    num_blocks = math.prod(spec.scale_shape)
    scales = tensors.take("weight.absmax", UINT8 if is_double else FLOAT32, (num_blocks,)).view(spec.scale_shape)
    if not is_double:
        return spec, {"scales": scales}
    num_nested_blocks = ceil_div(num_blocks, BitsAndBytesScales.NESTED_BLOCK_SIZE)
    super_scales = tensors.take("weight.nested_absmax", FLOAT32, (num_nested_blocks,))
    table = tensors.take("weight.nested_quant_map", FLOAT32, (256,))
    if not table.isfinite().all():
        raise tensors.fault("weight.nested_quant_map", "holds NaN or infinite values")
    encoding = BitsAndBytesScales.double_quantized(tuple(table.tolist()), spec.block[1])
    constant = torch.tensor([state["nested_offset"]], dtype=torch.float32, device="cpu")
    return replace(spec, scales=encoding), {"scales": scales, "super_scales": super_scales, "scale_constant": constant}


def _has_unwritten_blocks(data: Tensor, scales: Tensor, block_size: int) -> bool:
    """Whether some sampled blocks have only zero bytes, though their scales say that they hold ordinary weights.

    A download that stopped leaves such zeros. The general check for them goes by rows, which a flat weight lacks.
    """
    block_bytes = block_size // 2
    num_blocks = min(len(scales), len(data) // block_bytes)
    blocks = data[: num_blocks * block_bytes].view(num_blocks, block_bytes)
    is_blank = ~blocks[::SAMPLE_SPACING].any(dim=1).bool()
    has_ordinary_scale = scales[:num_blocks:SAMPLE_SPACING] > scales.mean() / 4
    return bool((is_blank & has_ordinary_scale).sum() > 1 and not is_blank.all())


def _read_int8(tensors: LayerTensors) -> StoredWeight:
    signed_codes = tensors.take("weight", (torch.int8,), (None, None))
    rows, columns = signed_codes.shape
    row_absmax = tensors.take("SCB", FLOAT32, (rows,))
    if "weight_format" in tensors and tensors.take("weight_format", UINT8, ()) != 0:
        raise tensors.fault("weight_format", "names a layout other than row-major")
    spec = WeightSpec(rows, columns, bits=8, values="int", block=(1, columns))

    def read() -> QuantizedWeight:
        codes = signed_codes.view(torch.uint8) ^ 0x80  # adds 128
        return QuantizedWeight(spec, codes=codes, scales=row_absmax[:, None] / 127)

    return StoredWeight(spec, read)


# Writing


def _quant_type(spec: WeightSpec) -> str | None:
    """bitsandbytes' name for the weight's table of values, if it has one."""
    return next((name for name, table in TABLES.items() if table == spec.values), None)


def _has_flat_blocks(spec: WeightSpec) -> bool:
    """Whether the blocks are equal runs of the flattened weight, of a size that bitsandbytes has."""
    block_rows, block_size = spec.block
    is_flat = block_rows == 1 and (spec.wraps or spec.columns % block_size == 0)
    scales = spec.scales
    if scales.is_8_bit and scales != BitsAndBytesScales.double_quantized(tuple(scales.table().tolist()), block_size):
        return False
    return is_flat and block_size in BitsAndBytesScales.BLOCK_SIZES


def _flat_codes(weight: QuantizedWeight) -> Tensor:
    """The packed codes as one column, with no padding between the rows."""
    spec = weight.spec
    if spec.columns % 2 == 0:
        return weight.codes.reshape(-1, 1)
    codes = unpack_codes(weight.codes, 4, spec.columns).flatten()
    code_of_zero = int(spec.table().abs().argmin())
    padding = codes.new_full((len(codes) % 2,), code_of_zero)
    return pack_codes(torch.cat([codes, padding]), 4).reshape(-1, 1)


def _layer_tensors(weight: QuantizedWeight, dtype_name: str) -> dict[str, Tensor]:
    spec = weight.spec
    quant_type = _quant_type(spec)
    state: dict[str, object] = {
        "quant_type": quant_type,
        "blocksize": spec.block[1],
        "dtype": dtype_name,
        "shape": [spec.rows, spec.columns],
    }
    scale_tensors = {"weight.absmax": weight.scales.flatten()}
    if weight.super_scales is not None and weight.scale_constant is not None:
        state["nested_blocksize"] = BitsAndBytesScales.NESTED_BLOCK_SIZE
        state["nested_dtype"] = "float32"
        state["nested_offset"] = weight.scale_constant.item()
        scale_tensors["weight.nested_absmax"] = weight.super_scales
        scale_tensors["weight.nested_quant_map"] = spec.scales.table()
    state_bytes = list(json.dumps(state).encode())
    return {
        "weight": _flat_codes(weight),
        "weight.quant_map": spec.table(),
        f"{STATE}{quant_type}": torch.tensor(state_bytes, dtype=torch.uint8, device="cpu"),
        **scale_tensors,
    }
