"""Picks the program for a product, and launches it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from qbackend.backends.cuda import ptx, tilings
from qbackend.backends.cuda.launch import card, launch
from qbackend.backends.cuda.layout import STRIP, WINDOW
from qbackend.backends.cuda.operands import Encoding, Operand, decoder, suits_fragments
from qbackend.backends.cuda.programs import experts, rowwise, tiled, warpgroup
from qbackend.backends.cuda.programs.skinny import skinny_product
from qbackend.backends.cuda.rehearsal import repeat
from qbackend.plugin import ceil_div

SKINNY_ROWS = 16
TILED_ROWS, WARPGROUP_ROWS = 256, 512  # above these, decoding the weight once for cuBLAS costs less than it gains
ROW_THRESHOLDS = (8, SKINNY_ROWS, 32, 64, 128, TILED_ROWS, WARPGROUP_ROWS)


class Grouping(NamedTuple):
    """Rows dealt into tiles by `experts.group`."""

    tiles: Tensor
    rows: int

    @property
    def tile_rows(self) -> int:
        return self.tiles.shape[1] - 1


def _side_by_side(layers: Sequence[Operand], step: int) -> bool:
    """Whether one launch, whose programs take `step` outputs each, can serve them all."""
    kinds = {(layer.encoding, layer.bias is None) for layer in layers}
    return len(kinds) == 1 and all(layer.width % step == 0 for layer in layers[:-1])


def _suits_warpgroup(layer: Operand, x: Tensor) -> bool:
    is_hopper = card(x.device).generation == 9
    fits = SKINNY_ROWS < x.shape[0] <= WARPGROUP_ROWS and x.shape[1] % (2 * WINDOW) == 0 and layer.encoding.bits < 16
    return is_hopper and fits and suits_fragments(layer, x.shape[1], x.dtype)


def multiply(
    x: Tensor,
    layers: Sequence[Operand],
    add: Tensor | None = None,
    *,
    gated: bool = False,
    invariant: bool = False,
    overlap: bool = False,
    grouping: Grouping | None = None,
) -> Tensor:
    """The layers' outputs side by side plus `add`, or if `gated`, `silu` of their first half times their second.

    `invariant` keeps to the program whose bits do not depend on the row count. With a `grouping`, the
    layers are stacks, and each row of `x` may serve several rows of the result in a run.
    """
    rows, columns, first = grouping.rows if grouping else x.shape[0], x.shape[1], layers[0]
    x, overlap = x.clone() if x.data_ptr() % 16 else x, overlap and card(x.device).overlaps_launches
    width = sum(layer.width for layer in layers)
    if gated and len(layers) == 1 and width % (2 * STRIP) == 0 and not first.encoding.wraps:
        layers = first.halves()
    few_rows = grouping.tile_rows <= SKINNY_ROWS if grouping else invariant or rows <= SKINNY_ROWS
    skinny = [few_rows and suits_fragments(layer, columns, x.dtype) for layer in layers]
    if all(skinny) and _side_by_side(layers, STRIP) and len(layers) > gated:
        out = x.new_empty((rows, width // 2 if gated else width))
        _skinny(x, layers, add, out, gated, overlap, grouping)
        return out

    out, start = x.new_empty((rows, width)), 0
    if not (few_rows or grouping) and _side_by_side(layers, tilings.WARPGROUP_OUTPUTS) and _suits_warpgroup(first, x):
        _warpgroup(x, layers, add, out, overlap)
        return activate(out, overlap=overlap) if gated else out
    for layer, is_skinny in zip(layers, skinny, strict=True):
        span = slice(start, start := start + layer.width)
        more, target = None if add is None else add[:, span], out[:, span]
        if is_skinny:
            _skinny(x, [layer], more, target, False, overlap, grouping)
        elif not grouping and _suits_warpgroup(layer, x):
            _warpgroup(x, [layer], more, target, overlap)
        elif not grouping and (layer.encoding.bits == 16 or (rows > TILED_ROWS and x.dtype != torch.float32)):
            _through_cublas(x, layer, more, target)
        else:
            _tiled(x, layer, more, target, grouping)
    return activate(out, overlap=overlap) if gated else out


def multiply_one(x: Tensor, layer: Operand) -> Tensor:
    """For a module, whose small products take the card less time than they take Python."""
    if x.shape[0] > TILED_ROWS:  # cuBLAS may serve, and a routine repeats only programs
        return multiply(x, [layer])
    table, _ = decoder(layer.encoding, x.dtype, x.device)
    key = layer.encoding, layer.width, layer.bias is None, x.shape, x.dtype, x.device
    return repeat(key, lambda: multiply(x, [layer]), [part for part in (x, table, *layer[2:]) if part is not None])


def group_rows(
    groups: Tensor, stacks: Sequence[tuple[Operand, int]], dtype: torch.dtype, invariant: bool, overlap: bool
) -> Grouping:
    """Tiles of about an average group's size, that suit these stacks and their numbers of columns."""
    rows, count = groups.numel(), len(stacks[0][0].codes)
    wanted = min(next_power_of_2(ceil_div(rows, count)), SKINNY_ROWS if invariant else 128)
    size = max(8, wanted) if all(suits_fragments(layer, columns, dtype) for layer, columns in stacks) else 32
    spaced = rows // size + count
    tiles = groups.new_empty((min(rows, spaced), size + 1), dtype=torch.int32)
    launch(
        experts.group, (count,), groups, tiles, rows, int(spaced < rows),
        ROWS=size, BLOCK=128 if size == 8 else 1024, OVERLAP=overlap, num_warps=1 if size == 8 else 4,
    )  # fmt: skip
    return Grouping(tiles, rows)


def activate(x: Tensor, gated: bool = True, overlap: bool = False) -> Tensor:
    rows, width = len(x), x.shape[1] // (1 + gated)
    out = x.new_empty((rows, width))
    launch(
        rowwise.activate, (rows, ceil_div(width, 1024)), x, out, WIDTH=width, GATED=gated, BLOCK=1024, OVERLAP=overlap
    )
    return out


def _tiles(x: Tensor, layer: Operand, tile_rows: int, grouping: Grouping | None) -> tuple[int, tuple[Any, ...]]:
    """How many tiles of rows there are, and a program's `tiles`, `strides` and `repeats`."""
    if grouping is None:
        return ceil_div(len(x), tile_rows), (None, None, None)
    strides = layer.codes.stride(0), layer.scales.stride(0)
    return len(grouping.tiles), (grouping.tiles, strides, grouping.rows // len(x))


def _for_fragments(x: Tensor, layers: Sequence[Operand]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The first arguments and the constants of a program that is written from one thread's view."""
    encoding = layers[0].encoding
    table, decode = decoder(encoding, x.dtype, x.device)
    pointers = tuple((*layer[2:5], x if layer.bias is None else layer.bias) for layer in layers)
    return (x, pointers, tuple(layer.width for layer in layers), table), {
        "BITS": encoding.bits, "GROUP": encoding.group, "ZEROS": encoding.has_zeros,
        "BIAS": layers[0].bias is not None, "DECODE": decode if encoding.bits == 8 else None, "num_stages": 1,
    }  # fmt: skip


def _skinny(
    x: Tensor,
    layers: Sequence[Operand],
    add: Tensor | None,
    out: Tensor,
    gated: bool,
    overlap: bool,
    grouping: Grouping | None,
) -> None:
    (arguments, constants), bits = _for_fragments(x, layers), layers[0].encoding.bits
    strips = sum(ceil_div(layer.width, STRIP) for layer in layers)
    octets = grouping.tile_rows // 8 if grouping else 1 if len(x) <= 8 else 2
    if grouping:
        tiling = tilings.skinny_groups(x.shape[1], bits, octets)
    else:
        tiling = tilings.skinny(strips, x.shape[1], bits, octets, gated, card(x.device))
    count, tiles = _tiles(x, layers[0], 8 * octets, grouping)
    launch(
        skinny_product, (count, ceil_div(strips, tiling["STRIPS"])),
        *arguments, add, out, len(out), out.stride(0), *tiles,
        COLUMNS=x.shape[1], GATED=gated, OCTETS=octets, OVERLAP=overlap, num_warps=tiling["WARPS"],
        **constants, **tiling,
    )  # fmt: skip


def _in_parts(add: Tensor | None, out: Tensor, parts: int) -> tuple[Tensor | None, Tensor]:
    """The `add` and `out` for a product that is split into so many parts."""
    return (add, out) if parts == 1 else (None, out.new_empty((parts * len(out), out.shape[1]), dtype=torch.float32))


def _sum_parts(parts: Tensor, add: Tensor | None, out: Tensor, overlap: bool) -> None:
    if parts is not out:
        rows, width = out.shape
        launch(
            tiled.sum_parts, (rows, ceil_div(width, 1024)), parts, add, out, rows, width, out.stride(0),
            len(parts) // rows, OUTPUTS=1024, OVERLAP=overlap,
        )  # fmt: skip


def _warpgroup(x: Tensor, layers: Sequence[Operand], add: Tensor | None, out: Tensor, overlap: bool) -> None:
    (rows, width), columns, bits = out.shape, x.shape[1], layers[0].encoding.bits
    tile = tilings.warpgroup(rows, width, columns, card(x.device))
    arranged = x.new_empty((ceil_div(rows, tile.rows) * tile.rows, columns))
    launch(
        warpgroup.arrange, (columns // (2 * WINDOW), len(arranged) // 16), x, arranged.view(torch.int32), rows,
        columns, tile.rows, BITS=bits, OVERLAP=overlap,
    )  # fmt: skip
    windows = ceil_div(columns // WINDOW, tile.parts * tile.depth) * tile.depth
    parts, warps = ceil_div(columns // WINDOW, windows), tile.outputs // STRIP
    (arguments, constants), (more, target) = _for_fragments(arranged, layers), _in_parts(add, out, parts)
    launch(
        warpgroup.warpgroup_product, (len(arranged) // tile.rows, ceil_div(width, tile.outputs), parts),
        *arguments, more, target, rows, target.stride(0), windows, columns,
        ROWS=tile.rows, WARPS=warps, UNROLL=tile.depth, STAGES=4 if tile.rows > 64 else 8, OVERLAP=overlap,
        num_warps=warps, AHEAD=8 if tile.rows == 128 else 0, **constants, **ptx.warpgroup_products(tile.rows, x.dtype),
    )  # fmt: skip
    _sum_parts(target, add, out, overlap)


def _constants(encoding: Encoding, decode: str | None) -> dict[str, Any]:
    return {
        "BITS": encoding.bits, "GROUP": encoding.group, "WRAPS": encoding.wraps, "ZEROS": encoding.has_zeros,
        "DECODE": decode,
    }  # fmt: skip


def _tiled(x: Tensor, layer: Operand, add: Tensor | None, out: Tensor, grouping: Grouping | None) -> None:
    (rows, width), columns = out.shape, x.shape[1]
    table, decode = decoder(layer.encoding, x.dtype, x.device)
    tile = (
        tilings.Tile(grouping.tile_rows, 64, 3, 1) if grouping else tilings.tiled(rows, width, columns, card(x.device))
    )
    if decode is None or layer.encoding.wraps or layer.encoding.group % WINDOW:
        # These gather a number for each weight, which takes far more registers and shared memory.
        tile = tile._replace(rows=32, depth=1)
    (count, tiles), (more, target) = _tiles(x, layer, tile.rows, grouping), _in_parts(add, out, tile.parts)
    launch(
        tiled.tiled_product, (count, ceil_div(width, tile.outputs), tile.parts),
        x, layer[2:5], table, layer.bias, more, target, rows, width, columns, target.stride(0),
        ceil_div(ceil_div(columns, WINDOW), tile.parts), *tiles, RAGGED=columns % WINDOW != 0,
        ROWS=tile.rows, OUTPUTS=tile.outputs, num_stages=tile.depth, **_constants(layer.encoding, decode),
    )  # fmt: skip
    _sum_parts(target, add, out, False)


def to_dense(layer: Operand, columns: int, dtype: torch.dtype, exact: bool) -> Tensor:
    """Unless `exact`, values and scales are rounded to `dtype` before they are multiplied, which is quicker."""
    table, decode = decoder(layer.encoding, torch.float32 if exact else dtype, layer.codes.device)
    weight = layer.codes.new_empty((layer.width, columns), dtype=dtype)
    launch(
        tiled.decode_weight, (ceil_div(columns, WINDOW), ceil_div(layer.width, 64)),
        layer[2:5], table, weight, layer.width, columns, OUTPUTS=64, **_constants(layer.encoding, decode),
    )  # fmt: skip
    return weight


def _through_cublas(x: Tensor, layer: Operand, add: Tensor | None, out: Tensor) -> None:
    weight = layer.codes if layer.encoding.bits == 16 else to_dense(layer, x.shape[1], x.dtype, exact=False)
    addends = [addend for addend in (layer.bias, add) if addend is not None]
    if addends:
        torch.addmm(sum(addends[1:], addends[0]), x, weight.T, out=out)
    else:
        torch.mm(x, weight.T, out=out)
