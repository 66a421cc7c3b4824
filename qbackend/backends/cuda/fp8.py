"""Matmuls whose inputs are rounded to FP8. The inputs are quantized once, for all the layers that share them.

For a few tokens, reading the weights is all the cost. So the inputs are dequantized again, and go to the same kernels
as any others. For more, cuBLAS multiplies the codes themselves, and one kernel then scales and joins its products.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from qbackend.backends.cuda.launch import launch, next_power_of_2
from qbackend.backends.cuda.operands import Operand
from qbackend.backends.cuda.programs import fp8
from qbackend.plugin import Activation, ceil_div

TILE_TOKENS = 4
TILE_FEATURES = 512


def round_inputs(x: Tensor, *, overlap: bool) -> Tensor:
    """Quantize each token to FP8, and dequantize it again."""
    out = torch.empty_like(x)
    _quantize(x, out, None, overlap)
    return out


def multiply(
    x: Tensor,
    layers: Sequence[Operand],
    residual: Tensor | None = None,
    *,
    activation: Activation = "identity",
    gated: bool = False,
    overlap: bool = False,
) -> Tensor:
    """Like `matmul.multiply`, on the FP8 tensor cores."""
    num_tokens = len(x)
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    token_scales = x.new_empty(num_tokens, dtype=torch.float32)
    _quantize(x, codes, token_scales, overlap)

    # cuBLAS is quickest with one scale for a whole matrix, and the products need another pass in any case.
    one = _one(x.device)
    unscaled = []
    for layer in layers:
        weight = layer.codes.view(torch.float8_e4m3fn).T
        products = torch._scaled_mm(codes, weight, one, one, out_dtype=x.dtype)
        unscaled.append((products, layer.scales) if layer.bias is None else (products, layer.scales, layer.bias))

    layer_widths = tuple(layer.out_features for layer in layers)
    width = sum(layer_widths) // 2 if gated else sum(layer_widths)
    out = x.new_empty((num_tokens, width))
    launch(
        fp8.scale_outputs, (ceil_div(num_tokens, TILE_TOKENS), ceil_div(width, TILE_FEATURES)),
        tuple(unscaled), layer_widths, token_scales, residual, out, num_tokens,
        WIDTH=width, ACTIVATION=activation, GATED=gated, TILE_TOKENS=TILE_TOKENS, TILE_FEATURES=TILE_FEATURES,
        OVERLAP=overlap,
    )  # fmt: skip
    return out


@cache
def _one(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it outlives this call
        return torch.ones((), dtype=torch.float32, device=device)


def _quantize(x: Tensor, out: Tensor, scales: Tensor | None, overlap: bool) -> None:
    num_tokens, width = x.shape
    block = next_power_of_2(width)
    launch(
        fp8.quantize_inputs, (num_tokens,),
        x, out, scales,
        WIDTH=width, BLOCK=block, OVERLAP=overlap, num_warps=max(1, min(16, block // 512)),
    )  # fmt: skip
