"""The receiving side of a handover: it fetches those blocks of a draining peer that the worker lacks.

Handovers that overlap share two allowances. The first blocks count as just used: they may fill the host pool's free
slots and a quarter of it more. Later ones keep their age and are taken only for the disk, up to a quarter of that.
Pins and retentions come along, also for blocks that the worker has already.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from kvtier.cache.entry import Entry
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS, Steps
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.messages import FetchEndReason
from kvtier.store.peers import messages as m
from kvtier.store.peers.holds import take_over
from kvtier.store.peers.tier import BlockRun, PeerTier

_MAX_HANDOVERS = 16
_MAX_HOLDING = 64  # blocks that keep their host slots until the disk has them


@dataclass(slots=True)
class _Receiving:
    address: str
    handovers: deque[m.HandoverRun]
    began_at: float
    began_wall_at: float
    deadline: float
    holding: deque[tuple[str, Steps[None]]] = field(default_factory=deque)  # each with its tenant
    awaited: int = 0
    taken: int = 0


class HandoverReceiver:
    def __init__(self, tiers: LocalTiers, peers: PeerTier, send: Callable[[m.HandoverReceived], None]) -> None:
        self.accepts = True
        self._tiers = tiers
        self._host = tiers.host
        self._disk = tiers.disk
        self._peers = peers
        self._send = send
        self._receiving: dict[int, _Receiving] = {}
        self._host_left = self._disk_left = 0
        self._blocks_left = STEP_BLOCKS  # to look at in this turn
        self._now = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._receiving)

    @property
    def is_behind(self) -> bool:
        """Whether `advance` has more to do at once."""
        return self._blocks_left <= 0

    def handle(self, offer: m.ReceiveHandover, now: float) -> None:
        if not self._receiving:
            self._host_left = 0 if self._tiers.staging else len(self._host.free) + self._host.slot_count // 4
            self._disk_left = self._disk.capacity_blocks // 4
        handovers = deque(offer.handovers if len(self._receiving) < _MAX_HANDOVERS else ())
        self._receiving[offer.handover_id] = _Receiving(
            offer.address, handovers, now, self._tiers.wall_now, now + offer.timeout_s
        )

    def decline(self, is_meant: Callable[[str], bool]) -> None:
        """Forget what has been offered of these tenants."""
        for receiving in self._receiving.values():
            receiving.handovers = deque(handover for handover in receiving.handovers if not is_meant(handover.tenant))
            for tenant, steps in receiving.holding:
                if is_meant(tenant):
                    steps.close()

    def advance(self, now: float) -> None:
        self._now, self._blocks_left = now, STEP_BLOCKS
        for handover_id, receiving in list(self._receiving.items()):
            if now > receiving.deadline or not self.accepts:
                receiving.handovers.clear()
            while self._settle_holds(receiving) and receiving.handovers and self._step(receiving):
                pass
            if not (receiving.handovers or receiving.awaited or receiving.holding):
                del self._receiving[handover_id]
                self._send(m.HandoverReceived(handover_id, receiving.taken))

    def _settle_holds(self, receiving: _Receiving) -> bool:
        """In order, so that a quota goes to the heads of chains. Returns whether more blocks may be taken on."""
        while receiving.holding and not next(receiving.holding[0][1], False):
            receiving.holding.popleft()
        return not self.is_behind and len(receiving.holding) < _MAX_HOLDING

    def _step(self, receiving: _Receiving) -> bool:
        """Deal with the start of the first handover, unless that has to wait."""
        handover = receiving.handovers[0]
        to_disk = handover.writes and self._disk.takes(handover.tenant)
        room = self._host_left or (self._disk_left if to_disk else 0)
        is_new = self._host_left or handover.holds
        used_at = receiving.began_at - (0.0 if is_new else max(0.0, handover.idle_s))
        here = list(itertools.takewhile(self._tiers.tier_of, handover.keys[:STEP_BLOCKS]))
        if here and (room or handover.holds):
            self._blocks_left -= len(here)
            self._tiers.touch(here, used_at)  # a parent must be no older than its child
            for key, hold in zip(here, _each(handover.holds), strict=False):
                self._hold(receiving, handover.tenant, key, hold)
            receiving.handovers[0] = _rest(handover, len(here))
        elif not (room and handover.keys):
            receiving.handovers.popleft()
        elif self._peers.can_fetch(receiving.address, handover.tenant) and not (to_disk and self._disk.has_backlog):
            place = handover.parent, handover.depth, handover.tenant
            run = BlockRun(handover.keys[:room], *place, used_at, handover.writes)
            count = self._peers.fetch(receiving.address, run, partial(self._on_block, receiving, _each(handover.holds)))
            self._host_left = max(self._host_left - count, 0)
            self._disk_left = max(self._disk_left - count * to_disk, 0)
            receiving.awaited += count
            receiving.handovers[0] = _rest(handover, count)
        else:
            return False
        return True

    def _on_block(
        self, receiving: _Receiving, holds: Iterator[m.Hold], entry: Entry | None, failure: FetchEndReason | None
    ) -> None:
        receiving.awaited -= 1
        if failure:
            receiving.handovers.clear()
        elif entry:
            receiving.taken += 1
            self._tiers.write_through(entry)
            if hold := next(holds, None):
                self._hold(receiving, entry.tenant, entry.block.key, hold)

    def _hold(self, receiving: _Receiving, tenant: str, key: Key, hold: m.Hold) -> None:
        if hold.pinned_s or hold.retained_s:
            steps = take_over(
                self._tiers, tenant, key, hold, receiving.began_wall_at, lambda: self._now <= receiving.deadline
            )
            next(steps)
            receiving.holding.append((tenant, steps))


def _each(holds: list[m.Hold]) -> Iterator[m.Hold]:
    return (hold for hold in holds for _ in range(hold.blocks))


def _rest(handover: m.HandoverRun, count: int) -> m.HandoverRun:
    holds, left = handover.holds.copy(), count
    while holds and left:
        hold = holds.pop(0)
        if hold.blocks > left:
            holds.insert(0, replace(hold, blocks=hold.blocks - left))
        left = max(left - hold.blocks, 0)
    keys, parent = handover.keys[count:], handover.keys[count - 1]
    return replace(handover, keys=keys, parent=parent, depth=handover.depth + count, holds=holds)
