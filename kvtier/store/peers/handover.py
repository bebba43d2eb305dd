"""The receiving side of a hand-over: it pulls those blocks of a draining peer's gifts that the worker lacks.

Hand-overs that overlap share two allowances. The first blocks count as just used: they may fill the host pool's free
slots and a quarter of it more. Later ones keep their age and are taken only for the disk, up to a quarter of that.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.keys import Key
from kvtier.store.disk.tier import DiskTier
from kvtier.store.messages import FetchEndReason
from kvtier.store.peers import messages as m
from kvtier.store.peers.tier import PeerTier, Run

_MAX_HANDOVERS = 16


@dataclass(slots=True)
class _Receiving:
    address: str
    gifts: deque[m.Handover]
    began_at: float
    deadline: float
    awaited: int = 0
    taken: int = 0


class HandoverReceiver:
    def __init__(
        self, host: Pool, disk: DiskTier, peers: PeerTier, send: Callable[[m.HandoverReceived], None], *, staging: bool
    ) -> None:
        self.accepts = True
        self._host = host
        self._disk = disk
        self._peers = peers
        self._send = send
        self._staging = staging
        self._adoptions: dict[int, _Receiving] = {}
        self._host_left = self._disk_left = 0

    @property
    def busy(self) -> bool:
        return bool(self._adoptions)

    def handle(self, adopt: m.ReceiveHandover, now: float) -> None:
        if not self._adoptions:
            self._host_left = 0 if self._staging else len(self._host.free) + self._host.slot_count // 4
            self._disk_left = self._disk.capacity_blocks // 4
        gifts = deque(adopt.gifts if len(self._adoptions) < _MAX_HANDOVERS else ())
        self._adoptions[adopt.adopt_id] = _Receiving(adopt.address, gifts, now, now + adopt.timeout_s)

    def decline(self, is_meant: Callable[[str], bool]) -> None:
        """Forget what has been offered of these tenants."""
        for adoption in self._adoptions.values():
            adoption.gifts = deque(gift for gift in adoption.gifts if not is_meant(gift.tenant))

    def advance(self, now: float) -> None:
        for adopt_id, adoption in list(self._adoptions.items()):
            if now > adoption.deadline or not self.accepts:
                adoption.gifts.clear()
            while adoption.gifts and self._step(adoption):
                pass
            if not (adoption.gifts or adoption.awaited):
                del self._adoptions[adopt_id]
                self._send(m.HandoverReceived(adopt_id, adoption.taken))

    def _step(self, adoption: _Receiving) -> bool:
        """Deal with the start of the first gift, unless that has to wait."""
        gift = adoption.gifts[0]
        to_disk = gift.writes and self._disk.takes(gift.tenant)
        room = self._host_left or (self._disk_left if to_disk else 0)
        used_at = adoption.began_at - (0.0 if self._host_left else max(0.0, gift.idle_s))
        held = next((index for index, key in enumerate(gift.keys) if self._peers.is_lacking(key)), len(gift.keys))
        if not (room and gift.keys):
            adoption.gifts.popleft()
        elif held:
            self._touch(gift.keys[:held], used_at)
            adoption.gifts[0] = _rest(gift, held)
        elif self._peers.can_pull(adoption.address, gift.tenant) and not (to_disk and self._disk.has_backlog):
            run = Run(gift.keys[:room], gift.parent, gift.depth, gift.tenant, used_at)
            count = self._peers.pull(adoption.address, run, partial(self._on_pulled, adoption, gift))
            self._host_left = max(self._host_left - count, 0)
            self._disk_left = max(self._disk_left - count * to_disk, 0)
            adoption.awaited += count
            adoption.gifts[0] = _rest(gift, count)
        else:
            return False
        return True

    def _touch(self, keys: list[Key], used_at: float) -> None:
        """A parent must be no older than its child."""
        self._host.directory.touch(keys, used_at)
        self._disk.directory.touch(keys, used_at)

    def _on_pulled(
        self, adoption: _Receiving, gift: m.Handover, entry: Entry | None, cut: FetchEndReason | None
    ) -> None:
        adoption.awaited -= 1
        if cut:
            adoption.gifts.clear()
        elif entry:
            adoption.taken += 1
            entry.off_disk = not gift.writes
            if gift.writes and self._disk.takes(gift.tenant):
                self._disk.write(entry)


def _rest(gift: m.Handover, count: int) -> m.Handover:
    return replace(gift, keys=gift.keys[count:], parent=gift.keys[count - 1], depth=gift.depth + count)
