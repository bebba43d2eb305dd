"""The threads that read records into the host pool. They take reads in the order given, from any environment."""

import queue
import threading

import lmdb

from kvtier.disk_process import messages as m
from kvtier.disk_process.context import DiskContext
from kvtier.disk_process.environment import is_damage
from kvtier.disk_process.record_io import RecordIo
from kvtier.disk_process.writer import EnvironmentWriter
from kvtier.format.record import RecordError

_THREADS_EACH = 16  # for each folder: a drive needs many requests at once to reach its speed
_MAX_THREADS = 32


class Readers:
    def __init__(self, context: DiskContext, writers: dict[int, EnvironmentWriter]) -> None:
        self._context = context
        self._writers = writers
        self._reads: queue.SimpleQueue[m.Read] = queue.SimpleQueue()
        self._counting = threading.Lock()
        self._pending = 0
        context.no_reads.set()
        for _ in range(min(_THREADS_EACH * len(context.drives), _MAX_THREADS)):
            threading.Thread(target=self._run, daemon=True).start()

    def submit(self, read: m.Read) -> None:
        with self._counting:
            self._pending += 1
            self._context.no_reads.clear()
        self._reads.put(read)

    def _run(self) -> None:
        io = RecordIo(self._context.settings, self._context.key)
        while True:
            self._context.send(self._read(self._reads.get(), io))
            with self._counting:
                self._pending -= 1
                if not self._pending:
                    self._context.no_reads.set()

    def _read(self, read: m.Read, io: RecordIo) -> m.ReadDone:
        writer = self._writers[read.environment]
        incarnation = writer.incarnation
        try:
            if not self._load(read, io, may_move=True):
                self._load(read, io, may_move=False)
        except (RecordError, lmdb.Error, OSError) as error:
            if is_damage(error):
                writer.report_damage(error, incarnation)
            return m.ReadDone(read.slot, False, f"a record in {writer.environment.folder} is dropped: {error}")
        return m.ReadDone(read.slot, True)

    def _load(self, read: m.Read, io: RecordIo, *, may_move: bool) -> bool:
        """False if the record may have been encrypted again, and so moved, while it was read."""
        context = self._context
        with context.crash_tracker.inside(read.environment):
            found = self._writers[read.environment].environment.find(context.settings.namespace + read.key)
        try:
            io.decode(found, read.key, context.slot(read.slot), context.drive(read.environment).clock)
        except RecordError:
            if may_move and found.key is not context.key:
                return False
            raise
        return True
