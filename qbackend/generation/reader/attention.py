"""Reads attention: its projections, head norms, sliding window, shared KV cache and rotary embedding."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.model_spec import (
    Attention,
    Layer,
    Rotary,
)
from qbackend.generation.reader.latent_attention import read_latent_attention
from qbackend.generation.reader.parts import Module, PartReader, child, whole_shape
from qbackend.generation.sharding import output_width
from qbackend.generation.sublayers import projected_width
from qbackend.utils import compat

FIXED_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")
LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention", "conv")


def is_stretched(rotary: Module, prefix: str, rope_type: str) -> bool:
    """Whether a dynamic rotary module still holds the frequencies of a long sequence."""
    if rope_type != "dynamic":
        return False
    longest = getattr(rotary, f"{prefix}max_seq_len_cached", rotary.max_seq_len_cached)
    return bool(longest > rotary.original_max_seq_len)


def short_frequencies(rotary: Module, prefix: str, rope_type: str) -> Tensor:
    """The frequencies that a rotary module would use now for a short sequence."""
    is_original = rope_type == "longrope" or is_stretched(rotary, prefix, rope_type)
    return getattr(rotary, prefix + ("original_inv_freq" if is_original else "inv_freq"))


def rope_types(rotary: Module) -> dict[str, str]:
    """A rotary module's kinds of embedding, by the prefix of their attributes."""
    if isinstance(rotary.rope_type, dict):
        return {f"{layer_type}_": rope_type for layer_type, rope_type in rotary.rope_type.items()}
    return {"": rotary.rope_type}


class AttentionReader:
    def __init__(self, parts: PartReader) -> None:
        self.parts = parts
        self.family = parts.family
        self.body = parts.body
        self.config = parts.body.config
        self.rope_switch: int | None = None  # set once a LongRoPE embedding has been read
        self._rotaries: dict[tuple[nn.Module, str], Rotary] = {}  # layers that rotate alike share one table

    def read(self, outer: Module, index: int, earlier: list[Layer]) -> Attention:
        """The attention of block `index`, which comes after the layers in `earlier`."""
        module = child(outer, "attention") or outer  # GPT-Neo wraps it
        if getattr(module, "is_causal", True) is False or getattr(self.config, "is_causal", True) is False:
            raise NotCoveredError("the fused step supports only causal attention")
        if child(module, "kv_a_proj_with_mqa") is not None:
            return read_latent_attention(self.parts, module, self._latent_rotary(module, index))
        size = getattr(module, "head_dim", None) or module.head_size
        out = child(module, "o_proj", "out_proj", "c_proj", "dense")
        heads = whole_shape(out)[1] // size
        kv_heads = heads // getattr(module, "num_key_value_groups", 1)
        names = ("qkv_proj", "c_attn", "query_key_value", "q_proj", "k_proj", "v_proj", "g_proj")
        qkv = [module._modules[name] for name in names if module._modules.get(name) is not None]
        window = self._sliding_window(outer, index)
        attention = Attention(
            qkv=tuple(self.parts.linear(layer, self.parts.hidden) for layer in qkv),
            out=self.parts.linear(out, heads * size, self.parts.hidden),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=self._score_scale(module, size, index),
            rotary=self._rotary(module, index, window),
            sliding_window=window,
            clip=getattr(self.config, "clip_qkv", None),
            softcap=self._score_softcap(module),
            sinks=self.parts.tensor(module, "sinks", (heads,)) if hasattr(module, "sinks") else None,
            shares_kv_of=self._kv_source(module, index, earlier),
            layout="per_head" if "query_key_value" in module._modules else "blocks",
            value_is_key=getattr(module, "use_alternative_attention", False),
            out_norm=self.parts.norm(child(module, "attn_sub_norm"), heads * size),
        )
        if child(module, "g_proj") is not None:
            attention = replace(attention, gate="per_head")
        elif "q_proj" in module._modules and whole_shape(module.q_proj)[0] == 2 * heads * size:
            attention = replace(attention, gate="per_feature")
        attention = self._with_head_norms(attention, module)

        is_whole = (
            kv_heads > 0 and heads % kv_heads == 0 and (attention.rotary is None or attention.rotary.size <= size)
        )
        if not is_whole or sum(map(output_width, attention.qkv)) != projected_width(attention):
            raise NotCoveredError(
                f"the layers of {self.parts.names[module]} do not have the shapes that its heads imply"
            )
        if attention.shares_kv_of is not None:
            source = earlier[attention.shares_kv_of].token_mixer
            layout = (kv_heads, size, window)
            if (
                not isinstance(source, Attention)
                or (source.kv_heads, source.head_size, source.sliding_window) != layout
            ):
                raise NotCoveredError(f"{self.parts.names[module]} reads a KV cache of another shape than its own")
        return attention

    def _latent_rotary(self, module: Module, index: int) -> Rotary:
        rotary = self._rotary(module, index, window=None)
        if rotary is None or self._sliding_window(module, index) is not None:
            raise NotCoveredError("the fused step needs latent attention to have a rotary embedding, and no window")
        return rotary

    def _with_head_norms(self, attention: Attention, module: Module) -> Attention:
        size = attention.head_size
        query = child(module, "q_norm", "q_layernorm", "query_layernorm")
        key = child(module, "k_norm", "k_layernorm", "key_layernorm")
        query_width = attention.heads * size
        if attention.heads > 1 and getattr(getattr(query, "weight", None), "shape", None) == (query_width,):
            key_norm = self.parts.norm(key, attention.kv_heads * size)
            return replace(attention, full_query_norm=self.parts.norm(query, query_width), full_key_norm=key_norm)
        query_norm, key_norm, value_norm = (
            self.parts.norm(norm, size) for norm in (query, key, child(module, "v_norm"))
        )
        if any(norm.centered or norm.bias is not None for norm in (query_norm, key_norm, value_norm) if norm):
            raise NotCoveredError("the fused step supports only RMS norms on attention heads")
        return replace(
            attention,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            norm_after_rotary=self.family.norm_after_rotary,
        )

    def _score_scale(self, module: Module, size: int, index: int) -> float:
        if hasattr(module, "scaling"):
            return module.scaling
        if not hasattr(module, "scale_attn_weights"):  # GPT-Neo scales nothing
            return 1.0
        if compat.attention_name(self.config) != "eager":  # in transformers 4, only that reads GPT-2's settings
            return size**-0.5
        scale = size**-0.5 if module.scale_attn_weights else 1.0
        return scale / (index + 1) if module.scale_attn_by_inverse_layer_idx else scale

    def _score_softcap(self, module: Module) -> float | None:
        # transformers' SDPA attention leaves the cap out, and only Gemma 2's kind passes it on at all.
        passes_it_on = type(module).__name__ in ("Gemma2Attention", "VaultGemmaAttention")
        if not passes_it_on or compat.attention_name(self.config) == "sdpa":
            return None
        return module.attn_logit_softcapping

    def _layer_type(self, index: int) -> str | None:
        layer_types = getattr(self.config, "layer_types", None)
        if layer_types and layer_types[index] not in LAYER_TYPES:
            raise NotCoveredError(f"the fused step does not support {layer_types[index]} layers")
        return layer_types[index] if layer_types else None

    def _sliding_window(self, module: Module, index: int) -> int | None:
        if getattr(module, "attention_type", None) in ("local", "global"):  # GPT-Neo
            return self.config.window_size if module.attention_type == "local" else None
        window = getattr(self.config, "sliding_window", None)
        layer_type = self._layer_type(index)
        is_sliding = self.family.slides_everywhere or layer_type == "sliding_attention"
        is_masked = is_sliding and (self.family.slides_everywhere or hasattr(module, "sliding_window"))
        if is_masked and getattr(module, "sliding_window", window) != window:
            raise NotCoveredError(f"{self.parts.names[module]} and the config disagree on the sliding window")
        if is_masked:
            return window
        if is_sliding or layer_type is None:
            # transformers' cache would start to drop tokens there, though no mask hides them.
            self.parts.limits += filter(None, [window, getattr(self.config, "attention_chunk_size", None)])
        return None

    def _kv_source(self, module: Module, index: int, earlier: list[Layer]) -> int | None:
        """A layer that shares reads the cache of the last layer of its type that has one."""
        if not getattr(module, "is_kv_shared_layer", False):
            return None
        for source in reversed(range(index)):
            mixer = earlier[source].token_mixer
            has_cache = isinstance(mixer, Attention) and mixer.shares_kv_of is None
            if has_cache and self._layer_type(source) == self._layer_type(index):
                return source
        raise NotCoveredError(f"{self.parts.names[module]} shares a KV cache that no layer before it has")

    def _rotary(self, attention: Module, index: int, window: int | None) -> Rotary | None:
        module = self._rotary_module(index)
        skips_full_layers = self.family.rotates_only_sliding_layers and self.config.sliding_window is not None
        if module is None or not getattr(attention, "use_rope", True) or (skips_full_layers and window is None):
            return None
        prefix = f"{self._layer_type(index)}_" if isinstance(module.rope_type, dict) else ""
        if (module, prefix) not in self._rotaries:
            self._rotaries[module, prefix] = self._read_rotary(module, prefix)
        return self._rotaries[module, prefix]

    def _rotary_module(self, index: int) -> Module:
        by_theta = child(self.body, "rotary_embs")
        if by_theta is None:
            return child(self.body, "rotary_emb")
        theta = self.config.layer_rope_theta[index]
        return {module.config.rope_parameters["rope_theta"]: module for module in by_theta}[theta] if theta else None

    def _is_interleaved(self) -> bool:
        if self.family.rotation == "by_config":
            return bool(self.config.rope_interleave)
        return self.family.rotation == "interleaved"

    def _read_rotary(self, module: Module, prefix: str) -> Rotary:
        rope_type = rope_types(module)[prefix]
        parameters = getattr(self.config, "rope_parameters", None) or {}
        direction = -1 if self.family.rotation == "reversed" else 1
        rotary = Rotary(
            frequencies=direction * short_frequencies(module, prefix, rope_type).float().cpu(),
            interleaved=self._is_interleaved(),
            scale=getattr(module, f"{prefix}attention_scaling"),
        )
        if type(self.body).__name__ == "Ministral3Model":
            temperature = (parameters["llama_4_scaling_beta"], parameters["original_max_position_embeddings"])
            rotary = replace(rotary, query_temperature=temperature)
        if rope_type in FIXED_ROPE_TYPES:
            return rotary
        if rope_type == "dynamic":  # its frequencies change with each token past here
            self.parts.limits.append(module.original_max_seq_len)
            return rotary
        if rope_type != "longrope" or prefix:
            raise NotCoveredError(f"the fused step does not support {rope_type!r} rotary embeddings")
        default = getattr(self.config, "original_max_position_embeddings", self.config.max_position_embeddings)
        self.rope_switch = parameters.get("original_max_position_embeddings") or default
        # A copy that has seen a position past the switch holds the long frequencies.
        stretched = copy.deepcopy(module)
        device = self.parts.embedding.weight.device
        stretched(torch.zeros(1, device=device), torch.tensor([[self.rope_switch]], device=device))
        return replace(rotary, long_frequencies=direction * stretched.inv_freq.float().cpu())
