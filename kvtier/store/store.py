"""The tiers below the device, as an engine sees them: fetches out, offers in (see `messages`).

A state machine with no I/O and no clock. Feed it messages, and call `advance` after them and now and then.
No wait is unbounded: a stalled fetch ends as a miss, and an offer that finds no slot in time is declined.
"""

import itertools
from collections.abc import Callable, Mapping

from kvtier.core.blocks import Change, Owner, Peer, Policy, Tier
from kvtier.core.incidents import Incident, Incidents
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeFence, PurgeTarget
from kvtier.core.steps import Steps
from kvtier.store import messages as m
from kvtier.store.fetches import Fetches
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.offers import Offers, SlotLeases
from kvtier.store.overlap import TierOverlap
from kvtier.store.partials import PartialsFeed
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

    def ask(self, *commands: m.Purge | m.Flush) -> Steps[int]:
        """Returns the blocks found. By then the store has had all that the engine said before its answers."""
        for command in commands:
            self._answers[command.command_id] = None
            self.send(command)
        try:
            while any(self._answers[command.command_id] is None for command in commands):
                yield True
        finally:
            answers = [self._answers.pop(command.command_id) for command in commands]
        return sum(filter(None, answers))

    def hear(self, done: m.Done) -> None:
        if done.command_id in self._answers:
            self._answers[done.command_id] = done.blocks


class Store:
    """Without `to_peers`, hints are ignored. Without `device_changed`, every block is written through.

    Purges, pins, prefetches and serving peers from the device need `send_command`, on the same link as `send`.
    """

    def __init__(
        self,
        tiers: LocalTiers,
        send: Callable[[m.ToEngine], None],
        *,
        device_blocks: int = 0,
        to_peers: Callable[[peer_messages.ToPeers], None] | None = None,
        incidents: Incidents | None = None,
        send_command: Callable[[m.Command], None] = lambda _: None,
    ) -> None:
        self.tiers = tiers
        self.fence = PurgeFence()
        self.commands = EngineCommands(send_command)
        self._send = send
        self._incidents = incidents or Incidents()
        self._overlap = TierOverlap(tiers, device_blocks)
        self.device = self._overlap.device
        tell_peers = to_peers or (lambda _: None)
        self._peers = PeerTier(tiers, self.device, tell_peers, self._incidents, self.fence)
        self._handovers = HandoverReceiver(tiers, self._peers, tell_peers)
        self._server = PeerBlockServer(tiers, self.device, self.flush, tell_peers, self.fence)
        self._leases = SlotLeases()
        self._offers = Offers(tiers, self._overlap, self._leases, send)
        self.sources = [*tiers.sources, self._peers.source] if to_peers else [*tiers.sources]  # fastest first
        self._fetches = Fetches(tiers.host.directory, self.sources, self._leases)
        self._partials = PartialsFeed(tiers, send)
        self._now = 0.0

    @property
    def busy(self) -> bool:
        parts_busy = self.tiers.disk.busy or self._peers.busy or self._server.busy or self._handovers.busy
        return bool(self._fetches or self._offers or self._leases or parts_busy)

    @property
    def is_expiring(self) -> bool:
        """Whether `advance` has more to do at once."""
        return self.tiers.is_expiring or self._handovers.is_behind or self._partials.is_behind

    def device_changed(self, change: Change, now: float) -> None:
        self._overlap.device_changed(change, now)

    def handle(self, message: m.FromEngine, now: float) -> None:
        match message:
            case m.Touch():
                self.tiers.rules.carry(message.tenant, message.policy)
                for directory in self.tiers.directories.values():
                    directory.use(message.tenant, message.keys, message.used_at, again=message.again)
                self.tiers.renew(message.keys)
                for blocks, ttl_s in message.retention:
                    self.tiers.retain(message.keys[:blocks], ttl_s)
                self._overlap.device_used(message.keys, message.used_at, hit=True)
                for entry in filter(None, map(self.tiers.host.directory.get, message.keys)):
                    entry.hits += 1
            case m.Fetch():
                self._fetches.begin(message, self._send, now)
            case m.EndFetch():
                self._fetches.end(message.fetch_id, now, too_slow=message.too_slow)
            case m.Offer(spill=True):
                self._overlap.allow_disk(message.blocks)
                self._overlap.device_spilled(message.blocks)
                self._offers.begin(message, now)
            case m.Offer():
                keys = [block.key for block in message.blocks]
                self._overlap.allow_disk(message.blocks)
                self._overlap.device_used(keys, message.used_at, hit=False)
                if not self._server.has_asked_for(keys, message.used_at):
                    self._touch(keys, message.used_at)
                self._offers.begin(message, now)
            case m.EndOffer():
                self._offers.hurry(message.offer_id)
            case m.Release():
                self._leases.release(message.lease_id)
            case m.Done():
                self.commands.hear(message)
            case m.WatchPartials():
                self._partials.watch()

    def has(self, key: Key) -> bool:
        """Whether any tier of this worker has the block, the device included."""
        return bool(self.device.get(key) or self.tiers.tier_of(key))

    def locate(self, keys: list[Key]) -> bytes:
        """For each key, the `Tier` from which a fetch without a peer would now read it, or 0."""
        sources = [open_source(m.Fetch(0, keys, self._now)) for open_source in self.sources]
        tiers = bytearray(len(keys))
        for index in range(len(keys)):
            for source in sources:
                if source.has(index):
                    tiers[index] = source.tier
                    break
        return bytes(tiers)

    def locate_leaves(self, keys: list[Key]) -> dict[Key, Tier]:
        """As `locate`, for all the leaves of these spine blocks that are below the device."""
        return self.tiers.locate_leaves(keys)

    def handle_peer(self, message: peer_messages.FromPeers, now: float) -> None:
        match message:
            case peer_messages.PeerFetched():
                self._peers.handle(message, now)
            case peer_messages.ReceiveHandover():
                self._handovers.handle(message, now)
            case peer_messages.CallerRefused():
                self._incidents.note(Incident.PEER_REFUSED, f"turned away a caller from {message.problem}")
            case peer_messages.PeerRead() if not self.fence.may_serve_peer(message.log_digest, now):
                self._server.handle(peer_messages.PeerRead(message.read_id, []))
            case _:
                self._server.handle(message)

    def apply_rules(self, policies: Mapping[str, Policy]) -> None:
        """All owners that have any rule, in place of the last set. `advance` drops what they no longer allow."""
        self.tiers.rules.push(policies)
        self.commands.send(m.Rules(dict(policies)))

    def refuse_handovers(self) -> None:
        self._handovers.accepts = False

    def accept_handovers(self) -> None:
        self._handovers.accepts = True

    def raise_fence(self, command_id: int, target: PurgeTarget) -> None:
        """Until `lift_fence`, no block of the target comes from a peer, goes to one, or is fetched."""
        self.fence.targets[command_id] = target
        self._fetches.cut_off(target)

    def lift_fence(self, command_id: int) -> None:
        """What peers began to give before now stays out. Retired generations do so anyway."""
        target = self.fence.targets.pop(command_id)
        for stop in (self._peers.distrust, self._handovers.decline):
            stop(lambda tenant: target.everything or tenant in target.key_tenants or tenant in target.tenants)

    def outlast_offers(self) -> Steps[None]:
        return self._offers.outlast()

    def flush(self, keys: list[Key], used_at: float) -> Steps[int]:
        """Take what the device has of a chain's start and its leaves. Returns how many blocks of the spine it has."""
        return self.flush_all([(keys, used_at)])

    def flush_all(self, stretches: list[tuple[list[Key], float]]) -> Steps[int]:
        """A full tier takes copies only of blocks that it is `needing`."""
        blocks = yield from self.commands.ask(*[m.Flush(next(self.commands.ids), *stretch) for stretch in stretches])
        yield from self.outlast_offers()
        return blocks

    def fetch_to_host(self, keys: list[Key], owner: Owner, peer: Peer | None, used_at: float) -> Steps[list[Tier]]:
        """Fetch a chain into the host pool and no further. Returns where each block was."""
        fetch_id = ~next(self.commands.ids)  # the engine's are not negative
        tiers: list[Tier] = []

        def deliver(found: m.Found) -> None:
            tiers.extend(found.tiers)
            if found.lease_id is not None:
                self._leases.release(found.lease_id)

        self._fetches.begin(m.Fetch(fetch_id, keys, used_at, (), peer, owner.tenant), deliver, self._now, owner)
        try:
            yield None  # so that `advance` starts it
            while fetch_id in self._fetches:
                yield True
        finally:
            self._fetches.end(fetch_id, self._now, too_slow=False)
        return tiers

    def advance(self, now: float, wall_now: float) -> None:
        """Drop what is too old, then hand out slots: to fetches first, because a request is waiting for them."""
        self._now = now
        self.tiers.expire(wall_now)
        self._fetches.advance(now)
        self._offers.advance(now)
        self._server.advance()
        self._handovers.advance(now)
        self._overlap.spill_host()
        while self.tiers.staging and self.tiers.host.directory.idle_count:
            self.tiers.host.evict()
        self._partials.advance()

    def _touch(self, keys: list[Key], used_at: float) -> None:
        self.tiers.touch(keys, used_at)
        self.tiers.renew(keys)
