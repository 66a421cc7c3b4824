"""The `fp8` method of DeepSeek and Qwen: e4m3 weights. It is read, and never written.

A layer's tensors:

    weight             float8_e4m3fn   [out_features, in_features]
    weight_scale_inv   float or e8m0   [ceil(out_features / block[0]), ceil(in_features / block[1])]

The block is the config's `weight_block_size`. Without one, there is a scale for the whole tensor, for each output,
or for each 128 x 128 block. Other tools give the scale other names. A weight is `code * scale`.
"""

import torch
from torch import Tensor

from qbackend.formats.common import is_positive_int, layer_with_suffix, refuse_unless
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
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # of scales that are stored as powers of two
DEFAULT_BLOCK = (128, 128)


class FP8Format(Format):
    """Reads checkpoints whose `quant_method` is `fp8`."""

    name = "fp8"

    def check_config(self, config: Config) -> None:
        refuse_unless(config, "fmt", None, "e4m3")
        refuse_unless(config, "expert_dtype", None, "fp8")
        refuse_unless(config, "weight_scale_semantics", None, "inverse")
        _configured_block(config)  # raises if it is malformed

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        if tensor.dtype == torch.float8_e4m3fn:
            return layer_with_suffix(key, "weight_scale_inv", "weight")
        return layer_with_suffix(key, "weight_scale_inv")

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        codes = tensors.take("weight", (torch.float8_e4m3fn,), (None, None))
        rows, columns = codes.shape
        scale_name = next((name for name in SCALE_NAMES if name in tensors), SCALE_NAMES[0])
        scales = tensors.take(scale_name, (*SCALE_DTYPES, *EXPONENT_DTYPES))
        # Edge blocks are short, so the size of a 2-D block can come only from the config.
        block = _configured_block(config)
        is_per_tensor_or_output = scales.shape in ((), (1,), (1, 1), (rows,), (rows, 1))
        if is_per_tensor_or_output and not config.get("weight_block_size"):
            block = (rows, columns) if scales.numel() == 1 else (1, columns)
            scales = scales.reshape(-1, 1)
        spec = WeightSpec(rows, columns, bits=8, values="e4m3", block=block)
        tensors.require_shape(scale_name, scales, spec.scale_shape)
        tensors.discard("input_scale", "activation_scale", "qscale_act")

        def read() -> QuantizedWeight:
            return QuantizedWeight(spec, codes=codes.view(torch.uint8), scales=_float_scales(config, scales))

        return StoredWeight(spec, read)


def _configured_block(config: Config) -> tuple[int, int]:
    block = config.get("weight_block_size") or DEFAULT_BLOCK
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(is_positive_int(size) for size in block):
        raise CheckpointError(f"Its weight_block_size is {block!r}, and must be two positive integers.")
    return block[0], block[1]


def _float_scales(config: Config, scales: Tensor) -> Tensor:
    """The float32 numbers that the codes are multiplied by."""
    if scales.dtype in EXPONENT_DTYPES:
        scales = scales.view(torch.float8_e8m0fnu)
    # Despite its name, `weight_scale_inv` multiplies, except in GPTQModel's files, which say so.
    if config.get("weight_scale_semantics") == "inverse":
        return scales.float().reciprocal()
    return scales.float()
