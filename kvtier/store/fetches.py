"""Chains on their way into the host pool, from the disk or a peer. A fetch that stalls ends as a miss."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvtier.cache.directory import Lease
from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Owner, Peer, Tier
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeTarget
from kvtier.store import messages as m
from kvtier.store.disk.tier import DiskTier
from kvtier.store.offers import SlotLeases
from kvtier.store.peers.tier import RUN_BLOCKS, PeerTier, Run

FETCH_STALL_S = 5.0
_READ_AHEAD_BLOCKS = 64
_FIRST_READS = 16


@dataclass(slots=True)
class _Wanted:
    """One block of a fetch: being read or pulled, then held in the host pool or missing."""

    tier: Tier
    lease: Lease
    reading: bool
    cut: m.FetchEndReason | None = "failed"  # if it is missing

    def arrive(self, entry: Entry | None) -> None:
        if self.reading and entry:
            self.lease.add(entry)
        self.reading = False


@dataclass(slots=True)
class _Fetching:
    request: m.Fetch
    keys: deque[Key]  # those that are not in the window yet
    deadline: float
    advanced_at: float
    deliver: Callable[[m.Found], None]
    owner: Owner | None = None  # set unless it is the engine's
    window: deque[_Wanted] = field(default_factory=deque)
    max_reads: int = _FIRST_READS
    waited_s: float = 0.0
    peer_s: float = 0.0
    paused: bool | None = None  # as the engine was last told
    at_peer: bool = False  # likewise
    address: str | None = None  # of its peer, once it may pull from there
    cut: m.FetchEndReason | None = None
    broken: bool = False  # at a block that did not come

    @property
    def position(self) -> int:
        return len(self.request.keys) - len(self.keys)


class Fetches:
    """`keep` gets each block from a peer that may be written further down."""

    def __init__(
        self,
        host: Pool,
        disk: DiskTier,
        peers: PeerTier,
        loans: SlotLeases,
        keep: Callable[[Entry], None],
        *,
        staging: bool,
        has_peers: bool,
    ) -> None:
        self._host = host
        self._disk = disk
        self._peers = peers
        self._loans = loans
        self._keep = keep
        self._staging = staging
        self._has_peers = has_peers
        self._fetches: dict[int, _Fetching] = {}
        self._reads = 0  # in flight, also for fetches that have ended
        self._disk_answered = self.peer_answered = False  # since the last `advance`

    def __len__(self) -> int:
        return len(self._fetches)

    def __contains__(self, fetch_id: int) -> bool:
        return fetch_id in self._fetches

    def begin(
        self, request: m.Fetch, deliver: Callable[[m.Found], None], now: float, owner: Owner | None = None
    ) -> None:
        self._fetches[request.fetch_id] = _Fetching(
            request, deque(request.keys), now + FETCH_STALL_S, now, deliver, owner
        )

    def end(self, fetch_id: int, now: float, *, too_slow: bool) -> None:
        if fetch := self._fetches.pop(fetch_id, None):
            if too_slow and fetch.at_peer and fetch.address and self._peers.is_pulling(fetch.address):
                self._peers.backoff.was_slow(fetch.address, now)
            for wanted in fetch.window:
                wanted.reading = False  # a read that ends later takes no lease
                wanted.lease.release()

    def cut_off(self, target: PurgeTarget) -> None:
        """The engine ends its own fetches."""
        for fetch in self._fetches.values():
            if fetch.owner and target.has_chain(fetch.owner, fetch.request.keys):
                fetch.keys.clear()

    def advance(self, now: float) -> None:
        for fetch_id, fetch in list(self._fetches.items()):
            self._advance(fetch_id, fetch, now)
        self._disk_answered = self.peer_answered = False

    def _advance(self, fetch_id: int, fetch: _Fetching, now: float) -> None:
        passed_s, fetch.advanced_at = now - fetch.advanced_at, now
        if fetch.paused:
            fetch.deadline += passed_s
        else:
            fetch.waited_s += passed_s
            fetch.peer_s += passed_s if fetch.at_peer else 0.0
        served = self.peer_answered if fetch.at_peer else self._reads >= fetch.max_reads and self._disk_answered
        queued = not fetch.window and served  # behind others, at a source that works
        loan, tiers = self._collect(fetch, now)
        last = fetch.broken or not (fetch.keys or fetch.window)
        if tiers or queued:
            fetch.deadline = now + FETCH_STALL_S
        elif now > fetch.deadline and not last:
            fetch.cut, last = "stalled", True
        loan_id = self._loans.lend(loan.release) if tiers else None
        at_peer = self._is_at_peer(fetch)
        in_flight = self._peers.is_pulling(fetch.address) if at_peer and fetch.address else self._reads
        paused = not (last or in_flight) and bool(self._loans)
        if tiers or last or (paused, at_peer) != (fetch.paused, fetch.at_peer):
            blocks, slots = [entry.block for entry in loan.entries], [entry.slot for entry in loan.entries]
            state = (fetch.waited_s, paused, fetch.cut if last else None, fetch.peer_s, at_peer)
            fetch.deliver(m.Found(fetch_id, loan_id, blocks, slots, tiers, last, *state))
        fetch.paused, fetch.at_peer = paused, at_peer
        if last:
            if fetch.address and fetch.cut not in ("failed", "stalled"):
                self._peers.backoff.served(fetch.address)
            self.end(fetch_id, now, too_slow=fetch.cut == "stalled")

    def _is_at_peer(self, fetch: _Fetching) -> bool:
        if fetch.window:
            return fetch.window[0].tier == Tier.PEER
        return bool(fetch.keys) and fetch.keys[0] not in self._disk.directory

    def _collect(self, fetch: _Fetching, now: float) -> tuple[Lease, list[Tier]]:
        """The fetch's next blocks that are in the host pool, and where each came from."""
        loan = Lease(self._host.directory)
        tiers = []
        self._look_ahead(fetch, now)
        while fetch.window and not fetch.window[0].reading:
            wanted = fetch.window.popleft()
            if not wanted.lease.entries:
                fetch.cut, fetch.broken = wanted.cut, True
                break
            loan.add(wanted.lease.entries[0])
            wanted.lease.release()
            tiers.append(wanted.tier)
            self._look_ahead(fetch, now)
        return loan, tiers

    def _look_ahead(self, fetch: _Fetching, now: float) -> None:
        """A read cannot be taken back, so a fetch earns its read-ahead with reads that end.

        Everyone's reads count against it. So the oldest fetch goes first, and nothing piles up behind a slow disk.
        """
        while fetch.keys and len(fetch.window) < _READ_AHEAD_BLOCKS:
            in_host = self._host.directory.get(fetch.keys[0])
            if not (entry := in_host or self._disk.directory.get(fetch.keys[0])):
                if self._pull(fetch, now):
                    continue
                return
            if (Tier.HOST if in_host else Tier.DISK) in fetch.request.skip:
                fetch.cut = "skipped"
                fetch.keys.clear()
                return
            if in_host:
                tier = Tier.DISK if self._staging else Tier.HOST
                wanted = _Wanted(tier, Lease(self._host.directory, [entry]), reading=False)
            elif self._reads < fetch.max_reads and self._host.has_room_for(entry.tenant):
                wanted = _Wanted(Tier.DISK, Lease(self._host.directory), reading=True)
                self._reads += 1
                self._disk.read(entry, fetch.request.used_at, partial(self._on_read, fetch, wanted))
            else:
                return
            fetch.keys.popleft()
            fetch.window.append(wanted)

    def _on_read(self, fetch: _Fetching, wanted: _Wanted, entry: Entry | None) -> None:
        self._reads -= 1
        self._disk_answered = True
        fetch.max_reads = min(fetch.max_reads + 1, _READ_AHEAD_BLOCKS)
        wanted.arrive(entry)

    def _pull(self, fetch: _Fetching, now: float) -> bool:
        """Whether a pull of the next blocks, which the worker lacks, has begun. If none can, the fetch ends there."""
        request, start = fetch.request, fetch.position
        if not (self._has_peers and (peer := request.peer) and start < peer.blocks):
            fetch.keys.clear()
            return False
        if not fetch.address:
            fetch.cut = "skipped" if Tier.HOST in request.skip else self._peers.backoff.refusal(peer.address, now)
            if fetch.cut:
                fetch.keys.clear()
                return False
            fetch.address = peer.address
        if len(fetch.window) + RUN_BLOCKS > _READ_AHEAD_BLOCKS or not self._peers.can_pull(
            peer.address, request.tenant
        ):
            return False
        keys = request.keys[start : min(start + RUN_BLOCKS, peer.blocks)]
        parent = request.keys[start - 1] if start else request.parent
        run = Run(keys, parent, request.depth + start, request.tenant, request.used_at)
        awaited: deque[_Wanted] = deque()
        for _ in range(self._peers.pull(peer.address, run, partial(self._on_pulled, peer, awaited))):
            fetch.keys.popleft()
            awaited.append(_Wanted(Tier.PEER, Lease(self._host.directory), reading=True))
        fetch.window += awaited
        return True

    def _on_pulled(
        self, peer: Peer, awaited: deque[_Wanted], entry: Entry | None, cut: m.FetchEndReason | None
    ) -> None:
        awaited[0].cut = cut
        awaited.popleft().arrive(entry)
        if entry and peer.writes:
            self._keep(entry)
        elif entry:
            entry.off_disk = True
