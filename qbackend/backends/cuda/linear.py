"""The fused step's linear layers: their column orders, FP8 inputs and adapters, around `matmul`."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from qbackend.backends.cuda import fp8, lora, matmul
from qbackend.backends.cuda.activations import activate_outputs
from qbackend.backends.cuda.kernel import FP8MatmulKernel
from qbackend.backends.cuda.operands import Operand, dense_operand, operand, suits_fragments
from qbackend.backends.cuda.tilings import MAX_SKINNY_TOKENS
from qbackend.plugin import Activation, Linear, PackedLinear


def layer_operand(layer: Linear) -> Operand:
    """A layer's weight and bias, as the kernels take them."""
    if isinstance(layer, PackedLinear):
        return operand(layer.packed, layer.spec, layer.bias, row_major=isinstance(layer.kernel, FP8MatmulKernel))
    return dense_operand(layer.weight, layer.bias)


def apply_layers(
    x: Tensor,
    layers: Sequence[Linear],
    residual: Tensor | None,
    activation: Activation,
    *,
    gated: bool,
    batch_invariant: bool,
    overlap: bool,
) -> Tensor:
    """Concatenate the layers' outputs, and either add `residual` or apply `activation`, as `matmul.multiply` does."""
    multiply = partial(_multiply, batch_invariant=batch_invariant, overlap=overlap)
    runs = [list(run) for _, run in groupby(layers, _input_kind)]
    adapters = lora.adapters_of(layers)
    if len(runs) > 1:
        out = torch.cat([multiply(x, run) for run in runs], dim=1)
        if residual is not None:
            out += residual
    elif adapters is None:
        return multiply(x, layers, residual, activation=activation, gated=gated)
    elif not batch_invariant and _suits_epilogue(x, layers, adapters, gated):
        low_rank = lora.shrink(x, adapters, overlap=overlap)
        return multiply(x, layers, residual, activation=activation, gated=gated, low_rank=low_rank)
    else:
        out = multiply(x, layers, residual)
    if adapters is not None:
        lora.add_outputs(x, adapters, out, overlap=overlap)
    return activate_outputs(out, activation, gated=gated, overlap=overlap)


def _order(layer: Linear) -> Tensor | None:
    return layer.order if isinstance(layer, PackedLinear) else None


def _has_fp8_inputs(layer: Linear) -> bool:
    return isinstance(layer, PackedLinear) and layer.spec.fp8_inputs


def _input_kind(layer: Linear) -> tuple[int, bool, bool]:
    """Equal for layers that take their input in the same form, and so can be multiplied together."""
    is_fp8_matmul = isinstance(layer, PackedLinear) and isinstance(layer.kernel, FP8MatmulKernel)
    return id(_order(layer)), _has_fp8_inputs(layer), is_fp8_matmul


def _suits_epilogue(x: Tensor, layers: Sequence[Linear], adapters: lora.Adapters, gated: bool) -> bool:
    if len(x) > MAX_SKINNY_TOKENS or not lora.suits_epilogue(adapters):
        return False
    return matmul.is_one_skinny_launch(x, [layer_operand(layer) for layer in layers], gated)


def _wants_fp8_matmul(x: Tensor, operands: Sequence[Operand]) -> bool:
    suits_skinny = len(x) <= MAX_SKINNY_TOKENS and all(suits_fragments(one, x.shape[1], x.dtype) for one in operands)
    return operands[0].encoding.row_major and not suits_skinny


def _multiply(
    x: Tensor,
    layers: Sequence[Linear],
    residual: Tensor | None = None,
    *,
    activation: Activation = "identity",
    gated: bool = False,
    low_rank: lora.LowRank | None = None,
    batch_invariant: bool,
    overlap: bool,
) -> Tensor:
    """Multiply layers of one `_input_kind`."""
    operands = [layer_operand(layer) for layer in layers]
    if (order := _order(layers[0])) is not None:
        x = x.index_select(1, order)
    if _has_fp8_inputs(layers[0]):
        if not batch_invariant and _wants_fp8_matmul(x, operands):
            return fp8.multiply(x, operands, residual, activation=activation, gated=gated, overlap=overlap)
        x = fp8.round_inputs(x, overlap=overlap)
    return matmul.multiply(
        x, operands, residual,
        activation=activation, gated=gated, low_rank=low_rank, batch_invariant=batch_invariant, overlap=overlap,
    )  # fmt: skip
