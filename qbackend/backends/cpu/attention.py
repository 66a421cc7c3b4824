"""How attention becomes tasks: `tasks/heads.py` for its inputs, then `tasks/attention.py` and `tasks/partials.py`."""

import math
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from qbackend.backends.cpu.arguments import count_small_items, norm_arguments
from qbackend.backends.cpu.dense import add_dense_matmul
from qbackend.backends.cpu.isa import MAX_LANES
from qbackend.backends.cpu.program import Program, float_argument, get_task
from qbackend.plugin import Attention, KVCache, Norm, Projections, TokenBatch, ceil_div

SEGMENT = 256  # slots that have a softmax of their own. Unlike the other sizes here, it shows in the bits
KEY_BLOCK = 32  # the most keys or values in a panel
TILE_ROWS = 64  # queries that read a panel, unless `MIN_TILE_TOKENS` makes them more
MIN_TILE_TOKENS = 8
ABSORBED_TOKENS = 4  # whose latent queries are summed in registers together
SCORE_ROW_BYTES = 4 * (SEGMENT + MAX_LANES)  # a token's last vector of scores can stick out


class AttentionConstants(NamedTuple):
    """What is compiled into attention's tasks."""

    head_size: int
    group: int  # query heads for each KV head
    has_softcap: bool
    gate: str | None
    is_fp8: bool

    @property
    def tile_tokens(self) -> int:
        """The most tokens in a unit of work."""
        return max(MIN_TILE_TOKENS, TILE_ROWS // self.group)

    @property
    def partial_bytes(self) -> int:
        """The size of a `tasks.partials.Partial`, with room that keeps the next one aligned."""
        return 4 * (self.head_size + MAX_LANES)


class ScratchOffsets(NamedTuple):
    """Where the buffers of `tasks/attention.py` start. A row is one query head of one token."""

    panel: int  # float32 [head_size, KEY_BLOCK] keys, or [KEY_BLOCK, head_size] values
    addresses: int  # int64; those of a segment's keys, then those of its values
    key_scales: int  # float32 [SEGMENT], like the next
    value_scales: int
    queries: int  # float32 [rows, head_size]
    scores: int  # float32 [rows, SEGMENT], which become probabilities
    partials: int  # a partial for each row, over one segment
    totals: int  # the same, over all segments so far
    end: int


@cache
def scratch_offsets(constants: AttentionConstants) -> ScratchOffsets:
    rows = constants.tile_tokens * constants.group
    sizes = (
        4 * KEY_BLOCK * constants.head_size,
        8 * 2 * (SEGMENT + KEY_BLOCK),
        SCORE_ROW_BYTES,
        SCORE_ROW_BYTES,
        rows * 4 * constants.head_size,
        rows * SCORE_ROW_BYTES,
        rows * constants.partial_bytes,
        rows * constants.partial_bytes,
    )
    return ScratchOffsets(*accumulate(sizes, initial=0))


def _layout_arguments(program: Program, kv_cache: KVCache | None) -> tuple[int, ...]:
    """The task arguments that `tasks.kv_cache.CacheLayout` reads, in its order."""
    if kv_cache is None:
        return (0,) * 7
    keys = kv_cache.keys
    byte_strides = (stride * keys.itemsize for stride in keys.stride()[:3])
    return (kv_cache.capacity, kv_cache.page_size, keys.shape[1], program.address(kv_cache.block_table), *byte_strides)


def add_attention(
    program: Program,
    inputs: Projections,
    attention: Attention,
    kv_cache: KVCache,
    table: Tensor | None,
    batch: TokenBatch,
) -> Tensor:
    """Append all of `Operations.attend`, and return the tensor that it fills. `table` is the rotary table."""
    queries = _add_prepare(program, inputs, attention, kv_cache, table, batch)
    return _add_softmax(program, queries, inputs.gate, attention, kv_cache, batch)


def add_latent_attention(
    program: Program, inputs: Projections, attention: Attention, kv_cache: KVCache, table: Tensor, batch: TokenBatch
) -> Tensor:
    """As `add_attention`, for `Operations.attend_latent`."""
    latent = attention.latent
    assert latent is not None
    address = program.address
    query = inputs.query
    num_tokens, heads, _ = query.shape
    rotary_size = attention.head_size - latent.rank
    absorbed = query.new_empty((num_tokens, heads, attention.head_size))
    program.add(
        get_task("latent.absorb", query.dtype, latent.rank), heads,
        num_tokens, heads, latent.key_size, rotary_size, address(query), *query.stride()[:2],
        address(latent.expansion), latent.expansion.stride(0), address(absorbed),
        scratch_bytes=4 * ABSORBED_TOKENS * latent.key_size, prefetch=latent.expansion,
    )  # fmt: skip

    # The rotary key is stored as a key, and the latent as a value just after it. Both are then read as one head.
    entries = kv_cache.keys
    as_stored = replace(kv_cache, values=entries[..., rotary_size:])
    normalizing = replace(attention, value_norm=latent.norm)
    queries = _add_prepare(program, inputs._replace(query=absorbed), normalizing, as_stored, table, batch)
    mixed = _add_softmax(program, queries, None, attention, replace(kv_cache, values=entries), batch)

    latents = mixed.view_as(absorbed)[..., rotary_size:]
    out = query.new_empty((num_tokens, heads, latent.value_size))
    for head, to_values in enumerate(latent.expansion[:, latent.key_size :]):
        add_dense_matmul(program, latents[:, head], to_values, out[:, head], concurrent=head > 0)
    return out.flatten(1)


def _add_prepare(
    program: Program,
    inputs: Projections,
    attention: Attention,
    kv_cache: KVCache,
    table: Tensor | None,
    batch: TokenBatch,
) -> Tensor:
    """Append the tasks that store the keys and values, and return the queries that they prepare."""
    address = program.address
    dtype = inputs.query.dtype
    key_scales, value_scales = (None, None) if kv_cache.scales is None else kv_cache.scales
    assert kv_cache.scales is not None or kv_cache.keys.dtype == dtype
    rotary = attention.rotary
    interleaved = rotary is not None and rotary.interleaved
    clip = math.inf if attention.clip is None else attention.clip
    queries = inputs.query.new_empty(inputs.query.shape)

    def add_heads(source: Tensor, target: Tensor, scales: Tensor | None, norm: Norm | None, rotates: bool) -> None:
        num_tokens, heads, head_size = source.shape
        is_query = target is queries
        if rotary is None or table is None or not rotates:
            rotation = (0, 0, 0, 0)
        else:
            has_temperature = is_query and rotary.query_temperature is not None
            rotation = (address(table), table.stride(0), rotary.size // 2, has_temperature)
        program.add(
            get_task("heads.prepare", dtype, interleaved, attention.norm_after_rotary, scales is not None),
            count_small_items(program, source.numel()),
            num_tokens, heads, head_size, address(source), source.stride(0), source.stride(1),
            address(target), address(scales), address(batch.sequences), address(batch.slots),
            address(batch.positions), *rotation, float_argument(clip),
            *norm_arguments(program, norm), *_layout_arguments(program, None if is_query else kv_cache),
            scratch_bytes=4 * head_size, concurrent=not is_query,
        )  # fmt: skip

    add_heads(inputs.query, queries, None, attention.query_norm, rotates=True)
    if inputs.key is not None and inputs.value is not None:
        add_heads(inputs.key, kv_cache.keys, key_scales, attention.key_norm, rotates=True)
        add_heads(inputs.value, kv_cache.values, value_scales, attention.value_norm, rotates=False)
    return queries


def _add_softmax(
    program: Program, queries: Tensor, gates: Tensor | None, attention: Attention, kv_cache: KVCache, batch: TokenBatch
) -> Tensor:
    """Append attention proper, over prepared queries and a cache that is up to date."""
    address = program.address
    num_tokens, heads, head_size = queries.shape
    constants = AttentionConstants(
        head_size=head_size,
        group=heads // attention.kv_heads,
        has_softcap=attention.softcap is not None,
        gate=attention.gate,
        is_fp8=kv_cache.scales is not None,
    )
    window = min(attention.sliding_window or kv_cache.capacity, kv_cache.capacity)
    num_rows = num_tokens * heads
    most_segments = ceil_div(window, SEGMENT) + 1  # a window need not start where a segment does

    # With too few queries to fill a tile for each thread, the threads divide the context too. No bit depends on it.
    is_split = program.threads > 1 and window > SEGMENT and num_rows <= TILE_ROWS * program.threads
    if is_split:
        partials = program.workspace(num_rows * most_segments * constants.partial_bytes)
        num_items = 2 * program.threads
    else:
        partials = None
        num_items = min(num_tokens * attention.kv_heads, 4 * program.threads)

    out = queries.new_empty((num_tokens, heads * head_size))
    gate_strides = (0, 0) if gates is None else gates.stride()[:2]
    result_arguments = (
        batch.num_sequences, address(batch.starts), address(batch.context_lens), window, heads,
        address(partials), most_segments, address(attention.sinks), address(gates), *gate_strides, address(out),
    )  # fmt: skip
    key_scales, value_scales = (None, None) if kv_cache.scales is None else kv_cache.scales
    program.add(
        get_task("attention.attend", queries.dtype, constants), num_items,
        *result_arguments, *_layout_arguments(program, kv_cache),
        *map(address, (queries, kv_cache.keys, kv_cache.values, key_scales, value_scales)),
        float_argument(attention.scale), float_argument(attention.softcap or 0.0),
        scratch_bytes=scratch_offsets(constants).end,
    )  # fmt: skip
    if is_split:
        program.add(
            get_task("partials.merge", queries.dtype, constants),
            min(num_rows, count_small_items(program, out.numel() * most_segments)),
            *result_arguments,
            scratch_bytes=constants.partial_bytes,
        )
    return out
