"""A worker's copy of the purge log, and whether the worker may use its cache. No I/O and no clock.

A worker that has been away may have missed a purge. It withholds its cache until a router vouches that it has
had them all (see the router's `purge_keeper`). If no router can for a long time, it purges everything and starts anew.
"""

import math
from collections.abc import Callable

from msgspec import Struct

from kvtier.core.blocks import Owner
from kvtier.core.purge_log import PurgeLog, PurgeNews, PurgeRecord, SyncReply, SyncRequest
from kvtier.core.purge_target import EVERYTHING, PurgeFence

LEASE_S = 60.0  # a worker that has not run for this long has been away
WAIT_S = 600.0


class StoredReplica(Struct, frozen=True):
    """The content of `purge-log.json`, which is a stored format."""

    member: str
    fleet: str = ""
    roster: frozenset[str] = frozenset()
    log: PurgeNews = PurgeNews()


class PurgeReplica:
    """`purge` must raise the fence before it returns. `new_id` gives random ids, of which older ones sort first."""

    def __init__(
        self,
        stored: StoredReplica | None,
        fence: PurgeFence,
        purge: Callable[[list[PurgeRecord]], None],
        new_id: Callable[[], str],
        now: float,
    ) -> None:
        stored = stored or StoredReplica(new_id())
        self.log = PurgeLog()
        self.log.merge(stored.log)
        self.on_change: Callable[[], None] = lambda: None  # of what is stored
        self.on_giving_up: Callable[[], None] = lambda: None
        self._fence, self._purge, self._new_id = fence, purge, new_id
        self._run, self._member, self._fleet = new_id(), stored.member, stored.fleet
        self._roster = dict.fromkeys(stored.roster, now)  # with when a router last named each
        self._current_until = self._safe_until = self._synced_at = self._waiting_since = -math.inf
        self._tell_fence()

    def stored(self) -> StoredReplica:
        return StoredReplica(self._member, self._fleet, frozenset(self._roster), self.log.since(0))

    def bars(self, owner: Owner, seen: int | None, now: float) -> bool:
        """Whether a request must do without the cache. Its router has checked it against the log up to `seen`."""
        return now >= self._fence.trusted_until or (seen is not None and self.log.touches(owner, seen))

    def tick(self, now: float) -> None:
        """Call it often. A router's word holds while the worker runs, so that routers may be down for long."""
        if now < self._current_until:
            self._current_until = now + LEASE_S
        if now < self._safe_until:
            self._safe_until = now + LEASE_S
            self._tell_fence()

    def learn(self, news: PurgeNews) -> None:
        if records := self.log.merge(news):
            self._purge(records)
            self._tell_fence()
            self.on_change()

    def sync(self, request: SyncRequest, now: float, *, is_empty: bool) -> SyncReply:
        """`is_empty` says that the worker holds no block, and so none that it should have purged."""
        self.learn(request.news)
        if request.run == self._run:
            before = self._member, self._fleet, set(self._roster)
            self._take_word(request, now, is_empty)
            self._tell_fence()
            if before != (self._member, self._fleet, set(self._roster)):
                self.on_change()
        return SyncReply(
            self._run,
            self.log.position,
            self.log.since(request.seen if request.run == self._run else 0),
            self._member,
            self._fleet,
            frozenset(self._roster),
            is_current=now < self._current_until,
            is_withholding=now >= self._fence.trusted_until,
        )

    def _take_word(self, request: SyncRequest, now: float, is_empty: bool) -> None:
        if now - self._synced_at > LEASE_S:  # time without a router says nothing about other workers
            self._waiting_since, self._roster = now, dict.fromkeys(self._roster, now)
        elif now < self._current_until:
            self._waiting_since = now
        self._synced_at = now
        if is_empty or now < self._fence.trusted_until:
            self._safe_until = now + LEASE_S
        if self._fleet and self._fleet not in request.fleets and now - self._waiting_since > WAIT_S:
            self._give_up(now)
        self._roster |= dict.fromkeys(request.present - {self._member}, now)
        if request.fleets and (not self._fleet or self._fleet in request.fleets):
            self._fleet = min(request.fleets)
            self._current_until = self._safe_until = now + LEASE_S
            self._roster = {member: at for member, at in self._roster.items() if now - at < LEASE_S}

    def _give_up(self, now: float) -> None:
        """It takes a new id, so that those who wait for the old one are not told that nobody else could know more."""
        if now >= self._safe_until:
            self._purge([PurgeRecord(b"", EVERYTHING)])
            self.on_giving_up()
        self._member, self._fleet, self._roster = self._new_id(), "", {}
        self._safe_until = now + LEASE_S

    def _tell_fence(self) -> None:
        """One that has never been in a fleet has missed nothing."""
        self._fence.log_digest = self.log.digest
        self._fence.trusted_until = self._safe_until if self._fleet else math.inf
