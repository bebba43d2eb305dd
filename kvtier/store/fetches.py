"""Chains on their way into the host pool. Each block comes from the first source that has it (see `sources`).

A fetch delivers its blocks in order, and ends at the first that does not come. One that stalls ends as a miss.
A partial block may take the place of the first that no source has.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvtier.cache.directory import Directory, Lease
from kvtier.cache.entry import Entry
from kvtier.core.blocks import Owner, Tier
from kvtier.core.purge_target import PurgeTarget
from kvtier.store import messages as m
from kvtier.store.offers import SlotLeases
from kvtier.store.sources import BlockSource, OpenSource

FETCH_STALL_S = 5.0
_READ_AHEAD_BLOCKS = 64


@dataclass(slots=True)
class _Read:
    """Consecutive blocks from one source. Those that have arrived are leased until they are delivered."""

    source: BlockSource
    host: Directory
    left: int = 0  # blocks that are not delivered yet
    arrived: list[Lease | m.FetchEndReason | None] = field(default_factory=list)  # or why one is missing
    wanted: bool = True

    def arrive(self, entry: Entry | None, reason: m.FetchEndReason | None) -> None:
        if self.wanted:
            self.arrived.append(Lease(self.host, [entry]) if entry else reason)

    def drop(self) -> None:
        self.wanted = False
        while self.arrived:
            if isinstance(lease := self.arrived.pop(), Lease):
                lease.release()


@dataclass(slots=True)
class _Fetching:
    request: m.Fetch
    sources: list[BlockSource]
    deliver: Callable[[m.Found], None]
    owner: Owner | None  # set unless it is the engine's
    deadline: float
    advanced_at: float
    end: int  # no block from this index on is read
    started: int = 0  # blocks
    delivered: int = 0
    reads: deque[_Read] = field(default_factory=deque)
    waited_s: dict[Tier, float] = field(default_factory=dict)
    waits_for: BlockSource | None = None  # this and `paused` are as the engine was last told
    paused: bool | None = None
    end_reason: m.FetchEndReason | None = None
    broken: bool = False  # at a block that did not come

    def source_of_next(self) -> BlockSource | None:
        for source in self.sources if self.started < self.end else ():
            if source.has(self.started):
                return source
        if self.started < self.end and (partial := self.request.endings.pop(self.started, None)):
            self.request.keys[self.started :], self.end = [partial], self.started + 1
            return self.source_of_next()
        return None


class Fetches:
    def __init__(self, host: Directory, sources: Sequence[OpenSource], leases: SlotLeases) -> None:
        self._host = host
        self._sources = sources
        self._leases = leases
        self._fetches: dict[int, _Fetching] = {}

    def __len__(self) -> int:
        return len(self._fetches)

    def __contains__(self, fetch_id: int) -> bool:
        return fetch_id in self._fetches

    def begin(
        self, request: m.Fetch, deliver: Callable[[m.Found], None], now: float, owner: Owner | None = None
    ) -> None:
        sources = [open_source(request) for open_source in self._sources]
        fetch = _Fetching(request, sources, deliver, owner, now + FETCH_STALL_S, now, len(request.keys))
        self._fetches[request.fetch_id] = fetch

    def end(self, fetch_id: int, now: float, *, too_slow: bool, delivered: bool = False) -> None:
        if fetch := self._fetches.pop(fetch_id, None):
            for source in fetch.sources:
                source.close(now, was_slow=too_slow and source is fetch.waits_for, delivered=delivered)
            for read in fetch.reads:
                read.drop()

    def cut_off(self, target: PurgeTarget) -> None:
        """The engine ends its own fetches."""
        for fetch in self._fetches.values():
            if fetch.owner and target.has_chain(fetch.owner, fetch.request.keys):
                fetch.end = fetch.started

    def advance(self, now: float) -> None:
        for fetch_id, fetch in list(self._fetches.items()):
            self._advance(fetch_id, fetch, now)

    def _advance(self, fetch_id: int, fetch: _Fetching, now: float) -> None:
        passed_s, fetch.advanced_at = now - fetch.advanced_at, now
        if fetch.paused:
            fetch.deadline += passed_s
        elif source := fetch.waits_for:
            fetch.waited_s[source.tier] = fetch.waited_s.get(source.tier, 0.0) + passed_s
        queued = fetch.waits_for is not None and fetch.waits_for.is_queueing() and not fetch.reads
        lease, tiers = self._collect(fetch, now)
        last = fetch.broken or fetch.delivered == fetch.end
        if tiers or queued:
            fetch.deadline = now + FETCH_STALL_S
        elif now > fetch.deadline and not last:
            fetch.end_reason, last = "stalled", True
        lease_id = self._leases.grant(lease.release) if tiers else None
        source = fetch.reads[0].source if fetch.reads else fetch.source_of_next()
        paused = not (last or (source and source.is_reading())) and bool(self._leases)
        if tiers or last or paused != fetch.paused or source is not fetch.waits_for:
            blocks, slots = [entry.block for entry in lease.entries], [entry.slot for entry in lease.entries]
            state = (fetch.waited_s.copy(), source.tier if source else None, paused, fetch.end_reason if last else None)
            fetch.deliver(m.Found(fetch_id, lease_id, blocks, slots, tiers, last, *state))
        fetch.paused, fetch.waits_for = paused, source
        if last:
            lost = fetch.end_reason in ("failed", "stalled")
            self.end(fetch_id, now, too_slow=fetch.end_reason == "stalled", delivered=not lost)

    def _collect(self, fetch: _Fetching, now: float) -> tuple[Lease, list[Tier]]:
        """The fetch's next blocks that are in the host pool, and where each came from."""
        lease = Lease(self._host)
        tiers = []
        self._read_ahead(fetch, now)
        while fetch.reads and (read := fetch.reads[0]).arrived:
            read.left -= 1
            if not read.left:
                fetch.reads.popleft()
            if not isinstance(arrived := read.arrived.pop(0), Lease):
                read.drop()
                fetch.end_reason, fetch.broken = arrived, True
                break
            lease.add(arrived.entries[0])
            arrived.release()
            tiers.append(read.source.tier)
            fetch.delivered += 1
            if not (fetch.reads and fetch.reads[0].arrived):
                self._read_ahead(fetch, now)
        return lease, tiers

    def _read_ahead(self, fetch: _Fetching, now: float) -> None:
        while fetch.started < fetch.end and (room := _READ_AHEAD_BLOCKS - fetch.started + fetch.delivered):
            source = fetch.source_of_next()
            if not source or (reason := source.refusal(now)):
                fetch.end, fetch.end_reason = fetch.started, reason if source else None
                return
            read = _Read(source, self._host)
            read.left = source.read(fetch.started, room, read.arrive)
            if not read.left:
                return
            fetch.started += read.left
            fetch.reads.append(read)
