"""Keeps sessions between calls, to save recording their steps again and to continue their caches in place."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

from qbackend.core.registry import registry
from qbackend.generation.session import DecodeSession, Session
from qbackend.generation.shared_cache import CacheLink

KEPT_CONVERSATIONS = 4  # past so many, the oldest cache gets its own copy, and its session goes to the newest
# Threads each need a session, and recording one takes as long as dozens of steps. So a few small ones are kept.
MOST_SPARES = 15
SPARE_BYTES = 2**30

AnySession = TypeVar("AnySession", bound=DecodeSession)


@dataclass(eq=False)
class Lease(Generic[AnySession]):
    """A session, and what the pool knows of it."""

    key: Hashable  # stands for everything that its recordings depend on
    session: AnySession
    watched_link: "weakref.ref[CacheLink] | None" = None
    wait: Callable[[], object] | None = None  # for work that it left queued, since its next user may use another stream
    last_call: int | None = None  # in a tensor-parallel model, the number of the call that it last ran

    @property
    def link(self) -> CacheLink | None:
        """The link of the living cache whose tokens it holds, if there is one."""
        link = None if self.watched_link is None else self.watched_link()
        return None if link is None or link.is_ended else link


class SessionPool:
    """It keeps the sessions that living caches are using, the latest free one, and spares."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.idle: list[Lease[Any]] = []  # the latest last
        self._in_use = 0
        self._epoch = 0

    def clear(self) -> list[CacheLink]:
        """Drop every session, even those now in use. Returns the links, whose caches keep their states."""
        with self._lock:
            links = [link for lease in self.idle if (link := lease.link) is not None]
            self.idle = []
            self._epoch += 1
        return links

    def session_behind(self, link: CacheLink | None) -> DecodeSession | None:
        """The idle session that holds a link's tokens, if there is one."""
        return next((lease.session for lease in self.idle if link is not None and lease.link is link), None)

    @contextmanager
    def lease(
        self, key: Hashable, make: Callable[[], AnySession], link: CacheLink | None = None
    ) -> Iterator[Lease[AnySession]]:
        """A session that no other thread has. It is the one behind `link`, if that is kept and has this key."""
        with self._lock:
            epoch = self._epoch
            lease = self._take(key, link)
            self._in_use += 1
        try:
            if lease is not None and lease.wait is not None:
                lease.wait()
                lease.wait = None
            if lease is not None and (other := lease.link) is not None and other is not link:
                other.end()
            if lease is None or lease.key != key:
                lease = None  # first, so that two sessions never take memory together
                lease = Lease(key, make())
            with registry().backend(lease.session.device.type).guard(lease.session.device):
                yield lease
        except BaseException:
            lease = None  # it may be in any state
            raise
        finally:
            self._give_back(lease, epoch)

    def _take(self, key: Hashable, link: CacheLink | None) -> Lease[Any] | None:
        """The best session for a call, which may have another key or cache. Free ones that do not fit are dropped."""
        own = [lease for lease in self.idle if link is not None and lease.link is link and lease.key == key]
        free = [lease for lease in reversed(self.idle) if lease.link is None and lease.key == key]
        if not own and not free:
            self.idle = [lease for lease in self.idle if lease.link is not None]
        oldest = self.idle[:1] if len(self.idle) >= KEPT_CONVERSATIONS else []
        lease = next(iter(own or free or oldest), None)
        if lease is not None:
            self.idle.remove(lease)
        return lease

    def _give_back(self, lease: Lease[Any] | None, epoch: int) -> None:
        with self._lock:
            self._in_use -= 1
            # After `clear`, the session may hold weights that the model has since replaced.
            if lease is not None and epoch == self._epoch:
                self.idle.append(lease)
            latest_first = [kept for kept in reversed(self.idle) if kept.link is None]
            spare = latest_first[1 + self._in_use :]
            totals = accumulate(_bytes_of(kept.session) for kept in spare)
            surplus = [kept for kept, total in zip(spare, totals, strict=True) if total > SPARE_BYTES]
            surplus += spare[MOST_SPARES:]
            self.idle = [kept for kept in self.idle if kept not in surplus]


def _bytes_of(session: DecodeSession) -> int:
    """The memory of its states. A static cache's counts as too much, since it may be sized for a far longer text."""
    return session.states.nbytes if isinstance(session, Session) else SPARE_BYTES + 1
