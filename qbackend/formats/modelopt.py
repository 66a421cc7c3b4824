"""NVIDIA's Model Optimizer: NVFP4, which is read and written, and FP8, which is only read.

                     NVFP4                                      FP8
    weight           uint8, as fp4.py describes                 float8_e4m3fn
    weight_scale     float8_e4m3fn, for each 16 columns         float32, for the tensor or for each output
    weight_scale_2   float32, by which those are multiplied

One checkpoint may mix the two. Its settings are in config.json, or in older ones only in hf_quant_config.json.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qbackend.formats import fp4
from qbackend.formats.common import layer_with_suffix, prefixed, refuse_unless
from qbackend.formats.fp8 import FP8Format
from qbackend.formats.vllm import fusion_caveats
from qbackend.plugin import Config, Format, LayerTensors, QuantizedWeight, StoredWeight, Written

ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION", "NVFP4", "W4A16_NVFP4")
STOCK_CAVEAT = "Stock transformers cannot open Model Optimizer's checkpoints. Open this one with qbackend.load."


class ModelOptFormat(Format):
    """Reads and writes checkpoints whose `quant_method` is `modelopt`."""

    name = "modelopt"
    features = fp4.FEATURES

    def check_config(self, config: Config) -> None:
        refuse_unless(config, "quant_algo", *ALGORITHMS)

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        return layer_with_suffix(key, "weight_scale", "weight_scale_2")

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        if "pre_quant_scale" in tensors:
            raise tensors.fault("pre_quant_scale", "scales the layer's inputs, as AWQ does, which is not supported")
        tensors.discard("input_scale", "output_scale", "k_bias", "v_bias")  # for activations and the KV cache
        if "weight_scale_2" in tensors or config["quant_algo"].endswith("NVFP4"):
            return fp4.read_nvfp4(tensors, "weight", "weight_scale_2", divides=False)
        return FP8Format().read({}, tensors)

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        if any(fp4.kind_of(weight) != "nvfp4" or weight.spec.scales.divides for weight in weights.values()):
            return "is written only for its own NVFP4"
        return None

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        tensors: dict[str, Tensor] = {}
        for name, weight in weights.items():
            own = {
                "weight": fp4.swap_halves(weight.codes),
                "weight_scale": weight.scales.view(torch.float8_e4m3fn),
                "weight_scale_2": fp4.tensor_scale(weight).reshape(()),
            }
            tensors |= prefixed(name, own)
        settings = {"quant_algo": "W4A16_NVFP4", "group_size": fp4.NVFP4_BLOCK}
        config = {"quant_method": self.name, **settings, "ignore": list(dense)}
        own_file = {"quantization": {**settings, "kv_cache_quant_algo": None, "exclude_modules": list(dense)}}
        caveats = [STOCK_CAVEAT, *fusion_caveats(weights, dense)]
        return Written(tensors, config, files={"hf_quant_config.json": own_file}, caveats=caveats)
