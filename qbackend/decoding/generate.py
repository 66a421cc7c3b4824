"""Greedy search and sampling over a recorded step, with the processors and criteria that `generate()` prepared."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from qbackend import compat
from qbackend.decoding.choice import chooser
from qbackend.decoding.forward import cache_in
from qbackend.decoding.session import Session
from qbackend.decoding.static import StaticSession
from qbackend.decoding.step import CacheBridge
from qbackend.registry import registry


def prompt_inputs(tokens: Tensor, config: Any, arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor] | None:
    """The prompt's tokens, mask and positions, or None if this generation is one for transformers' own loop."""
    mask, positions, cache = arguments.get("attention_mask"), arguments.get("position_ids"), cache_in(arguments)
    if config.output_attentions or config.output_hidden_states or (cache is not None and cache.get_seq_length()):
        return None
    mask = torch.ones_like(tokens) if mask is None else mask
    # After right padding, the positions that transformers gives are its own affair.
    if mask.shape != tokens.shape or not mask[:, -1].all():
        return None
    positions = (mask.long().cumsum(1) - 1).clamp(min=0) if positions is None else positions
    return (tokens, mask, positions.expand_as(tokens)) if positions.shape[1:] == tokens.shape[1:] else None


def generate(
    session: Session | StaticSession,
    prompt: Any,
    ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    cache: Any,
) -> Any:
    """`prompt` is as the session takes it. `cache` is filled if it is given."""
    backend, choose = registry().backend(session.device.type), chooser(processors, config)
    pads = len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad_token = config._pad_token_tensor.to(ids.device) if pads else None
    finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None

    upcoming = session.prefill(prompt, config.max_length)
    while True:
        logits = upcoming.to(ids.device, torch.float32, copy=True)
        tokens, scores = choose(ids, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        if pad_token is not None:
            tokens = torch.where(finished, pad_token, tokens)
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        finished = finished | criteria(ids, all_scores)
        news = registry().backend(ids.device.type).fetch(torch.stack([tokens, finished]))
        # A device with a queue starts the next step before Python learns whether it is needed.
        ahead = backend.runs_ahead and ids.shape[1] < config.max_length
        if ahead:
            upcoming = session.advance(tokens)
        new_tokens, done = news()
        if streamer is not None:
            streamer.put(new_tokens.clone())
        if done.all():
            break
        if not ahead:
            upcoming = session.advance(tokens)
    if ahead:  # the session's next user may be on another stream, so leave it nothing queued
        backend.fetch(upcoming[:1, :1])()
    if streamer is not None:
        streamer.end()

    if cache is not None and isinstance(session, Session):
        rows = prompt[0]
        generated = torch.arange(ids.shape[1] - rows.slots.shape[1] - 1, device=rows.slots.device)
        slots = torch.cat([rows.slots, rows.visible[:, -1:] + generated], dim=1)
        bridge = CacheBridge(slots, slots >= 0, 0)
        for index, block_cache in enumerate(session.caches):
            cache.update(*bridge.new_entries(block_cache), index)
    if not config.return_dict_in_generate:
        return ids
    return GenerateDecoderOnlyOutput(sequences=ids, scores=all_scores, logits=all_logits, **{compat.CACHE: cache})
