"""How products and attention are cut up, from shapes alone: no timer has a say, so results repeat."""

from typing import NamedTuple

from triton import next_power_of_2

from qbackend.backends.cuda.launch import Card
from qbackend.plugin import ceil_div

WARPGROUP_OUTPUTS = 128
MOST_SPLITS = 16


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int  # windows that are fetched ahead
    parts: int  # into which the columns are split, so that the card is full


def skinny(strips: int, columns: int, bits: int, octets: int, gated: bool, gpu: Card) -> dict[str, int]:
    """`WARPS` must not depend on the row count, since it decides the order of the sums.

    Registers go to fetching ahead where there are too few programs to hide the wait in other ways.
    """
    narrow, wide = strips <= 2 * gpu.multiprocessors, strips >= 8 * gpu.multiprocessors
    if octets == 1:
        two_strips, deep = gated or (wide and bits == 4), narrow and bits == 4 and not gated and columns > 8192
        ahead, unroll = narrow and bits < 16 and not deep, 4 if deep else 1 if two_strips and bits == 16 else 2
    else:
        two_strips = gated or wide or (narrow and bits == 4 and strips > gpu.multiprocessors)
        ahead, unroll = two_strips and bits == 4, 2 if narrow and (bits == 4 or not two_strips) else 1
    return {"STRIPS": 2 if two_strips else 1, "WARPS": 4 if wide else 8, "UNROLL": unroll, "AHEAD": ahead}


def skinny_groups(columns: int, bits: int, octets: int) -> dict[str, int]:
    unroll = 2 if bits == 4 and octets == 1 and columns >= 1024 else 1
    return {"STRIPS": 2, "WARPS": 4, "UNROLL": unroll, "AHEAD": False}


def tiled(rows: int, width: int, columns: int, gpu: Card) -> Tile:
    tile_rows = min(max(32, next_power_of_2(rows)), 256 if gpu.shared_memory > 2**17 else 128)
    stages, resident = (5, 3) if tile_rows <= 64 else (3, 2)
    tiles = ceil_div(rows, tile_rows) * ceil_div(width, 64)
    return Tile(tile_rows, 64, stages, max(1, min(resident * gpu.multiprocessors // tiles, columns // 1024)))


def warpgroup(rows: int, width: int, columns: int, gpu: Card) -> Tile:
    tile_rows = min(max(32, next_power_of_2(rows)), 256)
    tiles, resident = ceil_div(rows, tile_rows) * ceil_div(width, WARPGROUP_OUTPUTS), 2 if tile_rows <= 64 else 1
    parts = max(1, min(resident * gpu.multiprocessors // tiles, columns // 512))
    return Tile(tile_rows, WARPGROUP_OUTPUTS, 4 if tile_rows <= 64 and parts == 1 and columns % 256 == 0 else 2, parts)


def attention(heads: int, invariant: bool, gpu: Card) -> tuple[int, int]:
    """For so many key-value heads of all new tokens: how many programs share each, and their pipeline's stages."""
    if invariant:  # the splits decide the order of the sums
        return MOST_SPLITS, 2
    splits = max(1, min(8 * gpu.multiprocessors // heads, MOST_SPLITS))
    # Stages hide the wait for keys where no other program can. Elsewhere their shared memory costs more than that.
    return splits, 2 if heads * splits > gpu.multiprocessors else 4 if gpu.shared_memory > 2**17 else 3
