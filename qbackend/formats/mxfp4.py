"""The `mxfp4` method of GPT-OSS, whose experts alone are quantized. It is read and written.

A layer's experts are stacked, and in `gate_up_proj` the outputs of gate and up alternate:

    gate_up_proj_blocks, down_proj_blocks   uint8   [experts, out_features, in_features / 32, 16]
    gate_up_proj_scales, down_proj_scales   uint8   [experts, out_features, in_features / 32]

fp4.py describes the bytes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qbackend.formats import fp4
from qbackend.formats.common import layer_with_suffix
from qbackend.plugin import Config, Format, LayerTensors, QuantizedWeight, StoredWeight, Written

PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
BLOCK_BYTES = fp4.MXFP4_BLOCK // 2
# In `extras`, since only GPT-OSS's experts can be written so, and nothing else about a weight tells them.
MARK = "gpt_oss"


class MXFP4Format(Format):
    """Reads and writes checkpoints whose `quant_method` is `mxfp4`."""

    name = "mxfp4"
    features = fp4.FEATURES

    def unstack(self, tensors: LayerTensors) -> dict[str, Tensor]:
        views = {}
        for parameter, layers in PROJECTIONS.items():
            if f"{parameter}_blocks" not in tensors and f"{parameter}_scales" not in tensors:
                continue
            blocks = tensors.take(f"{parameter}_blocks", fp4.UINT8, (None, None, None, BLOCK_BYTES))
            scales = tensors.take(f"{parameter}_scales", fp4.UINT8, blocks.shape[:-1])
            if blocks.shape[1] % len(layers):
                raise tensors.fault(f"{parameter}_blocks", "has an odd number of outputs for its gate and up")
            for expert in range(len(blocks)):
                for first_row, layer in enumerate(layers):
                    rows = slice(first_row, None, len(layers))
                    views[f"{expert}.{layer}.blocks"] = blocks[expert, rows].flatten(1)
                    views[f"{expert}.{layer}.scales"] = scales[expert, rows]
        return views

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        return layer_with_suffix(key, "blocks")

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        stored = fp4.read_mxfp4(tensors, "blocks", "scales")
        extras = {MARK: torch.tensor(True, device="cpu")}
        return StoredWeight(stored.spec, lambda: replace(stored.read(), extras=extras))

    def refusal(self, weights: Mapping[str, QuantizedWeight]) -> str | None:
        if any(MARK not in weight.extras or fp4.kind_of(weight) != "mxfp4" for weight in weights.values()):
            return "holds only the experts of GPT-OSS"
        return None

    def write(self, weights: Mapping[str, QuantizedWeight], dense: Sequence[str], dtype: torch.dtype) -> Written:
        by_module: dict[str, set[int]] = defaultdict(set)
        for name in weights:
            module, expert, _ = name.rsplit(".", 2)
            by_module[module].add(int(expert))
        tensors = {}
        for module, experts in by_module.items():
            for parameter, layers in PROJECTIONS.items():
                members = [[weights[f"{module}.{expert}.{layer}"] for layer in layers] for expert in sorted(experts)]
                blocks = fp4.swap_halves(_interleaved(members, "codes"))
                tensors[f"{module}.{parameter}_blocks"] = blocks.unflatten(2, (-1, BLOCK_BYTES))
                tensors[f"{module}.{parameter}_scales"] = _interleaved(members, "scales")
        return Written(tensors, {"quant_method": self.name, "modules_to_not_convert": list(dense)})


def _interleaved(experts: list[list[QuantizedWeight]], name: str) -> Tensor:
    """One tensor of every expert, stacked, with the rows of each expert's weights alternating."""
    return torch.stack([torch.stack([each.tensors()[name] for each in own], dim=1).flatten(0, 1) for own in experts])
