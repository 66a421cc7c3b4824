"""Reads multi-head latent attention, as DeepSeek's models have it."""

from dataclasses import replace

import torch
from torch import Tensor

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.model_spec import Attention, DenseLinear, Latent, Linear, Rotary
from qbackend.generation.reader.parts import Module, PartReader, child
from qbackend.nn.functional import to_dense


def caches_latents(module: Module) -> bool:
    """Whether a module is latent attention, from a release of transformers that does not cache its expanded keys."""
    return child(module, "kv_a_proj_with_mqa") is not None and hasattr(module, "expand_kv")


def read_latent_attention(parts: PartReader, module: Module, rotary: Rotary) -> Attention:
    name = parts.names[module]
    if not caches_latents(module):
        raise NotCoveredError("this transformers caches latent attention's expanded keys, and the fused step does not")
    heads = module.num_heads
    rank = module.kv_lora_rank
    key_size = module.qk_nope_head_dim
    norm = parts.norm(module.kv_a_layernorm, rank)
    if rotary.size != module.qk_rope_head_dim or module.num_key_value_groups != 1 or norm is None:
        raise NotCoveredError(f"the layers of {name} do not have the shapes that its heads imply")
    source = parts.linear(module.kv_b_proj, rank, heads * (key_size + module.v_head_dim))
    latent = Latent(
        norm=norm,
        expansion=_dense_weight(source, parts.dtype).view(heads, -1, rank),
        key_size=key_size,
        source=source,
        caches_halves=rotary.interleaved and parts.family.rotation == "by_config",
    )

    query_width = heads * (key_size + rotary.size)
    if child(module, "q_a_proj") is None:
        query = parts.linear(module.q_proj, parts.hidden, query_width)
    else:
        query = parts.linear(module.q_a_proj, parts.hidden)
        latent = replace(
            latent,
            query_norm=parts.norm(module.q_a_layernorm, query.out_features),
            query_up=parts.linear(module.q_b_proj, query.out_features, query_width),
        )
    return Attention(
        qkv=(query, parts.linear(module.kv_a_proj_with_mqa, parts.hidden, rank + rotary.size)),
        out=parts.linear(module.o_proj, heads * latent.value_size, parts.hidden),
        heads=heads,
        kv_heads=1,
        head_size=rotary.size + rank,
        scale=module.scaling,
        rotary=rotary,
        latent=latent,
    )


def _dense_weight(layer: Linear, dtype: torch.dtype) -> Tensor:
    """The step never runs this layer, but multiplies by parts of its weight, and by one of them transposed."""
    if layer.adapters or layer.bias is not None:
        raise NotCoveredError(f"the fused step does not support an adapter or a bias on {layer.name}")
    if layer.collective is not None:
        raise NotCoveredError(f"the fused step needs the whole of {layer.name}")
    if isinstance(layer, DenseLinear):
        return layer.weight
    if layer.spec.fp8_inputs:
        raise NotCoveredError(f"the fused step does not round the inputs of {layer.name} to FP8")
    device = next(iter(layer.packed.values())).device
    with torch.inference_mode(False):
        return to_dense(layer.kernel, layer.packed, layer.spec, dtype).to(device).contiguous()
