"""Fetches from peers into the host pool (see `messages`). Each holds its slots until it ends."""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block, Peer, Tier
from kvtier.core.groups import group_of, is_group_page, is_leaf, leaf_key
from kvtier.core.incidents import Incident, Incidents
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeFence
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.messages import Fetch, FetchEndReason
from kvtier.store.overlap import DeviceView
from kvtier.store.peers import messages as m
from kvtier.store.peers.backoff import PeerBackoff
from kvtier.store.sources import OnBlock

_RUN_BLOCKS = 32
_FETCHES_EACH = 2  # for an address: one under way, and one ready to follow it
_NO_PEER = Peer("", 0)


@dataclass(frozen=True, slots=True)
class BlockRun:
    """Consecutive blocks of a chain, and then leaves. `parent` and `depth` are those of the first."""

    keys: list[Key]
    parent: Key | None
    depth: int
    tenant: str
    used_at: float
    writes: bool  # if not, they stay off the disk


@dataclass(slots=True)
class _Fetching:
    address: str
    run: BlockRun
    slots: deque[int]
    on_block: OnBlock
    asked_wall_at: float
    arrived: int = 0
    stopped: bool = False  # a block was refused, so those after it are of no use
    problem: str = ""


class PeerTier:
    def __init__(
        self,
        tiers: LocalTiers,
        device: DeviceView,
        send: Callable[[m.PeerFetch], None],
        incidents: Incidents,
        fence: PurgeFence,
    ) -> None:
        self._backoff = PeerBackoff()
        self._tiers = tiers
        self._device = device
        self._host = tiers.host
        self._send = send
        self._incidents = incidents
        self._fence = fence
        self._ids = itertools.count()
        self._fetches: dict[int, _Fetching] = {}
        self._fetches_from: Counter[str] = Counter()
        self._answers = 0  # ever
        self._spare_slots = max(tiers.host.slot_count // 2, 1)  # peers that hang leave the rest to the other tiers

    @property
    def busy(self) -> bool:
        return bool(self._fetches)

    def source(self, fetch: Fetch) -> "_PeerSource":
        return _PeerSource(self, fetch)

    def can_fetch(self, address: str, tenant: str) -> bool:
        return self._fetches_from[address] < _FETCHES_EACH and self._has_slot(tenant)

    def fetch(self, address: str, run: BlockRun, on_block: OnBlock) -> int:
        """Ask for the run's first blocks, as far as they are lacking and have slots, and return how many.

        Check `can_fetch` first, and that the first is lacking.
        """
        keys = list(itertools.takewhile(lambda key: not self._tiers.tier_of(key), run.keys[:_RUN_BLOCKS]))
        slots: list[int] = []
        while len(slots) < len(keys) and self._has_slot(run.tenant):
            slots.append(self._host.take(run.tenant))
            self._spare_slots -= 1
        fetch_id = next(self._ids)
        self._fetches[fetch_id] = _Fetching(address, run, deque(slots), on_block, self._tiers.wall_now)
        self._fetches_from[address] += 1
        self._send(m.PeerFetch(fetch_id, address, keys[: len(slots)], slots, self._fence.log_digest))
        return len(slots)

    def handle(self, fetched: m.PeerFetched, now: float) -> None:
        self._answers += 1
        fetch = self._fetches[fetched.fetch_id]
        for sent in fetched.blocks:
            block = sent.shifted(fetch.asked_wall_at - max(sent.created_at, 0.0))
            if not fetch.run.writes:
                block = replace(block, memory_only=True)
            if not (fetch.stopped or self._is_next(block, fetch)):
                fetch.problem = "it sent a block of another chain or tenant"
            fetch.stopped |= bool(fetch.problem) or self._is_too_old(block) or self._fence.may_block(block.owner)
            if fetch.stopped:
                break
            fetch.arrived += 1
            self._spare_slots += 1
            fetch.on_block(self._host.publish(block, fetch.slots.popleft(), fetch.run.used_at), None)
        if fetched.last:
            self._end(self._fetches.pop(fetched.fetch_id), fetch.problem or fetched.problem, now)

    def distrust(self, is_meant: Callable[[str], bool]) -> None:
        """Take no more from the fetches in flight for these tenants."""
        for fetch in self._fetches.values():
            fetch.stopped |= is_meant(fetch.run.tenant)

    def _has_slot(self, tenant: str) -> bool:
        return self._spare_slots > 0 and self._host.has_room_for(tenant)

    def _is_next(self, block: Block, fetch: _Fetching) -> bool:
        run, index = fetch.run, fetch.arrived
        if not fetch.slots:
            return False
        if is_leaf(key := run.keys[index]):  # its place does not follow from the keys before it
            return (block.key, block.owner.tenant) == (key, run.tenant) and self._hangs_right(block)
        expected = (run.keys[index], run.keys[index - 1] if index else run.parent, run.depth + index, run.tenant)
        return (block.key, block.parent, block.depth, block.owner.tenant) == expected

    def _hangs_right(self, leaf: Block) -> bool:
        """A purge finds it by its parent and its depth."""
        if is_group_page(leaf.key) and leaf_key(leaf.parent or b"", group_of(leaf.key)) != leaf.key:
            return False
        if not leaf.parent:
            return not leaf.depth
        copies = [self._device.get(leaf.parent), *(tier.get(leaf.parent) for tier in self._tiers.directories.values())]
        return all(parent.block.depth + 1 == leaf.depth for parent in copies if parent)

    def _is_too_old(self, block: Block) -> bool:
        """The peer may not have heard of its owner's present limit."""
        max_age_s = self._tiers.rules.of(block.owner.tenant).max_age_s
        return min(block.expires_at, block.created_at + max_age_s) <= self._tiers.wall_now

    def _end(self, fetch: _Fetching, problem: str, now: float) -> None:
        self._fetches_from -= Counter([fetch.address])
        self._spare_slots += len(fetch.slots)
        self._host.give_back(fetch.slots)
        if problem:
            self._incidents.note(Incident.PEER_FAILED, f"cannot fetch from {fetch.address}: {problem}")
            self._backoff.failed(fetch.address, now)
        for _ in fetch.slots:
            fetch.on_block(None, "failed" if problem else None)


class _PeerSource:
    """The peer that the router has named for a request, as a block source."""

    tier = Tier.PEER

    def __init__(self, peers: PeerTier, fetch: Fetch) -> None:
        self._peers = peers
        self._fetch = fetch
        self._peer = fetch.peer or _NO_PEER
        self._allowed = False  # by the back-off, which is asked once
        self._answers_seen = peers._answers

    def has(self, index: int) -> bool:
        return index < self._peer.blocks

    def refusal(self, now: float) -> FetchEndReason | None:
        if self._allowed:
            return None
        reason = "skipped" if Tier.HOST in self._fetch.skip else self._peers._backoff.refusal(self._peer.address, now)
        self._allowed = not reason
        return reason

    def read(self, index: int, most: int, on_block: OnBlock) -> int:
        fetch, peer = self._fetch, self._peer
        if most < _RUN_BLOCKS or not self._peers.can_fetch(peer.address, fetch.tenant):
            return 0
        keys = fetch.keys[index : min(index + _RUN_BLOCKS, peer.blocks)]
        parent = fetch.keys[index - 1] if index else fetch.parent
        run = BlockRun(keys, parent, fetch.depth + index, fetch.tenant, fetch.used_at, peer.writes)
        return self._peers.fetch(peer.address, run, partial(self._on_block, on_block))

    def is_reading(self) -> bool:
        return self._peer.address in self._peers._fetches_from

    def is_queueing(self) -> bool:
        seen, self._answers_seen = self._answers_seen, self._peers._answers
        return seen != self._answers_seen

    def close(self, now: float, *, was_slow: bool, delivered: bool) -> None:
        if self._allowed and delivered:
            self._peers._backoff.served(self._peer.address)
        elif self._allowed and was_slow and self.is_reading():
            self._peers._backoff.was_slow(self._peer.address, now)

    def _on_block(self, on_block: OnBlock, entry: Entry | None, reason: FetchEndReason | None) -> None:
        on_block(entry, reason)
        if entry:
            self._peers._tiers.write_through(entry)
