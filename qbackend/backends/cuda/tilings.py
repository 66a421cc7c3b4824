"""How matmuls and attention are divided among programs. There is no autotuning, so results repeat exactly."""

from typing import NamedTuple

from triton import next_power_of_2

from qbackend.backends.cuda.launch import Card
from qbackend.plugin import ceil_div

TILED_FEATURES = 64  # output features to a program
WARPGROUP_FEATURES = 128
MAX_ATTENTION_SPLITS = 16


class SkinnyTiling(NamedTuple):
    """The constants of the same names in `skinny_matmul`."""

    strips: int
    warps: int
    unroll: int
    prefetch_inputs: bool


class Tiling(NamedTuple):
    """For the tiled and warpgroup matmuls."""

    tokens: int
    features: int
    depth: int  # k-tiles that are fetched ahead
    splits: int  # of the k-tiles (split-K), so that the GPU is full


class AttentionTiling(NamedTuple):
    """For attention in splits."""

    splits: int  # programs that share one token's KV head
    stages: int  # of each program's pipeline


def _has_large_shared_memory(gpu: Card) -> bool:
    return gpu.shared_memory > 128 * 1024


def skinny(num_strips: int, in_features: int, bits: int, octets: int, gated: bool, gpu: Card) -> SkinnyTiling:
    """Tile a skinny matmul of one or two octets (sets of eight tokens).

    Registers go to fetching ahead where there are too few programs to hide the wait in other ways.
    """
    narrow = num_strips <= 2 * gpu.multiprocessors
    wide = num_strips >= 8 * gpu.multiprocessors
    if octets == 1:
        two_strips = gated or (wide and bits == 4)
        deep = narrow and bits == 4 and not gated and in_features > 8192
        prefetch_inputs = narrow and bits < 16 and not deep
        if deep:
            unroll = 4
        elif two_strips and bits == 16:
            unroll = 1
        else:
            unroll = 2
    else:
        two_strips = gated or wide or (narrow and bits == 4 and num_strips > gpu.multiprocessors)
        prefetch_inputs = two_strips and bits == 4
        unroll = 2 if narrow and (bits == 4 or not two_strips) else 1
    return SkinnyTiling(
        strips=2 if two_strips else 1,
        warps=4 if wide else 8,  # decides the order of the sums, so must not depend on the number of tokens
        unroll=unroll,
        prefetch_inputs=prefetch_inputs,
    )


def skinny_groups(in_features: int, bits: int, octets: int) -> SkinnyTiling:
    """Tile a skinny matmul over experts."""
    unroll = 2 if bits == 4 and octets == 1 and in_features >= 1024 else 1
    return SkinnyTiling(strips=2, warps=4, unroll=unroll, prefetch_inputs=False)


def tiled(num_tokens: int, out_features: int, in_features: int, gpu: Card) -> Tiling:
    """Tile a tiled matmul. It gets as many splits as the GPU runs at once, of at least 1,024 input features each."""
    max_tile_tokens = 256 if _has_large_shared_memory(gpu) else 128
    tile_tokens = min(max(32, next_power_of_2(num_tokens)), max_tile_tokens)
    if tile_tokens <= 64:
        depth = 5
        programs_at_once = 3 * gpu.multiprocessors
    else:
        depth = 3
        programs_at_once = 2 * gpu.multiprocessors
    num_tiles = ceil_div(num_tokens, tile_tokens) * ceil_div(out_features, TILED_FEATURES)
    splits = max(1, min(programs_at_once // num_tiles, in_features // 1024))
    return Tiling(tokens=tile_tokens, features=TILED_FEATURES, depth=depth, splits=splits)


def tiled_groups(tile_tokens: int) -> Tiling:
    """Tile a tiled matmul over experts."""
    return Tiling(tokens=tile_tokens, features=TILED_FEATURES, depth=3, splits=1)


def warpgroup(num_tokens: int, out_features: int, in_features: int, gpu: Card) -> Tiling:
    """Tile a warpgroup matmul. It gets as many splits as the GPU runs at once, of at least 512 input features each."""
    tile_tokens = min(max(32, next_power_of_2(num_tokens)), 256)
    programs_at_once = 2 * gpu.multiprocessors if tile_tokens <= 64 else gpu.multiprocessors
    num_tiles = ceil_div(num_tokens, tile_tokens) * ceil_div(out_features, WARPGROUP_FEATURES)
    splits = max(1, min(programs_at_once // num_tiles, in_features // 512))
    depth = 4 if tile_tokens <= 64 and splits == 1 and in_features % 256 == 0 else 2
    return Tiling(tokens=tile_tokens, features=WARPGROUP_FEATURES, depth=depth, splits=splits)


def attention(total_kv_heads: int, batch_invariant: bool, gpu: Card) -> AttentionTiling:
    """Split attention, given the number of new tokens times the number of KV heads."""
    if batch_invariant:  # the splits decide the order of the sums
        return AttentionTiling(splits=MAX_ATTENTION_SPLITS, stages=2)
    splits = max(1, min(8 * gpu.multiprocessors // total_kv_heads, MAX_ATTENTION_SPLITS))
    # Stages hide the wait for keys where no other program can. Elsewhere their shared memory costs more than that.
    if total_kv_heads * splits > gpu.multiprocessors:
        stages = 2
    elif _has_large_shared_memory(gpu):
        stages = 4
    else:
        stages = 3
    return AttentionTiling(splits=splits, stages=stages)
