"""Runs a prompt in a few shapes, whatever its length, for a device that compiles a program for each."""

import numpy as np
import torch
from torch import Tensor

from qbackend.generation.batch_states import BatchStates
from qbackend.generation.batches import PaddedBatch, unpack
from qbackend.generation.fused_step import FusedStep, TablesByDevice


def padded_prefill(
    step: FusedStep, states: BatchStates, rotary: TablesByDevice, batch: PaddedBatch, chunk_size: int, keep: int
) -> Tensor:
    """Append tokens to the states, and return `[sequences, keep, vocabulary]` logits of the last ones, or all for 0."""
    num_sequences = batch.num_sequences
    keep = min(keep or batch.count, batch.count)
    outputs: list[Tensor] = []
    real_rows = []  # of the outputs together, for each sequence
    for start in range(0, batch.count, chunk_size):
        chunk = batch.part(start, start + chunk_size)
        longest = min(step.bucket(chunk.count), chunk_size)
        flat = unpack(chunk.packed(longest).to(step.device), num_sequences, longest)
        hidden = step.hidden(flat, states.layers, rotary)
        states.mark_written(chunk.mask)  # so that an interrupted prefill leaves states that are whole
        if start + chunk.count > batch.count - keep:
            real_rows.append(sum(map(len, outputs)) + np.arange(num_sequences * chunk.count).reshape(num_sequences, -1))
            outputs.append(hidden)

    kept_rows = np.concatenate(real_rows, axis=1)[:, -keep:]
    padded_rows = np.resize(kept_rows, num_sequences * (1 if keep == 1 else step.bucket(keep)))
    kept = torch.cat(outputs).index_select(0, torch.from_numpy(padded_rows).to(step.device))
    return step.logits(kept)[: kept_rows.size].view(num_sequences, keep, -1)
