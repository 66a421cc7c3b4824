"""Describes each architecture that the fused step covers, by reference to its modules' own weights.

The annotations name one class of each family. The others have the same attributes, except where the code looks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from qbackend.core.fused_ops import Attention, Block, Decoder, Norm, NotCoveredError, Routed
from qbackend.nn.experts import Experts, linear_from_weight

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from transformers.models.gpt2.modeling_gpt2 import GPT2Block, GPT2LMHeadModel
    from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoAttention
    from transformers.models.llama.modeling_llama import (
        LlamaDecoderLayer,
        LlamaForCausalLM,
        LlamaMLP,
        LlamaRMSNorm,
        LlamaRotaryEmbedding,
    )
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
RESCALING_ROPE_TYPES = ("dynamic", "longrope")  # their frequencies change once a sequence is long
SILU_CLASSES = ("SiLUActivation", "SiLU")
TANH_GELU_CLASSES = ("NewGELUActivation", "GELUTanh", "PytorchGELUTanh")


def rotary_frequencies(model: nn.Module) -> Tensor | None:
    """The frequencies that a Llama-like model's modules would use now for a short sequence. None for other models."""
    # Through `_modules`, since this runs on every forward and `nn.Module.__getattr__` is slow.
    body = model._modules.get("model")
    if body is None or type(model).__name__ not in DESCRIBERS:
        return None
    rotary = body._modules.get("rotary_emb")
    if not hasattr(rotary, "inv_freq"):
        return None
    return _short_sequence_frequencies(cast("LlamaRotaryEmbedding", rotary))


def _short_sequence_frequencies(rotary: LlamaRotaryEmbedding) -> Tensor:
    rope_type = getattr(rotary, "rope_type", None)
    is_stretched = rope_type == "dynamic" and rotary.max_seq_len_cached > rotary.original_max_seq_len
    if is_stretched or rope_type == "longrope":
        return cast(Tensor, rotary.original_inv_freq)
    return cast(Tensor, rotary.inv_freq)


def _require_class(module: object, names: tuple[str, ...]) -> None:
    if type(module).__name__ not in names:
        raise NotCoveredError(f"the fused step does not support {type(module).__name__} in place of {names[0]}")


def _describe_llama(model: LlamaForCausalLM) -> Decoder:
    body = model.model
    rotary = body.rotary_emb
    if rotary.rope_type not in (*FIXED_ROPE_TYPES, *RESCALING_ROPE_TYPES):
        raise NotCoveredError(f"the fused step does not support {rotary.rope_type!r} rotary embeddings")
    frequencies = _short_sequence_frequencies(rotary)
    layers = cast("list[LlamaDecoderLayer]", list(body.layers))
    if any(layer.self_attn.head_dim != 2 * len(frequencies) for layer in layers):
        raise NotCoveredError("the fused step does not support partial rotary embeddings")
    return Decoder(
        embedding=body.embed_tokens.weight,
        blocks=tuple(_llama_block(layer, model.config) for layer in layers[: model.config.num_hidden_layers]),
        norm=_rms_norm(body.norm),
        head=model.lm_head,
        frequencies=frequencies,
        rotary_gain=rotary.attention_scaling,
        longest=_llama_max_seq_len(model, layers),
    )


def _llama_max_seq_len(model: LlamaForCausalLM, layers: list[LlamaDecoderLayer]) -> int | None:
    """The length past which transformers' KV cache starts to drop tokens, or its rotary embedding to rescale."""
    config = model.config
    limits = [getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)]
    limits += [getattr(layer.self_attn, "sliding_window", None) for layer in layers]
    if model.model.rotary_emb.rope_type in RESCALING_ROPE_TYPES:
        rope_parameters = getattr(config, "rope_parameters", None) or {}
        limits += [
            config.max_position_embeddings,
            rope_parameters.get("original_max_position_embeddings"),
            getattr(config, "original_max_position_embeddings", None),
        ]
    return min((limit for limit in limits if limit), default=None)


def _llama_block(layer: LlamaDecoderLayer, config: PretrainedConfig) -> Block:
    attention = layer.self_attn
    merged_qkv = getattr(attention, "qkv_proj", None)  # Phi-3
    query_norm = getattr(attention, "q_norm", None)  # Qwen3
    key_norm = getattr(attention, "k_norm", None)
    mlp = getattr(layer, "block_sparse_moe", None) or layer.mlp
    if hasattr(mlp, "experts"):
        up, down = _mixture_of_experts(cast("MixtralSparseMoeBlock", mlp))
    else:
        up, down = _gated_mlp(mlp)
    return Block(
        attention_norm=_rms_norm(layer.input_layernorm),
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj) if merged_qkv is None else (merged_qkv,),
        attention=Attention(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=attention.head_dim,
            scale=attention.scaling,
            query_norm=None if query_norm is None else _rms_norm(query_norm),
            key_norm=None if key_norm is None else _rms_norm(key_norm),
        ),
        out=attention.o_proj,
        mlp_norm=_rms_norm(layer.post_attention_layernorm),
        up=up,
        down=down,
    )


def _rms_norm(module: LlamaRMSNorm) -> Norm:
    return Norm(weight=module.weight, eps=module.variance_epsilon)


def _gated_mlp(mlp: LlamaMLP) -> tuple[tuple[nn.Linear, ...], nn.Linear | Routed]:
    """A block's `up` and `down`. Phi-3 merges the gate and up projections, and has its own name for the activation."""
    _require_class(getattr(mlp, "activation_fn", None) or mlp.act_fn, SILU_CLASSES)
    merged = getattr(mlp, "gate_up_proj", None)
    up = (mlp.gate_proj, mlp.up_proj) if merged is None else (merged,)
    return up, mlp.down_proj


def _mixture_of_experts(moe: MixtralSparseMoeBlock) -> tuple[tuple[nn.Linear, ...], nn.Linear | Routed]:
    """A block's `up` and `down`, which here are the router and the experts."""
    experts: nn.Module = moe.experts
    stacks = experts.stacked_state().stacks if isinstance(experts, Experts) else ()
    if not stacks or any("order" in stack.packed for stack in stacks):
        raise NotCoveredError("the fused step needs transformers 5's experts, quantized alike with no column order")
    _require_class(experts.activation, SILU_CLASSES)
    gate, up, down = stacks
    router = moe.gate
    normalizes = getattr(router, "norm_topk_prob", True)
    routed = Routed(gate=gate, up=up, down=down, choices=router.top_k, normalizes=normalizes)
    return (linear_from_weight(router.weight),), routed


def _describe_gpt(model: GPT2LMHeadModel) -> Decoder:
    body = model.transformer
    config = model.config
    head_size = config.hidden_size // config.num_attention_heads
    if getattr(config, "add_cross_attention", False) or head_size % 2:
        raise NotCoveredError("the fused step does not support cross-attention or odd head sizes")
    layers = cast("list[GPT2Block]", list(body.h))
    return Decoder(
        embedding=body.wte.weight,
        blocks=tuple(_gpt_block(layer, index, config) for index, layer in enumerate(layers)),
        norm=_layer_norm(body.ln_f),
        head=model.lm_head,
        frequencies=torch.zeros(head_size // 2, device="cpu"),  # no rotary embedding: a rotation by zero is exact
        rotary_gain=1.0,
        longest=len(body.wpe.weight),
        position_embedding=body.wpe.weight,
    )


def _gpt_block(layer: GPT2Block, index: int, config: PretrainedConfig) -> Block:
    _require_class(layer.mlp.act, TANH_GELU_CLASSES)
    heads = config.num_attention_heads
    head_size = config.hidden_size // heads
    sliding_window = None
    qkv: tuple[nn.Linear, ...]
    if hasattr(layer.attn, "attention"):
        neo = cast("GPTNeoAttention", layer.attn)
        qkv = (neo.attention.q_proj, neo.attention.k_proj, neo.attention.v_proj)
        out = neo.attention.out_proj
        scale = 1.0
        if neo.attention_type == "local":
            sliding_window = config.window_size
    else:
        # Loading has replaced GPT-2's `Conv1D` layers with linear ones, here and in the MLP.
        qkv = (cast(nn.Linear, layer.attn.c_attn),)
        out = cast(nn.Linear, layer.attn.c_proj)
        scale = _gpt2_attention_scale(layer, index, head_size)
    return Block(
        attention_norm=_layer_norm(layer.ln_1),
        qkv=qkv,
        attention=Attention(heads=heads, kv_heads=heads, head_size=head_size, scale=scale, window=sliding_window),
        out=out,
        mlp_norm=_layer_norm(layer.ln_2),
        up=(cast(nn.Linear, layer.mlp.c_fc),),
        down=cast(nn.Linear, layer.mlp.c_proj),
        activation="gelu",
    )


def _gpt2_attention_scale(layer: GPT2Block, index: int, head_size: int) -> float:
    scale = head_size**-0.5 if layer.attn.scale_attn_weights else 1.0
    if layer.attn.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    return getattr(layer.attn, "scaling", scale)  # transformers 5 works it out once


def _layer_norm(module: nn.LayerNorm) -> Norm:
    return Norm(weight=module.weight, eps=module.eps, bias=module.bias)


# By class name. Each function takes a model of that class.
DESCRIBERS: dict[str, Callable[[Any], Decoder]] = {
    "GPT2LMHeadModel": _describe_gpt,
    "GPTNeoForCausalLM": _describe_gpt,
    "LlamaForCausalLM": _describe_llama,
    "MistralForCausalLM": _describe_llama,
    "MixtralForCausalLM": _describe_llama,
    "Phi3ForCausalLM": _describe_llama,
    "Qwen2ForCausalLM": _describe_llama,
    "Qwen3ForCausalLM": _describe_llama,
    "Qwen3MoeForCausalLM": _describe_llama,
}
