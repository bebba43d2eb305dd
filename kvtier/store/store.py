"""The host, the disk and peers as an engine sees them: fetches out, offers in (see `messages`).

A state machine with no I/O and no clock. Feed it messages, and call `advance` after them and now and then.
No wait is unbounded: a stalled fetch ends as a miss, and an offer that finds no slot in time is declined.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.cache.retention import Retentions
from kvtier.core.blocks import Change, Owner, Peer, Policy, RemovalCause, Tier
from kvtier.core.incidents import Incident, Incidents
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeFence, PurgeTarget
from kvtier.core.steps import Steps
from kvtier.store import messages as m
from kvtier.store.disk.tier import DiskTier
from kvtier.store.fetches import Fetches
from kvtier.store.offers import Offers, SlotLeases
from kvtier.store.overlap import TierOverlap
from kvtier.store.peers import messages as peer_messages
from kvtier.store.peers.handover import HandoverReceiver
from kvtier.store.peers.server import PeerBlockServer
from kvtier.store.peers.tier import PeerTier


class EngineCommands:
    """What the store asks of the engine, and waits for."""

    def __init__(self, send: Callable[[m.Command], None]) -> None:
        self.send = send
        self.ids = itertools.count()
        self._answers: dict[int, int | None] = {}

    def give(self, *orders: m.Purge | m.Flush) -> Steps[int]:
        """Returns the blocks found. By then the store has had all that the engine said before its answers."""
        for order in orders:
            self._answers[order.order_id] = None
            self.send(order)
        try:
            while any(self._answers[order.order_id] is None for order in orders):
                yield True
        finally:
            answers = [self._answers.pop(order.order_id) for order in orders]
        return sum(filter(None, answers))

    def hear(self, done: m.Done) -> None:
        if done.order_id in self._answers:
            self._answers[done.order_id] = done.blocks


class Store:
    """With `staging`, the host pool is no tier: it keeps a block only on its way to or from the disk.

    Without `to_peers`, hints are ignored. Purges, pins and prefetches need `send_order`, on the same link as `send`.
    So does lending to peers what only the device holds. Without `device_changed`, every block is written through.
    """

    def __init__(
        self,
        host: Pool,
        disk: DiskTier,
        send: Callable[[m.ToEngine], None],
        *,
        staging: bool,
        device_blocks: int = 0,
        to_peers: Callable[[peer_messages.ToPeers], None] | None = None,
        incidents: Incidents | None = None,
        send_order: Callable[[m.Command], None] = lambda _: None,
    ) -> None:
        self._host = host
        self._disk = disk
        self._send = send
        self.staging = staging
        self._policies = disk.space.policies
        self.host_retentions = Retentions(host.directory, self._policies)
        host.directory.drop = self._drop_from_host
        self._overlap = overlap = TierOverlap(host, disk, device_blocks, staging=staging)
        self.device = overlap.device
        has_peers = to_peers is not None
        to_peers = to_peers or (lambda _: None)
        self._incidents = incidents or Incidents()
        self.bars = PurgeFence()
        self.orders = EngineCommands(send_order)
        self._peers = PeerTier(host, disk, to_peers, self._incidents, self.bars)
        self._adopter = HandoverReceiver(host, disk, self._peers, to_peers, staging=staging)
        self._lender = PeerBlockServer(host, disk, self.device, self.flush, to_peers, self.bars)
        self._loans = loans = SlotLeases()
        self._offers = Offers(host, disk, self.host_retentions, overlap, loans, send, staging=staging)
        keep = partial(self._offers.pass_on, ttl_s=0.0)
        self._fetches = Fetches(host, disk, self._peers, loans, keep, staging=staging, has_peers=has_peers)
        self._now = 0.0

    @property
    def busy(self) -> bool:
        parts_busy = self._disk.busy or self._peers.busy or self._lender.busy or self._adopter.busy
        return bool(self._fetches or self._offers or self._loans or parts_busy)

    @property
    def is_expiring(self) -> bool:
        """Whether `advance` has more to do at once."""
        return self._host.directory.is_expiring or self._disk.space.is_expiring

    def device_changed(self, change: Change, now: float) -> None:
        self._overlap.device_changed(change, now)

    def handle(self, message: m.FromEngine, now: float) -> None:
        match message:
            case m.Touch():
                self._set_policy(message.tenant, message.policy)
                for directory in (self._host.directory, self._disk.directory):
                    directory.use(message.tenant, message.keys, message.used_at, again=message.again)
                self._renew(message.keys)
                self._overlap.device_used(message.keys, message.used_at, hit=True)
                for entry in filter(None, map(self._host.directory.get, message.keys)):
                    entry.hits += 1
            case m.Fetch():
                self._fetches.begin(message, self._send, now)
            case m.EndFetch():
                self._fetches.end(message.fetch_id, now, too_slow=message.too_slow)
            case m.Offer(spill=True):
                self._overlap.device_spilled(message.blocks)
                self._offers.begin(message, now)
            case m.Offer():
                keys = [block.key for block in message.blocks]
                self._overlap.device_used(keys, message.used_at, hit=False)
                if not self._lender.has_asked_for(keys, message.used_at):
                    self._touch(keys, message.used_at)
                self._offers.begin(message, now)
            case m.EndOffer():
                self._offers.hurry(message.offer_id)
            case m.Release():
                self._loans.take_back(message.loan_id)
            case m.Done():
                self.orders.hear(message)

    def handle_peer(self, message: peer_messages.FromPeers, now: float) -> None:
        match message:
            case peer_messages.Pulled():
                self._fetches.peer_answered = True
                self._peers.handle(message, now)
            case peer_messages.ReceiveHandover():
                self._adopter.handle(message, now)
            case peer_messages.CallerRefused():
                self._incidents.note(Incident.PEER_REFUSED, f"turned away a caller from {message.problem}")
            case _:
                self._lender.handle(message)

    def refuse_gifts(self) -> None:
        self._adopter.accepts = False

    def accept_gifts(self) -> None:
        self._adopter.accepts = True

    def bar(self, order_id: int, target: PurgeTarget) -> None:
        """Until `lift`, no block of the target comes from a peer, goes to one, or is gathered."""
        self.bars.targets[order_id] = target
        self._fetches.cut_off(target)

    def lift(self, order_id: int) -> None:
        """What peers began to give before now stays barred. Retired generations do so anyway."""
        target = self.bars.targets.pop(order_id)
        for stop in (self._peers.distrust, self._adopter.decline):
            stop(lambda tenant: target.everything or tenant in target.key_tenants or tenant in target.tenants)

    def outlast_offers(self) -> Steps[None]:
        return self._offers.outlast()

    def flush(self, keys: list[Key], used_at: float) -> Steps[int]:
        """Take what the device has of a chain's start, and return how many blocks it has."""
        return self.flush_all([(keys, used_at)])

    def flush_all(self, stretches: list[tuple[list[Key], float]]) -> Steps[int]:
        """A full tier takes copies only of blocks that it is `needing`."""
        blocks = yield from self.orders.give(*[m.Flush(next(self.orders.ids), *stretch) for stretch in stretches])
        yield from self.outlast_offers()
        return blocks

    def gather(self, keys: list[Key], owner: Owner, peer: Peer | None, used_at: float) -> Steps[list[Tier]]:
        """Fetch a chain into the host pool and no further. Returns where each block was."""
        fetch_id = ~next(self.orders.ids)  # the engine's are not negative
        tiers: list[Tier] = []

        def deliver(found: m.Found) -> None:
            tiers.extend(found.tiers)
            if found.loan_id is not None:
                self._loans.take_back(found.loan_id)

        self._fetches.begin(m.Fetch(fetch_id, keys, used_at, (), peer, owner.tenant), deliver, self._now, owner)
        try:
            while fetch_id in self._fetches:
                yield True
        finally:
            self._fetches.end(fetch_id, self._now, too_slow=False)
        return tiers

    def advance(self, now: float, wall_now: float) -> None:
        """Drop what is too old, then hand out slots: to fetches first, because a request is waiting for them."""
        self._now, self._peers.wall_now = now, wall_now
        self._disk.space.expire(wall_now)
        self.host_retentions.expire(wall_now)
        self._host.expire(wall_now)
        self._fetches.advance(now)
        self._offers.advance(now)
        self._lender.advance()
        self._adopter.advance(now)
        self._overlap.spill_host()
        while self.staging and self._host.directory.idle_count:
            self._host.evict()

    def _drop_from_host(self, entry: Entry, cause: RemovalCause) -> None:
        self.host_retentions.drop(entry.block.key)
        self._disk.forgo(entry)
        self._host.directory.remove(entry, cause)

    def _touch(self, keys: list[Key], used_at: float) -> None:
        self._overlap.allow_disk(keys)
        self._host.directory.touch(keys, used_at)
        self._disk.directory.touch(keys, used_at)
        self._renew(keys)

    def _renew(self, keys: list[Key]) -> None:
        self.host_retentions.renew(keys)
        self._disk.space.retentions.renew(keys)

    def _set_policy(self, tenant: str, policy: Policy) -> None:
        self._policies.pop(tenant, None)
        if policy != Policy():
            self._policies[tenant] = policy
        self._host.directory.limit_age(tenant, policy.max_age_s)
        self._disk.space.limit_age(tenant, -math.inf if policy.memory_only else policy.max_age_s)


@dataclass(frozen=True, slots=True)
class Prefetched:
    found: Counter[Tier]  # each block in the fastest tier that had it
    moved_blocks: int


def prefetch_to_host(store: Store, host: Pool, use: m.Touch, owner: Owner, peer: Peer | None) -> Steps[Prefetched]:
    keys, now = use.keys[: host.slot_count], use.used_at
    lacking = [key for key in keys if key not in host.directory]
    store.handle(use, now)
    tiers: list[Tier] = []
    with host.directory.needing(keys):
        on_device = yield from store.flush(keys, now)
        if not store.bars.bar_chain(owner, keys):
            tiers = yield from store.gather(keys, owner, peer, now)
    found = Counter([Tier.DEVICE] * on_device + tiers[on_device:])
    return Prefetched(found, sum(key in host.directory for key in lacking))
