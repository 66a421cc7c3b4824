"""Finds a program's sequence, in a step whose sequences have different numbers of tokens.

The host does not know those numbers. So sequence i is given the tiles from `starts[i] // TILE_TOKENS + i` on, which
is enough for its tokens, with at most one to spare. That makes `tokens // TILE_TOKENS + sequences` tiles in all.
"""

import triton
import triton.language as tl


@triton.jit
def find_sequence(starts: tl.tensor, num_sequences: tl.tensor, index: tl.tensor, TILE_TOKENS: tl.constexpr) -> tl.tuple:
    """The sequence that has a tile, and which of its tiles that is."""
    low = 0
    high = num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = _first_tile(starts, middle, TILE_TOKENS) <= index
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return low, index - _first_tile(starts, low, TILE_TOKENS)


@triton.jit
def _first_tile(starts: tl.tensor, sequence: tl.tensor, TILE_TOKENS: tl.constexpr) -> tl.tensor:
    return tl.load(starts + sequence).to(tl.int32) // TILE_TOKENS + sequence


@triton.jit
def span(starts: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """A sequence's first row, as int64, and its number of tokens."""
    first_row = tl.load(starts + sequence)
    return first_row, (tl.load(starts + sequence + 1) - first_row).to(tl.int32)
