"""The thread that serves one environment. Reads go before writes; writes and deletes keep their order."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

import lmdb

from kvtier.sizes import MIB
from kvtier.tiers import disk_messages as m
from kvtier.tiers import record
from kvtier.tiers.disk_layout import footprint_bytes
from kvtier.tiers.environment import Environment
from kvtier.tiers.host_memory import HostSlots

log = logging.getLogger(__name__)

_COMMIT_BYTES = 8 * MIB  # a read waits for at most one commit
_COMMIT_MESSAGES = 512
_COMPLAINT_GAP_S = 60.0


class Lane(threading.Thread):
    def __init__(self, environment: Environment, namespace: bytes, slots: HostSlots, send: Callable[..., None]) -> None:
        super().__init__(daemon=True)
        self._environment = environment
        self._namespace = namespace
        self._slots = slots
        self._send = send
        self._reads: deque[m.Read] = deque()
        self._changes: deque[m.DiskChange] = deque()
        self._closing = False
        self._wake = threading.Condition()
        self._complained_at: dict[str, float] = {}

    def submit(self, message: m.Read | m.DiskChange) -> None:
        with self._wake:
            if isinstance(message, m.Read):
                self._reads.append(message)
            else:
                self._changes.append(message)
            self._wake.notify()

    def finish(self) -> None:
        with self._wake:
            self._closing = True
            self._wake.notify()
        self.join()

    def run(self) -> None:
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self._reads or self._changes or self._closing)
            if self._reads:
                self._read(self._reads.popleft())
            elif self._changes and isinstance(self._changes[0], m.Shrink):
                self._changes.popleft()
                self._shrink()
            elif self._changes:
                self._commit()
            else:
                self._environment.close()
                return

    def _read(self, read: m.Read) -> None:
        try:
            self._environment.read(self._namespace, read.key, self._slots, read.slot)
        except (record.RecordError, lmdb.Error, OSError) as error:
            self._complain("a block on disk is unusable, and counts as a miss", error)
            self._send(m.ReadDone(read.slot, ok=False))
        else:
            self._send(m.ReadDone(read.slot, ok=True))

    def _shrink(self) -> None:
        try:
            self._environment.shrink()
        except (lmdb.Error, OSError) as error:
            self._complain("cannot shrink the disk tier to its budget", error)

    def _commit(self) -> None:
        """Deletes go first, to make room. None can be for a write of the same batch, which is not yet listed."""
        writes: list[m.Write] = []
        deletes: list[bytes] = []
        retains: list[m.Retain] = []
        for _ in range(min(len(self._changes), _COMMIT_MESSAGES)):
            change = self._changes[0]
            if isinstance(change, m.Shrink) or len(writes) * self._slots.block_bytes >= _COMMIT_BYTES:
                break
            self._changes.popleft()
            if isinstance(change, m.Write):
                writes.append(change)
            elif isinstance(change, m.Retain):
                retains.append(change)
            else:
                deletes.append(change.namespace + change.key)
        try:
            if deletes:
                self._environment.delete(deletes)
            if retains:
                self._environment.retain(self._namespace, retains)
        except lmdb.Error as error:
            self._complain("cannot update blocks on disk", error)
        if writes:
            self._send(*self._write(writes))

    def _write(self, writes: list[m.Write]) -> list[m.WriteDone]:
        try:
            records = [self._encode(write) for write in writes]
            self._environment.put(records)
        except (lmdb.Error, OSError) as error:
            full = isinstance(error, lmdb.MapFullError)
            if full and len(writes) > 1:
                return [done for write in writes for done in self._write([write])]
            if not full:
                self._complain("cannot write blocks to disk", error)
            return [m.WriteDone(write.block.key, None, full) for write in writes]
        sizes = [footprint_bytes(len(payload)) for _, _, payload in records]
        return [m.WriteDone(write.block.key, size) for write, size in zip(writes, sizes, strict=True)]

    def _encode(self, write: m.Write) -> tuple[bytes, bytes, bytes]:
        head, payload = record.encode(write.block, self._namespace, self._slots.read(write.slot))
        return self._namespace + write.block.key, head, payload

    def _complain(self, what: str, error: Exception) -> None:
        now = time.monotonic()
        if now - self._complained_at.get(what, -_COMPLAINT_GAP_S) >= _COMPLAINT_GAP_S:
            self._complained_at[what] = now
            log.warning("%s: %s", what, error)
