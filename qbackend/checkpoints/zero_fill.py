"""Notices the zeros that a preallocated download leaves when it stops, by sampling a file's tensors.

Healthy models hold zeros too: whole tensors, whole rows, and the same columns of every row. A download
knows nothing of those shapes, so its zeros begin or end in the middle of a row, or run on through many layers.

    a healthy tensor      a torn one
    x x x x x x           x x x x 0 0   <- a torn row
    0 0 0 0 0 0           0 0 0 0 0 0
    x x x x x x           0 0 x x x x   <- and another
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

SAMPLES = 1024  # rows looked at in a file, besides each tensor's first and last
PEEK_SIZE = 16  # elements that are read before a whole row or tensor is
MIN_ODDS = 10**9  # against healthy rows looking so torn by chance
MIN_DENSITY = 0.9  # of the rest of a torn row, as a fraction of its neighbour's
BLOCK_MATRICES = 7  # of a transformer block, which may have been initialized to zero
WEIGHT_ENDINGS = ("weight", "weight_packed")
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def unwritten_tensor(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of a tensor that a download did not fill, if these tensors of one file have one."""
    keys = [key for key, tensor in tensors.items() if _is_plain(tensor)]
    keys.sort(key=lambda key: tensors[key].data_ptr())  # the file is mapped, so this is their order in it
    matrices = {key: _as_rows(tensors[key]) for key in keys}
    spacing = sum(rows.nbytes for rows in matrices.values()) // SAMPLES
    for key, rows in matrices.items():
        if _has_torn_row(rows, spacing):
            return key
    return _start_of_blank_tail(matrices)


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is one run of bytes that can be viewed as rows of integers."""
    is_dense = tensor.layout == torch.strided and tensor.is_cpu and tensor.is_contiguous()
    return is_dense and tensor.ndim > 0 and tensor.numel() > 0 and tensor.itemsize in INTEGER_OF_SIZE


def _as_rows(tensor: Tensor) -> np.ndarray:
    """The tensor's bits as a matrix of integers, without a copy."""
    return tensor.detach().view(INTEGER_OF_SIZE[tensor.itemsize]).numpy().reshape(-1, tensor.shape[-1])


def _is_blank(elements: np.ndarray) -> bool:
    return not elements.flat[:PEEK_SIZE].any() and not elements.any()


def _has_torn_row(rows: np.ndarray, spacing: int) -> bool:
    """Whether a run of zero rows, looked for every `spacing` bytes, begins or ends within a row."""
    if rows.shape[1] <= PEEK_SIZE:
        return False
    step = max(1, spacing // rows[0].nbytes)
    samples = np.append(np.arange(0, len(rows), step), len(rows) - 1)
    begins_blank = ~rows[samples, :PEEK_SIZE].any(axis=1)
    run_end = 0
    for sample in samples[begins_blank]:
        if sample < run_end or not _is_blank(rows[sample]):
            continue
        run_start = sample - _leading_blank_rows(rows[:sample][::-1])
        run_end = sample + _leading_blank_rows(rows[sample:])
        rows_after = rows[run_end:]
        rows_before = rows[:run_start][::-1, ::-1]  # mirrored, so that the zeros come first here too
        if _odds_of_a_tear(rows_after) * _odds_of_a_tear(rows_before) > MIN_ODDS:
            return True
    return False


def _leading_blank_rows(rows: np.ndarray) -> int:
    return next((index for index, row in enumerate(rows) if row.any()), len(rows))


def _odds_of_a_tear(rows: np.ndarray) -> int:
    """The odds against the zeros with which the first row begins, if it is otherwise like the second. At least 1."""
    if len(rows) < 2:
        return 1
    suspect, neighbour = rows[:2] != 0
    leading_zeros = suspect.argmax()
    if suspect[leading_zeros:].sum() < MIN_DENSITY * neighbour[leading_zeros:].sum():
        return 1  # a row of tiny weights, most of which were rounded to zero
    # Only columns that the neighbour fills count, since a model may leave some columns zero throughout.
    filled = int(neighbour.sum())
    lost = int(neighbour[:leading_zeros].sum())
    kept = int((suspect & neighbour).sum())
    # The ways to place the kept elements, against those that leave the beginning empty.
    return math.comb(filled, kept) // math.comb(filled - lost, kept)


def _start_of_blank_tail(matrices: dict[str, np.ndarray]) -> str | None:
    """The first of the all-zero weights that end the file, if they are more than a healthy model would have."""
    blank_weights = []
    max_blank_weights = 1  # if the whole file is blank
    for key, rows in reversed(matrices.items()):
        if not _is_blank(rows):
            is_cut_short = rows.size > PEEK_SIZE and not rows.reshape(-1)[-PEEK_SIZE:].any()
            max_blank_weights = 0 if is_cut_short else BLOCK_MATRICES
            break
        if len(rows) > 1 and key.endswith(WEIGHT_ENDINGS):
            blank_weights.append(key)
    return blank_weights[-1] if len(blank_weights) > max_blank_weights else None
