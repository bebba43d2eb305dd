"""What is on disk, in which environment, and what must go to make room. Decisions only, no bytes."""

from collections.abc import Callable, Iterator

from kvtier.cache.directory import Directory, Lease, Notify, NotifyAll
from kvtier.cache.entry import Entry
from kvtier.cache.eviction.lru import Eviction, rank
from kvtier.cache.retention import Retentions
from kvtier.core.blocks import Block, RemovalCause, Tier
from kvtier.core.keys import Key
from kvtier.core.steps import portions
from kvtier.disk_process.messages import Delete, Opened, Retain, Shrink, ToDisk
from kvtier.format.index_row import Stored
from kvtier.store.disk.foreign import ForeignRecords
from kvtier.store.disk.inventory import Inventory
from kvtier.store.disk.placement import EnvironmentSpace
from kvtier.store.purge_marks import PurgeMarks


class DiskSpace:
    """Each environment applies writes and deletes in order, so room made here is there when the write arrives.

    What touches every block is a generator, which must be run to its end. Other work may go on between its steps.
    """

    def __init__(
        self,
        namespace: bytes,
        record_bytes: int,
        send: Callable[[ToDisk], None],
        notify: Notify,
        notify_all: NotifyAll | None = None,
        eviction: Eviction = "lru",
    ) -> None:
        self.directory = Directory(
            Tier.DISK, 0, notify, notify_all=notify_all, eviction=eviction, entry_size=record_bytes
        )
        self.directory.drop = self.remove
        self.retentions = Retentions(self.directory, self._save_retention)
        self.namespace = namespace
        self.record_bytes = record_bytes  # an upper bound, reserved until a record's size is known
        self.environments = EnvironmentSpace([], 1)
        self.marks = PurgeMarks()
        self.is_open = self.is_opening = False
        self._send = send
        self._foreign = ForeignRecords()
        self._spared: dict[int, Lease] = {}  # by environment: evicting from one that takes no writes gains no room

    @property
    def is_expiring(self) -> bool:
        return self.directory.is_expiring or self._foreign.is_expiring

    @property
    def has_foreign(self) -> bool:
        return bool(self._foreign)

    def open(self, opened: Opened, found: Inventory) -> Iterator[bool | None]:
        self.is_opening = True
        self.environments = EnvironmentSpace(opened.capacities_bytes, opened.folders)
        self.directory.order.capacity = sum(opened.capacities_bytes)
        for environment, usage in enumerate(self.environments.all):
            usage.free_bytes -= found.used_bytes[environment]
            usage.writable &= environment not in (*opened.unwritable, *opened.oversized)
        for mark in self.marks.all.copy():
            for some in portions((yield from found.take_marked(mark))):
                for marked in some:
                    self._delete(marked.slot, self.namespace, marked.block.key, marked.size)
                yield None
        for environment, record in found.doubles:
            self._delete_record(environment, record)
        for environment, record in sorted(found.foreign, key=lambda item: item[1].block.depth):
            if not self._foreign.add(environment, record):
                self._delete_record(environment, record)
        yield from found.stamp()
        for entries in found.hand_over():
            self.directory.add_all(entries)
            yield None
        for record in found.retained:
            if entry := self.directory.get(record.block.key):
                self.retentions.restore(entry, record.retention_ends_at, record.retain_for_s)
        for environment, usage in enumerate(self.environments.all):
            if usage.free_bytes < 0 and environment not in opened.unwritable:
                yield from self._fit(environment)
        for environment in opened.oversized:
            self._send(Shrink(environment))
        self.is_open, self.is_opening = True, False

    def _fit(self, environment: int) -> Iterator[None]:
        """The budget was lowered. It outranks even retention."""
        usage = self.environments.all[environment]
        while usage.free_bytes < 0 and (foreign := self._foreign.take_deepest([environment])):
            self._delete_record(*foreign)
        entries = [entry for entry in self.directory if entry.slot == environment]
        entries.sort(key=lambda entry: (entry.holders > 0, rank(entry.block, entry.used_at, entry.priority)))
        for some in portions(entries):
            for entry in some:
                if usage.free_bytes >= 0:
                    return
                if entry.listed:
                    self.remove(entry, RemovalCause.EVICTED)
            yield

    def close(self) -> Iterator[None]:
        """The disk is gone."""
        self.is_open = self.is_opening = False
        while self._spared:
            self._spared.popitem()[1].release()
        return self._lose(lambda _: True)

    def empty(self, environment: int) -> Iterator[None]:
        return self._lose(environment.__eq__)

    def _lose(self, is_lost: Callable[[int], bool]) -> Iterator[None]:
        for environment in filter(is_lost, range(len(self.environments.all))):
            while foreign := self._foreign.take_deepest([environment]):
                self.environments.all[environment].free_bytes += foreign[1].size_bytes
        # Children are listed after their parents. Taking them first spares announcing each as an orphan.
        for some in portions([entry for entry in self.directory if is_lost(entry.slot)][::-1]):
            for entry in some:
                if entry.listed:
                    self._unlist(entry, RemovalCause.FAILED)
                    self.environments.all[entry.slot].free_bytes += entry.size
            yield

    def expire(self, wall_now: float) -> None:
        self.retentions.expire(wall_now)
        self.directory.expire(wall_now)
        for foreign in self._foreign.take_expired(wall_now):
            self._delete_record(*foreign)

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        self.directory.limit_age(tenant, max_age_s)
        self._foreign.limit_age(tenant, max_age_s)

    def declines(self, block: Block, used_at: float, *, retained: bool) -> bool:
        """Whether it is known beforehand that `reserve` would find the block not worth its room."""
        if not self.directory.is_exclusive or self._foreign:
            return False
        is_full = all(usage.free_bytes < self.record_bytes for usage in self.environments.all if usage.writable)
        return is_full and self.directory.declines(block, used_at, retained=retained)

    def reserve(
        self, block: Block, used_at: float, parents_environment: int | None, *, retained: bool = False
    ) -> int | None:
        """Make room for a record and name its environment, or None if everything here is worth more."""
        if not (self.is_open and self.environments.writable):
            return None
        while (environment := self.environments.choose(parents_environment, self.record_bytes)) is None:
            if not self._evict_for(block, used_at, retained=retained):
                return None
        self._charge(block, environment, self.record_bytes)
        self.directory.expect(block, used_at)
        return environment

    def unreserve(self, block: Block, environment: int) -> None:
        self._charge(block, environment, -self.record_bytes)

    def _charge(self, block: Block, environment: int, size_bytes: int) -> None:
        usage = self.environments.all[environment]
        usage.free_bytes -= size_bytes
        usage.queued_bytes += size_bytes
        self.directory.order.charge(block.owner.tenant, size_bytes)

    def add(self, entry: Entry) -> None:
        self.environments.all[entry.slot].free_bytes -= entry.size
        self.directory.add(entry)

    def remove(self, entry: Entry, cause: RemovalCause) -> None:
        """A read that is under way may fail for it, which is a miss."""
        self._unlist(entry, cause)
        self._delete(entry.slot, self.namespace, entry.block.key, entry.size, evicted=cause == RemovalCause.EVICTED)

    def foreign_records(self) -> list[Stored]:
        return self._foreign.records()

    def remove_foreign(self, key: Key) -> int:
        taken = self._foreign.take(key)
        for foreign in taken:
            self._delete_record(*foreign)
        return len(taken)

    def _unlist(self, entry: Entry, cause: RemovalCause) -> None:
        self.retentions.drop(entry.block.key)
        self.directory.remove(entry, cause)

    def _evict_for(self, block: Block, used_at: float, *, retained: bool) -> bool:
        writable = [index for index, usage in enumerate(self.environments.all) if usage.writable]
        if foreign := self._foreign.take_deepest(writable):
            self._delete_record(*foreign, evicted=True)
            return True
        for environment in self._spared.keys() & writable:
            self._spared.pop(environment).release()
        while (victim := self.directory.order.first(block.owner.tenant)) and victim.slot not in writable:
            self._spared.setdefault(victim.slot, Lease(self.directory)).add(victim)
        if not victim or self.directory.declines(block, used_at, retained=retained):
            return False
        self.remove(victim, RemovalCause.EVICTED)
        return True

    def _delete_record(self, environment: int, record: Stored, *, evicted: bool = False) -> None:
        self._delete(environment, record.namespace, record.block.key, record.size_bytes, evicted=evicted)

    def _delete(self, environment: int, namespace: bytes, key: Key, size_bytes: int, *, evicted: bool = False) -> None:
        self.environments.all[environment].free_bytes += size_bytes
        self._send(Delete(environment, namespace, key, evicted))

    def _save_retention(self, entry: Entry, ends_at: float, ttl_s: float) -> None:
        self._send(Retain(entry.slot, entry.block.key, ends_at, ttl_s))
