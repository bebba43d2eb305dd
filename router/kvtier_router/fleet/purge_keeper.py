"""A router's copy of the purge log, and what it can vouch for. No I/O and no clock.

A router that has just started cannot tell whether the workers that it has heard know every purge. It is sure of that,
and vouches for their fleet from then on, once either of these holds:

- One of them is current: a router that was sure has vouched for it, and it has run ever since.
- It has heard every worker that it lists, and all that those have on their rosters. Whoever was the last to run is
  among them.
"""

import heapq
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kvtier.core.blocks import Owner
from kvtier.core.purge_log import PurgeLog, PurgeNews, PurgeRecord, SyncReply, SyncRequest

_ROSTER = 16  # the oldest workers, which are the last that a fleet is scaled down by
_MAX_HEARD = 16_384
_MAX_NAMED = 8


@dataclass(slots=True, eq=False)
class PurgeLink:
    """How far a router and one run of a worker have each other's logs."""

    reply: SyncReply | None = None  # the latest
    told: SyncRequest | None = None  # the latest that the worker has acted on
    sent: int = 0  # a position in the router's log

    @property
    def seen(self) -> int:
        return self.reply.position if self.reply else 0

    @property
    def is_withholding(self) -> bool:
        return self.reply is not None and self.reply.is_withholding


class PurgeKeeper:
    def __init__(self) -> None:
        self.log = PurgeLog()
        self.on_learned: list[Callable[[list[PurgeRecord]], None]] = []
        self.on_change: Callable[[], None] = lambda: None  # some link may be behind
        self.ignores_rosters = False  # it then waits only for the workers that it lists
        self._fleets: frozenset[str] = frozenset()
        self._present: frozenset[str] = frozenset()
        self._links: dict[str, PurgeLink] = {}  # by address
        self._unheard: set[str] = set()  # listed addresses
        self._listed: set[str] = set()
        self._rosters: dict[str, frozenset[str]] = {}  # of each member that it has heard

    def learn(self, news: PurgeNews) -> None:
        if records := self.log.merge(news):
            for listener in self.on_learned:
                listener(records)
            self.on_change()

    def list_workers(self, addresses: Collection[str]) -> None:
        if (listed := set(addresses)) != self._listed:
            self._unheard = (self._unheard | listed - self._listed) & listed
            self._listed = listed
            self._review()

    def open(self, address: str) -> PurgeLink:
        link = self._links[address] = PurgeLink()
        return link

    def close(self, address: str, link: PurgeLink) -> None:
        if self._links.get(address) is link:
            del self._links[address]
            self._review()

    def is_behind(self, link: PurgeLink) -> bool:
        told = link.told
        return not told or (link.sent, told.fleets, told.present) != (self.log.position, self._fleets, self._present)

    def request(self, link: PurgeLink) -> tuple[SyncRequest, int]:
        """Pass both to `hear`. A link has one exchange at a time. The first only asks for the worker's log."""
        if not link.reply:
            return SyncRequest(), 0
        news = self.log.since(link.sent)
        return SyncRequest(link.reply.run, link.seen, news, self._fleets, self._present), self.log.position

    def hear(self, address: str, link: PurgeLink, asked: tuple[SyncRequest, int], reply: SyncReply) -> None:
        (request, position), before = asked, link.reply
        link.told, link.sent = (request, position) if before and request.run == reply.run else (None, 0)
        link.reply = reply
        self.learn(reply.news)
        self._unheard.discard(address)
        self._rosters.pop(reply.member, None)
        self._rosters[reply.member] = reply.roster
        if len(self._rosters) > _MAX_HEARD:
            del self._rosters[next(iter(self._rosters))]
        if not before or before.member != reply.member or reply.fleet not in self._fleets:
            self._review()

    def bars(self, link: PurgeLink, owner: Owner, arrived_at: int) -> bool:
        """Whether a request that arrived at that position in the log must do without that worker's cache."""
        return link.is_withholding or self.log.touches(owner, min(arrived_at, link.sent))

    def why_withholding(self, link: PurgeLink) -> str:
        awaited = ", ".join(heapq.nsmallest(_MAX_NAMED, self._unheard))
        if not awaited and link.reply:
            awaited = f"its former siblings, {len(self._missing(link.reply.member))} in all (see --wait-for-unlisted)"
        return f"it may have missed a purge, so it uses no cache until the router has heard from {awaited}"

    def _review(self) -> None:
        replies = [link.reply for link in self._links.values() if link.reply]
        fleets = set(self._fleets)
        for reply in replies:
            if reply.fleet and reply.fleet not in fleets and (reply.is_current or self._has_heard_all(reply.member)):
                fleets.add(reply.fleet)
        if not fleets:  # a new fleet is named after its first worker
            fleets.update(sorted(reply.member for reply in replies if not reply.fleet)[:1])
        present = frozenset(heapq.nsmallest(_ROSTER, (reply.member for reply in replies)))
        if fleets != self._fleets or present != self._present:
            self._fleets, self._present = frozenset(fleets), present
            self.on_change()

    def _has_heard_all(self, member: str) -> bool:
        return not (self._unheard or self._missing(member))

    def _missing(self, member: str) -> set[str]:
        if self.ignores_rosters:
            return set()
        known, pending = {member}, [member]
        while pending:
            new = self._rosters.get(pending.pop(), frozenset()) - known
            known |= new
            pending += new
        return known - self._rosters.keys()
