"""Greedy search and sampling over a recorded step, with the processors and criteria that `generate()` prepared."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from qbackend.core.collectives import CallPath, Collectives
from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.registry import registry
from qbackend.generation.arguments import (
    cache_in,
    cached_length,
    length_limit,
    prompt_mask,
    prompt_positions,
    require_covered_call,
    require_covered_loop,
    require_no_rope_switch,
    require_usual_cache_position,
)
from qbackend.generation.batches import PaddedBatch, read_batch
from qbackend.generation.cache_bridge import require_usable_cache
from qbackend.generation.calls import Path
from qbackend.generation.continuation import continuing, keep_linked, limit_with_room
from qbackend.generation.decoders import Decoder, DraftingDecoder
from qbackend.generation.drafters import Drafter, NoDrafts
from qbackend.generation.drafts import can_roll_back, plan_drafter
from qbackend.generation.engine import Engine, FastPaths
from qbackend.generation.families import family_of
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.heads import FullHead, ScreenedHead
from qbackend.generation.host_text import with_text_on_host
from qbackend.generation.lockstep import require_same_call
from qbackend.generation.multimodal import HAS_MEDIA, has_media, text_arguments, text_positions
from qbackend.generation.request import Request
from qbackend.generation.session import Session
from qbackend.generation.session_pool import Lease
from qbackend.generation.static_graph import StaticSession
from qbackend.utils import compat

Generated = Tensor | GenerateDecoderOnlyOutput

FEWEST_SCREENED_TOKENS = 8  # making sure that the screen is current takes as long as it saves on a few


def plan_generation(model: PreTrainedModel, engine: Engine, request: Request) -> tuple[Path, Callable[[], Generated]]:
    """The fast path for a request, and a function that runs it. Raises `NotCoveredError` if there is none."""
    limit = length_limit(request.criteria, request.ids.shape[1])
    require_covered_call(model, text_arguments(model, request.arguments))
    paths = engine.paths_for(model)
    if paths.loop_refusal or (paths.step is None and paths.static_refusal):
        raise NotCoveredError(paths.loop_refusal or paths.step_refusal)
    require_covered_loop(model, request.config)
    if paths.step is None:
        return "static", _plan_static(model, engine, paths, with_text_on_host(request), limit)
    paths.step.require_length(limit)
    engine.warn_if_batch_shows(paths.step, len(request.ids), limit)
    past = cached_length(request.ids, request.arguments, request.config)
    if not has_media(model, request.ids[:, past:], request.arguments):
        return "fused", _plan_fused(model, engine, paths, with_text_on_host(request), past, limit)
    if past:
        raise NotCoveredError(HAS_MEDIA)
    return "fused", _plan_after_stock_prefill(model, engine, paths, request, limit)


def _plan_static(
    model: PreTrainedModel, engine: Engine, paths: FastPaths, request: Request, limit: int
) -> Callable[[], Generated]:
    batch_size, prompt_length = request.ids.shape
    if has_media(model, request.ids, request.arguments):
        raise NotCoveredError(HAS_MEDIA)
    if request.returned_cache is not None or request.config.return_dict_in_generate:
        raise NotCoveredError("the call passes or returns a KV cache, which the static cache cannot fill")
    require_usual_cache_position(request.arguments, 0, prompt_length)
    require_no_rope_switch(model, prompt_length, limit)
    mask = prompt_mask(request.ids, request.arguments)
    positions = prompt_positions(mask, request.arguments.get("position_ids"), 0)
    capacity = StaticSession.capacity_for(model, prompt_length, limit)

    def run() -> Generated:
        key = (paths, batch_size, capacity)  # a CUDA graph keeps to the settings that it was captured with
        with engine.sessions.lease(key, lambda: StaticSession(model, batch_size, capacity)) as lease:
            logits = lease.session.prefill(request.ids, mask, positions)
            return _decode(Decoder(lease.session), logits, request, limit).sequences

    return run


def _plan_fused(
    model: PreTrainedModel, engine: Engine, paths: FastPaths, request: Request, past: int, limit: int
) -> Callable[[], Generated]:
    step = cast(FusedStep, paths.step)
    prompt_length = request.ids.shape[1]
    mask = prompt_mask(request.ids, request.arguments)
    given = request.arguments.get("position_ids")
    if past and given is not None and given.shape[-1] == prompt_length:
        given = given[..., past:]
    positions = prompt_positions(mask, text_positions(model, given, past), past)
    batch = read_batch(step, request.ids[:, past:], mask, positions, past)
    recomputes = family_of(model).recomputes_at_rope_switch and not past
    # transformers goes by the length for the cache, and by positions for the frequencies.
    if past or batch.span != prompt_length:
        start = min(batch.span, past or prompt_length)
        require_no_rope_switch(model, start, limit + max(0, batch.span - prompt_length))
    cache = request.returned_cache
    planned = _planned_length(request, limit)
    open_drafter = plan_drafter(step, request, limit, speculates=paths.draft_refusal is None)
    require_same_call(step, CallPath.FUSED_LOOP, batch, limit, cache is None, request.ids.device.type)

    def run() -> Generated:
        with continuing(engine.sessions, step, cache, batch.mask[:, :past], prompt_length, planned) as lease:
            logits = lease.session.prefill(batch, planned, recomputes)
            with open_drafter() as drafter:
                return _decode_fused(engine, lease, batch, drafter, logits, request, limit)

    return run


def _planned_length(request: Request, limit: int) -> int:
    return limit if request.returned_cache is None else limit_with_room(limit, len(request.ids))


def _plan_after_stock_prefill(
    model: PreTrainedModel, engine: Engine, paths: FastPaths, request: Request, limit: int
) -> Callable[[], Generated]:
    """The stock forward does a prompt with images, and the fused step goes on from its cache."""
    step = cast(FusedStep, paths.step)
    batch_size, prompt_length = request.ids.shape
    cache = cache_in(request.arguments)
    if cache is None or request.config.prefill_chunk_size is not None:
        raise NotCoveredError(HAS_MEDIA)
    require_usable_cache(step, cache, batch_size, 0)
    mask = prompt_mask(request.ids, request.arguments)
    given = request.arguments.get("position_ids")
    positions = prompt_positions(mask, None, 0) if given is None else given
    last_position = text_positions(model, positions[..., -1:], 0)
    last_token = torch.zeros_like(request.ids[:, -1:])  # it is never run, and may be no text token
    batch = read_batch(step, last_token, mask, last_position, prompt_length - 1)
    planned = _planned_length(request, limit)
    open_drafter = plan_drafter(step, request, limit, speculates=paths.draft_refusal is None)

    def run() -> Generated:
        logits = compat.prefill(model, request.ids, request.config, dict(request.arguments))
        with continuing(engine.sessions, step, cache, batch.mask, prompt_length, planned) as lease:
            lease.session.resume(batch, planned)
            with open_drafter() as drafter:
                return _decode_fused(engine, lease, batch, drafter, logits, request, limit)

    return run


def _decode_fused(
    engine: Engine,
    lease: Lease[Session],
    prompt: PaddedBatch,
    drafter: Drafter | None,
    next_logits: Tensor,
    request: Request,
    limit: int,
) -> Generated:
    cache = request.returned_cache
    session = lease.session
    step = session.step
    may_run_ahead = cache is None or can_roll_back(step)

    def commit() -> None:
        session.commit()
        keep_linked(lease, cache)  # a caller's processors and criteria may read it

    new_tokens = limit - request.ids.shape[1]
    switches_rope = step.is_long(prompt.span) != step.is_long(prompt.span + new_tokens)
    head = None if switches_rope else _screened_head(engine, step, request, new_tokens)
    if switches_rope or (drafter is None and head is None):
        decoder = Decoder(session, may_run_ahead, commit)
    else:
        decoder = DraftingDecoder(
            session,
            may_run_ahead,
            commit,
            prompt=prompt,
            limit=limit,
            drafter=drafter or NoDrafts(),
            head=head or FullHead(step),
            calls=engine.calls,
        )
    keep_linked(lease, cache)
    output = _decode(decoder, next_logits, request, limit, step.ranks)
    if cache is not None:
        output[compat.CACHE] = cache
    return output if request.config.return_dict_in_generate else output.sequences


def _screened_head(engine: Engine, step: FusedStep, request: Request, new_tokens: int) -> ScreenedHead | None:
    """None if the call needs every logit, or would gain nothing."""
    config = request.config
    ranking = request.sampler.ranking
    returns_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    if ranking is None or returns_scores or len(request.ids) > 1 or new_tokens < FEWEST_SCREENED_TOKENS:
        return None
    screen = engine.head_screen(step) if request.ids.device == step.device else None
    return None if screen is None else ScreenedHead(step, screen, ranking, engine.calls)


def _decode(
    decoder: Decoder, next_logits: Tensor, request: Request, limit: int, ranks: Collectives | None = None
) -> GenerateDecoderOnlyOutput:
    """Choose tokens until every sequence has finished. `next_logits` are those that the prefill gave."""
    ids = request.ids
    device = request.scores_device or ids.device
    config = request.config
    backend = registry().backend(decoder.device.type)
    pad_token = None
    if len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in request.criteria):
        pad_token = compat.pad_token(config).to(ids.device)
    finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    all_scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None

    while True:
        logits = next_logits.to(device, torch.float32, copy=True)
        tokens, scores = request.sampler.choose(ids, logits)
        tokens = tokens.to(ids.device)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        if pad_token is not None:
            tokens = torch.where(finished, pad_token, tokens)
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        finished = finished | request.criteria(ids, all_scores)
        if ranks is not None:  # hosts can round differently, and a criterion can go by the clock
            tokens, finished = ranks.broadcast_tensor(torch.stack([tokens, finished]))
            ids[:, -1] = tokens
            finished = finished.bool()
        wait_for_host_copy = registry().backend(ids.device.type).fetch(torch.stack([tokens, finished]))
        # A device with a queue starts the next step before Python learns whether it is needed.
        if backend.runs_ahead and ids.shape[1] < limit:
            decoder.run_ahead(tokens)
        new_tokens, done = wait_for_host_copy()
        if request.streamer is not None:
            request.streamer.put(new_tokens.clone())
        if done.all():
            break
        next_logits = decoder.advance(ids, tokens, new_tokens)
    if decoder.ahead is not None:  # the session's next user may be on another stream, so leave it nothing queued
        backend.fetch(decoder.ahead[:1, :1])()
    if request.streamer is not None:
        request.streamer.end()
    # transformers annotates these fields as a `LongTensor` and as tuples of one tensor.
    return GenerateDecoderOnlyOutput(
        sequences=cast(torch.LongTensor, ids.to(device)),
        scores=cast("tuple[Tensor] | None", all_scores),
        logits=cast("tuple[Tensor] | None", all_logits),
    )
