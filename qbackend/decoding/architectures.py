"""Describes each architecture that the fused step covers, by reference to its modules' own weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qbackend.decoding.operations import Attention, Block, Decoder, Norm, Routed
from qbackend.experts import Experts, linear_over

FIXED_ROTARY = ("default", "linear", "llama3", "yarn")
TANH_GELU = ("gelu_new", "gelu_pytorch_tanh")


class NotCoveredError(Exception):
    """The model has a setting that the fused step does not compute."""


def _mlp(mlp: Any) -> tuple[tuple[nn.Linear, ...], nn.Linear | Routed]:
    if not hasattr(mlp, "experts"):
        return (mlp.gate_up_proj,) if hasattr(mlp, "gate_up_proj") else (mlp.gate_proj, mlp.up_proj), mlp.down_proj
    stacks = mlp.experts.survey().stacks if isinstance(mlp.experts, Experts) else ()
    if not stacks or any("order" in stack.packed for stack in stacks):
        raise NotCoveredError("it needs transformers 5's experts, all quantized alike and with no column order")
    (gate, up, down), router = stacks, mlp.gate
    return (linear_over(router.weight),), Routed(gate, up, down, router.top_k, getattr(router, "norm_topk_prob", True))


def _llama(model: Any) -> Decoder:
    body, config, rotary = model.model, model.config, model.model.rotary_emb
    if config.hidden_act != "silu":
        raise NotCoveredError(f"it has no {config.hidden_act} activation for this family")
    if rotary.rope_type not in (*FIXED_ROTARY, "dynamic", "longrope"):
        raise NotCoveredError(f"it has no {rotary.rope_type!r} rotary embedding")
    if any(2 * len(rotary.inv_freq) != block.self_attn.head_dim for block in body.layers):
        raise NotCoveredError("it has no partial rotary embedding")

    def norm(module: Any) -> Any:
        return module and Norm(module.weight, module.variance_epsilon)

    def block(module: Any) -> Block:
        attention, merged = module.self_attn, hasattr(module.self_attn, "qkv_proj")
        heads = config.num_attention_heads, config.num_key_value_heads
        head_norms = (norm(getattr(attention, name, None)) for name in ("q_norm", "k_norm"))
        return Block(
            norm(module.input_layernorm),
            (attention.qkv_proj,) if merged else (attention.q_proj, attention.k_proj, attention.v_proj),
            Attention(*heads, attention.head_dim, attention.scaling, *head_norms),
            attention.o_proj,
            norm(module.post_attention_layernorm),
            *_mlp(module.mlp),
        )

    # Beyond these, transformers' cache starts to drop tokens, or the rotary embedding to rescale.
    limits, frequencies = [getattr(config, "sliding_window", None)], rotary.inv_freq
    if rotary.rope_type not in FIXED_ROTARY:
        rope, frequencies = getattr(config, "rope_parameters", None) or {}, rotary.original_inv_freq
        limits += [config.max_position_embeddings, rope.get("original_max_position_embeddings")]
        limits += [getattr(config, "original_max_position_embeddings", None)]
    blocks, longest = (
        tuple(map(block, body.layers[: config.num_hidden_layers])),
        min(filter(None, limits), default=None),
    )
    ends = norm(body.norm), model.lm_head
    return Decoder(body.embed_tokens.weight, blocks, *ends, frequencies, rotary.attention_scaling, longest)


def _gpt(model: Any) -> Decoder:
    body, config = model.transformer, model.config
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    if config.activation_function not in TANH_GELU or getattr(config, "add_cross_attention", False) or size % 2:
        raise NotCoveredError("for this family it covers tanh GELU, even head sizes, and no cross-attention")

    def norm(module: Any) -> Norm:
        return Norm(module.weight, module.eps, module.bias)

    def block(index: int, module: Any) -> Block:
        if neo := getattr(module.attn, "attention", None):
            qkv, out = (neo.q_proj, neo.k_proj, neo.v_proj), neo.out_proj
            scale, window = 1.0, config.window_size if module.attn.attention_type == "local" else None
        else:
            qkv, out, window = (module.attn.c_attn,), module.attn.c_proj, None  # type: ignore[assignment]
            scale = size ** (-0.5 * config.scale_attn_weights) / (1 + index * config.scale_attn_by_inverse_layer_idx)
        attention = Attention(heads, heads, size, scale, window=window)
        return Block(
            norm(module.ln_1), qkv, attention, out, norm(module.ln_2), (module.mlp.c_fc,), module.mlp.c_proj, "gelu"
        )

    blocks, positions = tuple(block(*numbered) for numbered in enumerate(body.h)), body.wpe.weight
    still = torch.zeros(size // 2, device="cpu")  # a rotation by nothing is exact
    return Decoder(body.wte.weight, blocks, norm(body.ln_f), model.lm_head, still, 1.0, len(positions), positions)


DESCRIBERS: dict[str, Callable[[Any], Decoder]] = {
    **{f"{name}ForCausalLM": _llama for name in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe")},
    "GPT2LMHeadModel": _gpt,
    "GPTNeoForCausalLM": _gpt,
}
