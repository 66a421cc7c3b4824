"""The `fp8` method of DeepSeek and Qwen: e4m3 weights, with a scale for each block or for the tensor."""

import torch
from torch import Tensor

from qbackend.formats.common import refuse_unless
from qbackend.plugin import (
    SCALE_DTYPES,
    CheckpointError,
    Config,
    Format,
    LayerTensors,
    QuantizedWeight,
    StoredWeight,
    WeightSpec,
)

SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


def _block(config: Config) -> tuple[int, int]:
    block = config.get("weight_block_size") or (128, 128)
    if not isinstance(block, list | tuple) or [type(size) is int and size > 0 for size in block] != [True, True]:
        raise CheckpointError(f"Its weight_block_size is {block!r}, and must be two positive integers.")
    return block[0], block[1]


class FP8Format(Format):
    name = "fp8"

    def check_config(self, config: Config) -> None:
        refuse_unless(config, "fmt", None, "e4m3")
        refuse_unless(config, "expert_dtype", None, "fp8")
        refuse_unless(config, "weight_scale_semantics", None, "inverse")
        _block(config)

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        name, _, part = key.rpartition(".")
        return (
            name if part == "weight_scale_inv" or (part == "weight" and tensor.dtype == torch.float8_e4m3fn) else None
        )

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        codes = tensors.take("weight", (torch.float8_e4m3fn,), (None, None))
        part = next((name for name in SCALE_NAMES if name in tensors), SCALE_NAMES[0])
        stored, (rows, columns) = tensors.take(part, (*SCALE_DTYPES, *EXPONENT_DTYPES)), codes.shape
        block = _block(config)
        if not config.get("weight_block_size") and stored.shape in ((), (1,), (1, 1), (rows,), (rows, 1)):
            block = (rows if stored.numel() == 1 else 1, columns)
            stored = stored.reshape(-1, 1)
        # Edge blocks are short, so the block size can come only from the config.
        spec = WeightSpec(rows, columns, 8, "e4m3", block)
        tensors.require_shape(part, stored, spec.scale_shape)
        tensors.discard("input_scale", "activation_scale", "qscale_act")

        def read() -> QuantizedWeight:
            scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype in EXPONENT_DTYPES else stored).float()
            # Despite its name the scale multiplies, except in GPTQModel's files, which say so.
            inverted = config.get("weight_scale_semantics") == "inverse"
            return QuantizedWeight(spec, codes.view(torch.uint8), scales.reciprocal() if inverted else scales)

        return StoredWeight(spec, read)
