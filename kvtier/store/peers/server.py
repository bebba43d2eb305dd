"""The source's side of a pull: blocks of the host pool and the disk, held for the transport (see `peer_messages`).

Peers together pin a quarter of the host pool at most, and one of them half of that. Lending is no use of a block:
it grows no younger, and one that is read from disk for a peer is the first to leave the host pool again.
What only the device holds is first flushed to the host pool. That takes an engine's step or two, so a flush also brings
the blocks that the peer is likely to ask for next.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvtier.cache.directory import Lease
from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeFence
from kvtier.core.steps import Steps
from kvtier.store.disk.tier import DiskTier
from kvtier.store.overlap import DeviceView
from kvtier.store.peers import messages as m

_MAX_READS = 32  # the worker's own reads queue behind them


@dataclass(slots=True)
class _Pin:
    lease: Lease
    reading: bool = False
    dropped: bool = False


@dataclass(slots=True)
class _Reading:
    keys: deque[Key]
    coming: deque[_Pin] = field(default_factory=deque)
    lent: deque[_Pin] = field(default_factory=deque)
    ended: bool = False
    flush: Steps[None] | None = None
    flushed: Key | None = None  # where the last flush began
    flushed_used_at: float = 0.0


class PeerBlockServer:
    def __init__(
        self,
        host: Pool,
        disk: DiskTier,
        device: DeviceView,
        flush: Callable[[list[Key], float], Steps[int]],
        send: Callable[[m.PeerBlocks], None],
        bars: PurgeFence,
    ) -> None:
        self._device = device
        self._flush = flush
        self._bars = bars
        self._host = host
        self._disk = disk
        self._send = send
        self._borrows: dict[int, _Reading] = {}
        self._spare_pins = max(host.slot_count // 4, 1)
        self._pins_each = max(self._spare_pins // 2, 1)
        self._reads = 0

    @property
    def busy(self) -> bool:
        return bool(self._borrows)

    def has_asked_for(self, keys: list[Key], used_at: float) -> bool:
        """Whether the engine's offer of these blocks answers a flush for a peer, and so is no use of them."""
        return any([b.flushed] == keys[:1] and b.flushed_used_at == used_at for b in self._borrows.values() if b.flush)

    def handle(self, message: m.PeerRead | m.Sent | m.EndPeerRead) -> None:
        match message:
            case m.PeerRead():
                self._borrows[message.borrow_id] = _Reading(deque(message.keys))
            case m.Sent():
                for _ in range(message.count):
                    self._drop(self._borrows[message.borrow_id].lent.popleft())
            case m.EndPeerRead():
                borrow = self._borrows.pop(message.borrow_id)
                if borrow.flush:
                    borrow.flush.close()
                for pin in (*borrow.lent, *borrow.coming):
                    self._drop(pin)

    def advance(self) -> None:
        for borrow_id, borrow in self._borrows.items():
            if not borrow.ended:
                if borrow.flush and not next(borrow.flush, False):
                    borrow.flush = None
                self._look_ahead(borrow)
                self._lend(borrow_id, borrow)

    def _look_ahead(self, borrow: _Reading) -> None:
        while borrow.keys:
            in_host = self._host.directory.get(borrow.keys[0])
            entry = in_host or self._disk.directory.get(borrow.keys[0])
            if not entry and self._awaits_device(borrow):
                return
            if not entry or self._bars.may_bar(entry.block.owner):
                borrow.keys.clear()
                return
            if not self._spare_pins or len(borrow.coming) + len(borrow.lent) >= self._pins_each:
                return
            if not in_host and (self._reads >= _MAX_READS or not self._host.has_room_for(entry.tenant)):
                return
            borrow.keys.popleft()
            borrow.coming.append(pin := _Pin(Lease(self._host.directory), reading=not in_host))
            self._spare_pins -= 1
            if in_host:
                pin.lease.add(entry)
            else:
                self._reads += 1
                self._disk.read(entry, entry.used_at, partial(self._on_read, pin))

    def _awaits_device(self, borrow: _Reading) -> bool:
        """Whether the next block is yet to come from the device. It is asked once."""
        entry = self._device.get(key := borrow.keys[0])
        if not borrow.flush and entry and key != borrow.flushed and not self._bars.may_bar(entry.block.owner):
            chain = itertools.chain(borrow.keys, self._device.descendants(borrow.keys[-1]))
            borrow.flush = self._flush_to_host(list(itertools.islice(chain, self._pins_each)), entry.used_at)
            borrow.flushed, borrow.flushed_used_at = key, entry.used_at
            next(borrow.flush)
        return borrow.flush is not None

    def _flush_to_host(self, keys: list[Key], used_at: float) -> Steps[None]:
        with self._host.directory.needing(keys):
            yield from self._flush(keys, used_at)

    def _lend(self, borrow_id: int, borrow: _Reading) -> None:
        entries: list[Entry] = []
        while borrow.coming and borrow.coming[0].lease.entries:
            borrow.lent.append(pin := borrow.coming.popleft())
            entries += pin.lease.entries
        borrow.ended = not borrow.coming[0].reading if borrow.coming else not borrow.keys
        if entries or borrow.ended:
            self._send(m.PeerBlocks(borrow_id, [e.block for e in entries], [e.slot for e in entries], borrow.ended))

    def _on_read(self, pin: _Pin, entry: Entry | None) -> None:
        self._reads -= 1
        pin.reading = False
        if pin.dropped:
            self._spare_pins += 1
        elif entry:
            pin.lease.add(entry)

    def _drop(self, pin: _Pin) -> None:
        """A read in flight keeps its slot, so it counts until it ends."""
        pin.dropped = True
        pin.lease.release()
        self._spare_pins += not pin.reading
