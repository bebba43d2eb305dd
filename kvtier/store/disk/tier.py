"""Reads and writes in flight between the host pool and the disk process. Each holds what it needs until it ends."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from kvtier.cache.directory import Lease
from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Block, Policy, RemovalCause, Tier
from kvtier.core.incidents import Incident, Incidents
from kvtier.core.keys import Key
from kvtier.core.steps import Steps, outlast
from kvtier.disk_process import messages as m
from kvtier.store.disk.inventory import Inventory
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.syncs import Syncs
from kvtier.store.disk.write_budget import DailyWrites, WriteBacklog, is_precious
from kvtier.store.messages import Fetch, FetchEndReason
from kvtier.store.sources import OnBlock

_BEHIND_S = 2.0  # a write that takes longer shows that the disk does not keep up
_FEW_WRITES = 256  # a small host pool may be all in flight: it would else lose blocks to any burst
_SWEEP_S = 1.0
_STEPS_AT_ONCE = 4  # enough for a small store
_FIRST_READS = 16
_MOST_READS = 64

# Gets the block's entry in the host pool, or None if it could not be read.
OnRead = Callable[[Entry | None], None]


@dataclass(slots=True, eq=False)
class _Reading:
    source: Lease
    used_at: float
    on_read: OnRead


@dataclass(slots=True)
class _Writing:
    source: Lease
    environment: int
    ttl_s: float
    sent_at: float

    @property
    def block(self) -> Block:
        return self.source.entries[0].block


class DiskTier:
    def __init__(
        self, host: Pool, space: DiskSpace, send: Callable[[m.ToDisk], None], incidents: Incidents | None = None
    ) -> None:
        self.directory = space.directory
        self.space = space
        self.retentions = space.retentions
        self.daily_writes = DailyWrites()
        self.is_off = False  # it has no budget, so it never opens
        self.find_unused: Callable[[], str | None] = lambda: None  # a folder that has files, but is not in use
        self.to_encrypt: list[int] = []  # with a key, each environment's records that are plain or under an older key
        self._max_writes = max(host.slot_count // 2, _FEW_WRITES)
        self._host = host
        self._send = send
        self._incidents = incidents or Incidents()
        self._found = Inventory(space.namespace)
        self._syncs = Syncs(send)
        self._steps: Iterator[bool | None] = iter(())
        self._reading: dict[int, _Reading] = {}
        self._writing: OrderedDict[Key, _Writing] = OrderedDict()  # oldest first
        self._backlog = WriteBacklog(self._host.directory)
        self._memory_only: set[str] = set()  # tenants
        self._fetch_reads = self._fetch_reads_ended = 0  # for all fetches: in flight, and ever
        self._now = self._swept_at = 0.0

    @property
    def is_open(self) -> bool:
        return self.space.is_open

    @property
    def busy(self) -> bool:
        return bool(self._reading or self._writing or self._backlog)

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    @property
    def writing(self) -> Mapping[Key, _Writing]:
        """The writes that may yet be listed."""
        return self._writing if self.is_open else {}

    @property
    def capacity_blocks(self) -> int:
        return self.directory.order.capacity // self.space.record_bytes if self.is_open else 0

    def takes(self, tenant: str) -> bool:
        return self.is_open and tenant not in self._memory_only

    def set_policy(self, tenant: str, policy: Policy) -> None:
        (self._memory_only.add if policy.memory_only else self._memory_only.discard)(tenant)
        self.space.limit_age(tenant, -math.inf if policy.memory_only else policy.max_age_s)

    def source(self, fetch: Fetch) -> "_DiskSource":
        return _DiskSource(self, fetch)

    def read(self, entry: Entry, used_at: float, on_read: OnRead) -> None:
        """Start a read. The host pool must have a slot available."""
        if not self.is_open:
            on_read(None)
            return
        slot = self._host.take(entry.tenant)
        self._reading[slot] = _Reading(Lease(self.directory, [entry]), used_at, on_read)
        self._send(m.Read(entry.slot, entry.block.key, slot))

    def write(self, entry: Entry, ttl_s: float = 0.0) -> None:
        """Have a block of the host pool on disk, retained for `ttl_s`, unless it is not worth the room or the wait."""
        if self._needs_writing(entry, ttl_s) and not self.space.declines(
            entry.block, entry.used_at, retained=bool(ttl_s)
        ):
            if self._backlog or self._is_behind():
                self._backlog.add(entry, ttl_s)
            else:
                self._start_write(entry, ttl_s)

    def forgo(self, entry: Entry) -> None:
        """A block of the host pool need no longer be written."""
        self._backlog.discard(entry)

    def outlast_reads(self) -> Steps[None]:
        """Also waits for a listing that is being taken in."""
        while self.space.is_opening:
            yield True
        yield from outlast(lambda: set(self._reading.values() if self.is_open else ()))

    def outlast_writes(self, keys: list[Key]) -> Steps[None]:
        host = self._host.directory
        while keys := [key for key in keys if key in self.writing or host.get(key) in self._backlog]:
            yield True

    def commit(self) -> Steps[str | None]:
        """Wait until the deletes and retentions so far are committed. Returns why some may not be."""
        return self._wait(erase=False)

    def sync(self) -> Steps[str | None]:
        """As `commit`, and until no file holds anything that was ever deleted. Returns why one still may."""
        if not self.is_off and (problem := (yield from self._wait(erase=True))):
            return problem
        if left_out := self.space.environments.left_out:
            return f"disk environment {left_out[0]} is out of use"
        if folder := self.find_unused():
            return f"{folder} holds the disk tier of an earlier run; delete that folder, or use it again"
        return None

    def _wait(self, *, erase: bool) -> Steps[str | None]:
        if not self.is_open:
            return "the disk process is not running"
        environments = set(range(len(self.space.environments.all))).difference(self.space.environments.left_out)
        return (yield from self._syncs.wait(environments, erase=erase))

    def advance(self, now: float, wall_now: float) -> None:
        self._now = now
        self.space.environments.advance(now)
        self.daily_writes.advance(wall_now)
        if self._backlog and now - self._swept_at >= _SWEEP_S:
            self._swept_at = now
            self._note_skipped(self._backlog.drop_evicted())

    def handle(self, message: m.FromDisk) -> None:
        """Run `settle` to its end before the next message."""
        match message:
            case m.ReadDone():
                self._end_read(message)
            case m.WriteDone():
                self._end_write(message)
                self._catch_up()
            case m.Listing():
                self._found.add(message.environment, message.records)
            case m.Opened():
                self._open(message)
            case m.Emptied() if self.is_open:
                self._begin(self.space.empty(message.environment))
            case m.Emptied():
                self._found.forget(message.environment)
            case m.OutOfSpace():
                self.space.environments.stop_growing(message.environment)
            case m.Unwritable():
                self.space.environments.pause(message.environment)
            case m.Shrunk():
                self.space.environments.all[message.environment].writable = True
            case m.Encrypting():
                self.to_encrypt[message.environment] = message.records
            case m.Synced():
                self._syncs.hear(message)
            case m.Trouble():
                self._incidents.note(message.kind, message.text, message.count)

    def settle(self) -> bool:
        """Take the next step of listing or dropping many blocks, and say whether there was one."""
        return next(self._steps, self) is None

    def withdraw(self) -> None:
        """The disk process is given up. Until it has exited it may touch its slots, so they stay taken."""
        self._found, self._backlog = Inventory(self.space.namespace), WriteBacklog(self._host.directory)
        self._syncs.give_up()
        self._begin(self.space.close())

    def lost(self) -> None:
        """The disk process has exited."""
        self.withdraw()
        for slot in list(self._reading):
            self._fail_read(slot)
        for key in list(self._writing):
            self._end_write(m.WriteDone(key, None))

    def _begin(self, steps: Iterator[bool | None]) -> None:
        self._steps = steps
        for _ in itertools.islice(steps, _STEPS_AT_ONCE):
            pass

    def _open(self, opened: m.Opened) -> None:
        found, self._found = self._found, Inventory(self.space.namespace)
        self.to_encrypt = opened.to_encrypt.copy()
        if found.foreign:
            text = f"{len(found.foreign)} blocks are of other weights, dtypes or block sizes; they are evicted first"
            self._incidents.note(Incident.FOREIGN_BLOCKS, text, len(found.foreign))
        if opened.oversized:
            self._incidents.note(Incident.BUDGET_LOWERED, "the disk tier is larger than its budget, and is shrunk")
        self._begin(self.space.open(opened, found))

    def _end_read(self, done: m.ReadDone) -> None:
        (entry,) = self._reading[done.slot].source.entries
        if done.ok:
            reading = self._reading.pop(done.slot)
            self.directory.update_ages([entry])
            reading.source.release()
            reading.on_read(self._host.publish(entry.block, done.slot, reading.used_at))
            return
        self._fail_read(done.slot)
        if entry.listed:
            self._incidents.note(Incident.RECORD_DAMAGED, done.problem)
            self.space.remove(entry, RemovalCause.FAILED)

    def _fail_read(self, slot: int) -> None:
        reading = self._reading.pop(slot)
        reading.source.release()
        self._host.give_back([slot])
        reading.on_read(None)

    def _needs_writing(self, entry: Entry, ttl_s: float) -> bool:
        if stored := self.directory.get(entry.block.key):
            self.space.retentions.keep(stored, ttl_s)
        elif writing := self._writing.get(entry.block.key):
            writing.ttl_s = max(writing.ttl_s, ttl_s)
        return not (stored or writing)

    def _is_behind(self) -> bool:
        oldest = next(iter(self._writing.values()), None)
        return oldest is not None and (len(self._writing) >= self._max_writes or self._now - oldest.sent_at > _BEHIND_S)

    def _catch_up(self) -> None:
        while self._backlog and not self._is_behind():
            entry, ttl_s = self._backlog.take()
            if not entry.listed:
                self._note_skipped(1)
            elif entry.tenant not in self._memory_only and self._needs_writing(entry, ttl_s):
                self._start_write(entry, ttl_s)

    def _note_skipped(self, count: int) -> None:
        if count:
            text = "the disk does not keep up, so the least valuable blocks are not written"
            self._incidents.note(Incident.WRITE_SKIPPED_SLOW, text, count)

    def _start_write(self, entry: Entry, ttl_s: float) -> None:
        block, record_bytes = entry.block, self.space.record_bytes
        if not self.daily_writes.allows(record_bytes, precious=is_precious(entry, ttl_s)):
            self._incidents.note(Incident.WRITE_SKIPPED_BUDGET, "--disk-writes-per-day is running out for today")
            return
        environment = self.space.reserve(block, entry.used_at, self._environment_of(block.parent), retained=bool(ttl_s))
        if environment is not None:
            self.daily_writes.written_bytes += record_bytes
            self._writing[block.key] = _Writing(Lease(self._host.directory, [entry]), environment, ttl_s, self._now)
            self._send(m.Write(environment, block, entry.slot))

    def _environment_of(self, key: Key | None) -> int | None:
        if key and (writing := self._writing.get(key)):
            return writing.environment
        return stored.slot if key and (stored := self.directory.get(key)) else None

    def _end_write(self, done: m.WriteDone) -> None:
        writing = self._writing.pop(done.key)
        (entry,) = writing.source.entries
        self._host.directory.update_ages([entry])
        writing.source.release()
        self.space.unreserve(entry.block, writing.environment)
        unused_bytes = self.space.record_bytes - (done.size_bytes or 0)
        self.daily_writes.written_bytes = max(self.daily_writes.written_bytes - unused_bytes, 0)
        if done.size_bytes is not None:
            self.space.add(stored := Entry(entry.block, writing.environment, entry.used_at, done.size_bytes))
            self.space.retentions.keep(stored, writing.ttl_s)
        elif done.full:
            self.space.environments.withhold(writing.environment, self.space.record_bytes)


class _DiskSource:
    """The disk as a block source. A fetch earns its read-ahead with reads that end.

    Every fetch's reads count against it. So the oldest fetch goes first, and nothing piles up behind a slow disk.
    """

    tier = Tier.DISK

    def __init__(self, disk: DiskTier, fetch: Fetch) -> None:
        self._disk = disk
        self._fetch = fetch
        self._max_reads = _FIRST_READS
        self._reads_seen = disk._fetch_reads_ended

    def has(self, index: int) -> bool:
        return self._fetch.keys[index] in self._disk.directory

    def refusal(self, now: float) -> FetchEndReason | None:
        return "skipped" if Tier.DISK in self._fetch.skip else None

    def read(self, index: int, most: int, on_block: OnBlock) -> int:
        disk, entry = self._disk, self._disk.directory.get(self._fetch.keys[index])
        if not entry or disk._fetch_reads >= self._max_reads or not disk._host.has_room_for(entry.tenant):
            return 0
        disk._fetch_reads += 1
        disk.read(entry, self._fetch.used_at, partial(self._on_read, on_block))
        return 1

    def is_reading(self) -> bool:
        return self._disk._fetch_reads > 0

    def is_queueing(self) -> bool:
        seen, self._reads_seen = self._reads_seen, self._disk._fetch_reads_ended
        return self._disk._fetch_reads >= self._max_reads and seen != self._reads_seen

    def close(self, now: float, *, was_slow: bool, delivered: bool) -> None:
        """The engine judges the disk's speed, for all fetches alike."""

    def _on_read(self, on_block: OnBlock, entry: Entry | None) -> None:
        self._disk._fetch_reads -= 1
        self._disk._fetch_reads_ended += 1
        self._max_reads = min(self._max_reads + 1, _MOST_READS)
        on_block(entry, None if entry else "failed")
