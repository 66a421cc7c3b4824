"""Selects the kernel for a matmul.

    tokens       with PTX                   in plain Triton
    1 to 8       skinny                     gemv
    9 to 16      skinny                     tiled, or gemv without tensor cores
    17 to 32     warpgroup or tiled         tiled, or cuBLAS without tensor cores
    33 to 256    warpgroup or tiled         cuBLAS
    257 to 512   warpgroup or cuBLAS        cuBLAS
    more         cuBLAS                     cuBLAS

The warpgroup kernel is Hopper's. For cuBLAS, the whole weight is dequantized first. Up to 8 tokens, the gemv kernel
also takes the encodings that the skinny one cannot (see `suits_fragments` and `suits_gemv`). The tiled kernel takes
what is left, and float32 at any size where cuBLAS might use TF32. Dense weights never go to the tiled kernel, nor
experts to cuBLAS.

A batch-invariant matmul always has the bits of the skinny kernel, which on Hopper the warpgroup kernel can give too,
or else always goes to the gemv kernel.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.backends.cuda.activations import activate_outputs
from qbackend.backends.cuda.cards import Card, card
from qbackend.backends.cuda.grouping import Grouping
from qbackend.backends.cuda.layout import K_TILE, STRIP
from qbackend.backends.cuda.lora import LowRank
from qbackend.backends.cuda.matmul_launches import (
    dequantize_cached,
    run_cublas,
    run_gemv,
    run_skinny,
    run_tiled,
    run_warpgroup,
)
from qbackend.backends.cuda.operands import Encoding, Operand, dequantizer, suits_fragments, suits_gemv
from qbackend.backends.cuda.precompile import run_cached
from qbackend.backends.cuda.tilings import GATHER_TOKENS, GEMV_TOKENS, MAX_SKINNY_TOKENS
from qbackend.plugin import Activation

MAX_GEMV_TOKENS = 8  # on a GPU with tensor cores
# Above these, it is quicker to dequantize the weight once and call cuBLAS.
MAX_TILED_TOKENS = 256
MAX_WARPGROUP_TOKENS = 512
# The numbers of tokens above which the kernel or its tile size changes.
ROW_THRESHOLDS = (MAX_GEMV_TOKENS, MAX_SKINNY_TOKENS, GATHER_TOKENS, 64, 128, MAX_TILED_TOKENS, MAX_WARPGROUP_TOKENS)

Method = Literal["skinny", "gemv", "warpgroup", "tiled", "cublas"]


def multiply(
    x: Tensor,
    layers: Sequence[Operand],
    residual: Tensor | None = None,
    *,
    activation: Activation = "identity",
    gated: bool = False,
    low_rank: LowRank | None = None,
    batch_invariant: bool = False,
    overlap: bool = False,
    grouping: Grouping | None = None,
) -> Tensor:
    """Apply layers to `x`, concatenate their outputs, and either add `residual` or apply `activation`.

    - `gated` returns the activation of the first half of the outputs times the second half.
    - `low_rank` adds adapters' outputs to the layers'. It is only for what goes to the skinny kernel in one launch.
    - `batch_invariant` makes a token's bits the same whatever the number of tokens.
    - `overlap` lets each kernel start while the previous one ends, on GPUs that can.
    - With a `grouping`, each layer is a stack of experts, and each row of `x` may feed several consecutive rows.
    """
    if x.data_ptr() % 16:
        x = x.clone()  # the kernels load 16 aligned bytes at a time
    gpu = card(x.device)
    overlap = overlap and gpu.overlaps_launches
    out_features = sum(layer.out_features for layer in layers)
    num_rows = grouping.num_rows if grouping else x.shape[0]
    layers = _gate_and_up(layers) if gated else layers
    runs = _alike_runs(layers)
    methods = [_select(run[0], x, batch_invariant, grouping) for run in runs]
    sole_method = methods[0] if _is_one_launch(runs, gated) else None
    fused_shape = (num_rows, out_features // 2 if gated else out_features)
    if sole_method == "skinny":
        out = x.new_empty(fused_shape)
        run_skinny(
            x, layers, residual, out, gpu,
            activation=activation, gated=gated, low_rank=low_rank, overlap=overlap, grouping=grouping,
        )  # fmt: skip
        return out

    assert low_rank is None
    if sole_method == "gemv":
        out = x.new_empty(fused_shape)
        run_gemv(x, layers, residual, out, gpu, activation=activation, gated=gated, overlap=overlap, grouping=grouping)
        return out

    # For fewer tokens the skinny kernel would apply the activation, to sums that it has not rounded.
    keeps_sums = batch_invariant and sole_method == "warpgroup" and (gated or activation != "identity")
    out = x.new_empty((num_rows, out_features), dtype=torch.float32 if keeps_sums else x.dtype)
    start = 0
    for method, run in zip(methods, runs, strict=True):
        # The tiled kernel and cuBLAS take one layer at a time. Each launch writes its own columns of `out`.
        for part in [[layer] for layer in run] if method in ("tiled", "cublas") else [run]:
            end = start + sum(layer.out_features for layer in part)
            part_residual = None if residual is None else residual[:, start:end]
            _run(method, x, part, part_residual, out[:, start:end], batch_invariant, overlap, grouping)
            start = end
    return activate_outputs(out, activation, gated=gated, overlap=overlap, dtype=x.dtype)


def is_one_skinny_launch(x: Tensor, layers: Sequence[Operand], gated: bool) -> bool:
    """Whether the skinny kernel can do all of `multiply`."""
    runs = _alike_runs(_gate_and_up(layers) if gated else layers)
    return _is_one_launch(runs, gated) and suits_fragments(layers[0], x.shape[1], x.dtype)


def _is_one_launch(runs: Sequence[Sequence[Operand]], gated: bool) -> bool:
    """The skinny and gemv kernels apply a gate only between two layers of one width."""
    layers = runs[0]
    is_pair = len(layers) == 2 and layers[0].out_features == layers[1].out_features
    return len(runs) == 1 and (is_pair or not gated)


def multiply_cached(x: Tensor, layer: Operand) -> Tensor:
    """`multiply` for one layer, with its launches cached: a matmul often takes the GPU less time than Python."""
    if _select(layer, x, batch_invariant=False, grouping=None) == "cublas":
        # Only Triton launches can be cached.
        return F.linear(x, dequantize_cached(layer, x.shape[1], x.dtype, exact=False), layer.bias)
    code_values = dequantizer(layer.encoding, x.dtype, x.device).code_values
    key = (layer.encoding, layer.out_features, layer.bias is None, x.shape, x.dtype, x.device)
    tensors = (x, code_values, *layer.weight_tensors, layer.bias)
    inputs = [tensor for tensor in tensors if tensor is not None]
    return run_cached(key, lambda: multiply(x, [layer]), inputs)


def _gate_and_up(layers: Sequence[Operand]) -> Sequence[Operand]:
    """Split a fused gate and up projection in two, where its layout allows."""
    encoding = layers[0].encoding
    is_flat = encoding.wraps or encoding.scales.flat
    can_split = len(layers) == 1 and layers[0].out_features % (2 * STRIP) == 0 and not is_flat
    return layers[0].halves() if can_split else layers


def _alike_runs(layers: Sequence[Operand]) -> list[list[Operand]]:
    """Cut layers into runs of neighbours that are alike, which all but the tiled kernel take in one launch."""

    def kind(layer: Operand) -> tuple[Encoding, torch.dtype, bool, bool]:
        codes = layer.codes
        return layer.encoding, codes.dtype, layer.bias is None, codes.data_ptr() % 16 == 0

    return [list(run) for _, run in groupby(layers, kind)]


def _select(layer: Operand, x: Tensor, batch_invariant: bool, grouping: Grouping | None) -> Method:
    if grouping:  # whose tiles were sized for the kernel that suits its layers
        if grouping.tile_tokens <= GEMV_TOKENS:
            return "gemv"
        return "skinny" if grouping.tile_tokens <= MAX_SKINNY_TOKENS else "tiled"
    num_tokens, in_features = x.shape
    gpu = card(x.device)
    max_gemv_tokens = MAX_GEMV_TOKENS if gpu.has_tensor_cores else MAX_SKINNY_TOKENS
    if suits_fragments(layer, in_features, x.dtype):
        has_warpgroup = gpu.generation == 9 and in_features % (2 * K_TILE) == 0
        if num_tokens <= MAX_SKINNY_TOKENS or (batch_invariant and not has_warpgroup):
            return "skinny"
        beats_cublas = num_tokens <= MAX_WARPGROUP_TOKENS and not layer.encoding.is_dense
        if has_warpgroup and (batch_invariant or beats_cublas):
            return "warpgroup"
    elif (batch_invariant or num_tokens <= max_gemv_tokens) and suits_gemv(layer, in_features, x.dtype):
        return "gemv"
    return "cublas" if _suits_cublas(layer, x, gpu) else "tiled"


def _suits_cublas(layer: Operand, x: Tensor, gpu: Card) -> bool:
    if layer.encoding.is_dense:
        return True
    if not gpu.has_tensor_cores:
        return x.shape[0] > MAX_SKINNY_TOKENS
    return x.shape[0] > (GATHER_TOKENS if gpu.is_plain else MAX_TILED_TOKENS) and x.dtype != torch.float32


def _run(
    method: Method,
    x: Tensor,
    layers: Sequence[Operand],
    residual: Tensor | None,
    out: Tensor,
    batch_invariant: bool,
    overlap: bool,
    grouping: Grouping | None,
) -> None:
    gpu = card(x.device)
    match method:
        case "skinny":
            run_skinny(x, layers, residual, out, gpu, overlap=overlap, grouping=grouping)
        case "gemv":
            run_gemv(x, layers, residual, out, gpu, overlap=overlap, grouping=grouping)
        case "warpgroup":
            run_warpgroup(x, layers, residual, out, gpu, batch_invariant=batch_invariant, overlap=overlap)
        case "tiled":
            run_tiled(x, layers[0], residual, out, gpu, grouping)
        case "cublas":
            run_cublas(x, layers[0], residual, out)
