"""Launches the kernels of `programs.recurrent` and `programs.chunked_delta`."""

import torch
from torch import Tensor

from qbackend.backends.cuda.cards import card
from qbackend.backends.cuda.launch import launch, next_power_of_2
from qbackend.backends.cuda.norms import rms_arguments
from qbackend.backends.cuda.programs import chunked_delta
from qbackend.backends.cuda.programs import recurrent as kernels
from qbackend.plugin import Convolution, GatedDeltaNet, TokenBatch, ceil_div

# A chunk of the state in `programs.recurrent`, in which each of a warp's threads has eight features of one column.
CHUNK_FEATURES = 32
CHUNK_COLUMNS = 8
MAX_KEY_SIZE = 256  # for the state to fit in registers

# For `programs.chunked_delta`, whose chunks are of tokens.
MIN_CHUNKED_TOKENS = 32  # fewer of one sequence are as fast a token at a time
CHUNK_TOKENS = 32
SCAN_COLUMNS = 16
MAX_SCAN_SEQUENCES = 16  # in the grid, since most of a large step's sequences are short, and would only be skipped


def refusal(mixer: GatedDeltaNet) -> str | None:
    """Why the kernels cannot take a delta rule of these sizes, or None if they can."""
    if mixer.key_size > MAX_KEY_SIZE:
        return f"the fused step on CUDA supports linear attention with keys of up to {MAX_KEY_SIZE} features"
    return None


def _count_tiles(batch: TokenBatch, tile_tokens: int) -> int:
    """As `programs.ragged` numbers them."""
    return len(batch.tokens) // tile_tokens + batch.num_sequences


def convolve(x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch, *, overlap: bool) -> Tensor:
    """As `Operations.convolve`."""
    channels, taps = conv.weight.shape
    out = x.new_empty(x.shape)
    block_taps = next_power_of_2(taps)
    tile_tokens = 1 if batch.longest == 1 else max(16, block_taps)
    num_tiles = batch.num_sequences if batch.longest == 1 else _count_tiles(batch, tile_tokens)
    block = 128
    launch(
        kernels.convolve, (num_tiles, ceil_div(channels, block)),
        x, x.stride(0), conv.weight, conv.bias, state, batch.slots, batch.starts, batch.num_sequences, out,
        CHANNELS=channels, TAPS=taps, ACTIVATION=conv.activation, TILE_TOKENS=tile_tokens, BLOCK_TAPS=block_taps,
        BLOCK=block, OVERLAP=overlap,
    )  # fmt: skip
    return out


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    mixer: GatedDeltaNet,
    state: Tensor,
    batch: TokenBatch,
    *,
    batch_invariant: bool,
    overlap: bool,
) -> Tensor:
    """As `Operations.delta_rule`."""
    shape = (len(qkv), mixer.value_heads * mixer.value_size)
    readouts = qkv.new_empty(shape, dtype=torch.float32)
    is_chunked = batch.longest >= MIN_CHUNKED_TOKENS and not batch_invariant and card(qkv.device).has_tf32
    launch(
        kernels.delta_rule, (batch.num_sequences * ceil_div(mixer.value_size, CHUNK_COLUMNS), mixer.value_heads),
        qkv, gates, gates.stride(0), mixer.log_decay, mixer.decay_bias, state, batch.slots, batch.starts, readouts,
        **_sizes(mixer), MAX_TOKENS=MIN_CHUNKED_TOKENS - 1 if is_chunked else None,
        CHUNK=CHUNK_FEATURES, BLOCK_COLUMNS=CHUNK_COLUMNS, OVERLAP=overlap, num_warps=1, num_stages=1,
    )  # fmt: skip
    if is_chunked:
        _run_chunks(qkv, gates, mixer, state, batch, readouts, overlap)
    out = qkv.new_empty(shape)
    launch(
        kernels.gated_norm, (len(qkv), mixer.value_heads),
        readouts, gates, gates.stride(0), *rms_arguments(mixer.norm), out,
        VALUE_DIM=mixer.value_size, BLOCK=next_power_of_2(mixer.value_size), OVERLAP=overlap, num_warps=1,
    )  # fmt: skip
    return out


def _sizes(mixer: GatedDeltaNet) -> dict[str, int]:
    return {
        "KEY_HEADS": mixer.key_heads,
        "VALUE_HEADS": mixer.value_heads,
        "KEY_DIM": mixer.key_size,
        "VALUE_DIM": mixer.value_size,
    }


def _run_chunks(
    qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch, readouts: Tensor, overlap: bool
) -> None:
    """Write the readouts and the states of the sequences that have at least `MIN_CHUNKED_TOKENS`."""
    heads = mixer.value_heads
    solutions, scores = readouts.new_empty((2, len(qkv), heads, CHUNK_TOKENS))
    factors = readouts.new_empty((heads, 4, len(qkv)))
    shared = (qkv, batch.starts, batch.num_sequences, len(qkv), solutions, scores, factors)
    constants = {
        **_sizes(mixer),
        "MIN_TOKENS": MIN_CHUNKED_TOKENS,
        "CHUNK_TOKENS": CHUNK_TOKENS,
        "BLOCK_DIM": max(16, next_power_of_2(mixer.key_size)),
        "OVERLAP": overlap,
    }
    launch(
        chunked_delta.prepare_chunks, (_count_tiles(batch, CHUNK_TOKENS), heads),
        gates, gates.stride(0), mixer.log_decay, mixer.decay_bias, batch.slots, *shared,
        **constants, num_warps=2,
    )  # fmt: skip
    grid = (ceil_div(mixer.value_size, SCAN_COLUMNS), heads, min(batch.num_sequences, MAX_SCAN_SEQUENCES))
    launch(
        chunked_delta.scan_chunks, grid, state, readouts, *shared,
        **constants, BLOCK_COLUMNS=SCAN_COLUMNS, num_warps=4, num_stages=2,
    )  # fmt: skip
