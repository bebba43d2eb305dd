"""The receiving side of a handover: it fetches those blocks of a draining peer that the worker lacks.

Handovers that overlap share two allowances. The first blocks count as just used: they may fill the host pool's free
slots and a quarter of it more. Later ones keep their age and are taken only for the disk, up to a quarter of that.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from kvtier.cache.entry import Entry
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.messages import FetchEndReason
from kvtier.store.peers import messages as m
from kvtier.store.peers.tier import BlockRun, PeerTier

_MAX_HANDOVERS = 16


@dataclass(slots=True)
class _Receiving:
    address: str
    handovers: deque[m.HandoverRun]
    began_at: float
    deadline: float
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

    @property
    def busy(self) -> bool:
        return bool(self._receiving)

    def handle(self, offer: m.ReceiveHandover, now: float) -> None:
        if not self._receiving:
            self._host_left = 0 if self._tiers.staging else len(self._host.free) + self._host.slot_count // 4
            self._disk_left = self._disk.capacity_blocks // 4
        handovers = deque(offer.handovers if len(self._receiving) < _MAX_HANDOVERS else ())
        self._receiving[offer.handover_id] = _Receiving(offer.address, handovers, now, now + offer.timeout_s)

    def decline(self, is_meant: Callable[[str], bool]) -> None:
        """Forget what has been offered of these tenants."""
        for receiving in self._receiving.values():
            receiving.handovers = deque(handover for handover in receiving.handovers if not is_meant(handover.tenant))

    def advance(self, now: float) -> None:
        for handover_id, receiving in list(self._receiving.items()):
            if now > receiving.deadline or not self.accepts:
                receiving.handovers.clear()
            while receiving.handovers and self._step(receiving):
                pass
            if not (receiving.handovers or receiving.awaited):
                del self._receiving[handover_id]
                self._send(m.HandoverReceived(handover_id, receiving.taken))

    def _step(self, receiving: _Receiving) -> bool:
        """Deal with the start of the first handover, unless that has to wait."""
        handover = receiving.handovers[0]
        to_disk = handover.writes and self._disk.takes(handover.tenant)
        room = self._host_left or (self._disk_left if to_disk else 0)
        used_at = receiving.began_at - (0.0 if self._host_left else max(0.0, handover.idle_s))
        held = next(
            (index for index, key in enumerate(handover.keys) if not self._tiers.tier_of(key)), len(handover.keys)
        )
        if not (room and handover.keys):
            receiving.handovers.popleft()
        elif held:
            self._tiers.touch(handover.keys[:held], used_at)  # a parent must be no older than its child
            receiving.handovers[0] = _rest(handover, held)
        elif self._peers.can_fetch(receiving.address, handover.tenant) and not (to_disk and self._disk.has_backlog):
            run = BlockRun(handover.keys[:room], handover.parent, handover.depth, handover.tenant, used_at)
            count = self._peers.fetch(receiving.address, run, partial(self._on_block, receiving, handover))
            self._host_left = max(self._host_left - count, 0)
            self._disk_left = max(self._disk_left - count * to_disk, 0)
            receiving.awaited += count
            receiving.handovers[0] = _rest(handover, count)
        else:
            return False
        return True

    def _on_block(
        self, receiving: _Receiving, handover: m.HandoverRun, entry: Entry | None, failure: FetchEndReason | None
    ) -> None:
        receiving.awaited -= 1
        if failure:
            receiving.handovers.clear()
        elif entry:
            receiving.taken += 1
            entry.off_disk = not handover.writes
            self._tiers.write_through(entry)


def _rest(handover: m.HandoverRun, count: int) -> m.HandoverRun:
    return replace(handover, keys=handover.keys[count:], parent=handover.keys[count - 1], depth=handover.depth + count)
