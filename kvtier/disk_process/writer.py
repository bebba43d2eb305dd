"""The thread that changes one environment. Writes and deletes keep their order, and give way to reads."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator

import lmdb

from kvtier.core.incidents import Incident
from kvtier.core.units import MIB
from kvtier.disk_process import messages as m
from kvtier.disk_process.context import DiskContext
from kvtier.disk_process.environment import Environment, is_damage
from kvtier.disk_process.record_io import RecordIo
from kvtier.format.index_row import Stored
from kvtier.format.record import RecordError

_COMMIT_BYTES = 8 * MIB  # LMDB holds them in memory until the commit
_COMMIT_MESSAGES = 4096
_NEARLY_NO_BYTES = MIB
_GIVE_WAY_S = 0.5  # before each commit; endless reads must not stop writes altogether


class EnvironmentWriter(threading.Thread):
    def __init__(self, context: DiskContext, index: int, environment: Environment) -> None:
        super().__init__(daemon=True)
        self.environment = environment
        self.incarnation = 0  # counts the times that it was emptied
        self._context = context
        self._index = index
        self._drive = context.drive(index)
        self._io = RecordIo(context.settings)
        self._changes: deque[m.DiskChange] = deque()
        self._damage: Exception | None = None
        self._undeleted: set[bytes] = set()  # deletes that failed are tried again with each commit
        self._unretained: dict[bytes, m.Retain] = {}  # likewise
        self._fileless = False
        self._closing = False
        self._wake = threading.Condition()

    def submit(self, change: m.DiskChange) -> None:
        with self._wake:
            self._changes.append(change)
            self._wake.notify()

    def report_damage(self, error: Exception, incarnation: int) -> None:
        with self._wake:
            if incarnation == self.incarnation:
                self._damage = error
                self._wake.notify()

    def finish(self) -> None:
        with self._wake:
            self._closing = True
            self._wake.notify()
        self.join()

    def run(self) -> None:
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self._damage or self._changes or self._closing)
            if not (self._damage or self._changes):
                return
            self._context.no_reads.wait(_GIVE_WAY_S)
            with self._context.crash_tracker.inside(self._index):
                if self._damage:
                    self._set_aside()
                elif isinstance(self._changes[0], m.Shrink):
                    self._changes.popleft()
                    self._shrink()
                else:
                    self._commit()

    def _set_aside(self) -> None:
        text = f"{self.environment.folder} is emptied: {self._damage}"
        self._context.send(m.Emptied(self._index), m.Trouble(Incident.ENVIRONMENT_DAMAGED, text))
        self._start_afresh()
        with self._wake:
            self._damage = None
            self.incarnation += 1

    def _start_afresh(self) -> None:
        self._undeleted.clear()
        self._unretained.clear()
        try:
            self.environment.empty()
            self._fileless = False
        except (lmdb.Error, OSError) as error:
            self._fileless = True
            self._pause(error)

    def _shrink(self) -> None:
        try:
            self.environment.shrink()
        except (lmdb.Error, OSError) as error:  # the budget must hold, even with no room for a copy
            self._damage = RecordError(f"it cannot be copied to fit the lower budget: {error}")
            self._set_aside()
        self._context.send(m.Shrunk(self._index))

    def _commit(self) -> None:
        """Deletes go first, to make room. None can be for a write of the same batch, which is not yet listed."""
        writes: list[m.Write] = []
        syncs: list[m.Sync] = []
        for _ in range(min(len(self._changes), _COMMIT_MESSAGES)):
            change = self._changes[0]
            if isinstance(change, m.Shrink) or len(writes) * self._context.settings.block_bytes >= _COMMIT_BYTES:
                break
            self._changes.popleft()
            if isinstance(change, m.Write):
                writes.append(change)
            elif isinstance(change, m.Retain):
                self._unretained[change.key] = change
            elif isinstance(change, m.Sync):
                syncs.append(change)
            else:
                self._undeleted.add(change.namespace + change.key)
                self._unretained.pop(change.key, None)
        if self._fileless:
            self._start_afresh()
        try:
            if self._undeleted:
                self.environment.delete(sorted(self._undeleted))
                self._undeleted.clear()
            if self._unretained:
                self.environment.retain(self._context.settings.namespace, list(self._unretained.values()))
                self._unretained.clear()
        except (lmdb.Error, OSError) as error:
            self._fail(error)
        ok = not (self._undeleted or self._unretained or self._fileless)
        synced = [m.Synced(self._index, sync.sync_id, ok) for sync in syncs]
        self._context.send(m.Alive(self._index), *(self._write(writes) if writes else ()), *synced)

    def _write(self, writes: list[m.Write]) -> list[m.WriteDone]:
        if self._damage:
            self._set_aside()
        packing = self._drive.packing
        encoding_s = 0.0

        def records() -> Iterator[tuple[Stored, memoryview]]:
            nonlocal encoding_s
            for write in writes:
                before = time.monotonic()
                encoded = self._io.encode(write.block, self._context.slot(write.slot), pack=packing.pays)
                encoding_s += time.monotonic() - before
                yield encoded

        started_at = time.monotonic()
        at_reserve = self._is_at_reserve()
        try:
            with self.environment.without_growing() if at_reserve else contextlib.nullcontext():
                stored = self.environment.put(records)
        except (lmdb.Error, OSError) as error:
            full = isinstance(error, lmdb.MapFullError)
            if full and len(writes) > 1:
                return [done for write in writes for done in self._write([write])]
            if not full:
                self._fail(error, writing=True)
            elif at_reserve:
                self._stop_growing()
                full = False
            return [m.WriteDone(write.block.key, None, full) for write in writes]
        self._undeleted -= {item.namespace + item.block.key for item in stored}
        packing.write.add(time.monotonic() - started_at - encoding_s, sum(item.size_bytes for item in stored))
        if packing.start_trial(started_at):
            self._measure(writes[-1])
        return [m.WriteDone(item.block.key, item.size_bytes) for item in stored]

    def _measure(self, write: m.Write) -> None:
        with contextlib.suppress(RecordError, lmdb.Error, OSError):  # a real read would report it
            found = self.environment.find(self._context.settings.namespace + write.block.key)
            self._io.measure(found, self._context.slot(write.slot), self._drive.packing, self._drive.clock)

    def _fail(self, error: Exception, *, writing: bool = False) -> None:
        if is_damage(error):
            self.report_damage(error, self.incarnation)
        elif writing and self._is_out_of_space(error):
            self._stop_growing()
        else:
            self._pause(error)

    def _stop_growing(self) -> None:
        text = f"no room is left for {self.environment.folder}; new blocks replace old ones"
        self._context.send(m.OutOfSpace(self._index), m.Trouble(Incident.DISK_FULL, text))

    def _is_at_reserve(self) -> bool:
        try:
            reserve_bytes = self._context.settings.reserve_bytes
            return reserve_bytes > 0 and self.environment.free_bytes() < reserve_bytes
        except OSError:  # the write will say what is wrong
            return False

    def _pause(self, error: Exception) -> None:
        kind = Incident.DISK_FULL if self._is_out_of_space(error) else Incident.DISK_UNWRITABLE
        text = f"cannot write to {self.environment.folder}, which only serves hits for now: {error}"
        self._context.send(m.Unwritable(self._index), m.Trouble(kind, text))

    def _is_out_of_space(self, error: Exception) -> bool:
        """LMDB reports a write that was cut short as an I/O error."""
        try:
            return isinstance(error, lmdb.DiskError) or self.environment.free_bytes() < _NEARLY_NO_BYTES
        except OSError:
            return False
