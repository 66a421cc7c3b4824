"""Gives each request to `generate()` or to the continuous batch, through transformers' runner for each."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner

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


class BatchingRunner(Runner, CBGenerateRunner):
    """Batches requests that overlap. One that comes alone takes `generate()`, which speculates and screens the head."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        send_results: Callable,
        cache_tokens: int,
        batches_lone_requests: bool,
    ) -> None:
        self._batches_lone_requests = batches_lone_requests
        num_blocks = ceil_div(cache_tokens, PAGE_SIZE) + SPARE_PAGES
        config = ContinuousBatchingConfig(page_size=PAGE_SIZE, num_blocks=num_blocks)
        own_config = model.generation_config
        model.generation_config = GenerationConfig(**EVERY_PROCESSOR)  # which the batch takes as it starts
        try:
            super().__init__(model, tokenizer, send_results, config)
        finally:
            model.generation_config = own_config

    def generate(self, request_id: int, inputs: dict, generation_kwargs: dict, stream: bool) -> None:
        inputs = _as_tensors(inputs)
        is_alone = not self.unfinished_request_ids and not self.active_requests
        is_plain = not unbatched_settings(self.model, generation_kwargs)
        if is_alone and not self._batches_lone_requests:
            super().generate(request_id, inputs, generation_kwargs, stream)
        elif is_plain and not has_media(self.model, inputs["input_ids"], inputs):
            prompt = {"input_ids": inputs["input_ids"][0].tolist()}
            CBGenerateRunner.generate(self, request_id, prompt, _in_full(generation_kwargs), stream)
        else:
            super().generate(request_id, inputs, generation_kwargs, stream)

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
