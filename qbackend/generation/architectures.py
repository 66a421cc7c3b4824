"""Describes each architecture that the fused step covers, by reference to its modules' own weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qbackend.core.fused_ops import Attention, Block, Decoder, Norm, NotCoveredError, Routed
from qbackend.nn.experts import Experts, linear_from_weight

FIXED_ROTARY = ("default", "linear", "llama3", "yarn")
SILU = ("SiLUActivation", "SiLU")
TANH_GELU = ("NewGELUActivation", "GELUTanh", "PytorchGELUTanh")


def rotary_frequencies(model: Any) -> Tensor | None:
    """The frequencies that a Llama-like model's modules would use now for a short sequence."""
    rotary = model._modules["model"]._modules.get("rotary_emb") if "model" in model._modules else None
    if type(model).__name__ not in DESCRIBERS or not hasattr(rotary, "inv_freq"):
        return None
    rope_type = getattr(rotary, "rope_type", None)
    is_stretched = rope_type == "dynamic" and rotary.max_seq_len_cached > rotary.original_max_seq_len
    return rotary.original_inv_freq if is_stretched or rope_type == "longrope" else rotary.inv_freq


def _require_class(module: nn.Module, *names: str) -> None:
    if type(module).__name__ not in names:
        raise NotCoveredError(f"the fused step does not support {type(module).__name__} in place of {names[0]}")


def _mlp(mlp: Any) -> tuple[tuple[nn.Linear, ...], nn.Linear | Routed]:
    if not hasattr(mlp, "experts"):
        _require_class(mlp.activation_fn if hasattr(mlp, "activation_fn") else mlp.act_fn, *SILU)
        return (mlp.gate_up_proj,) if hasattr(mlp, "gate_up_proj") else (mlp.gate_proj, mlp.up_proj), mlp.down_proj
    stacks = mlp.experts.stacked_state().stacks if isinstance(mlp.experts, Experts) else ()
    if not stacks or any("order" in stack.packed for stack in stacks):
        raise NotCoveredError("the fused step needs transformers 5's experts, quantized alike with no column order")
    _require_class(mlp.experts.activation, *SILU)
    (gate, up, down), router = stacks, mlp.gate
    return (linear_from_weight(router.weight),), Routed(
        gate, up, down, router.top_k, getattr(router, "norm_topk_prob", True)
    )


def _llama(model: Any) -> Decoder:
    body, config, rotary = model.model, model.config, model.model.rotary_emb
    if rotary.rope_type not in (*FIXED_ROTARY, "dynamic", "longrope"):
        raise NotCoveredError(f"the fused step does not support {rotary.rope_type!r} rotary embeddings")
    if any(2 * len(rotary.inv_freq) != block.self_attn.head_dim for block in body.layers):
        raise NotCoveredError("the fused step does not support partial rotary embeddings")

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
            *_mlp(module.block_sparse_moe if hasattr(module, "block_sparse_moe") else module.mlp),
        )

    # Beyond these, transformers' cache starts to drop tokens, or the rotary embedding to rescale.
    limits = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    limits += [getattr(block.self_attn, "sliding_window", None) for block in body.layers]
    frequencies = rotary_frequencies(model)
    if rotary.rope_type not in FIXED_ROTARY:
        rope = getattr(config, "rope_parameters", None) or {}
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
    if getattr(config, "add_cross_attention", False) or size % 2:
        raise NotCoveredError("the fused step does not support cross-attention or odd head sizes")

    def norm(module: Any) -> Norm:
        return Norm(module.weight, module.eps, module.bias)

    def block(index: int, module: Any) -> Block:
        _require_class(module.mlp.act, *TANH_GELU)
        if neo := getattr(module.attn, "attention", None):
            qkv, out = (neo.q_proj, neo.k_proj, neo.v_proj), neo.out_proj
            scale, window = 1.0, config.window_size if module.attn.attention_type == "local" else None
        else:
            qkv, out, window = (module.attn.c_attn,), module.attn.c_proj, None  # type: ignore[assignment]
            scale = size**-0.5 if module.attn.scale_attn_weights else 1.0
            if module.attn.scale_attn_by_inverse_layer_idx:
                scale /= index + 1
            scale = getattr(module.attn, "scaling", scale)  # transformers 5 works it out once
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
