"""Greedy search and sampling over a recorded step, with the processors and criteria that `generate()` prepared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from qbackend.core.fused_ops import NotCoveredError, Rows
from qbackend.core.registry import registry
from qbackend.generation.arguments import (
    Arguments,
    cache_in,
    length_limit,
    prompt_inputs,
    require_covered_call,
    require_covered_loop,
)
from qbackend.generation.cache_bridge import CacheBridge
from qbackend.generation.calls import Path
from qbackend.generation.engine import Engine
from qbackend.generation.sampling import make_sampler
from qbackend.generation.session import DecodeSession, Session
from qbackend.generation.static_graph import StaticSession
from qbackend.utils import compat

Generated = Tensor | GenerateDecoderOnlyOutput


@dataclass(frozen=True)
class Request:
    """What `generate()` hands to its decoding loop."""

    ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: BaseStreamer | None
    arguments: Arguments  # for the forward


def plan_generation(model: PreTrainedModel, engine: Engine, request: Request) -> tuple[Path, Callable[[], Generated]]:
    """The fast path for a request, and a function that runs it. Raises `NotCoveredError` if there is none."""
    batch_size, prompt_length = request.ids.shape
    limit = length_limit(request.criteria, prompt_length)
    require_covered_call(model, request.arguments)
    paths = engine.paths_for(model)
    step = paths.step
    if paths.loop_refusal or (step is None and paths.static_refusal):
        raise NotCoveredError(paths.loop_refusal or paths.step_refusal)
    require_covered_loop(model, request.config, prompt_length, limit)
    tokens, mask, positions = prompt_inputs(request.ids, request.arguments)
    cache = cache_in(request.arguments)
    returns_cache = request.config.return_dict_in_generate or compat.is_users_cache(cache)

    if step is None:
        if returns_cache:
            raise NotCoveredError("the call passes or returns a KV cache, which the static cache cannot fill")
        capacity = StaticSession.capacity_for(model, prompt_length, limit)

        def run_static() -> Generated:
            key = (paths, batch_size, capacity)  # a CUDA graph keeps to the settings that it was captured with
            with engine.session(key, lambda: StaticSession(model, batch_size, capacity)) as session:
                logits = session.prefill(tokens, mask, positions)
                return _decode(session, logits, request, limit).sequences

        return "static", run_static

    step.require_length(limit)
    rows, next_position = step.rows(tokens, mask, positions, 0)

    def run_fused() -> Generated:
        with engine.session((step, batch_size), lambda: Session(step, batch_size)) as session:
            logits = session.prefill(rows, next_position, limit)
            output = _decode(session, logits, request, limit)
            if returns_cache and cache is not None:
                _fill_cache(cache, session, rows, output.sequences.shape[1])
                output[compat.CACHE] = cache
        return output if request.config.return_dict_in_generate else output.sequences

    return "fused", run_fused


def _decode(session: DecodeSession, next_logits: Tensor, request: Request, limit: int) -> GenerateDecoderOnlyOutput:
    """Choose tokens until every sequence has finished. `next_logits` are those that the prefill gave."""
    ids = request.ids
    config = request.config
    backend = registry().backend(session.device.type)
    sampler = make_sampler(request.processors, config)
    pad_token = None
    if len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in request.criteria):
        pad_token = compat.pad_token(config).to(ids.device)
    finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    all_scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None

    while True:
        logits = next_logits.to(ids.device, torch.float32, copy=True)
        tokens, scores = sampler.choose(ids, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        if pad_token is not None:
            tokens = torch.where(finished, pad_token, tokens)
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        finished = finished | request.criteria(ids, all_scores)
        wait_for_host_copy = registry().backend(ids.device.type).fetch(torch.stack([tokens, finished]))
        # A device with a queue starts the next step before Python learns whether it is needed.
        runs_ahead = backend.runs_ahead and ids.shape[1] < limit
        if runs_ahead:
            next_logits = session.advance(tokens)
        new_tokens, done = wait_for_host_copy()
        if request.streamer is not None:
            request.streamer.put(new_tokens.clone())
        if done.all():
            break
        if not runs_ahead:
            next_logits = session.advance(tokens)
    if runs_ahead:  # the session's next user may be on another stream, so leave it nothing queued
        backend.fetch(next_logits[:1, :1])()
    if request.streamer is not None:
        request.streamer.end()
    # transformers annotates these fields as a `LongTensor` and as tuples of one tensor.
    return GenerateDecoderOnlyOutput(
        sequences=cast(torch.LongTensor, ids),
        scores=cast("tuple[Tensor] | None", all_scores),
        logits=cast("tuple[Tensor] | None", all_logits),
    )


def _fill_cache(cache: Cache, session: Session, prompt: Rows, length: int) -> None:
    """Copy the keys and values of all but the last of `length` tokens into a transformers cache."""
    generated = torch.arange(length - prompt.slots.shape[1] - 1, device=prompt.slots.device)
    slots = torch.cat([prompt.slots, prompt.visible[:, -1:] + generated], dim=1)
    bridge = CacheBridge(slots, mask=slots >= 0, past=0)
    for index, block_cache in enumerate(session.caches):
        bridge.store_new(block_cache, cache, index)
