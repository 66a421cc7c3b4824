"""Gives each request to `generate()` or to the continuous batch, through transformers' runner for each."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner, _GenerationCancelled

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.weights import ceil_div
from qbackend.generation.batching.manager import SPARE_PAGES
from qbackend.generation.batching.worker import covered_step
from qbackend.generation.multimodal import has_media
from qbackend.nn.state import state_of
from qbackend.tools.chat import ONE_STREAM, overrides

PAGE_SIZE = 64
STOP_SECONDS = 10
DEFAULTS = GenerationConfig._get_default_generation_params()
# Settings that the batch follows for each request, and those that make no difference to one answer.
BATCHED_SETTINGS = {"do_sample", "eos_token_id", "max_new_tokens", "temperature", "top_k", "top_p"}
IRRELEVANT_SETTINGS = {
    *("_from_model_config", "transformers_version", "bos_token_id", "pad_token_id", "max_length"),
    *("cache_implementation", "output_attentions", "output_hidden_states", "use_cache", *ONE_STREAM),
}
# The batch has a processor for each of these only if its own config sets them. Every request gives its own values.
EVERY_PROCESSOR: dict[str, Any] = {"do_sample": True, "temperature": 0.5, "top_k": 1, "top_p": 0.5}


def unbatched_settings(model: PreTrainedModel, settings: Mapping[str, Any]) -> list[str]:
    """Those of a request's settings, or of the model's beneath them, that the batch would ignore."""
    merged = {**model.generation_config.to_diff_dict(), **settings}
    changed = {name for name, value in merged.items() if value not in (None, DEFAULTS.get(name))}
    return sorted(changed - BATCHED_SETTINGS - IRRELEVANT_SETTINGS)


def batching_refusal(model: PreTrainedModel, longest_request: int) -> str | None:
    """Why the model's requests cannot be batched on the fused step, or None."""
    engine = state_of(model).engine
    assert engine is not None
    try:
        step = covered_step(model, engine, PAGE_SIZE)
        step.require_length(longest_request - 1)
    except NotCoveredError as refusal:
        return str(refusal)
    return "transformers' paged cache does not hold FP8 keys and values" if step.has_fp8_cache else None


class Runner(GenerateRunner):
    """Runs `generate()` for one request after another."""

    def generate(self, request_id: int, inputs: dict, generation_kwargs: dict, stream: bool) -> None:
        settings = generation_kwargs | overrides(self.model, ONE_STREAM)
        GenerateRunner.generate(self, request_id, _as_tensors(inputs), settings, stream)

    @property
    def failure(self) -> BaseException | None:
        """What has left the runner unable to go on."""
        return None

    def close(self) -> None:
        """Stop generating, since Python cannot exit cleanly while a thread is in a kernel."""
        for request_id in list(self.unfinished_request_ids):
            self.cancel(request_id)
        deadline = time.monotonic() + STOP_SECONDS
        while self.unfinished_request_ids and time.monotonic() < deadline:
            time.sleep(0.01)


@dataclass
class _LoneRequest:
    """One that the batch could run, but that has `generate()` while no other comes."""

    id: int
    prompt: list[int]
    settings: dict[str, Any]
    streams: bool
    tokens: list[int] = field(default_factory=list)
    must_move: bool = False

    @property
    def is_complete(self) -> bool:
        end_tokens = self.settings.get("eos_token_id")
        has_ended = self.tokens[-1] in (end_tokens if isinstance(end_tokens, list) else [end_tokens])
        return has_ended or len(self.tokens) == self.settings["max_new_tokens"]


class BatchingRunner(Runner, CBGenerateRunner):
    """Batches requests that overlap. One that comes alone takes `generate()`, which speculates and screens the head.

    When another comes, it moves to the batch with its answer so far. Side by side, the two would halve the throughput.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        send_results: Callable,
        cache_tokens: int,
        batches_lone_requests: bool,
    ) -> None:
        self._send = send_results
        self._batches_lone_requests = batches_lone_requests
        self._routing = threading.RLock()  # guards the two below
        self._lone: _LoneRequest | None = None
        self._unsent_tokens: dict[int, list[int]] = {}  # of requests that have moved, and do not stream
        num_blocks = ceil_div(cache_tokens, PAGE_SIZE) + SPARE_PAGES
        config = ContinuousBatchingConfig(page_size=PAGE_SIZE, num_blocks=num_blocks)
        own_config = model.generation_config
        model.generation_config = GenerationConfig(**EVERY_PROCESSOR)  # which the batch takes as it starts
        try:
            super().__init__(model, tokenizer, self._relay, config)
        finally:
            model.generation_config = own_config

    def generate(self, request_id: int, inputs: dict, generation_kwargs: dict, stream: bool) -> None:
        inputs = _as_tensors(inputs)
        if unbatched_settings(self.model, generation_kwargs) or has_media(self.model, inputs["input_ids"], inputs):
            super().generate(request_id, inputs, generation_kwargs, stream)
            return
        prompt = inputs["input_ids"][0].tolist()
        with self._routing:
            is_busy = self._lone or self.unfinished_request_ids or self.active_requests
            if is_busy or self._batches_lone_requests:
                self._add_to_batch(request_id, prompt, generation_kwargs, stream)
                if self._lone is not None:
                    self._lone.must_move = True
            else:
                self._lone = _LoneRequest(request_id, prompt, generation_kwargs, stream)
                super().generate(request_id, inputs, generation_kwargs, stream=True)  # so that `_relay` sees each token

    def cancel(self, request_id: int) -> None:
        with self._routing:
            if self._lone is not None and self._lone.id == request_id:
                self._lone = None
            self._unsent_tokens.pop(request_id, None)
            super().cancel(request_id)

    def _add_to_batch(self, request_id: int, prompt: list[int], settings: Mapping[str, Any], stream: bool) -> None:
        CBGenerateRunner.generate(self, request_id, {"input_ids": prompt}, _in_full(settings), stream)

    def _relay(self, ids: list[int], tokens: list[int], finished: list[tuple[int, Any]]) -> None:
        """Gets the results of both runners. Those of `generate()` are each for one request."""
        with self._routing:
            lone = self._lone
            if lone is not None and lone.id in ids:
                self._take_lone_tokens(lone, tokens)
            elif lone is not None and finished and finished[0][0] == lone.id:
                self._end_lone(lone, error=finished[0][1])
            else:
                self._send(ids, tokens, [(id_, self._whole_result(id_, result)) for id_, result in finished])

    def _take_lone_tokens(self, lone: _LoneRequest, tokens: list[int]) -> None:
        lone.tokens += tokens
        if lone.streams:
            self._send([lone.id] * len(tokens), tokens, [])
        if lone.must_move:
            raise _GenerationCancelled  # out of `generate()`, whose streamer has called this

    def _end_lone(self, lone: _LoneRequest, error: Exception | None) -> None:
        self._lone = None
        if error is not None or not lone.must_move or lone.is_complete:
            self._send([], [], [(lone.id, error or (None if lone.streams else lone.tokens))])
            return
        if not lone.streams:
            self._unsent_tokens[lone.id] = lone.tokens
        rest = lone.settings | {"max_new_tokens": lone.settings["max_new_tokens"] - len(lone.tokens)}
        self._add_to_batch(lone.id, lone.prompt + lone.tokens, rest, lone.streams)

    def _whole_result(self, request_id: int, result: object) -> object:
        earlier = self._unsent_tokens.pop(request_id, [])
        return earlier + result if isinstance(result, list) else result

    @property
    def failure(self) -> BaseException | None:
        return self.manager.background_thread_status.fatal_error

    def state(self) -> tuple[int, int, str]:
        running, waiting, details = super().state()
        return running + self.busy, waiting + self.queue.qsize(), details

    def close(self) -> None:
        self.manager.stop(block=True, timeout=STOP_SECONDS, hard_stop=True)
        super().close()


def _as_tensors(inputs: dict) -> dict:
    if not isinstance(inputs["input_ids"], list):
        return inputs
    ids = torch.tensor([inputs["input_ids"]])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _in_full(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With `generate()`'s default for each setting that the batch would otherwise take from its own config."""
    full = {"eos_token_id": None, **{name: DEFAULTS[name] for name in EVERY_PROCESSOR}, **settings}
    full["top_k"] = full["top_k"] or 2**31 - 1  # to the batch, 0 would mean 1
    return full
