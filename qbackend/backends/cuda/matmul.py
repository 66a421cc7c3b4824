"""Selects the kernel for a matmul, and launches it.

    tokens       kernel
    1 to 16      skinny
    17 to 512    warpgroup, on Hopper
    17 to 256    tiled, on other GPUs
    more         dequantize the whole weight, then cuBLAS

The tiled kernel also takes what the first two cannot (see `suits_fragments`), and float32 at any size. Dense weights
go to the skinny kernel or to cuBLAS, and experts to the skinny kernel or the tiled one.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from qbackend.backends.cuda import ptx, tilings
from qbackend.backends.cuda.launch import card, launch
from qbackend.backends.cuda.layout import K_TILE, STRIP
from qbackend.backends.cuda.operands import Encoding, Operand, dequantizer, suits_fragments
from qbackend.backends.cuda.precompile import run_cached
from qbackend.backends.cuda.programs import experts, rowwise, skinny, tiled, warpgroup
from qbackend.plugin import Activation, ceil_div

MAX_SKINNY_TOKENS = 16
# Above these, it is quicker to dequantize the weight once and call cuBLAS.
MAX_TILED_TOKENS = 256
MAX_WARPGROUP_TOKENS = 512
# The numbers of tokens above which the kernel or its tile size changes.
ROW_THRESHOLDS = (8, MAX_SKINNY_TOKENS, 32, 64, 128, MAX_TILED_TOKENS, MAX_WARPGROUP_TOKENS)


class Grouping(NamedTuple):
    """The output rows of an MoE matmul, in tiles that each have one expert. See `programs.experts`."""

    tile_table: Tensor
    num_rows: int

    @property
    def tile_tokens(self) -> int:
        return self.tile_table.shape[1] - 1


def multiply(
    x: Tensor,
    layers: Sequence[Operand],
    residual: Tensor | None = None,
    *,
    activation: Activation = "identity",
    gated: bool = False,
    batch_invariant: bool = False,
    overlap: bool = False,
    grouping: Grouping | None = None,
) -> Tensor:
    """Apply layers to `x`, concatenate their outputs, and either add `residual` or apply `activation`.

    - `gated` returns the activation of the first half of the outputs times the second half.
    - `batch_invariant` keeps to the skinny kernel, whose bits do not depend on the number of tokens.
    - `overlap` lets each kernel start while the previous one ends, on GPUs that can.
    - With a `grouping`, each layer is a stack of experts, and each row of `x` may feed several consecutive rows.
    """
    if x.data_ptr() % 16:
        x = x.clone()  # the kernels load 16 aligned bytes at a time
    overlap = overlap and card(x.device).overlaps_launches
    in_features = x.shape[1]
    out_features = sum(layer.out_features for layer in layers)
    if gated and len(layers) == 1 and out_features % (2 * STRIP) == 0 and not layers[0].encoding.wraps:
        layers = layers[0].halves()
    if grouping:
        num_rows = grouping.num_rows
        wants_skinny = grouping.tile_tokens <= MAX_SKINNY_TOKENS
    else:
        num_rows = x.shape[0]
        wants_skinny = batch_invariant or num_rows <= MAX_SKINNY_TOKENS

    # The skinny kernel applies the activation itself, but a gate only between two layers of one width.
    runs = _alike_runs(layers, x)
    is_one_skinny_launch = wants_skinny and len(runs) == 1 and suits_fragments(layers[0], in_features, x.dtype)
    is_pair = len(layers) == 2 and layers[0].out_features == layers[1].out_features
    if is_one_skinny_launch and (is_pair or not gated):
        out = x.new_empty((num_rows, out_features // 2 if gated else out_features))
        _skinny(x, layers, residual, out, activation=activation, gated=gated, overlap=overlap, grouping=grouping)
        return out

    out = x.new_empty((num_rows, out_features))
    _run_by_run(x, runs, residual, out, wants_skinny=wants_skinny, overlap=overlap, grouping=grouping)
    return activate_outputs(out, activation, gated=gated, overlap=overlap)


def multiply_cached(x: Tensor, layer: Operand) -> Tensor:
    """`multiply` for one layer, with its launches cached: a small matmul takes the GPU less time than Python."""
    if x.shape[0] > MAX_TILED_TOKENS:  # this may call cuBLAS, and only Triton launches can be cached
        return multiply(x, [layer])
    code_values = dequantizer(layer.encoding, x.dtype, x.device).code_values
    key = (layer.encoding, layer.out_features, layer.bias is None, x.shape, x.dtype, x.device)
    tensors = (x, code_values, layer.codes, layer.scales, layer.zeros, layer.bias)
    inputs = [tensor for tensor in tensors if tensor is not None]
    return run_cached(key, lambda: multiply(x, [layer]), inputs)


def group_by_expert(
    expert_ids: Tensor,
    stacks: Sequence[tuple[Operand, int]],
    dtype: torch.dtype,
    *,
    batch_invariant: bool = False,
    overlap: bool = False,
) -> Grouping:
    """Put rows in tiles by expert, with about an average expert's rows to a tile.

    `stacks` has the operand and the in_features of every projection that will use the grouping.
    """
    num_rows = expert_ids.numel()
    first_stack, _ = stacks[0]
    num_experts = len(first_stack.codes)
    if all(suits_fragments(stack, in_features, dtype) for stack, in_features in stacks):
        average_rows = next_power_of_2(ceil_div(num_rows, num_experts))
        max_tile_tokens = MAX_SKINNY_TOKENS if batch_invariant else 128
        tile_tokens = max(8, min(average_rows, max_tile_tokens))
    else:
        tile_tokens = 32  # what `_tiled` uses for encodings that gather
    compact_tiles = num_rows // tile_tokens + num_experts
    compact = compact_tiles < num_rows
    num_tiles = compact_tiles if compact else num_rows
    tile_table = expert_ids.new_empty((num_tiles, tile_tokens + 1), dtype=torch.int32)
    launch(
        experts.group_by_expert, (num_experts,),
        expert_ids, tile_table, num_rows, int(compact),
        TILE_TOKENS=tile_tokens, BLOCK=128 if tile_tokens == 8 else 1024, OVERLAP=overlap,
        num_warps=1 if tile_tokens == 8 else 4,
    )  # fmt: skip
    return Grouping(tile_table, num_rows)


def activate(x: Tensor, activation: Activation, factor: Tensor | None, *, overlap: bool) -> Tensor:
    """`activation(x) * factor`. The rows of both may be strided."""
    num_tokens, width = x.shape
    out = x.new_empty((num_tokens, width))
    factor_stride = None if factor is None else factor.stride(0)
    launch(
        rowwise.activate, (num_tokens, ceil_div(width, 1024)),
        x, x.stride(0), factor, factor_stride, out,
        WIDTH=width, ACTIVATION=activation, BLOCK=1024, OVERLAP=overlap,
    )  # fmt: skip
    return out


def activate_outputs(outputs: Tensor, activation: Activation, *, gated: bool, overlap: bool) -> Tensor:
    """Finish a matmul that did not apply its activation itself. The options are those of `multiply`."""
    if gated:
        gate, up = outputs.chunk(2, dim=1)
        return activate(gate, activation, up, overlap=overlap)
    return outputs if activation == "identity" else activate(outputs, activation, None, overlap=overlap)


def dequantize(layer: Operand, in_features: int, dtype: torch.dtype, exact: bool) -> Tensor:
    """Return the dense weight. Unless `exact`, values and scales may be rounded to `dtype` first, which is quicker."""
    code_values, dequantize_ptx = dequantizer(layer.encoding, torch.float32 if exact else dtype, layer.codes.device)
    weight = layer.codes.new_empty((layer.out_features, in_features), dtype=dtype)
    grid = (ceil_div(in_features, K_TILE), ceil_div(layer.out_features, 64))
    launch(
        tiled.dequantize_weight, grid,
        layer.weight_tensors, code_values, weight, layer.out_features, in_features,
        TILE_FEATURES=64, **_tiled_constants(layer.encoding, dequantize_ptx),
    )  # fmt: skip
    return weight


def _alike_runs(layers: Sequence[Operand], x: Tensor) -> list[list[Operand]]:
    """Cut layers into runs of neighbours that are alike, which the skinny and warpgroup kernels take in one launch."""

    def kind(layer: Operand) -> tuple[Encoding, bool, bool]:
        return layer.encoding, layer.bias is None, suits_fragments(layer, x.shape[1], x.dtype)

    return [list(run) for _, run in groupby(layers, kind)]


def _suits_warpgroup(layer: Operand, x: Tensor) -> bool:
    num_tokens, in_features = x.shape
    return (
        card(x.device).generation == 9
        and MAX_SKINNY_TOKENS < num_tokens <= MAX_WARPGROUP_TOKENS
        and in_features % (2 * K_TILE) == 0
        and not layer.encoding.is_dense
        and suits_fragments(layer, in_features, x.dtype)
    )


def _suits_cublas(layer: Operand, x: Tensor) -> bool:
    return layer.encoding.is_dense or (x.shape[0] > MAX_TILED_TOKENS and x.dtype != torch.float32)


def _run_by_run(
    x: Tensor,
    runs: Sequence[Sequence[Operand]],
    residual: Tensor | None,
    out: Tensor,
    *,
    wants_skinny: bool,
    overlap: bool,
    grouping: Grouping | None,
) -> None:
    """Give each run of alike layers to the kernel that suits it, which writes the run's own columns of `out`."""
    start = 0
    for run in runs:
        end = start + sum(layer.out_features for layer in run)
        run_residual = None if residual is None else residual[:, start:end]
        run_out = out[:, start:end]
        if wants_skinny and suits_fragments(run[0], x.shape[1], x.dtype):
            _skinny(x, run, run_residual, run_out, overlap=overlap, grouping=grouping)
        elif not grouping and _suits_warpgroup(run[0], x):
            _warpgroup(x, run, run_residual, run_out, overlap)
        elif len(run) > 1:  # the other kernels take one layer at a time
            singles = [[layer] for layer in run]
            _run_by_run(x, singles, run_residual, run_out, wants_skinny=False, overlap=overlap, grouping=grouping)
        elif not grouping and _suits_cublas(run[0], x):
            _cublas(x, run[0], run_residual, run_out)
        else:
            _tiled(x, run[0], run_residual, run_out, grouping)
        start = end


class _TokenTiles(NamedTuple):
    """How many tiles of tokens a matmul has, and for experts, the kernel arguments that describe them."""

    num_tiles: int
    tile_table: Tensor | None = None
    expert_strides: tuple[int, int] | None = None
    top_k: int | None = None


def _token_tiles(x: Tensor, layer: Operand, tile_tokens: int, grouping: Grouping | None) -> _TokenTiles:
    if grouping is None:
        return _TokenTiles(num_tiles=ceil_div(len(x), tile_tokens))
    return _TokenTiles(
        num_tiles=len(grouping.tile_table),
        tile_table=grouping.tile_table,
        expert_strides=(layer.codes.stride(0), layer.scales.stride(0)),
        top_k=grouping.num_rows // len(x),
    )


def _layer_pointers(layers: Sequence[Operand], placeholder: Tensor) -> tuple[tuple[Tensor, ...], ...]:
    """The `layers` argument of the skinny and warpgroup kernels. A missing bias gets a placeholder, never read."""
    return tuple(
        (layer.codes, layer.scales, layer.zeros, placeholder if layer.bias is None else layer.bias) for layer in layers
    )


def _fragment_constants(layer: Operand, dequantize_ptx: str | None) -> dict[str, object]:
    """The constants that the skinny and warpgroup kernels have in common."""
    encoding = layer.encoding
    return {
        "BITS": encoding.bits,
        "GROUP_SIZE": encoding.group_size,
        "HAS_ZEROS": encoding.has_zeros,
        "HAS_BIAS": layer.bias is not None,
        "DEQUANTIZE_PTX": dequantize_ptx if encoding.bits == 8 else None,  # 4-bit codes are looked up in a table
        "num_stages": 1,  # these kernels pipeline their own loads
    }


def _tiled_constants(encoding: Encoding, dequantize_ptx: str | None) -> dict[str, object]:
    """The constants that `tiled_matmul` and `dequantize_weight` have in common."""
    return {
        "BITS": encoding.bits,
        "GROUP_SIZE": encoding.group_size,
        "WRAPS": encoding.wraps,
        "HAS_ZEROS": encoding.has_zeros,
        "DEQUANTIZE_PTX": dequantize_ptx,
    }


def _skinny(
    x: Tensor,
    layers: Sequence[Operand],
    residual: Tensor | None,
    out: Tensor,
    *,
    activation: Activation = "identity",
    gated: bool = False,
    overlap: bool,
    grouping: Grouping | None,
) -> None:
    num_tokens, in_features = x.shape
    encoding = layers[0].encoding
    code_values, dequantize_ptx = dequantizer(encoding, x.dtype, x.device)
    layer_widths = tuple(layer.out_features for layer in layers)
    num_strips = sum(ceil_div(width, STRIP) for width in layer_widths)
    if grouping:
        octets = grouping.tile_tokens // 8
        tiling = tilings.skinny_groups(in_features, encoding.bits, octets)
    else:
        octets = 1 if num_tokens <= 8 else 2
        tiling = tilings.skinny(num_strips, in_features, encoding.bits, octets, gated, card(x.device))
    tiles = _token_tiles(x, layers[0], 8 * octets, grouping)
    grid = (tiles.num_tiles, ceil_div(num_strips, tiling.strips))
    launch(
        skinny.skinny_matmul, grid,
        x, _layer_pointers(layers, x), layer_widths, code_values, residual, out, len(out), out.stride(0),
        tiles.tile_table, tiles.expert_strides, tiles.top_k,
        IN_FEATURES=in_features, ACTIVATION=activation, GATED=gated, OCTETS=octets, STRIPS=tiling.strips,
        WARPS=tiling.warps, UNROLL=tiling.unroll, PREFETCH_INPUTS=tiling.prefetch_inputs, OVERLAP=overlap,
        num_warps=tiling.warps, maxnreg=tiling.max_registers, **_fragment_constants(layers[0], dequantize_ptx),
    )  # fmt: skip


def _warpgroup(x: Tensor, layers: Sequence[Operand], residual: Tensor | None, out: Tensor, overlap: bool) -> None:
    num_tokens, out_features = out.shape
    in_features = x.shape[1]
    num_k_tiles = in_features // K_TILE
    encoding = layers[0].encoding
    tiling = tilings.warpgroup(num_tokens, out_features, in_features, card(x.device))
    num_token_tiles = ceil_div(num_tokens, tiling.tokens)

    arranged = x.new_empty((num_token_tiles * tiling.tokens, in_features))
    launch(
        warpgroup.arrange_inputs, (num_k_tiles // 2, len(arranged) // 16),
        x, arranged.view(torch.int32), num_tokens, in_features, tiling.tokens,
        BITS=encoding.bits, OVERLAP=overlap,
    )  # fmt: skip

    # A split has a whole number of iterations, which can leave fewer splits than the tiling asked for.
    k_tiles_per_split = ceil_div(num_k_tiles, tiling.splits * tiling.depth) * tiling.depth
    splits = ceil_div(num_k_tiles, k_tiles_per_split)
    target, target_residual = _split_k_target(out, residual, splits)
    code_values, dequantize_ptx = dequantizer(encoding, x.dtype, x.device)
    layer_widths = tuple(layer.out_features for layer in layers)
    warps = tiling.features // STRIP
    blocks = ptx.warpgroup_mma(tiling.tokens, x.dtype)
    num_feature_tiles = sum(ceil_div(width, tiling.features) for width in layer_widths)
    grid = (num_token_tiles, num_feature_tiles, splits)
    launch(
        warpgroup.warpgroup_matmul, grid,
        arranged, _layer_pointers(layers, arranged), layer_widths, code_values, target_residual, target,
        num_tokens, target.stride(0), k_tiles_per_split, in_features,
        TILE_TOKENS=tiling.tokens, WARPS=warps, UNROLL=tiling.depth,
        STAGES=4 if tiling.tokens > 64 else 8, L2_PREFETCH=8 if tiling.tokens == 128 else 0,
        MMA_PTX=blocks.mma, WAIT_PTX=blocks.wait, CONSTRAINTS=blocks.constraints, OVERLAP=overlap,
        num_warps=warps, **_fragment_constants(layers[0], dequantize_ptx),
    )  # fmt: skip
    if splits > 1:
        _sum_splits(target, residual, out, overlap=overlap)


def _tiled(x: Tensor, layer: Operand, residual: Tensor | None, out: Tensor, grouping: Grouping | None) -> None:
    num_rows, out_features = out.shape
    in_features = x.shape[1]
    encoding = layer.encoding
    code_values, dequantize_ptx = dequantizer(encoding, x.dtype, x.device)
    if grouping:
        tiling = tilings.tiled_groups(grouping.tile_tokens)
    else:
        tiling = tilings.tiled(num_rows, out_features, in_features, card(x.device))
    if dequantize_ptx is None or encoding.wraps or encoding.group_size % K_TILE:
        # These gather a value or a scale for each weight, which takes far more registers and shared memory.
        tiling = tiling._replace(tokens=32, depth=1)
    tiles = _token_tiles(x, layer, tiling.tokens, grouping)
    target, target_residual = _split_k_target(out, residual, tiling.splits)
    k_tiles_per_split = ceil_div(ceil_div(in_features, K_TILE), tiling.splits)
    grid = (tiles.num_tiles, ceil_div(out_features, tiling.features), tiling.splits)
    launch(
        tiled.tiled_matmul, grid,
        x, layer.weight_tensors, code_values, layer.bias, target_residual, target,
        num_rows, out_features, in_features, target.stride(0), k_tiles_per_split,
        tiles.tile_table, tiles.expert_strides, tiles.top_k,
        RAGGED=in_features % K_TILE != 0, TILE_TOKENS=tiling.tokens, TILE_FEATURES=tiling.features,
        num_stages=tiling.depth, **_tiled_constants(encoding, dequantize_ptx),
    )  # fmt: skip
    if tiling.splits > 1:
        _sum_splits(target, residual, out, overlap=False)


def _split_k_target(out: Tensor, residual: Tensor | None, splits: int) -> tuple[Tensor, Tensor | None]:
    """Where a matmul kernel writes, and the residual that it adds. With splits, `_sum_splits` adds that instead."""
    if splits == 1:
        return out, residual
    partial_sums = out.new_empty((splits * len(out), out.shape[1]), dtype=torch.float32)
    return partial_sums, None


def _sum_splits(partial_sums: Tensor, residual: Tensor | None, out: Tensor, overlap: bool) -> None:
    num_tokens, out_features = out.shape
    splits = len(partial_sums) // num_tokens
    launch(
        tiled.sum_splits, (num_tokens, ceil_div(out_features, 1024)),
        partial_sums, residual, out, num_tokens, out_features, out.stride(0), splits,
        BLOCK=1024, OVERLAP=overlap,
    )  # fmt: skip


def _cublas(x: Tensor, layer: Operand, residual: Tensor | None, out: Tensor) -> None:
    weight = layer.codes if layer.encoding.is_dense else dequantize(layer, x.shape[1], x.dtype, exact=False)
    addend = layer.bias
    if residual is not None:
        addend = residual if addend is None else addend + residual
    if addend is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(addend, x, weight.T, out=out)
