"""Launches each of the matmul kernels, among which `matmul` selects. The rows of `out` may be strided."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qbackend.backends.cuda import ptx, tilings
from qbackend.backends.cuda.cards import Card
from qbackend.backends.cuda.grouping import Grouping
from qbackend.backends.cuda.launch import launch
from qbackend.backends.cuda.layout import K_TILE, STRIP
from qbackend.backends.cuda.lora import LowRank
from qbackend.backends.cuda.operands import Encoding, Operand, dequantizer, gathers
from qbackend.backends.cuda.precompile import run_cached
from qbackend.backends.cuda.programs import gemv, skinny, tiled, warpgroup
from qbackend.plugin import Activation, ceil_div

WIDENED_WEIGHTS = 2**25  # how much of a 16-bit dense weight is held in float32 at once


class _TokenTiles(NamedTuple):
    """How many tiles of tokens a matmul has, and for experts, the kernel arguments that describe them."""

    num_tiles: int
    tile_table: Tensor | None = None
    expert_strides: tuple[int, ...] | None = None
    top_k: int | None = None


def _token_tiles(x: Tensor, layer: Operand, tile_tokens: int, grouping: Grouping | None) -> _TokenTiles:
    if grouping is None:
        return _TokenTiles(num_tiles=ceil_div(len(x), tile_tokens))
    return _TokenTiles(
        num_tiles=len(grouping.tile_table),
        tile_table=grouping.tile_table,
        expert_strides=tuple(tensor.stride(0) for tensor in (layer.codes, layer.scales, *layer.weight_tensors[3:])),
        top_k=grouping.num_rows // len(x),
    )


def _layer_pointers(layers: Sequence[Operand], placeholder: Tensor) -> tuple[tuple[Tensor, ...], ...]:
    """A kernel's `layers` argument. A missing bias gets a placeholder, which is never read."""
    return tuple((*layer.weight_tensors, placeholder if layer.bias is None else layer.bias) for layer in layers)


def _fragment_constants(layer: Operand, dequantize_ptx: str | None) -> dict[str, object]:
    """The constants that the skinny and warpgroup kernels have in common."""
    encoding = layer.encoding
    return {
        "BITS": encoding.bits,
        "GROUP_SIZE": encoding.group_size,
        "ROW_MAJOR": encoding.row_major,
        "HAS_ZEROS": encoding.has_zeros,
        "HAS_BIAS": layer.bias is not None,
        "DEQUANTIZE_PTX": dequantize_ptx if encoding.bits == 8 else None,  # 4-bit codes are looked up in a table
        "num_stages": 1,  # these kernels pipeline their own loads
    }


def _block_constants(encoding: Encoding) -> dict[str, object]:
    """The constants that the kernels built on `programs.blocks` have in common."""
    scales = encoding.scales
    super_blocks = None
    if scales.super_block:
        super_blocks = "flat" if scales.flat else "divide" if scales.divides else "multiply"
    return {
        "BITS": encoding.bits,
        "VALUES": "table" if isinstance(encoding.values, tuple) else encoding.values or "dense",
        "GROUP_SIZE": encoding.group_size,
        "HAS_SHIFTS": encoding.has_zeros or encoding.values == "uint",
        "SUPER_SIZE": scales.super_block,
        "SUPER_BLOCKS": super_blocks,
    }


def _num_strips(layers: Sequence[Operand]) -> int:
    return sum(ceil_div(layer.out_features, STRIP) for layer in layers)


def run_skinny(
    x: Tensor,
    layers: Sequence[Operand],
    residual: Tensor | None,
    out: Tensor,
    gpu: Card,
    *,
    activation: Activation = "identity",
    gated: bool = False,
    low_rank: LowRank | None = None,
    overlap: bool,
    grouping: Grouping | None,
) -> None:
    """Multiply by alike layers in `programs.skinny`."""
    num_tokens, in_features = x.shape
    encoding = layers[0].encoding
    code_values, dequantize_ptx = dequantizer(encoding, x.dtype, x.device)
    layer_widths = tuple(layer.out_features for layer in layers)
    num_strips = _num_strips(layers)
    if grouping:
        octets = grouping.tile_tokens // 8
        tiling = tilings.skinny_groups(in_features, encoding.bits, octets)
    else:
        octets = 1 if num_tokens <= 8 else 2
        tiling = tilings.skinny(num_strips, in_features, encoding.bits, octets, gated, gpu)
    tiles = _token_tiles(x, layers[0], 8 * octets, grouping)
    adapters = None if low_rank is None else tuple(low_rank)
    rank = None if low_rank is None else low_rank.values.shape[2]
    grid = (tiles.num_tiles, ceil_div(num_strips, tiling.strips))
    launch(
        skinny.skinny_matmul, grid,
        x, _layer_pointers(layers, x), layer_widths, code_values, residual, out, len(out), out.stride(0),
        tiles.tile_table, tiles.expert_strides, tiles.top_k, adapters,
        RANK=rank, IN_FEATURES=in_features, ACTIVATION=activation, GATED=gated, OCTETS=octets, STRIPS=tiling.strips,
        WARPS=tiling.warps, UNROLL=tiling.unroll, PREFETCH_INPUTS=tiling.prefetch_inputs,
        AWAIT_TABLE=grouping is not None and not grouping.is_written, OVERLAP=overlap,
        num_warps=tiling.warps, maxnreg=tiling.max_registers, **_fragment_constants(layers[0], dequantize_ptx),
    )  # fmt: skip


def run_gemv(
    x: Tensor,
    layers: Sequence[Operand],
    residual: Tensor | None,
    out: Tensor,
    gpu: Card,
    *,
    activation: Activation = "identity",
    gated: bool = False,
    overlap: bool,
    grouping: Grouping | None,
) -> None:
    """Multiply by alike layers in `programs.gemv`."""
    num_tokens, in_features = x.shape
    encoding = layers[0].encoding
    code_values = dequantizer(encoding, x.dtype, x.device).code_values
    layer_widths = tuple(layer.out_features for layer in layers)
    num_strips = _num_strips(layers)
    if grouping:
        tiling = tilings.gemv_groups(grouping.tile_tokens)
    else:
        tiling = tilings.gemv(num_tokens, num_strips, in_features, gated, gpu)
    tiles = _token_tiles(x, layers[0], tiling.tokens, grouping)
    launch(
        gemv.gemv_matmul, (tiles.num_tiles, ceil_div(num_strips, tiling.strips)),
        x, _layer_pointers(layers, x), layer_widths, code_values, residual, out, len(out), out.stride(0),
        tiles.tile_table, tiles.expert_strides, tiles.top_k,
        IN_FEATURES=in_features, HAS_BIAS=layers[0].bias is not None, ACTIVATION=activation, GATED=gated,
        TOKENS=tiling.tokens, STRIPS=tiling.strips, THREADS=tiling.threads, OVERLAP=overlap,
        num_warps=tiling.threads // gpu.warp_size, num_stages=1, **_block_constants(encoding),
    )  # fmt: skip


def run_warpgroup(
    x: Tensor,
    layers: Sequence[Operand],
    residual: Tensor | None,
    out: Tensor,
    gpu: Card,
    *,
    batch_invariant: bool,
    overlap: bool,
) -> None:
    """Multiply by alike layers in `programs.warpgroup`. If `batch_invariant`, the bits are those of `run_skinny`."""
    num_tokens, out_features = out.shape
    in_features = x.shape[1]
    num_k_tiles = in_features // K_TILE
    encoding = layers[0].encoding
    if batch_invariant:
        chains = tilings.skinny_warps(_num_strips(layers), gpu)
        tiling = tilings.invariant_warpgroup(num_tokens, out_features, in_features, chains, gpu)
        k_tiles_per_split = num_k_tiles  # the kernel finds each chain's own
        # The bias is added last, so it is a split by itself.
        splits = tiling.splits + (tiling.splits > 1 and layers[0].bias is not None)
        prefetch = 0
    else:
        chains = 0
        tiling = tilings.warpgroup(num_tokens, out_features, in_features, gpu)
        # A split has a whole number of iterations, which can leave fewer splits than the tiling asked for.
        k_tiles_per_split = ceil_div(num_k_tiles, tiling.splits * tiling.depth) * tiling.depth
        splits = ceil_div(num_k_tiles, k_tiles_per_split)
        prefetch = 8 if tiling.tokens == 128 else 0
    num_token_tiles = ceil_div(num_tokens, tiling.tokens)

    arranged = x.new_empty((num_token_tiles * tiling.tokens, in_features))
    launch(
        warpgroup.arrange_inputs, (num_k_tiles // 2, len(arranged) // 16),
        x, arranged.view(torch.int32), num_tokens, in_features, tiling.tokens,
        BITS=encoding.bits, CHAINS=chains, OVERLAP=overlap,
    )  # fmt: skip

    target, target_residual = _split_k_target(out, residual, splits)
    code_values, dequantize_ptx = dequantizer(encoding, x.dtype, x.device)
    layer_widths = tuple(layer.out_features for layer in layers)
    warps = tiling.features // STRIP
    blocks = ptx.warpgroup_mma(tiling.tokens, x.dtype, accumulate=not batch_invariant)
    num_feature_tiles = sum(ceil_div(width, tiling.features) for width in layer_widths)
    grid = (num_token_tiles, num_feature_tiles, splits)
    launch(
        warpgroup.warpgroup_matmul, grid,
        arranged, _layer_pointers(layers, arranged), layer_widths, code_values, target_residual, target,
        num_tokens, target.stride(0), k_tiles_per_split, in_features,
        TILE_TOKENS=tiling.tokens, WARPS=warps, UNROLL=tiling.depth,
        STAGES=4 if tiling.tokens > 64 else 8, L2_PREFETCH=prefetch, CHAINS=chains,
        MMA_PTX=blocks.mma, WAIT_PTX=blocks.wait, CONSTRAINTS=blocks.constraints, OVERLAP=overlap,
        num_warps=warps, **_fragment_constants(layers[0], dequantize_ptx),
    )  # fmt: skip
    if splits > 1:
        _sum_splits(target, residual, out, overlap=overlap)


def run_tiled(
    x: Tensor, layer: Operand, residual: Tensor | None, out: Tensor, gpu: Card, grouping: Grouping | None
) -> None:
    """Multiply by one layer in `programs.tiled`."""
    num_rows, out_features = out.shape
    in_features = x.shape[1]
    encoding = layer.encoding
    code_values, dequantize_ptx = dequantizer(encoding, x.dtype, x.device)
    if grouping:
        tiling = tilings.tiled_groups(grouping.tile_tokens)
    else:
        tiling = tilings.tiled(num_rows, out_features, in_features, gpu)
    if gathers(layer, x.dtype):
        tiling = tiling._replace(tokens=tilings.GATHER_TOKENS, depth=1)
    if x.dtype == torch.float32 and gpu.generation >= 10:
        # Given 64 rows, Triton 3.6 multiplies float32 in TF32 on Blackwell, whatever precision it is asked for.
        tiling = tiling._replace(features=32)
    tiles = _token_tiles(x, layer, tiling.tokens, grouping)
    target, target_residual = _split_k_target(out, residual, tiling.splits)
    k_tiles_per_split = ceil_div(ceil_div(in_features, K_TILE), tiling.splits)
    grid = (tiles.num_tiles, ceil_div(out_features, tiling.features), tiling.splits)
    launch(
        tiled.tiled_matmul, grid,
        x, layer.weight_tensors, code_values, layer.bias, target_residual, target,
        num_rows, out_features, in_features, target.stride(0), k_tiles_per_split,
        tiles.tile_table, tiles.expert_strides, tiles.top_k,
        WRAPS=encoding.wraps, DEQUANTIZE_PTX=dequantize_ptx, RAGGED=in_features % K_TILE != 0,
        AWAIT_DOT=gpu.generation == 9 and x.dtype != torch.float32, WIDEN=not gpu.has_tensor_cores,
        TILE_TOKENS=tiling.tokens, TILE_FEATURES=tiling.features, num_stages=tiling.depth, **_block_constants(encoding),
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


def run_cublas(x: Tensor, layer: Operand, residual: Tensor | None, out: Tensor) -> None:
    """Multiply by one layer in cuBLAS, after dequantizing it if need be."""
    weight = layer.codes if layer.encoding.is_dense else dequantize_cached(layer, x.shape[1], x.dtype, exact=False)
    addend = layer.bias
    if residual is not None:
        addend = residual if addend is None else addend + residual
    if weight.dtype == x.dtype:
        _addmm(addend, x, weight, out)
        return
    step = ceil_div(WIDENED_WEIGHTS, x.shape[1])
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        _addmm(None if addend is None else addend[..., rows], x, weight[rows].to(x.dtype), out[:, rows])


def _addmm(addend: Tensor | None, x: Tensor, weight: Tensor, out: Tensor) -> None:
    if addend is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(addend, x, weight.T, out=out)


def dequantize_cached(layer: Operand, in_features: int, dtype: torch.dtype, exact: bool) -> Tensor:
    """`dequantize`, with its launch cached, since a long prompt or a training step asks for every layer's weight."""
    device = layer.codes.device
    code_values = dequantizer(layer.encoding, torch.float32 if exact else dtype, device).code_values
    assert code_values is not None
    key = (layer.encoding, layer.out_features, in_features, dtype, exact, device)
    inputs = [code_values, *layer.weight_tensors]
    return run_cached(key, lambda: dequantize(layer, in_features, dtype, exact), inputs)


def dequantize(
    layer: Operand, in_features: int, dtype: torch.dtype, exact: bool, indices: Tensor | None = None
) -> Tensor:
    """Return the dense weight, or the rows at `indices`.

    Unless `exact`, values and scales may be rounded to `dtype` first, which is quicker.
    """
    encoding = layer.encoding
    code_values, dequantize_ptx = dequantizer(encoding, torch.float32 if exact else dtype, layer.codes.device)
    num_rows = layer.out_features if indices is None else len(indices)
    weight = layer.codes.new_empty((num_rows, in_features), dtype=dtype)
    launch(
        tiled.dequantize_weight, (ceil_div(in_features, K_TILE), ceil_div(num_rows, 64)),
        layer.weight_tensors, code_values, indices, weight, None if indices is None else num_rows,
        layer.out_features, in_features,
        WRAPS=encoding.wraps, DEQUANTIZE_PTX=dequantize_ptx, TILE_FEATURES=64, **_block_constants(encoding),
        enable_fp_fusion=not (exact and encoding.is_compact),  # the reference rounds a product before it adds to it
    )  # fmt: skip
    return weight
