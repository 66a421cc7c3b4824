"""Finds or fills the session in which a call goes on from its cache, and leaves the cache linked to it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from transformers import Cache

from qbackend.core.fused_ops import NotCoveredError
from qbackend.generation.batches import Mask
from qbackend.generation.cache_bridge import CacheBridge, keeps_all_tokens, require_usable_cache
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.session import ROOM_AHEAD, Session
from qbackend.generation.session_pool import Lease, SessionPool
from qbackend.generation.shared_cache import CacheLink, end_links, link_of


def limit_with_room(length: int, num_sequences: int) -> int:
    """The length to plan for in a cache that a caller holds, so that the next turn need not move it."""
    return length + max(ROOM_AHEAD // num_sequences, length // 4)


@contextmanager
def continuing(
    pool: SessionPool, step: FusedStep, cache: Cache | None, past_mask: Mask, length: int, limit: int
) -> Iterator[Lease[Session]]:
    """A session that holds the tokens of `cache`, which `past_mask` covers. Afterwards the cache holds the session's.

    The call will bring it to `length` tokens at once, and perhaps later to `limit`. Raises `NotCoveredError`, before
    it changes anything, if it cannot use the cache.
    """
    num_sequences = len(past_mask)
    keeps_all = keeps_all_tokens(step, cache)
    make = partial(Session, step, num_sequences, keeps_all)
    with pool.lease((step, num_sequences, keeps_all), make, link_of(cache)) as lease:
        holds_cache = lease.link is not None and np.array_equal(lease.session.states.mask(), past_mask)
        if not _is_same_on_every_rank(lease, holds_cache):
            lease.session = make()
            holds_cache = False
        if not holds_cache:
            _start(lease.session, cache, past_mask, length, limit)
        try:
            yield lease
        finally:
            keep_linked(lease, cache)


def _is_same_on_every_rank(lease: Lease[Session], holds_cache: bool) -> bool:
    """Whether the ranks' sessions have one history, and so will record their collectives at the same steps.

    They may not, if one rank has kept or read a cache that the others have not.
    """
    ranks = lease.session.step.ranks
    if ranks is None:
        return True
    histories = ranks.all_gather_object((lease.last_call, holds_cache))
    lease.last_call = ranks.num_calls
    return len(set(histories)) == 1


def keep_linked(lease: Lease[Session], cache: Cache | None) -> None:
    """Have the session stand behind the cache, if it does not yet, or no longer does since the cache was read."""
    if cache is not None and lease.session.states.length:
        link = lease.link or CacheLink(cache, lease.session.states)
        link.in_inference_mode = torch.is_inference_mode_enabled()
        lease.watched_link = weakref.ref(link)


def _start(session: Session, cache: Cache | None, past_mask: Mask, length: int, limit: int) -> None:
    """Empty the session, and copy the cache's tokens into it."""
    num_sequences, past = past_mask.shape
    if cache is not None:
        end_links(cache)
        require_usable_cache(session.step, cache, num_sequences, past)
    try:
        session.start(length, limit)
    except torch.OutOfMemoryError as error:
        if not past or session.step.has_collectives:  # the other ranks are past falling back
            raise
        raise NotCoveredError("the device has no room for a copy of the KV cache") from error
    if cache is not None and past:
        CacheBridge(past_mask, session.step.dtype).read(session.states.own_states(), cache)
        session.states.mark_written(past_mask)
