"""bitsandbytes: NF4 and FP4, with or without double quantization, and the weights of LLM.int8."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qbackend.formats.vllm import fusion_caveats
from qbackend.plugin import (
    NF4_VALUES,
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

_FP4_MAGNITUDES = (torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3], dtype=torch.float32, device="cpu") / 12).tolist()
TABLES = {"nf4": NF4_VALUES, "fp4": (*_FP4_MAGNITUDES, *(0.0 - magnitude for magnitude in _FP4_MAGNITUDES))}
BLOCK_SIZES, NESTED_BLOCK = [2**power for power in range(5, 13)], 256
STATE = "weight.quant_state.bitsandbytes__"
FLOAT32 = (torch.float32,)
SAMPLE_SPACING = 32  # blocks


def _kind(spec: WeightSpec) -> str | None:
    return next((kind for kind, table in TABLES.items() if table == spec.values), None)


def _has_unwritten_blocks(data: Tensor, scales: Tensor, block: int) -> bool:
    """Whether some sampled blocks have only zero bytes, though their scales say that they hold ordinary weights.

    The file has no rows here, so the search for torn ones cannot see this.
    """
    count = min(len(scales), 2 * len(data) // block)
    is_blank = ~data[: count * block // 2].view(count, block // 2)[::SAMPLE_SPACING].any(dim=1).bool()
    is_ordinary = scales[:count:SAMPLE_SPACING] > scales.mean() / 4
    return bool((is_blank & is_ordinary).sum() > 1 and not is_blank.all())


class BitsAndBytesFormat(Format):
    name = "bitsandbytes"

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        marker = next((marker for marker in (".weight.absmax", f".{STATE}", ".SCB") if marker in key), None)
        return marker and key.partition(marker)[0]

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        if "SCB" in tensors:
            return _read_int8(tensors)
        kind = "fp4" if f"{STATE}fp4" in tensors else "nf4"
        state = _read_state(tensors, kind)
        (rows, columns), block = state["shape"], state["blocksize"]
        spec = WeightSpec(rows, columns, 4, TABLES[kind], (1, block), wraps=columns % block != 0)
        # Whatever the storage dtype, these are the same bytes, padded to a whole element.
        stored, size, blocks = tensors.take("weight"), ceil_div(rows * columns, 2), ceil_div(rows * columns, block)
        tensors.require_shape("weight", stored, (ceil_div(size, stored.itemsize), 1))
        if not torch.allclose(tensors.take("weight.quant_map", FLOAT32, (16,)), spec.table(), atol=1e-4, rtol=0):
            raise tensors.fault("weight.quant_map", f"is not the {kind} table")
        nested = "nested_offset" in state
        absmax, extras = tensors.take("weight.absmax", (torch.uint8,) if nested else FLOAT32, (blocks,)), {}
        if nested:
            extras = {
                "absmax": absmax,
                "nested_absmax": tensors.take("weight.nested_absmax", FLOAT32, (ceil_div(blocks, NESTED_BLOCK),)),
                "nested_quant_map": tensors.take("weight.nested_quant_map", FLOAT32, (256,)),
                "nested_offset": torch.tensor(state["nested_offset"], dtype=torch.float32, device="cpu"),
            }

        def read() -> QuantizedWeight:
            data, scales = stored.flatten().view(torch.uint8)[:size], absmax
            if columns % 2:  # then a byte can hold the end of one row and the start of the next
                data = pack_codes(unpack_codes(data, 4, rows * columns).view(rows, columns), 4)
            if nested:
                factors = extras["nested_absmax"].repeat_interleave(NESTED_BLOCK)[:blocks]
                scales = extras["nested_quant_map"][absmax.long()] * factors + extras["nested_offset"]
            if _has_unwritten_blocks(stored.flatten().view(torch.uint8), scales, block):
                raise tensors.fault("weight", "holds a run of zeros, as a download that stopped leaves")
            kept = {name: tensor.clone() for name, tensor in extras.items()}
            return QuantizedWeight(spec, data.view(spec.code_shape), scales.view(spec.scale_shape), extras=kept)

        return StoredWeight(spec, read)

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        kinds = {_kind(weight.spec) for weight in weights.values()}
        if len(kinds) > 1 or None in kinds:
            return "holds only NF4 or only FP4"
        for name, weight in weights.items():
            spec = weight.spec
            flat = spec.block[0] == 1 and (spec.wraps or spec.columns % spec.block[1] == 0)
            if not flat or spec.block[1] not in BLOCK_SIZES or weight.order is not None:
                return f"has no place for the blocks of {name}"
        return None

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        tensors: dict[str, Tensor] = {}
        dtype_name = str(dtype).removeprefix("torch.")
        for name, weight in weights.items():
            tensors |= {f"{name}.{part}": tensor for part, tensor in _layer_tensors(weight, dtype_name).items()}
        config = {
            "quant_method": self.name,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": _kind(weight.spec),
            "bnb_4bit_use_double_quant": bool(weight.extras),
            "bnb_4bit_compute_dtype": dtype_name,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": list(dense),
        }
        return Written(tensors, config, caveats=fusion_caveats(weights, dense))


def _layer_tensors(weight: QuantizedWeight, dtype_name: str) -> dict[str, Tensor]:
    spec, codes, parts = weight.spec, weight.codes, {"absmax": weight.scales.flatten(), **weight.extras}
    if spec.columns % 2:
        flat = unpack_codes(codes, 4, spec.columns).flatten()
        zero_code = flat.new_full((len(flat) % 2,), int(spec.table().abs().argmin()))
        codes = pack_codes(torch.cat([flat, zero_code]), 4)
    state: dict[str, Any] = {
        "quant_type": _kind(spec),
        "blocksize": spec.block[1],
        "dtype": dtype_name,
        "shape": [spec.rows, spec.columns],
    }
    if weight.extras:
        offset = parts.pop("nested_offset").item()
        state |= {"nested_blocksize": NESTED_BLOCK, "nested_dtype": "float32", "nested_offset": offset}
    return {
        "weight": codes.reshape(-1, 1),
        "weight.quant_map": spec.table(),
        f"{STATE}{_kind(spec)}": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8, device="cpu"),
        **{f"weight.{part}": tensor for part, tensor in parts.items()},
    }


def _read_state(tensors: LayerTensors, kind: str) -> dict[str, Any]:
    data = tensors.take(STATE + kind, (torch.uint8,), (None,))
    try:
        state = json.loads(data.numpy().tobytes())
        rows, columns = state["shape"]
        sizes_are_valid = all(type(size) is int and size > 0 for size in (rows, columns, state["blocksize"]))
        nesting = state.get("nested_blocksize", NESTED_BLOCK), type(state.get("nested_offset", 0.0))
        if (
            sizes_are_valid
            and state["blocksize"] in BLOCK_SIZES
            and state["quant_type"] == kind
            and nesting == (NESTED_BLOCK, float)
        ):
            return state
    except (LookupError, TypeError, ValueError):
        pass
    raise tensors.fault(STATE + kind, f"is not a valid description of an {kind} weight")


def _read_int8(tensors: LayerTensors) -> StoredWeight:
    codes = tensors.take("weight", (torch.int8,), (None, None))
    scales = tensors.take("SCB", FLOAT32, (len(codes),))
    if "weight_format" in tensors and tensors.take("weight_format", (torch.uint8,), ()) != 0:
        raise tensors.fault("weight_format", "names a layout other than row-major")
    spec = WeightSpec(len(codes), codes.shape[1], 8, "int", (1, codes.shape[1]))
    return StoredWeight(spec, lambda: QuantizedWeight(spec, codes.view(torch.uint8) ^ 0x80, scales[:, None] / 127))
