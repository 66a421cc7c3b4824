"""Keeps the ranks of a tensor-parallel model on the same path, so that their collectives pair up."""

import zlib

from qbackend.core.collectives import CallPath
from qbackend.core.fused_ops import NotCoveredError
from qbackend.generation.batches import PaddedBatch
from qbackend.generation.fused_step import FusedStep


def require_same_call(step: FusedStep, path: CallPath, batch: PaddedBatch, *settings: object) -> None:
    """Raise `NotCoveredError` if another rank needs a slower path, and `OptionError` if its inputs are not these.

    `settings` is all else that decides which steps the call runs.
    """
    if step.ranks is None:
        return
    checksum = zlib.crc32(batch.fields.tobytes() + batch.mask.tobytes())
    if not step.ranks.agree_on_call(path, (batch.fields.shape, checksum, settings)):
        raise NotCoveredError("another rank cannot take the fast path for this call")
