"""The thread that changes one environment. Writes and deletes keep their order, and give way to reads."""

import contextlib
import math
import mmap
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
from kvtier.disk_process.layout import footprint_bytes
from kvtier.disk_process.record_io import RecordIo
from kvtier.disk_process.reencryption import reencrypt
from kvtier.format.index_row import Stored
from kvtier.format.record import RecordError

_COMMIT_BYTES = 8 * MIB  # LMDB holds them in memory until the commit
_COMMIT_MESSAGES = 4096
_NEARLY_NO_BYTES = MIB
_GIVE_WAY_S = 0.5  # before each commit; endless reads must not stop writes altogether
_TREE_BYTES = 3 * mmap.PAGESIZE  # the pages that one change copies in the trees, roughly
_ERASE_AFTER_S = 1.0
_ERASE_EVICTED_AFTER_S = 30.0
_ERASE_SLICE_S = 0.1
_ERASE_REST = 10  # times as long as the last erasure took
_ENCRYPT_REST = 3  # likewise, for a batch of records under an older key
_RETRY_S = 30.0


class EnvironmentWriter(threading.Thread):
    def __init__(self, context: DiskContext, index: int, environment: Environment) -> None:
        super().__init__(daemon=True)
        self.environment = environment
        self.incarnation = 0  # counts the times that it was emptied
        self._context = context
        self._index = index
        self._drive = context.drive(index)
        self._io = RecordIo(context.settings, context.key)
        self._changes: deque[m.DiskChange] = deque()
        self._damage: Exception | None = None
        self._undeleted: set[bytes] = set()  # deletes that failed are tried again with each commit
        self._unretained: dict[bytes, m.Retain] = {}  # likewise
        self._unerased = False  # whether this process has deleted something since it last erased
        # The last one may have been killed between a delete and its erasure.
        self._erase_at = math.inf if environment.unwritable else time.monotonic() + 2 * _ERASE_AFTER_S
        self._rested_at = 0.0
        self._erase_slices = 0  # that the present erasure has had
        self.to_encrypt = max(environment.older_records, 1) if environment.keyring.older else 0
        self._encrypt_at = 0.0 if self.to_encrypt and not environment.unwritable else math.inf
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
        """The thread ends once it has done what is queued."""
        with self._wake:
            self._closing = True
            self._wake.notify()

    def run(self) -> None:
        while not self._closing or self._damage or self._changes:
            with self._wake:
                idle_s = min(min(self._erase_at, self._encrypt_at) - time.monotonic(), threading.TIMEOUT_MAX)
                self._wake.wait_for(lambda: self._damage or self._changes or self._closing, idle_s)
            self._context.no_reads.wait(_GIVE_WAY_S)
            with self._context.crash_tracker.inside(self._index):
                self._work()
        if self._unerased:
            with self._context.crash_tracker.inside(self._index):
                self._erase(to_the_end=True)

    def _work(self) -> None:
        if self._damage:
            self._set_aside()
        elif self._changes and isinstance(self._changes[0], m.Shrink):
            self._changes.popleft()
            self._shrink()
        elif self._changes:
            self._commit()
        if time.monotonic() >= self._erase_at and not self._damage:
            self._amend()
            self._erase(to_the_end=False)
        if time.monotonic() >= self._encrypt_at and not (self._damage or self._closing):
            self._encrypt_some()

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
                self._erase_within(_ERASE_EVICTED_AFTER_S if change.evicted else _ERASE_AFTER_S)
                self._undeleted.add(change.namespace + change.key)
                self._unretained.pop(change.key, None)
        if self._fileless:
            self._start_afresh()
        ok = self._amend()
        self._context.send(m.Alive(self._index), *(self._write(writes) if writes else ()))
        if ok and any(sync.erase for sync in syncs):
            ok = self._erase(to_the_end=True)
        if syncs and self._damage:
            self._set_aside()
            ok = not self._fileless
        if syncs:
            self._context.send(*(m.Synced(self._index, sync.sync_id, ok) for sync in syncs))

    def _amend(self) -> bool:
        """Says whether every delete and retention is committed."""
        if count := len(self._undeleted) + len(self._unretained):
            listed_bytes = footprint_bytes(self._context.settings.block_bytes) // mmap.PAGESIZE * 8  # in the free list
            try:
                with self._growing(count * (_TREE_BYTES + listed_bytes)):
                    if self._undeleted:
                        self._unerased = True
                        self.environment.delete(sorted(self._undeleted))
                        self._undeleted.clear()
                    if self._unretained:
                        self.environment.retain(self._context.settings.namespace, list(self._unretained.values()))
                        self._unretained.clear()
            except (lmdb.Error, OSError) as error:
                self._fail(error)
        return not (self._undeleted or self._unretained or self._fileless)

    @property
    def _has_other_work(self) -> bool:
        return bool(self._changes) or self._closing or not self._context.no_reads.is_set()

    def _erase_within(self, delay_s: float) -> None:
        self._erase_at = min(self._erase_at, max(time.monotonic() + delay_s, self._rested_at))

    def _erase(self, *, to_the_end: bool) -> bool:
        """Says whether it is done. Unless `to_the_end`, it gives way, later each time so that it does end."""
        self._erase_slices += 1
        started_at = time.monotonic()
        alive_at, pause_at = started_at, started_at + _ERASE_SLICE_S * self._erase_slices
        done = False
        try:
            for may_pause in () if self._fileless else self.environment.erase():
                if (now := time.monotonic()) > alive_at + _ERASE_SLICE_S:
                    self._context.send(m.Alive(self._index))
                    alive_at = now
                if may_pause and now > pause_at and not to_the_end and self._has_other_work:
                    return False
            done = not (self._fileless or self._undeleted)
        except (lmdb.Error, OSError) as error:
            if is_damage(error) or to_the_end or self._unerased:
                self._fail(error)
        now = time.monotonic()
        self._rested_at = now + min(_ERASE_REST * (now - started_at), _ERASE_EVICTED_AFTER_S)
        self._erase_at, self._erase_slices = math.inf if done else now + _RETRY_S, 0
        self._unerased &= not done
        return done

    def _encrypt_some(self) -> None:
        environment, key, started_at = self.environment, self._context.key, time.monotonic()
        assert key
        try:
            if environment.oversized:  # it is about to be shrunk, and has no room until then
                self._encrypt_at = started_at + _ERASE_AFTER_S
                return
            if not environment.keep_spare():  # the free pages that it would use are all that a purge has
                self._encrypt_at = started_at + _ERASE_AFTER_S
                return
            with self._growing(2 * _COMMIT_BYTES + footprint_bytes(self._context.settings.block_bytes)):
                if batch := environment.under_older_keys(key.name_prefix, _COMMIT_BYTES):
                    self._unerased = True
                    self._erase_within(_ERASE_EVICTED_AFTER_S)
                    reencrypt(environment, key, batch)
                else:
                    environment.drop_older_keys()
        except (lmdb.Error, OSError) as error:
            self._fail(error)
            self._encrypt_at = started_at + (0 if is_damage(error) else _RETRY_S)
            return
        if batch:
            self.to_encrypt = max(self.to_encrypt - len(batch), 1)
            self._encrypt_at = started_at + (1 + _ENCRYPT_REST) * (time.monotonic() - started_at)
        elif self._erase(to_the_end=True):
            self.to_encrypt, self._encrypt_at = 0, math.inf
        else:
            self._encrypt_at = started_at + _RETRY_S
        self._context.send(m.Encrypting(self._index, self.to_encrypt))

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
        may_grow, size_bytes = True, footprint_bytes(self._context.settings.block_bytes) + _TREE_BYTES
        try:
            with self._growing(len(writes) * size_bytes) as may_grow:
                stored = self.environment.put(records)
        except (lmdb.Error, OSError) as error:
            full = isinstance(error, lmdb.MapFullError)
            if full and len(writes) > 1:
                return [done for write in writes for done in self._write([write])]
            if not full:
                self._fail(error, writing=True)
            elif not may_grow:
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

    @contextlib.contextmanager
    def _growing(self, size_bytes: int) -> Iterator[bool]:
        """Says whether the file may grow by so much. If not, it is kept from growing meanwhile."""
        with (
            self._context.reserve.taking(self.environment.folder, size_bytes) as may_grow,
            contextlib.nullcontext() if may_grow else self.environment.without_growing(),
        ):
            yield may_grow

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
