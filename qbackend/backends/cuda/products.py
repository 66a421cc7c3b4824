"""Picks the program and the tiling for a product, from shapes alone: no timer has a say, so results repeat."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from qbackend.backends.cuda import ptx
from qbackend.backends.cuda.launch import Card, card, launch
from qbackend.backends.cuda.layout import STRIP, WINDOW
from qbackend.backends.cuda.programs import rowwise, tiled
from qbackend.backends.cuda.programs.skinny import skinny_product
from qbackend.plugin import Packed, WeightSpec, ceil_div, code_values

SKINNY_ROWS = 16
TILED_ROWS = 256  # above this, decoding the weight once for cuBLAS costs less than it gains
ROW_THRESHOLDS = (8, SKINNY_ROWS, 32, 64, 128, TILED_ROWS)


class Encoding(NamedTuple):
    """What a program is compiled for. Layers that have the same one can share a launch."""

    bits: int  # 16 for a dense weight
    values: Any
    group: int  # columns to a scale, or 0 for one a row
    wraps: bool
    has_zeros: bool


class Operand(NamedTuple):
    encoding: Encoding
    width: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    bias: Tensor | None

    def halves(self) -> list["Operand"]:
        """The two halves of the outputs, if a strip ends between them."""
        width = self.width // 2
        parts = (tensor.chunk(2) for tensor in (self.codes, self.scales, self.zeros))
        biases = (None, None) if self.bias is None else self.bias.chunk(2)
        return [Operand(self.encoding, width, *half) for half in zip(*parts, biases, strict=True)]


def operand(packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Operand:
    group = 0 if spec.block[1] >= spec.columns and not spec.wraps else spec.block[1]
    encoding, codes = Encoding(spec.bits, spec.values, group, spec.wraps, spec.has_zeros), packed["codes"]
    return Operand(encoding, spec.rows, codes, packed["scales"], packed.get("zeros", codes), bias)


def dense_operand(weight: Tensor, bias: Tensor | None) -> Operand:
    return Operand(Encoding(16, None, 0, False, False), len(weight), weight, weight, weight, bias)


@cache
def _decoder(encoding: Encoding, dtype: torch.dtype, device: torch.device) -> tuple[Tensor | None, str | None]:
    """The value of each code, and the PTX that gives the same without reading memory."""
    if encoding.bits == 16:
        return None, None
    values = code_values(encoding.values, encoding.bits)
    with torch.inference_mode(False):
        table = torch.tensor(values, dtype=torch.float32, device=device)
    if dtype == torch.float32:
        return table, None
    return table, ptx.decode_nibbles(values, dtype) if encoding.bits == 4 else ptx.decode_bytes(encoding.values, dtype)


def suits_skinny(layer: Operand, columns: int, dtype: torch.dtype) -> bool:
    whole_windows = columns % WINDOW == 0 and layer.encoding.group % WINDOW == 0 and not layer.encoding.wraps
    return whole_windows and dtype != torch.float32 and layer.codes.data_ptr() % 16 == 0


def multiply(
    x: Tensor,
    layers: Sequence[Operand],
    add: Tensor | None = None,
    *,
    gated: bool = False,
    invariant: bool = False,
    overlap: bool = False,
) -> Tensor:
    """The layers' outputs side by side plus `add`, or if `gated`, `silu` of their first half times their second.

    `invariant` keeps to the program whose bits do not depend on the row count.
    """
    (rows, columns), first = x.shape, layers[0]
    x = x.clone() if x.data_ptr() % 16 else x
    width = sum(layer.width for layer in layers)
    if gated and len(layers) == 1 and width % (2 * STRIP) == 0 and not first.encoding.wraps:
        layers = first.halves()
    skinny = [(invariant or rows <= SKINNY_ROWS) and suits_skinny(layer, columns, x.dtype) for layer in layers]
    alike = all(layer.encoding == first.encoding and (layer.bias is None) == (first.bias is None) for layer in layers)
    if all(skinny) and alike and all(layer.width % STRIP == 0 for layer in layers[:-1]) and len(layers) > gated:
        out = x.new_empty((rows, width // 2 if gated else width))
        _skinny(x, layers, add, out, gated, overlap)
        return out

    out, start = x.new_empty((rows, width)), 0
    for layer, is_skinny in zip(layers, skinny, strict=True):
        span = slice(start, start := start + layer.width)
        more, target = None if add is None else add[:, span], out[:, span]
        if is_skinny:
            _skinny(x, [layer], more, target, False, overlap)
        elif layer.encoding.bits == 16 or (rows > TILED_ROWS and x.dtype != torch.float32):
            _through_cublas(x, layer, more, target)
        else:
            _tiled(x, layer, more, target)
    return activate(out) if gated else out


def activate(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, width))
    launch(rowwise.gate, (rows, ceil_div(width, 1024)), gate_up, out, WIDTH=width, BLOCK=1024)
    return out


def _skinny_tiling(strips: int, bits: int, octets: int, gated: bool, multiprocessors: int) -> dict[str, int]:
    """`WARPS` must not depend on the row count, since it decides the order of the sums."""
    wide = strips >= 8 * multiprocessors
    two_strips = gated or (wide and bits == 4) or (octets > 1 and strips > 2 * multiprocessors)
    unroll = 1 if two_strips and (octets > 1 or bits > 4) else 2
    return {"STRIPS": 2 if two_strips else 1, "WARPS": 4 if wide else 8, "UNROLL": unroll}


def _skinny(x: Tensor, layers: Sequence[Operand], add: Tensor | None, out: Tensor, gated: bool, overlap: bool) -> None:
    (rows, columns), encoding, gpu = x.shape, layers[0].encoding, card(x.device)
    table, decode = _decoder(encoding, x.dtype, x.device)
    strips, octets = sum(ceil_div(layer.width, STRIP) for layer in layers), 1 if rows <= 8 else 2
    tiling = _skinny_tiling(strips, encoding.bits, octets, gated, gpu.multiprocessors)
    pointers = tuple((*layer[2:5], x if layer.bias is None else layer.bias) for layer in layers)
    launch(
        skinny_product, (ceil_div(rows, 8 * octets), ceil_div(strips, tiling["STRIPS"])),
        x, pointers, tuple(layer.width for layer in layers), table, add, out, rows, out.stride(0),
        COLUMNS=columns, BITS=encoding.bits, GROUP=encoding.group or columns, ZEROS=encoding.has_zeros,
        BIAS=layers[0].bias is not None, DECODE=decode if encoding.bits == 8 else None, GATED=gated, OCTETS=octets,
        OVERLAP=overlap and gpu.is_hopper_or_later, num_warps=tiling["WARPS"], num_stages=1, **tiling,
    )  # fmt: skip


def _constants(encoding: Encoding, decode: str | None) -> dict[str, Any]:
    return {
        "BITS": encoding.bits, "GROUP": encoding.group, "WRAPS": encoding.wraps, "ZEROS": encoding.has_zeros,
        "DECODE": decode,
    }  # fmt: skip


def _tiled_tiling(rows: int, width: int, columns: int, gpu: Card) -> tuple[dict[str, int], int]:
    """A tile's shape, and into how many parts to split the columns so that the card is full."""
    tile_rows = min(max(32, next_power_of_2(rows)), 256 if gpu.shared_memory > 2**17 else 128)
    stages, resident = (5, 3) if tile_rows <= 64 else (3, 2)
    tiles = ceil_div(rows, tile_rows) * ceil_div(width, 64)
    parts = max(1, min(resident * gpu.multiprocessors // tiles, columns // 1024))
    return {"ROWS": tile_rows, "OUTPUTS": 64, "num_warps": 4, "num_stages": stages}, parts


def _tiled(x: Tensor, layer: Operand, add: Tensor | None, out: Tensor) -> None:
    (rows, columns), width = x.shape, layer.width
    table, decode = _decoder(layer.encoding, x.dtype, x.device)
    tiling, parts = _tiled_tiling(rows, width, columns, card(x.device))
    if decode is None or layer.encoding.wraps or layer.encoding.group % WINDOW:
        # These gather a number for each weight, which takes far more registers and shared memory.
        tiling = {"ROWS": 32, "OUTPUTS": 64, "num_warps": 4, "num_stages": 1}
    windows = ceil_div(ceil_div(columns, WINDOW), parts)
    ending = layer.bias, add, out
    target = ending if parts == 1 else (None, None, x.new_empty((parts * rows, width), dtype=torch.float32))
    launch(
        tiled.tiled_product, (ceil_div(rows, tiling["ROWS"]), ceil_div(width, tiling["OUTPUTS"]), parts),
        x, layer[2:5], table, *target, rows, width, columns, target[2].stride(0), windows,
        RAGGED=columns % WINDOW != 0, **_constants(layer.encoding, decode), **tiling,
    )  # fmt: skip
    if parts > 1:
        grid = rows, ceil_div(width, 1024)
        launch(tiled.sum_parts, grid, target[2], *ending, rows, width, out.stride(0), parts, OUTPUTS=1024)


def _through_cublas(x: Tensor, layer: Operand, add: Tensor | None, out: Tensor) -> None:
    weight, columns = layer.codes, x.shape[1]
    if layer.encoding.bits < 16:
        table, decode = _decoder(layer.encoding, x.dtype, x.device)
        weight = x.new_empty((layer.width, columns))
        launch(
            tiled.decode_weight, (ceil_div(columns, WINDOW), ceil_div(layer.width, 64)),
            layer[2:5], table, weight, layer.width, columns, OUTPUTS=64, **_constants(layer.encoding, decode),
        )  # fmt: skip
    addends = [addend for addend in (layer.bias, add) if addend is not None]
    if addends:
        torch.addmm(sum(addends[1:], addends[0]), x, weight.T, out=out)
    else:
        torch.mm(x, weight.T, out=out)
