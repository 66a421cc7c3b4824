"""Launches the kernels of `programs.recurrent`."""

import torch
from torch import Tensor
from triton import next_power_of_2

from qbackend.backends.cuda.launch import launch
from qbackend.backends.cuda.norms import rms_arguments
from qbackend.backends.cuda.programs import recurrent as kernels
from qbackend.plugin import Convolution, GatedDeltaNet, TokenBatch, ceil_div

# A chunk of the delta rule's state, in which each of a warp's threads has eight features of one column.
CHUNK_FEATURES = 32
CHUNK_COLUMNS = 8
MAX_KEY_SIZE = 256  # for the state to fit in registers


def refusal(mixer: GatedDeltaNet) -> str | None:
    """Why the kernels cannot take a delta rule of these sizes, or None if they can."""
    if mixer.key_size > MAX_KEY_SIZE:
        return f"the fused step on CUDA supports linear attention with keys of up to {MAX_KEY_SIZE} features"
    return None


def convolve(x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch, *, overlap: bool) -> Tensor:
    """As `Operations.convolve`."""
    num_sequences, new_tokens = batch.slots.shape
    channels, taps = conv.weight.shape
    out = x.new_empty(x.shape)
    block_taps = next_power_of_2(taps)
    tile_tokens = 1 if new_tokens == 1 else max(16, block_taps)
    block = 128
    launch(
        kernels.convolve, (num_sequences * ceil_div(new_tokens, tile_tokens), ceil_div(channels, block)),
        x, x.stride(0), conv.weight, conv.bias, state, batch.slots, out, new_tokens,
        CHANNELS=channels, TAPS=taps, ACTIVATION=conv.activation, TILE_TOKENS=tile_tokens, BLOCK_TAPS=block_taps,
        BLOCK=block, OVERLAP=overlap,
    )  # fmt: skip
    return out


def delta_rule(
    qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch, *, overlap: bool
) -> Tensor:
    """As `Operations.delta_rule`."""
    num_sequences, new_tokens = batch.slots.shape
    shape = (len(qkv), mixer.value_heads * mixer.value_size)
    readouts = qkv.new_empty(shape, dtype=torch.float32)
    launch(
        kernels.delta_rule, (num_sequences * ceil_div(mixer.value_size, CHUNK_COLUMNS), mixer.value_heads),
        qkv, gates, gates.stride(0), mixer.log_decay, mixer.decay_bias, state, batch.slots, readouts, new_tokens,
        KEY_HEADS=mixer.key_heads, VALUE_HEADS=mixer.value_heads, KEY_DIM=mixer.key_size, VALUE_DIM=mixer.value_size,
        CHUNK=CHUNK_FEATURES, BLOCK_COLUMNS=CHUNK_COLUMNS, OVERLAP=overlap, num_warps=1, num_stages=1,
    )  # fmt: skip
    out = qkv.new_empty(shape)
    launch(
        kernels.gated_norm, (len(qkv), mixer.value_heads),
        readouts, gates, gates.stride(0), *rms_arguments(mixer.norm), out,
        VALUE_DIM=mixer.value_size, BLOCK=next_power_of_2(mixer.value_size), OVERLAP=overlap, num_warps=1,
    )  # fmt: skip
    return out
