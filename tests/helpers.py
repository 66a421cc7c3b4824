"""Random weights, tiny models, and dense twins to compare with."""

import copy

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from qbackend.experts import split_experts
from qbackend.plugin import QuantizedWeight, WeightSpec, pack_codes
from qbackend.quantizers.nf4 import NF4_VALUES
from qbackend.structure import quantized_layers, shallow_copy

QUANTS = ["nf4", "int8-gptq", "fp8"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
VOCABULARY = 203

# Bits, value map, block (with None for the whole side), and whether there are zero points.
ENCODINGS = {
    "nf4": (4, NF4_VALUES, (1, 64), False),
    "int4-zeros": (4, "int", (1, 128), True),
    "int8": (8, "int", (1, 128), False),
    "int8-zeros-32": (8, "int", (1, 32), True),
    "fp8-channel": (8, "e4m3", (1, None), False),
    "fp8-block": (8, "e4m3", (128, 128), False),
}


def random_weight(encoding, rows, columns):
    """Uses every finite code, and scales of both signs that differ from block to block."""
    bits, values, (height, width), has_zeros = ENCODINGS[encoding]
    wraps = encoding == "nf4" and columns % width != 0
    spec = WeightSpec(rows, columns, bits, values, (height, width or columns), wraps, has_zeros)
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8)
    if values == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0
    scales = torch.randn(spec.scale_shape) * 0.1 / spec.table().nan_to_num().abs().max()
    half = 2 ** (bits - 1)
    zeros = torch.randint(-half, half, spec.scale_shape, dtype=torch.int8) if has_zeros else None
    return QuantizedWeight(spec, pack_codes(codes, bits), scales, zeros)


_SMALL = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
_DECODER = {
    **_SMALL, "hidden_size": 128, "intermediate_size": 192, "num_key_value_heads": 2, "max_position_embeddings": 2048,
    "initializer_range": 0.08,
}  # fmt: skip
_ROUTED = {**_DECODER, "num_experts_per_tok": 2}
TINY = {
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": 48}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 64}),
    "phi3": ("Phi3ForCausalLM", {**_DECODER, "hidden_size": 192, "num_attention_heads": 2}),
    "mixtral": ("MixtralForCausalLM", {**_ROUTED, "num_local_experts": 4}),
    "qwen3moe": ("Qwen3MoeForCausalLM", {**_ROUTED, "num_experts": 8, "moe_intermediate_size": 64}),
    "gpt2": ("GPT2LMHeadModel", {**_SMALL, "hidden_size": 100, "n_positions": 128}),
    "opt": ("OPTForCausalLM", {**_SMALL, "ffn_dim": 131}),
    "bert": ("BertForMaskedLM", {**_SMALL, "intermediate_size": 77}),
    "t5": (
        "T5ForConditionalGeneration",
        {**_SMALL, "d_ff": 96, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
}
FUSED = ["llama", "mistral", "qwen2", "qwen3", "phi3"]


def tiny_model(kind, **changes):
    name, settings = TINY[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**{**settings, **changes})).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start at 0 and gains at 1, which would hide their misuse
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def tokens(sequences=2, count=16):
    return torch.randint(3, VOCABULARY, (sequences, count), generator=torch.Generator().manual_seed(count))


def decoded_twin(dense, loaded):
    """The stock float32 model on the CPU, holding what the reference decoder makes of `loaded`'s codes."""
    twin = copy.deepcopy(dense).float().requires_grad_(False)
    views = split_experts(shallow_copy(twin))
    for name, layer in quantized_layers(loaded).items():
        weight, target = layer.quantized_weight().to("cpu").decode(), views.get_submodule(name)
        target.weight.copy_(weight.T if isinstance(target, Conv1D) else weight)
    return twin


@torch.no_grad()
def logits(model, ids, **inputs):
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    inputs = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return model(ids.to(model.device), **inputs).logits.float().cpu()


def relative_error(actual, expected):
    """Of the worst row."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


# For a whole tiny model's logits: a few dozen roundings of the dtype's last place.
MODEL_ERROR = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
