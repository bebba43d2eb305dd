"""Reads and writes in flight between the host pool and the disk process. Each holds what it needs until it ends."""

from collections.abc import Callable
from dataclasses import dataclass

from kvtier.blocks import Cause
from kvtier.directory import Lease
from kvtier.eviction import Entry
from kvtier.keys import Key
from kvtier.pool import Pool
from kvtier.tiers import disk_messages as m
from kvtier.tiers.disk_space import DiskSpace

# Gets the block's entry in the host pool, or None if it could not be read.
OnRead = Callable[[Entry | None], None]


@dataclass(slots=True)
class _Reading:
    source: Lease
    used_at: float
    on_read: OnRead


@dataclass(slots=True)
class _Writing:
    source: Lease
    environment: int
    ttl_s: float


class DiskTier:
    def __init__(self, host: Pool, space: DiskSpace, send: Callable[[m.ToDisk], None]) -> None:
        self.directory = space.directory
        self._host = host
        self.space = space
        self._send = send
        self._listed: list[tuple[int, m.Stored]] = []
        self._reading: dict[int, _Reading] = {}
        self._writing: dict[Key, _Writing] = {}

    @property
    def is_open(self) -> bool:
        return self.space.is_open

    @property
    def busy(self) -> bool:
        return bool(self._reading or self._writing)

    def read(self, entry: Entry, used_at: float, on_read: OnRead) -> None:
        """Start a read. The host pool must have a slot available."""
        slot = self._host.take(entry.tenant)
        self._reading[slot] = _Reading(Lease(self.directory, [entry]), used_at, on_read)
        self._send(m.Read(entry.place, entry.block.key, slot))

    def write(self, entry: Entry, ttl_s: float = 0.0) -> None:
        """Have a block of the host pool on disk, retained for `ttl_s`, unless there is no room for it."""
        block = entry.block
        if stored := self.directory.get(block.key):
            self.space.retentions.keep(stored, ttl_s)
        elif writing := self._writing.get(block.key):
            writing.ttl_s = max(writing.ttl_s, ttl_s)
        elif (environment := self.space.reserve(block, entry.used_at)) is not None:
            self._writing[block.key] = _Writing(Lease(self._host.directory, [entry]), environment, ttl_s)
            self._send(m.Write(environment, block, entry.place))

    def handle(self, message: m.FromDisk) -> None:
        match message:
            case m.Listing():
                self._listed += [(message.environment, record) for record in message.records]
            case m.Opened():
                self.space.open(message.capacities_bytes, self._listed)
                self._listed = []
            case m.ReadDone():
                self._end_read(message)
            case m.WriteDone():
                self._end_write(message)

    def lost(self) -> None:
        """The disk process has exited, so it touches no slot any more."""
        for slot in list(self._reading):
            self._fail_read(slot)
        for key in list(self._writing):
            self._end_write(m.WriteDone(key, None))
        self._listed = []
        self.space.close()

    def _end_read(self, done: m.ReadDone) -> None:
        (entry,) = self._reading[done.slot].source.entries
        if done.ok:
            reading = self._reading.pop(done.slot)
            reading.source.release()
            reading.on_read(self._host.publish(entry.block, done.slot, reading.used_at))
            return
        self._fail_read(done.slot)
        if entry.listed:
            self.space.remove(entry, Cause.FAILED)

    def _fail_read(self, slot: int) -> None:
        reading = self._reading.pop(slot)
        reading.source.release()
        self._host.give_back([slot])
        reading.on_read(None)

    def _end_write(self, done: m.WriteDone) -> None:
        writing = self._writing.pop(done.key)
        (entry,) = writing.source.entries
        writing.source.release()
        self.space.unreserve(entry.block, writing.environment)
        if done.size_bytes is not None:
            self.space.add(stored := Entry(entry.block, writing.environment, entry.used_at, done.size_bytes))
            self.space.retentions.keep(stored, writing.ttl_s)
        elif done.full:
            self.space.relieve(writing.environment, entry.tenant)
