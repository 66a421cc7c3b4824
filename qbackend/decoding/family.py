"""Recognizes the models that the fused step computes exactly as their modules do."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from qbackend import compat
from qbackend.decoding.operations import Attention, Block, Decoder, Norm
from qbackend.layer import QuantizedLinear

FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Phi3ForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
PLAIN_MODULES = (QuantizedLinear, nn.Linear, nn.Embedding, nn.ModuleList, nn.Dropout, nn.SiLU)
FIXED_ROTARY = ("default", "linear", "llama3", "yarn")


def in_family(model: nn.Module) -> bool:
    return type(model).__name__ in FAMILY and type(model).__module__.startswith("transformers.models.")


def _is_hooked(module: nn.Module) -> bool:
    own_forward = vars(module).get("forward")
    if own_forward is not None and getattr(own_forward, "__func__", None) is not type(module).forward:
        return True
    return bool(module._forward_pre_hooks) or not all(map(compat.is_output_recorder, module._forward_hooks.values()))


def is_watched(modules: list[nn.Module]) -> bool:
    """Whether anything counts on these modules being called: a hook, training mode or autograd."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    parameters = (tensor for module in modules for tensor in module._parameters.values() if tensor is not None)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in parameters):
        return True
    return any(module.training or _is_hooked(module) for module in modules)


def fingerprint(modules: list[nn.Module]) -> list[int]:
    """Changes when a module or a tensor is replaced or moved."""
    marks: list[int] = []
    for module in modules:
        marks += map(id, module._modules.values())
        for table in (module._parameters, module._buffers):
            marks += [tensor.data_ptr() for tensor in table.values() if tensor is not None]
    return marks


def refusal(model: Any) -> str | None:
    if not in_family(model):
        return f"{type(model).__name__} is not in the Llama family"
    for name, module in model.named_modules():
        kind = type(module)
        if kind not in PLAIN_MODULES and kind.__module__ not in (type(model).__module__, "transformers.activations"):
            return f"{name} is a {kind.__module__}.{kind.__name__}"
    places = {(tensor.device, tensor.dtype, tensor.is_contiguous()) for tensor in model.parameters()}
    places |= {(layer.device, layer.dtype, True) for layer in model.modules() if isinstance(layer, QuantizedLinear)}
    if places != {(model.device, model.dtype, True)}:
        return "the weights are not all contiguous, of one dtype, and on one device"
    if any(isinstance(layer, QuantizedLinear) and layer.spec.fp8_inputs for layer in model.modules()):
        return "it does not round activations to FP8"
    config, rotary = model.config, model.model.rotary_emb
    if config.hidden_act != "silu" or not getattr(config, "is_causal", True):
        return "it covers causal attention with SiLU"
    if rotary.rope_type not in (*FIXED_ROTARY, "dynamic", "longrope"):
        return f"it has no {rotary.rope_type!r} rotary embedding"
    if any(2 * len(rotary.inv_freq) != block.self_attn.head_dim for block in model.model.layers):
        return "it has no partial rotary embedding"
    return None if _shapes_agree(describe(model)) else "the layers' shapes are not the ones that the config implies"


def longest_sequence(model: Any) -> float:
    """Beyond this a sliding window starts to cut, or the rotary embedding to rescale, and the modules take over."""
    config, kind = model.config, model.model.rotary_emb.rope_type
    limits = [getattr(config, "sliding_window", None)]
    if kind not in FIXED_ROTARY:
        rope = getattr(config, "rope_parameters", None) or {}
        limits += [config.max_position_embeddings, rope.get("original_max_position_embeddings")]
        limits += [getattr(config, "original_max_position_embeddings", None)]
    return min(filter(None, limits), default=float("inf"))


def describe(model: Any) -> Decoder:
    def norm(module: Any) -> Any:
        return module and Norm(module.weight, module.variance_epsilon)

    def block(module: Any) -> Block:
        attention, mlp, config = module.self_attn, module.mlp, model.config
        head_norms = (norm(getattr(attention, name, None)) for name in ("q_norm", "k_norm"))
        merged = hasattr(attention, "qkv_proj")
        return Block(
            norm(module.input_layernorm),
            (attention.qkv_proj,) if merged else (attention.q_proj, attention.k_proj, attention.v_proj),
            Attention(
                config.num_attention_heads,
                config.num_key_value_heads,
                attention.head_dim,
                attention.scaling,
                *head_norms,
            ),
            attention.o_proj,
            norm(module.post_attention_layernorm),
            (mlp.gate_up_proj,) if merged else (mlp.gate_proj, mlp.up_proj),
            mlp.down_proj,
        )

    body = model.model
    blocks = tuple(map(block, body.layers[: model.config.num_hidden_layers]))
    return Decoder(body.embed_tokens.weight, blocks, norm(body.norm), model.lm_head)


def _shapes_agree(decoder: Decoder) -> bool:
    """The operations index by these shapes without looking, and users can edit a model after loading it."""
    hidden = decoder.embedding.shape[1]

    def takes(layers: tuple[nn.Linear, ...], inputs: int, outputs: int) -> bool:
        return sum(layer.out_features for layer in layers) == outputs and all(
            layer.weight.shape == (layer.out_features, inputs)
            and layer.in_features == inputs
            and (layer.bias is None or layer.bias.shape == (layer.out_features,))
            for layer in layers
        )

    def agrees(block: Block) -> bool:
        heads, kv_heads, size = block.attention.heads, block.attention.kv_heads, block.attention.head_size
        head_norms = filter(None, (block.attention.query_norm, block.attention.key_norm))
        return (
            heads % kv_heads == 0
            and all(norm.weight.shape == (size,) for norm in head_norms)
            and block.attention_norm.weight.shape == block.mlp_norm.weight.shape == (hidden,)
            and takes(block.qkv, hidden, (heads + 2 * kv_heads) * size)
            and takes((block.out,), heads * size, hidden)
            and takes(block.gate_up, hidden, 2 * block.down.in_features)
            and takes((block.down,), block.gate_up[0].out_features * len(block.gate_up) // 2, hidden)
        )

    ends_agree = decoder.norm.weight.shape == (hidden,) and takes((decoder.head,), hidden, decoder.head.out_features)
    return ends_agree and len(decoder.blocks) > 0 and all(map(agrees, decoder.blocks))
