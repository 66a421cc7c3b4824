"""Keeps experts in pinned host memory, and launches `programs.expert_cache` to stage them on the GPU."""

import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from qbackend.backends.cuda.launch import launch
from qbackend.plugin import SCORE_DECAY, SCORE_GAIN, ExpertCache, ExpertFetcher, ceil_div

PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags for memory that the kernels of any GPU can read
COPY_BLOCK = 4096  # words; each thread then has eight 16-byte loads on their way over the bus


def pin(tensor: Tensor, device: torch.device) -> Tensor:
    """`Backend.pin`. Not torch's `pin_memory`, which rounds each size up to a power of two and never gives it back."""
    if tensor.is_pinned():
        return tensor
    pages = mmap.mmap(-1, tensor.nbytes)
    host = torch.frombuffer(pages, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, PORTABLE_AND_MAPPED))
    weakref.finalize(pages, _unpin, host.data_ptr(), device).atexit = False
    return host.copy_(tensor)


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # a step that was run ahead may still be reading it
    torch.cuda.cudart().cudaHostUnregister(address)


class CudaExpertFetcher(ExpertFetcher):
    """Keeps the bookkeeping on the GPU, so that a step never waits for the host."""

    is_recordable = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.table_device = device
        self._stream: torch.cuda.Stream | None = None  # of the latest turn, whose work may still be queued

    @contextmanager
    def turn(self) -> Iterator[None]:
        with super().turn():
            stream = torch.cuda.current_stream(self.device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            yield

    def fetch(self, cache: ExpertCache, chosen: Tensor) -> None:
        from triton import next_power_of_2

        from qbackend.backends.cuda.programs import expert_cache as kernels

        num_tokens, top_k = chosen.shape
        needed = torch.empty_like(cache.slot_of)
        hits = torch.empty_like(cache.slot_of)
        launch(
            kernels.assign_slots, (1,),
            chosen, num_tokens, cache.num_slots, cache.slot_of, cache.scores, cache.counts, needed, hits,
            EXPERTS=cache.num_experts, TOP_K=top_k, SCORE_GAIN=SCORE_GAIN, SCORE_DECAY=SCORE_DECAY,
            BLOCK_EXPERTS=next_power_of_2(cache.num_experts), BLOCK_ROWS=16,
        )  # fmt: skip
        host, slots, staged = (tuple(map(_as_words, tensors)) for tensors in (cache.host, cache.slots, cache.staged))
        widths = tuple(len(words) // cache.num_experts for words in host)
        launch(
            kernels.copy_experts, (min(chosen.numel(), cache.num_experts), ceil_div(max(widths), COPY_BLOCK)),
            host, slots, staged, cache.slot_of, needed, hits, widths,
            BLOCK=COPY_BLOCK,
        )  # fmt: skip


def _as_words(stacked: Tensor) -> Tensor:
    """Its bytes, four to an integer if each expert has a multiple of four."""
    expert_bytes = stacked.shape[1:].numel() * stacked.itemsize
    as_bytes = stacked.view(-1).view(torch.uint8)
    return as_bytes if expert_bytes % 4 else as_bytes.view(torch.int32)
