"""Gated DeltaNet's recurrence in plain torch: token by token, which defines it, and in chunks for a prompt."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 32  # tokens; a power of two


class DeltaInputs(NamedTuple):
    """Each is float32 `[sequences, tokens, heads, features]`. The last two have one feature."""

    query: Tensor
    key: Tensor
    value: Tensor
    rate: Tensor  # a token first multiplies the state by `exp(-rate)`
    strength: Tensor


def run_in_order(inputs: DeltaInputs, state: Tensor) -> Tensor:
    """The `[sequences, tokens, heads, value_size]` outputs. It updates `state`."""
    query, key, value, rate, strength = inputs
    decay = rate.neg().exp()
    outputs = []
    for token in range(query.shape[1]):
        state *= decay[:, token, :, :, None]
        recalled = (key[:, token, :, :, None] * state).sum(2)
        correction = strength[:, token] * (value[:, token] - recalled)
        state += key[:, token, :, :, None] * correction[:, :, None]
        outputs.append((query[:, token, :, :, None] * state).sum(2))
    return torch.stack(outputs, dim=1)


def run_in_chunks(inputs: DeltaInputs, state: Tensor) -> Tensor:
    """The same by matmuls, with a few operations for each chunk where `run_in_order` has some for each token."""
    length = inputs.query.shape[1]
    query, key, value, rate, strength = map(_in_chunks, inputs)
    places = torch.arange(CHUNK, device=state.device)
    is_earlier = places[:, None] > places
    # `decays[i, j]` is what token i leaves of token j's write. Each sum is its own, since a difference would cancel.
    decays = torch.where(is_earlier, rate, 0).cumsum(-2).neg().exp() * (places[:, None] >= places)
    from_start = rate.cumsum(-2).neg().exp()

    # A token's correction depends on those before it, which makes a triangular system for each chunk.
    solver = _unit_triangular_inverse(strength * (key @ key.mT) * decays * is_earlier, places)
    from_values = solver @ (strength * value)
    from_state = solver @ (strength * from_start * key)
    scores = (query @ key.mT) * decays
    query = query * from_start
    key = key * decays[..., -1, :, None]

    outputs = []
    current = state
    for chunk in range(len(query)):
        corrections = from_values[chunk] - from_state[chunk] @ current
        outputs.append(query[chunk] @ current + scores[chunk] @ corrections)
        current = current * from_start[chunk, :, :, -1:] + key[chunk].mT @ corrections
    state.copy_(current)
    return torch.cat(outputs, dim=2).transpose(1, 2)[:, :length]


def _in_chunks(x: Tensor) -> Tensor:
    """`[chunks, sequences, heads, CHUNK, features]`, filled up with tokens that change nothing."""
    padded = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % CHUNK))
    return padded.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)


def _unit_triangular_inverse(below: Tensor, places: Tensor) -> Tensor:
    """The inverse of the identity plus a strictly lower triangle, in diagonal blocks that double in size.

    Not every device has a triangular solver, and a power series would lose all precision on equal keys.
    """
    inverse = (places[:, None] == places).float().expand_as(below)
    size = 1
    while size < CHUNK:
        blocks = places // size
        joins_two_blocks = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ (below * joins_two_blocks) @ inverse
        size *= 2
    return inverse
