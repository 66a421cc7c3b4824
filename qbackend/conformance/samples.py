"""Random weights and tiny models, made in memory from torch's current seed."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.core.packing import pack_codes
from qbackend.core.scales import ScaleSpec
from qbackend.core.weights import E2M1_VALUES, NF4_VALUES, QuantizedWeight, ValueMap, WeightSpec
from qbackend.nn.expert_layout import projections
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.stack import QuantizedStack
from qbackend.nn.tree import dense_weight, quantized_layers

SpecFor = Callable[[int, int], WeightSpec]  # an encoding: the spec for (out_features, in_features)

# What checkpoints hold beyond what the built-in quantizers make, and one of each of those.
ENCODINGS: dict[str, SpecFor] = {
    "nf4": lambda rows, columns: WeightSpec(rows, columns, 4, NF4_VALUES, (1, 64), wraps=columns % 64 != 0),
    "int4-zeros": lambda rows, columns: WeightSpec(rows, columns, 4, "int", (1, 128), has_zeros=True),
    "int8": lambda rows, columns: WeightSpec(rows, columns, 8, "int", (1, 128)),
    "int8-zeros-32": lambda rows, columns: WeightSpec(rows, columns, 8, "int", (1, 32), has_zeros=True),
    "fp8-channel": lambda rows, columns: WeightSpec(rows, columns, 8, "e4m3", (1, columns)),
    "fp8-block": lambda rows, columns: WeightSpec(rows, columns, 8, "e4m3", (128, 128)),
    "fp8-inputs": lambda rows, columns: WeightSpec(rows, columns, 8, "e4m3", (rows, columns), fp8_inputs=True),
}

_HALF = ScaleSpec("float16")
_TWO_LEVEL = ScaleSpec("int8", 256, "float16")
_CUBES = tuple((torch.linspace(-1, 1, 256, device="cpu") ** 3).tolist())


def _in_groups(bits: int, values: ValueMap, width: int, scales: ScaleSpec) -> SpecFor:
    offsets = scales if values == "uint" else None
    return lambda rows, columns: WeightSpec(rows, columns, bits, values, (1, width), scales=scales, offsets=offsets)


def _nvfp4(rows: int, columns: int, divides: bool) -> WeightSpec:
    return WeightSpec(rows, columns, 4, E2M1_VALUES, (1, 16), scales=ScaleSpec("e4m3", columns, divides=divides))


def _double_nf4(rows: int, columns: int) -> WeightSpec:
    return replace(ENCODINGS["nf4"](rows, columns), scales=ScaleSpec(_CUBES, 256 * 64, flat=True))


# Those that need some of `WEIGHT_FEATURES`, named after the formats that have them.
COMPACT_ENCODINGS: dict[str, SpecFor] = {
    "q4_0": _in_groups(4, "int", 32, _HALF),
    "q4_1": _in_groups(4, "uint", 32, _HALF),
    "q5_0": _in_groups(5, "int", 32, _HALF),
    "q5_1": _in_groups(5, "uint", 32, _HALF),
    "q8_0": _in_groups(8, "int", 32, _HALF),
    "q4_k": _in_groups(4, "uint", 32, _TWO_LEVEL),
    "q5_k": _in_groups(5, "uint", 32, _TWO_LEVEL),
    "q6_k": _in_groups(6, "int", 16, _TWO_LEVEL),
    "iq4_nl": _in_groups(4, NF4_VALUES, 32, _HALF),
    "iq4_xs": _in_groups(4, NF4_VALUES, 32, _TWO_LEVEL),
    "int4-bfloat16": _in_groups(4, "int", 128, ScaleSpec("bfloat16")),
    "mxfp4": _in_groups(4, E2M1_VALUES, 32, ScaleSpec("e8m0")),
    "nvfp4": partial(_nvfp4, divides=False),
    "nvfp4-divided": partial(_nvfp4, divides=True),
    "nf4-double": _double_nf4,
}


def random_weight(spec: WeightSpec) -> QuantizedWeight:
    """A random weight with every finite code, and scales of both signs that differ from block to block."""
    table = spec.table()
    half = 2 ** (spec.bits - 1)
    codes = torch.randint(2**spec.bits, (spec.rows, spec.columns), dtype=torch.uint8)
    codes[table.isnan()[codes.long()]] = 0
    tensors = _random_scales(spec, "scales", spec.scales, 0.1 / float(table.nan_to_num().abs().max()))
    if spec.offsets:
        tensors |= _random_scales(spec, "offsets", spec.offsets, 0.05)
    if spec.has_zeros:
        tensors["zeros"] = torch.randint(-half, half, spec.scale_shape, dtype=torch.int8)
    return QuantizedWeight(spec, pack_codes(codes, spec.bits), extras={}, **tensors)


def _random_scales(spec: WeightSpec, name: str, encoding: ScaleSpec, size: float) -> dict[str, Tensor]:
    """The tensors of a weight's scales or offsets, which come to about `size`."""
    if not encoding.is_8_bit:
        # Float16 numbers, which every format can store.
        return {name: (torch.randn(spec.scale_shape) * size).half().to(encoding.dtype)}
    magnitudes = encoding.table().abs()
    largest = magnitudes.nan_to_num().max() if encoding.super_block else 2 * size
    is_usable = (magnitudes <= largest) & (magnitudes >= largest / 256)
    codes = is_usable.nonzero().flatten().to(torch.uint8)
    tensors = {name: codes[torch.randint(len(codes), spec.scale_shape)].view(encoding.dtype)}
    if encoding.super_block:
        dtype, shape = spec.layouts()[f"super_{name}"]
        factors = (1 + torch.rand(shape)) * torch.randn(shape).sign() * size / largest
        tensors[f"super_{name}"] = (1 / factors if encoding.divides else factors).to(dtype)
    if encoding.flat:
        tensors["scale_constant"] = torch.randn(1) * size
    return tensors


VOCABULARY = 203
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_DECODER = {
    **_SMALL,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
}
_ROUTED = {**_DECODER, "num_experts_per_tok": 2}
# Each kind's class in transformers, and its config.
TINY: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": 48}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 64}),
    "phi3": ("Phi3ForCausalLM", {**_DECODER, "hidden_size": 192, "num_attention_heads": 2}),
    "gemma2": ("Gemma2ForCausalLM", {**_DECODER, "head_dim": 32, "sliding_window": 8}),
    "mixtral": ("MixtralForCausalLM", {**_ROUTED, "num_local_experts": 4}),
    "qwen3moe": ("Qwen3MoeForCausalLM", {**_ROUTED, "num_experts": 8, "moe_intermediate_size": 64}),
    "gpt2": ("GPT2LMHeadModel", {**_SMALL, "hidden_size": 100, "n_positions": 128}),
    "gptneo": (
        "GPTNeoForCausalLM",
        {**_SMALL, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 9},
    ),
    "opt": ("OPTForCausalLM", {**_SMALL, "ffn_dim": 131}),
    "bert": ("BertForMaskedLM", {**_SMALL, "intermediate_size": 77}),
    "t5": (
        "T5ForConditionalGeneration",
        {**_SMALL, "d_ff": 96, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
}


def tiny_model(kind: str, **changes: Any) -> PreTrainedModel:
    """A two-layer model of one of the kinds in `TINY`, with random weights. `changes` override its config."""
    name, settings = TINY[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**{**settings, **changes})).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start at 0 and gains at 1, which would hide their misuse
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def tokens(sequences: int = 2, count: int = 16) -> Tensor:
    """Random token ids for a tiny model, the same on every call, with no special tokens."""
    return torch.randint(3, VOCABULARY, (sequences, count), generator=torch.Generator().manual_seed(count))


def dequantized_model(dense: nn.Module, loaded: nn.Module) -> nn.Module:
    """A float32 copy of `dense` that holds the dequantized weights of `loaded`."""
    clone = copy.deepcopy(dense).float().requires_grad_(False)
    stacks = projections(clone)
    for name, layer in quantized_layers(loaded).items():
        if isinstance(layer, QuantizedLinear):
            dense_weight(clone.get_submodule(name)).copy_(layer.quantized_weight().to("cpu").decode())
        elif isinstance(layer, QuantizedStack):
            for view, weight in zip(stacks[name].dense(), layer.weights(), strict=True):
                view.copy_(weight if isinstance(weight, Tensor) else weight.to("cpu").decode())
    return clone
