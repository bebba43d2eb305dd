"""Serves peers' fetches: blocks of the host pool and the disk, leased to the transport (see `messages`).

Peers together lease a quarter of the host pool at most, and one of them half of that. Serving is no use of a block:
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
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeFence
from kvtier.core.steps import Steps
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.overlap import DeviceView
from kvtier.store.peers import messages as m

_MAX_READS = 32  # the worker's own reads queue behind them


@dataclass(slots=True)
class _Slot:
    lease: Lease
    reading: bool = False
    dropped: bool = False


@dataclass(slots=True)
class _Reading:
    keys: deque[Key]
    coming: deque[_Slot] = field(default_factory=deque)
    sending: deque[_Slot] = field(default_factory=deque)
    ended: bool = False
    flush: Steps[None] | None = None
    flushed: Key | None = None  # where the last flush began
    flushed_used_at: float = 0.0


class PeerBlockServer:
    def __init__(
        self,
        tiers: LocalTiers,
        device: DeviceView,
        flush: Callable[[list[Key], float], Steps[int]],
        send: Callable[[m.PeerBlocks], None],
        fence: PurgeFence,
    ) -> None:
        self._device = device
        self._flush = flush
        self._fence = fence
        self._tiers = tiers
        self._host = tiers.host
        self._disk = tiers.disk
        self._send = send
        self._peer_reads: dict[int, _Reading] = {}
        self._spare_slots = max(tiers.host.slot_count // 4, 1)
        self._slots_each = max(self._spare_slots // 2, 1)
        self._reads = 0

    @property
    def busy(self) -> bool:
        return bool(self._peer_reads)

    def has_asked_for(self, keys: list[Key], used_at: float) -> bool:
        """Whether the engine's offer of these blocks answers a flush for a peer, and so is no use of them."""
        return any(
            [b.flushed] == keys[:1] and b.flushed_used_at == used_at for b in self._peer_reads.values() if b.flush
        )

    def handle(self, message: m.PeerRead | m.Sent | m.EndPeerRead) -> None:
        match message:
            case m.PeerRead():
                self._peer_reads[message.read_id] = _Reading(deque(message.keys))
            case m.Sent():
                for _ in range(message.count):
                    self._drop(self._peer_reads[message.read_id].sending.popleft())
            case m.EndPeerRead():
                read = self._peer_reads.pop(message.read_id)
                if read.flush:
                    read.flush.close()
                for slot in (*read.sending, *read.coming):
                    self._drop(slot)

    def advance(self) -> None:
        for read_id, read in self._peer_reads.items():
            if not read.ended:
                if read.flush and not next(read.flush, False):
                    read.flush = None
                self._look_ahead(read)
                self._send_ready(read_id, read)

    def _look_ahead(self, read: _Reading) -> None:
        while read.keys:
            in_host = self._host.directory.get(read.keys[0])
            entry = in_host or self._disk.directory.get(read.keys[0])
            if not entry and self._awaits_device(read):
                return
            if not entry or self._fence.may_block(entry.block.owner):
                read.keys.clear()
                return
            if not self._spare_slots or len(read.coming) + len(read.sending) >= self._slots_each:
                return
            if not in_host and (self._reads >= _MAX_READS or not self._host.has_room_for(entry.tenant)):
                return
            read.keys.popleft()
            read.coming.append(slot := _Slot(Lease(self._host.directory), reading=not in_host))
            self._spare_slots -= 1
            if in_host:
                slot.lease.add(entry)
            else:
                self._reads += 1
                self._disk.read(entry, entry.used_at, partial(self._on_read, slot))

    def _awaits_device(self, read: _Reading) -> bool:
        """Whether the next block is yet to come from the device. It is asked once."""
        entry = self._device.get(key := read.keys[0])
        if not read.flush and entry and key != read.flushed and not self._fence.may_block(entry.block.owner):
            chain = itertools.chain(read.keys, self._device.descendants(read.keys[-1]))
            read.flush = self._flush_to_host(list(itertools.islice(chain, self._slots_each)), entry.used_at)
            read.flushed, read.flushed_used_at = key, entry.used_at
            next(read.flush)
        return read.flush is not None

    def _flush_to_host(self, keys: list[Key], used_at: float) -> Steps[None]:
        with self._host.directory.needing(keys):
            yield from self._flush(keys, used_at)

    def _send_ready(self, read_id: int, read: _Reading) -> None:
        entries: list[Entry] = []
        while read.coming and read.coming[0].lease.entries:
            read.sending.append(slot := read.coming.popleft())
            entries += slot.lease.entries
        read.ended = not read.coming[0].reading if read.coming else not read.keys
        if entries or read.ended:
            blocks = [entry.block.shifted(-self._tiers.wall_now) for entry in entries]
            self._send(m.PeerBlocks(read_id, blocks, [entry.slot for entry in entries], read.ended))

    def _on_read(self, slot: _Slot, entry: Entry | None) -> None:
        self._reads -= 1
        slot.reading = False
        if slot.dropped:
            self._spare_slots += 1
        elif entry:
            slot.lease.add(entry)

    def _drop(self, slot: _Slot) -> None:
        """A read in flight keeps its slot, so it counts until it ends."""
        slot.dropped = True
        slot.lease.release()
        self._spare_slots += not slot.reading
