"""Chooses each request's next token on the device, and hands it to the next step before the host has seen it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qbackend.core.registry import registry
from qbackend.generation.batching.paged_step import Carried, StepOutput, upload
from qbackend.generation.sampling import argmax, shortlist
from qbackend.utils.batching_compat import Chunk, Processor, RequestState, Sampled, top_k_row

RunStep = Callable[[Sequence[Chunk], Carried | None], StepOutput | None]


class Sampler:
    """Follows the generation config as transformers' own model runner does."""

    def __init__(self, processor: Processor) -> None:
        self._processors: Any = processor.logit_processor
        self._top_k_row = top_k_row(self._processors)
        self._do_sample = processor.do_sample
        self._returns_logprobs = processor.return_logprobs
        self._runs_ahead = processor.use_async_batching
        self._latest: Tensor | None = None
        self._requests: list[RequestState] = []  # one for each of the latest tokens

    def launch(self, run: RunStep, chunks: Sequence[Chunk], arguments: Tensor) -> Callable[[], Sampled]:
        """Start a step, and return a function that waits for its tokens."""
        output = run(chunks, self._carried(chunks)) if chunks else None
        self._requests = [chunk.request for chunk in chunks if chunk.wants_token]
        if output is None:
            return lambda: ([], [] if self._returns_logprobs else None)
        self._latest, logprobs = self._choose(output, arguments)
        fetch = registry().backend(output.logits.device.type).fetch
        wait_for_logprobs = None if logprobs is None else fetch(logprobs)
        wait_for_tokens = fetch(self._latest)
        return lambda: (wait_for_tokens().tolist(), None if wait_for_logprobs is None else wait_for_logprobs().tolist())

    def _carried(self, chunks: Sequence[Chunk]) -> Carried | None:
        if not self._runs_ahead or self._latest is None:
            return None
        # By identity, since a caller may use an id again.
        row_of = {id(request): row for row, request in enumerate(self._requests)}
        rows = {index: row for index, chunk in enumerate(chunks) if (row := row_of.get(id(chunk.request))) is not None}
        return Carried(self._latest, list(rows), list(rows.values())) if rows else None

    def _choose(self, output: StepOutput, arguments: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens, and their log probabilities if those are wanted."""
        scores = output.logits
        if self._processors.do_processing:
            on_device = torch.empty_like(arguments, device=scores.device)
            if len(arguments):
                upload(arguments, on_device)
            if self._do_sample and self._top_k_row is not None and not self._returns_logprobs:
                largest_top_k = int(arguments[self._top_k_row, : len(scores)].max())
                if largest_top_k <= scores.shape[1] // 2:
                    return self._choose_from_shortlist(output, on_device, largest_top_k), None
            scores = self._processors(output.last_tokens, scores.float(), on_device)
        tokens = torch.multinomial(scores.float().softmax(-1), 1)[:, 0] if self._do_sample else scores.argmax(-1)
        if not self._returns_logprobs:
            return tokens, None
        return tokens, scores.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]

    def _choose_from_shortlist(self, output: StepOutput, arguments: Tensor, largest_top_k: int) -> Tensor:
        """The processors for each request would sort the vocabulary twice, which can take as long as the step."""
        logits = output.logits.float()
        best = argmax(logits)
        if largest_top_k == 1:
            return best
        scores, tokens = shortlist(logits, largest_top_k)
        scores = self._processors(output.last_tokens, scores, arguments)
        drawn = tokens.gather(1, torch.multinomial(scores.softmax(-1), 1))[:, 0]
        is_greedy = arguments[self._top_k_row, : len(logits)] == 1  # so it takes the first of the tokens that tie
        return torch.where(is_greedy, best, drawn)
