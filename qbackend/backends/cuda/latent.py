"""Launches latent attention: ordinary attention over the latents, between the two kernels of `programs.latent`."""

from dataclasses import replace

from torch import Tensor

from qbackend.backends.cuda import attention as attention_launches
from qbackend.backends.cuda.attention_tiling import MIN_BLOCK
from qbackend.backends.cuda.cards import Card, card
from qbackend.backends.cuda.launch import launch, next_power_of_2
from qbackend.backends.cuda.norms import rms_arguments
from qbackend.backends.cuda.programs import latent as kernels
from qbackend.plugin import Attention, KVCache, Latent, Projections, TokenBatch, ceil_div

MAX_GROUP = 32  # heads whose queries and sums fit in one program of `attend`
MAX_KEY_SIZE = 256
MAX_ROTARY_SIZE = 64
TILE_COLUMNS = 64


def refusal(attention: Attention, latent: Latent, gpu: Card) -> str | None:
    """Why the kernels cannot take latent attention of these sizes, or None if they can."""
    if latent.key_size > MAX_KEY_SIZE or attention.head_size - latent.rank > MAX_ROTARY_SIZE:
        return (
            f"the fused step on CUDA supports latent attention with keys of up to {MAX_KEY_SIZE} features "
            f"and {MAX_ROTARY_SIZE} rotary ones"
        )
    return attention_launches.refusal(_over_latents(attention, latent, gpu), gpu)


def _over_latents(attention: Attention, latent: Latent, gpu: Card) -> Attention:
    """What `attend` is told. Too many heads for one program become groups, whose KV heads are all the same memory."""
    most = MAX_GROUP if gpu.has_tensor_cores else MIN_BLOCK
    group = max(size for size in range(1, most + 1) if attention.heads % size == 0)
    return replace(attention, kv_heads=attention.heads // group, head_size=latent.rank)


def _block(size: int) -> int:
    return max(MIN_BLOCK, next_power_of_2(size))


def attend(
    inputs: Projections,
    attention: Attention,
    cache: KVCache,
    table: Tensor,
    batch: TokenBatch,
    *,
    batch_invariant: bool,
    overlap: bool,
) -> Tensor:
    """`Operations.attend_latent`."""
    latent = attention.latent
    assert latent is not None and attention.rotary is not None and inputs.key is not None and inputs.value is not None
    query = inputs.query
    gpu = card(query.device)
    num_tokens, heads, _ = query.shape
    rotary_size = attention.rotary.size
    tile_columns = TILE_COLUMNS if gpu.has_tensor_cores else MIN_BLOCK
    num_tiles = ceil_div(num_tokens, MIN_BLOCK)
    constants = {
        "HEADS": heads,
        "KEY_SIZE": latent.key_size,
        "VALUE_SIZE": latent.value_size,
        "RANK": latent.rank,
        "TILE_TOKENS": MIN_BLOCK,
        "BLOCK_RANK": _block(latent.rank),
        "WIDEN": not gpu.has_tensor_cores,
        "OVERLAP": overlap,
    }
    queries = query.new_empty((num_tokens, heads, latent.rank))
    rotary_queries = query.new_empty((num_tokens, heads, rotary_size))
    launch(
        kernels.absorb_and_cache, (num_tiles, heads, ceil_div(latent.rank, tile_columns) + 1),
        query, *query.stride()[:2], inputs.key, inputs.key.stride(0), inputs.value, inputs.value.stride(0),
        *rms_arguments(latent.norm), latent.expansion, queries, rotary_queries,
        cache.keys, cache.block_table, cache.capacity, cache.keys.stride(0),
        table, batch.positions, batch.slots, batch.sequences, num_tokens,
        ROTARY_DIM=rotary_size, INTERLEAVED=attention.rotary.interleaved,
        PAGE_SIZE=None if cache.block_table is None else cache.page_size, PLACE_STRIDE=cache.keys.stride(2),
        TILE_COLUMNS=tile_columns, BLOCK_KEY=_block(latent.key_size), BLOCK_PAIRS=next_power_of_2(rotary_size // 2),
        **constants,
    )  # fmt: skip

    over_latents = _over_latents(attention, latent, gpu)
    entries = cache.keys.expand(-1, over_latents.kv_heads, -1, -1)
    parts = replace(cache, keys=entries[..., :rotary_size], values=entries[..., rotary_size:])
    mixed = attention_launches.attend(
        queries, None, over_latents, parts, batch,
        rotary_queries=rotary_queries, batch_invariant=batch_invariant, overlap=overlap,
    )  # fmt: skip

    out = query.new_empty((num_tokens, heads * latent.value_size))
    launch(
        kernels.expand_values, (num_tiles, heads, ceil_div(latent.value_size, MIN_BLOCK)),
        mixed, latent.expansion, out, num_tokens, TILE_FEATURES=MIN_BLOCK, **constants,
    )  # fmt: skip
    return out
