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

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.backends.cuda.activations import activate_outputs
from qbackend.backends.cuda.cards import card
from qbackend.backends.cuda.grouping import Grouping
from qbackend.backends.cuda.layout import K_TILE, STRIP
from qbackend.backends.cuda.lora import LowRank
from qbackend.backends.cuda.matmul_launches import (
    dequantize,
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
    num_rows = grouping.num_rows if grouping else len(x)
    layers = _gate_and_up(layers) if gated else layers
    runs = _alike_runs(layers, x)
    is_one_launch = _is_one_launch(runs, gated)
    fused_shape = (num_rows, out_features // 2 if gated else out_features)
    is_fusable = is_one_launch and suits_fragments(layers[0], x.shape[1], x.dtype)
    if is_fusable and _wants_skinny(x, batch_invariant, grouping):
        out = x.new_empty(fused_shape)
        run_skinny(
            x, layers, residual, out, gpu,
            activation=activation, gated=gated, low_rank=low_rank, overlap=overlap, grouping=grouping,
        )  # fmt: skip
        return out

    assert low_rank is None
    if is_one_launch and _wants_gemv(layers[0], x, batch_invariant, grouping):
        out = x.new_empty(fused_shape)
        run_gemv(x, layers, residual, out, gpu, activation=activation, gated=gated, overlap=overlap, grouping=grouping)
        return out

    # For fewer tokens the skinny kernel would apply the activation, to sums that it has not rounded.
    keeps_sums = batch_invariant and is_fusable and (gated or activation != "identity")
    out = x.new_empty((num_rows, out_features), dtype=torch.float32 if keeps_sums else x.dtype)
    _run_by_run(x, runs, residual, out, batch_invariant=batch_invariant, overlap=overlap, grouping=grouping)
    return activate_outputs(out, activation, gated=gated, overlap=overlap, dtype=x.dtype)


def is_one_skinny_launch(x: Tensor, layers: Sequence[Operand], gated: bool) -> bool:
    """Whether the skinny kernel can do all of `multiply`."""
    runs = _alike_runs(_gate_and_up(layers) if gated else layers, x)
    return _is_one_launch(runs, gated) and suits_fragments(layers[0], x.shape[1], x.dtype)


def _is_one_launch(runs: Sequence[Sequence[Operand]], gated: bool) -> bool:
    """The skinny and gemv kernels apply a gate only between two layers of one width."""
    layers = runs[0]
    is_pair = len(layers) == 2 and layers[0].out_features == layers[1].out_features
    return len(runs) == 1 and (is_pair or not gated)


def multiply_cached(x: Tensor, layer: Operand) -> Tensor:
    """`multiply` for one layer, with its launches cached: a matmul often takes the GPU less time than Python."""
    if _suits_cublas(layer, x) and not _wants_warpgroup(layer, x, batch_invariant=False):
        # Only Triton launches can be cached.
        return F.linear(x, dequantize_cached(layer, x.shape[1], x.dtype, exact=False), layer.bias)
    code_values = dequantizer(layer.encoding, x.dtype, x.device).code_values
    key = (layer.encoding, layer.out_features, layer.bias is None, x.shape, x.dtype, x.device)
    tensors = (x, code_values, *layer.weight_tensors, layer.bias)
    inputs = [tensor for tensor in tensors if tensor is not None]
    return run_cached(key, lambda: multiply(x, [layer]), inputs)


def dequantize_cached(layer: Operand, in_features: int, dtype: torch.dtype, exact: bool) -> Tensor:
    """`dequantize`, with its launch cached, since a training step asks for every layer's weight."""
    device = layer.codes.device
    code_values = dequantizer(layer.encoding, torch.float32 if exact else dtype, device).code_values
    assert code_values is not None
    key = (layer.encoding, layer.out_features, in_features, dtype, exact, device)
    inputs = [code_values, *layer.weight_tensors]
    return run_cached(key, lambda: dequantize(layer, in_features, dtype, exact), inputs)


def _gate_and_up(layers: Sequence[Operand]) -> Sequence[Operand]:
    """Split a fused gate and up projection in two, where its layout allows."""
    encoding = layers[0].encoding
    is_flat = encoding.wraps or encoding.scales.flat
    can_split = len(layers) == 1 and layers[0].out_features % (2 * STRIP) == 0 and not is_flat
    return layers[0].halves() if can_split else layers


def _alike_runs(layers: Sequence[Operand], x: Tensor) -> list[list[Operand]]:
    """Cut layers into runs of neighbours that are alike, which all but the tiled kernel take in one launch."""

    def kind(layer: Operand) -> tuple[Encoding, torch.dtype, bool, bool]:
        codes = layer.codes
        return layer.encoding, codes.dtype, layer.bias is None, codes.data_ptr() % 16 == 0

    return [list(run) for _, run in groupby(layers, kind)]


def _has_warpgroup(x: Tensor) -> bool:
    return card(x.device).generation == 9 and x.shape[1] % (2 * K_TILE) == 0


def _wants_skinny(x: Tensor, batch_invariant: bool, grouping: Grouping | None) -> bool:
    if grouping:
        return GEMV_TOKENS < grouping.tile_tokens <= MAX_SKINNY_TOKENS
    return len(x) <= MAX_SKINNY_TOKENS or (batch_invariant and not _has_warpgroup(x))


def _wants_gemv(layer: Operand, x: Tensor, batch_invariant: bool, grouping: Grouping | None) -> bool:
    if grouping:
        return grouping.tile_tokens <= GEMV_TOKENS
    max_tokens = MAX_GEMV_TOKENS if card(x.device).has_tensor_cores else MAX_SKINNY_TOKENS
    if len(x) > max_tokens and not batch_invariant:
        return False
    return suits_gemv(layer, x.shape[1], x.dtype) and not suits_fragments(layer, x.shape[1], x.dtype)


def _wants_warpgroup(layer: Operand, x: Tensor, batch_invariant: bool) -> bool:
    is_best = batch_invariant or (x.shape[0] <= MAX_WARPGROUP_TOKENS and not layer.encoding.is_dense)
    return is_best and _has_warpgroup(x) and suits_fragments(layer, x.shape[1], x.dtype)


def _suits_cublas(layer: Operand, x: Tensor) -> bool:
    if layer.encoding.is_dense:
        return True
    gpu = card(x.device)
    if not gpu.has_tensor_cores:
        return x.shape[0] > MAX_SKINNY_TOKENS
    return x.shape[0] > (GATHER_TOKENS if gpu.is_plain else MAX_TILED_TOKENS) and x.dtype != torch.float32


def _run_by_run(
    x: Tensor,
    runs: Sequence[Sequence[Operand]],
    residual: Tensor | None,
    out: Tensor,
    *,
    batch_invariant: bool,
    overlap: bool,
    grouping: Grouping | None,
) -> None:
    """Give each run of alike layers to the kernel that suits it, which writes the run's own columns of `out`."""
    gpu = card(x.device)
    start = 0
    for run in runs:
        end = start + sum(layer.out_features for layer in run)
        run_residual = None if residual is None else residual[:, start:end]
        run_out = out[:, start:end]
        if _wants_skinny(x, batch_invariant, grouping) and suits_fragments(run[0], x.shape[1], x.dtype):
            run_skinny(x, run, run_residual, run_out, gpu, overlap=overlap, grouping=grouping)
        elif _wants_gemv(run[0], x, batch_invariant, grouping):
            run_gemv(x, run, run_residual, run_out, gpu, overlap=overlap, grouping=grouping)
        elif not grouping and _wants_warpgroup(run[0], x, batch_invariant):
            run_warpgroup(x, run, run_residual, run_out, gpu, batch_invariant=batch_invariant, overlap=overlap)
        elif len(run) > 1:  # the other kernels take one layer at a time
            singles = [[layer] for layer in run]
            _run_by_run(x, singles, run_residual, run_out, batch_invariant=False, overlap=overlap, grouping=grouping)
        elif not grouping and _suits_cublas(run[0], x):
            run_cublas(x, run[0], run_residual, run_out)
        else:
            run_tiled(x, run[0], run_residual, run_out, gpu, grouping)
        start = end
