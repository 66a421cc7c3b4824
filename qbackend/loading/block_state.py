"""How much one decoder block remembers of a sequence, from its modules and its config."""

import torch
from torch import nn
from transformers import PretrainedConfig

from qbackend.generation.reader.latent_attention import caches_latents
from qbackend.generation.reader.parts import child
from qbackend.generation.session import WINDOWED_CHUNK
from qbackend.utils import compat

LAYER_TYPES_WITHOUT_ATTENTION = frozenset({"conv", "linear_attention", "mamba"})


def cached_tokens(block: nn.Module, config: PretrainedConfig, index: int, context: int) -> int:
    """The most tokens whose keys and values the block holds, for a sequence of `context` tokens."""
    layer_types = getattr(config, "layer_types", None)
    layer_type = layer_types[index % len(layer_types)] if layer_types else None
    shares_kv = any(getattr(module, "is_kv_shared_layer", False) for module in block.modules())
    if shares_kv or layer_type in LAYER_TYPES_WITHOUT_ATTENTION:
        return 0
    window = getattr(config, "sliding_window", None)
    # The cache of transformers 4 keeps every token, whatever the window.
    if window and layer_type in (None, "sliding_attention") and compat.IS_V5:
        return min(context, window + WINDOWED_CHUNK)
    return context


def latent_features(block: nn.Module) -> int:
    """The numbers that the block caches for a token, if they are latent attention's latent and rotary key, or 0."""
    layers = [child(module, "kv_a_proj_with_mqa") for module in block.modules() if caches_latents(module)]
    return sum(layer.out_features for layer in layers)


def recurrent_bytes(block: nn.Module, itemsize: int) -> int:
    """The block's convolution states in the compute dtype, and its DeltaNet or Mamba state in float32."""
    total = 0
    for module in block.modules():
        attributes = vars(module)
        if isinstance(module, nn.Conv1d):
            total += module.in_channels * module.kernel_size[0] * itemsize
        elif attributes.keys() >= {"num_v_heads", "head_k_dim", "head_v_dim"}:
            state_size = attributes["num_v_heads"] * attributes["head_k_dim"] * attributes["head_v_dim"]
            total += state_size * torch.float32.itemsize
        elif attributes.keys() >= {"intermediate_size", "ssm_state_size"}:
            total += attributes["intermediate_size"] * attributes["ssm_state_size"] * torch.float32.itemsize
    return total
