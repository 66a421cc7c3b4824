"""How matmuls are divided among programs. There is no autotuning, so results repeat exactly."""

from typing import NamedTuple

from qbackend.backends.cuda.cards import Card
from qbackend.backends.cuda.launch import next_power_of_2
from qbackend.backends.cuda.layout import K_TILE
from qbackend.plugin import ceil_div

MAX_SKINNY_TOKENS = 16
GEMV_TOKENS = 4  # to a program, unless it has only one
GATHER_TOKENS = 32  # to a program of the tiled matmul, for a layer that `gathers`
TILED_FEATURES = 64  # output features to a program
WARPGROUP_FEATURES = 128


class SkinnyTiling(NamedTuple):
    """The constants of the same names in `skinny_matmul`, and a limit for the compiler."""

    strips: int
    warps: int
    unroll: int
    prefetch_inputs: bool
    max_registers: int | None = None  # for each thread


class GemvTiling(NamedTuple):
    """The constants of the same names in `gemv_matmul`."""

    tokens: int
    strips: int
    threads: int


class Tiling(NamedTuple):
    """For the tiled and warpgroup matmuls."""

    tokens: int
    features: int
    depth: int  # k-tiles that are fetched ahead
    splits: int  # of the k-tiles (split-K), so that the GPU is full


def _is_wide(num_strips: int, gpu: Card) -> bool:
    return num_strips >= 7 * gpu.multiprocessors


def skinny_warps(num_strips: int, gpu: Card) -> int:
    """The warps of a skinny matmul. They decide the order of the sums, so must not depend on the number of tokens."""
    return 4 if _is_wide(num_strips, gpu) else 8


def skinny(num_strips: int, in_features: int, bits: int, octets: int, gated: bool, gpu: Card) -> SkinnyTiling:
    """Tile a skinny matmul of one or two octets (sets of eight tokens).

    Registers go to fetching ahead where there are too few programs to hide the wait in other ways.
    """
    narrow = num_strips <= 2 * gpu.multiprocessors
    wide = _is_wide(num_strips, gpu)
    warps = skinny_warps(num_strips, gpu)
    if octets == 1 and bits == 4:
        return _skinny_4bit(num_strips / gpu.multiprocessors, in_features, gated, warps)
    if octets == 1:
        two_strips = gated
        prefetch_inputs = narrow and bits < 16
        unroll = 1 if two_strips and bits == 16 else 2
    else:
        two_strips = gated or wide or (narrow and bits == 4 and num_strips > gpu.multiprocessors)
        prefetch_inputs = two_strips and bits == 4
        unroll = 2 if narrow and (bits == 4 or not two_strips) else 1
    return SkinnyTiling(strips=2 if two_strips else 1, warps=warps, unroll=unroll, prefetch_inputs=prefetch_inputs)


def _skinny_4bit(load: float, in_features: int, gated: bool, warps: int) -> SkinnyTiling:
    """Tile one octet's matmul with 4-bit weights, of which each multiprocessor gets `load` strips.

    A second wave of only a few programs takes as long as a full one. So a program does less at a time, in fewer
    registers, where that lets all of them run at once. A multiprocessor has 64K registers.
    """
    if load <= 3 and not gated:
        is_narrow = load <= 2
        is_long = in_features > 8192
        if is_narrow and is_long and in_features % (4 * warps * K_TILE) == 0:
            return SkinnyTiling(strips=1, warps=warps, unroll=4, prefetch_inputs=False, max_registers=128)
        return SkinnyTiling(strips=1, warps=warps, unroll=2, prefetch_inputs=is_narrow and not is_long)
    if 4 < load <= 6:  # three programs of eight warps
        return SkinnyTiling(strips=2, warps=warps, unroll=1, prefetch_inputs=False, max_registers=80)
    if 8 < load <= 10:  # five programs of four warps
        return SkinnyTiling(strips=2, warps=warps, unroll=1, prefetch_inputs=False, max_registers=96)
    if load <= 2:  # gated, with a multiprocessor to each program
        return SkinnyTiling(strips=2, warps=warps, unroll=2, prefetch_inputs=True)
    return SkinnyTiling(strips=2, warps=warps, unroll=2, prefetch_inputs=False, max_registers=128)


def skinny_groups(in_features: int, bits: int, octets: int) -> SkinnyTiling:
    """Tile a skinny matmul over experts."""
    unroll = 2 if bits == 4 and octets == 1 and in_features >= 1024 else 1
    return SkinnyTiling(strips=2, warps=4, unroll=unroll, prefetch_inputs=False)


def gemv(num_tokens: int, num_strips: int, in_features: int, gated: bool, gpu: Card) -> GemvTiling:
    """Tile a gemv matmul. Its threads decide the order of the sums, so must not depend on the number of tokens.

    It takes about 32 warps in each multiprocessor to hide the wait for weights, so fewer programs have more threads.
    Two strips share the work of reading the inputs, which pays while there are enough programs.
    """
    tile_tokens = 1 if num_tokens <= 2 else GEMV_TOKENS
    if _is_wide(num_strips, gpu):
        return GemvTiling(tile_tokens, strips=2, threads=128)
    if gated:
        return GemvTiling(tile_tokens, strips=2, threads=256)
    is_narrow = num_strips <= 2 * gpu.multiprocessors
    return GemvTiling(tile_tokens, strips=1, threads=512 if is_narrow and in_features >= 2048 else 256)


def gemv_groups(tile_tokens: int) -> GemvTiling:
    """Tile a gemv matmul over experts."""
    return GemvTiling(tile_tokens, strips=2, threads=128)


def tiled(num_tokens: int, out_features: int, in_features: int, gpu: Card) -> Tiling:
    """Tile a tiled matmul. It gets as many splits as the GPU runs at once, of at least 1,024 input features each."""
    # With 256 tokens, Ampere spills registers, and one program takes all of Blackwell's tensor memory.
    max_tile_tokens = 256 if gpu.generation == 9 else 128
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


def invariant_warpgroup(num_tokens: int, out_features: int, in_features: int, chains: int, gpu: Card) -> Tiling:
    """Tile a warpgroup matmul that sums in the skinny one's order. It has a split for each chain, or else none.

    It has three accumulators for each output, which leaves room for no more than 128 tokens.
    """
    tile_tokens = min(max(32, next_power_of_2(num_tokens)), 128)
    feature_tiles = ceil_div(out_features, WARPGROUP_FEATURES)

    def leaves_half_idle(tokens: int) -> bool:
        return 2 * ceil_div(num_tokens, tokens) * feature_tiles <= gpu.multiprocessors

    # With more tokens than this, the splits' partial sums cost more than smaller tiles do.
    if leaves_half_idle(tile_tokens) and num_tokens <= in_features // 32:
        return Tiling(tokens=tile_tokens, features=WARPGROUP_FEATURES, depth=2, splits=chains)
    while tile_tokens > 32 and leaves_half_idle(tile_tokens):
        tile_tokens //= 2
    return Tiling(tokens=tile_tokens, features=WARPGROUP_FEATURES, depth=4 if tile_tokens <= 64 else 2, splits=1)
