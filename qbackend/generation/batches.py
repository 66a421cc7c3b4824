"""Turns transformers' padded `[sequences, tokens]` inputs into the flat list of tokens that a step takes.

The work is done on the host, in NumPy. Inputs must be read there to be checked, and then one copy uploads a step.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qbackend.core.fused_ops import NotCoveredError, TokenBatch
from qbackend.generation.fused_step import FusedStep

INDEX_DTYPES = (torch.int64, torch.int32)
TOKENS, POSITIONS, SLOTS, CONTEXT_LENS, SEQUENCES, STARTS = range(6)  # the tensors of a `TokenBatch`, in order

Mask = NDArray[np.bool_]  # `[sequences, tokens]`, false for padding


@dataclass(frozen=True)
class PaddedBatch:
    """The new tokens of some sequences."""

    fields: NDArray[np.int64]  # `[4, sequences, count]`, from `TOKENS` to `CONTEXT_LENS`
    mask: Mask  # of the earlier tokens and these
    span: int  # the highest position of the call, plus one

    @property
    def num_sequences(self) -> int:
        return self.fields.shape[1]

    @property
    def count(self) -> int:
        return self.fields.shape[2]

    @property
    def past(self) -> int:
        return self.mask.shape[1] - self.count

    def part(self, start: int, stop: int) -> "PaddedBatch":
        """Each sequence's new tokens from `start` up to `stop`."""
        return replace(self, fields=self.fields[:, :, start:stop], mask=self.mask[:, : self.past + stop])

    def first_copies(self) -> NDArray[np.int64]:
        """For each sequence, the first of the equal ones next to it. Beams all start from copies of one prompt."""
        indices = np.arange(self.num_sequences)
        if self.past:
            return indices
        is_copy = (self.fields[:, 1:] == self.fields[:, :-1]).all(axis=(0, 2))
        return np.maximum.accumulate(np.where(np.append(False, is_copy), 0, indices))

    def packed(self, longest: int, chosen: NDArray[np.int64] | None = None) -> Tensor:
        """One host tensor with a row for each tensor of a `TokenBatch`, filled up to `longest` tokens a sequence.

        With `chosen`, the sequences that it does not list have no tokens.
        """
        chosen = np.arange(self.num_sequences) if chosen is None else chosen
        num_tokens = len(chosen) * self.count
        width = max(len(chosen) * longest, self.num_sequences) + 1
        rows = np.zeros((STARTS + 1, width + width % 2), dtype=np.int64)  # even, so that each row is 16-byte aligned
        rows[:SEQUENCES, :num_tokens] = self.fields[:, chosen].reshape(SEQUENCES, num_tokens)
        rows[SLOTS, num_tokens:] = -1
        rows[SEQUENCES, :num_tokens] = chosen.repeat(self.count)
        rows[STARTS, : self.num_sequences + 1] = chosen.searchsorted(np.arange(self.num_sequences + 1)) * self.count
        return torch.from_numpy(rows)

    def flat(self, device: torch.device, chosen: NDArray[np.int64] | None = None) -> TokenBatch:
        num_tokens = self.count * (self.num_sequences if chosen is None else len(chosen))
        return unpack(self.packed(self.count, chosen).to(device), self.num_sequences, self.count, num_tokens)


def unpack(packed: Tensor, num_sequences: int, longest: int, num_tokens: int | None = None) -> TokenBatch:
    """Views of what `PaddedBatch.packed` gave."""
    tokens, positions, slots, context_lens, sequences = packed[:STARTS, : num_tokens or num_sequences * longest]
    return TokenBatch(tokens, positions, slots, context_lens, sequences, packed[STARTS, : num_sequences + 1], longest)


def slots_of(mask: Mask) -> NDArray[np.int64]:
    """Each token's slot, with -1 for padding."""
    return np.where(mask, mask.cumsum(1) - 1, -1)


def read_batch(
    step: FusedStep, tokens: Tensor, mask: Tensor | None = None, positions: Tensor | None = None, past: int = 0
) -> PaddedBatch:
    """The batch for tokens that follow `past` others. Raises `NotCoveredError` for what only the modules can judge."""
    _require_usual_shapes(tokens, mask, positions, past)
    num_sequences, count = tokens.shape
    fields = np.empty((SEQUENCES, num_sequences, count), dtype=np.int64)
    fields[TOKENS] = tokens.numpy(force=True)
    fields[POSITIONS] = np.arange(past, past + count) if positions is None else positions.numpy(force=True)
    if mask is None:
        is_real = np.ones((num_sequences, past + count), dtype=np.bool_)
    else:
        is_real = mask.bool().numpy(force=True).copy()
    if is_real.all():
        fields[CONTEXT_LENS] = np.arange(past + 1, past + count + 1)
    else:
        _require_usual_padding(step, is_real)
        fields[CONTEXT_LENS] = np.count_nonzero(is_real[:, :past], axis=1)[:, None] + is_real[:, past:].cumsum(1)
    fields[SLOTS] = np.where(is_real[:, past:], fields[CONTEXT_LENS] - 1, -1)

    # Without a mask, transformers reads a jump in the positions as the start of another sequence.
    if mask is None and count > 1 and (np.diff(fields[POSITIONS]) != 1).any():
        raise NotCoveredError("position_ids packs several sequences into one")
    if fields[:SLOTS].min() < 0 or fields[TOKENS].max() >= len(step.spec.embedding):
        raise NotCoveredError("a token id or a position is out of range")
    span = int(fields[POSITIONS].max()) + 1
    step.require_length(max(span, past + count))
    return PaddedBatch(fields, is_real, span)


def _require_usual_shapes(tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> None:
    if tokens.ndim != 2 or tokens.numel() == 0 or tokens.dtype not in INDEX_DTYPES:
        raise NotCoveredError("input_ids is not a [batch, tokens] tensor of integers")
    num_sequences, count = tokens.shape
    if positions is not None and (
        positions.shape not in ((1, count), (num_sequences, count)) or positions.dtype not in INDEX_DTYPES
    ):
        raise NotCoveredError("position_ids is not one integer for each token")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (num_sequences, past + count)):
        raise NotCoveredError("attention_mask is not one number for each token")


def _require_usual_padding(step: FusedStep, mask: Mask) -> None:
    """transformers' windows count padding, and its recurrent states decay over it. The step's do neither."""
    if not step.windows and not step.is_recurrent:
        return
    changes = np.diff(mask.astype(np.int8), prepend=0)
    follows_a_token = (changes < 0).any()
    if step.is_recurrent and follows_a_token:
        raise NotCoveredError("padding follows a token, in a model with recurrent layers")
    if (changes > 0).sum(1).max() > 1:
        raise NotCoveredError("padding lies between tokens, inside an attention window")
    if follows_a_token and any(window < mask.shape[1] for window in step.windows):
        raise NotCoveredError("padding follows a token, in a sequence longer than an attention window")
