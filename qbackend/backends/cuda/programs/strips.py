"""Finds a program's strips, among several layers whose outputs are concatenated.

A "layer" here is a tuple of pointers: those of `Operand.weight_tensors`, and then the bias. A strip's "location" is
`(layer, its out_features, strip in it, the layer's first column in the output)`.
"""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import experts


@triton.jit
def locate(layers: tl.tuple, layer_widths: tl.tuple, strip: tl.tensor, TILE_STRIPS: tl.constexpr) -> tl.tuple:
    """The location of a strip, where each layer counts as whole tiles of `TILE_STRIPS`."""
    layer = layers[0]
    out_features = layer_widths[0]
    first_column = 0
    for index in tl.static_range(1, len(layers)):
        if strip * 16 >= out_features:
            strip -= tl.cdiv(out_features, 16 * TILE_STRIPS) * TILE_STRIPS
            first_column += out_features
            layer = layers[index]
            out_features = layer_widths[index]
    return layer, out_features, strip, first_column


@triton.jit
def of_program(
    layers: tl.tuple,
    layer_widths: tl.tuple,
    tile_table: tl.tensor,  # this and the next are None except for experts: see `experts`
    expert_strides: tl.tuple,
    TILE_TOKENS: tl.constexpr,
    INDEX: tl.constexpr,
    STRIPS: tl.constexpr,
    GATED: tl.constexpr,  # a strip of the gate is followed by the same strip of the up projection
) -> tl.tuple:
    """The location of one of this program's strips, in a grid of (tiles of tokens, sets of `STRIPS` strips)."""
    selected = ()
    for index in tl.static_range(len(layers)):
        selected += (experts.select_expert(layers[index], tile_table, expert_strides, TILE_TOKENS),)
    if GATED:
        strip = tl.program_id(1) * (STRIPS // 2) + INDEX // 2
        location = (selected[INDEX % 2], layer_widths[INDEX % 2], strip, 0)
    else:
        location = locate(selected, layer_widths, tl.program_id(1) * STRIPS + INDEX, 1)
    return location
