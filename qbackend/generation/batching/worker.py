"""Computes the scheduler's steps on the fused step, and keeps that true to the model and to each request."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.errors import OptionError
from qbackend.generation.batching.paged_step import PagedOptions, PagedStep, cache_sizes
from qbackend.generation.batching.sampler import Sampler
from qbackend.generation.engine import Engine
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.multimodal import has_media
from qbackend.generation.verify.batching import attention_failure
from qbackend.nn.changes import is_hooked
from qbackend.utils.batching_compat import Chunk, Processor, RequestState, Sampled, prompt_length

SMALLEST_PAGE = 4
# Looking for edits waits for the device. New requests and pauses always cause a look, and else so many seconds do.
EDIT_INTERVAL = 0.25


@torch.no_grad()
def covered_step(model: PreTrainedModel, engine: Engine, page_size: int) -> FusedStep:
    """The model's step as it is now. Raises `NotCoveredError` unless that can run over such pages."""
    if is_hooked([model]):
        raise NotCoveredError("the model has forward hooks or a replaced forward")
    paths = engine.paths_for(model)
    step = paths.step
    if step is None:
        raise NotCoveredError(paths.step_refusal)
    if step.is_recurrent:
        raise NotCoveredError("transformers' paged cache holds no recurrent states")
    if step.has_collectives:
        raise NotCoveredError("each rank of a tensor-parallel model would schedule requests in its own way")
    if len(step.segments) > 1:
        raise NotCoveredError("transformers' paged cache is on one device, and the model is on several")
    if page_size < SMALLEST_PAGE or page_size.bit_count() != 1:
        raise NotCoveredError(f"the page size is {page_size}, and not a power of two from {SMALLEST_PAGE} up")
    if reason := step.operations.feature_refusal(["KVCache.block_table"]):
        raise NotCoveredError(reason)
    if engine.check and (reason := attention_failure(step, page_size)):
        raise NotCoveredError(reason)
    return step


class FusedWorker:
    """A `Worker`. Once its cache is in use the modules cannot take over, so a request that needs them fails."""

    def __init__(
        self, model: PreTrainedModel, engine: Engine, step: FusedStep, processor: Processor, options: PagedOptions
    ) -> None:
        self._model = model
        self._engine = engine
        self._processor = processor
        self._options = options
        self._next_look = 0.0
        self._sampler = Sampler(processor)
        self._paged = PagedStep(step, processor.pages, options)

    @property
    def step(self) -> FusedStep:
        return self._paged.step

    def admit(self, request: RequestState) -> None:
        tokens = request.initial_tokens
        if not tokens:
            raise OptionError("The prompt is empty.")
        if min(tokens) < 0 or max(tokens) >= len(self.step.spec.embedding):
            raise OptionError(f"The prompt has a token id outside 0 to {len(self.step.spec.embedding) - 1}.")
        if len(tokens) > self.step.max_seq_len:
            raise self._too_long()
        if has_media(self._model, torch.tensor(tokens[: prompt_length(request)], device="cpu"), {}):
            raise OptionError("The prompt has placeholders for images, video or audio, which cannot be batched.")
        if self.step.is_long(len(tokens)):  # its keys are rotated otherwise than a short prompt's
            self._processor.stop_sharing_prefixes()

    def _too_long(self) -> OptionError:
        return OptionError(f"The request has run past the {self.step.max_seq_len} tokens that the fused step covers.")

    def prepare(self) -> None:
        try:
            self._follow_model()
        except NotCoveredError as reason:
            self._engine.calls.note_fallback(str(reason), warn=False)
            message = f"The model has changed under a running manager, and {reason}. Start a new manager."
            self._processor.fail_all(OptionError(message))
        for request in self._processor.requests_past(self.step.max_seq_len):
            self._processor.fail(request, self._too_long())
        switch = self.step.spec.rope_switch
        if switch is not None and self._options.recomputes_at_switch:
            for request in self._processor.requests_past(switch):
                if len(request.initial_tokens) <= switch:
                    self._processor.requeue(request)

    def _follow_model(self) -> None:
        """Take up an edit, such as another adapter."""
        if not self._processor.has_news and time.monotonic() < self._next_look:
            return
        step = covered_step(self._model, self._engine, self._options.page_size)
        self._next_look = time.monotonic() + EDIT_INTERVAL
        if step is self.step:
            return
        shape = self._processor.shape
        if (*cache_sizes(step), step.dtype, step.device) != (shape.layers, shape.width, shape.dtype, shape.device):
            raise NotCoveredError("its KV cache no longer fits the paged one")
        self._processor.stop_sharing_prefixes()
        self._paged = PagedStep(step, self._processor.pages, self._options)

    def launch(self, chunks: Sequence[Chunk], processor_arguments: Tensor) -> Callable[[], Sampled]:
        self._engine.calls.count("fused")
        with self.step.guard(), torch.inference_mode(False), torch.no_grad():
            return self._sampler.launch(self._paged.run, chunks, processor_arguments)
