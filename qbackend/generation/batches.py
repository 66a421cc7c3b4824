"""Turns transformers' padded `[sequences, tokens]` inputs into the flat list of tokens that a step takes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import TokenBatch

# A padded batch is one int64 `[4, sequences, tokens]` tensor of these fields of `TokenBatch`.
TOKENS, POSITIONS, SLOTS, CONTEXT_LENS = range(4)


def flatten(padded: Tensor, longest: int | None = None) -> TokenBatch:
    """The flat batch. With `longest`, it is filled up to the size that so many tokens for each sequence would have.

    It shares the memory of a contiguous `padded` that needs no filling.
    """
    _, num_sequences, count = padded.shape
    longest = longest or count
    fields = padded.contiguous().flatten(1)
    rows = torch.arange(num_sequences * longest, device=padded.device)
    sequences = (rows // count).clamp(max=num_sequences - 1)
    starts = torch.arange(num_sequences + 1, device=padded.device) * count
    if longest > count:
        fields = F.pad(fields, (0, len(rows) - fields.shape[1]))
        fields[SLOTS, num_sequences * count :] = -1
    tokens, positions, slots, context_lens = fields
    return TokenBatch(tokens, positions, slots, context_lens, sequences, starts, longest)
