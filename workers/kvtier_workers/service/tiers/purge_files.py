"""Keeps the purge marks and the purge log in files, so that they outlast a restart."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from kvtier.core.purge_target import EVERYTHING
from kvtier.runtime.datadir import remove_file, write_whole
from kvtier.runtime.notifier import Notifier
from kvtier.store.purge_marks import PurgeMark, PurgeMarks
from kvtier.store.purge_replica import StoredReplica

log = logging.getLogger(__name__)

_SAVE_S = 5.0
_RETRY_S = 10.0

_T = TypeVar("_T")
_State = tuple[list[PurgeMark], StoredReplica | None]


class PurgeFiles:
    """Each of the folders gets a copy, for a drive may outlast the data folder, or be away for a while.

    It writes on a thread that nothing waits long for, because the disk may hang. Nothing is written before `start`.
    """

    def __init__(self, folders: Sequence[Path], marks: PurgeMarks) -> None:
        self._marks = marks
        self._copies = [_Copy(folder, marks) for folder in folders]
        # The copy that is furthest behind, so that the blocks beside it get the purges that they have missed.
        self.found = min(filter(None, (copy.replica for copy in self._copies)), key=_extent, default=None)
        self._replica: Callable[[], StoredReplica | None] = lambda: self.found
        self._wake = threading.Event()
        self._loop, self._written = asyncio.get_running_loop(), Notifier()
        self._wanted: _State = [], None
        self._tried: _State | None = None
        self._saved: _State | None = None

    def start(self) -> None:
        self._marks.on_change = self.save_soon
        self.save_soon()
        threading.Thread(target=self._keep, daemon=True).start()

    def follow(self, replica: Callable[[], StoredReplica]) -> None:
        self._replica = replica
        self.save_soon()

    def save_soon(self) -> None:
        self._wanted = self._marks.all.copy(), self._replica()
        self._wake.set()

    async def saved(self) -> bool:
        """Whether both, as they are now, have reached their files."""
        await self._written.until(lambda: self._tried is self._wanted, _SAVE_S)
        return self._saved == self._wanted

    def _keep(self) -> None:
        while True:
            self._wake.wait(None if self._saved is self._wanted else _RETRY_S)
            self._wake.clear()
            wanted = self._wanted
            if sum(copy.write(*wanted) for copy in self._copies) == len(self._copies):
                self._saved = wanted
            self._tried = wanted
            try:
                self._loop.call_soon_threadsafe(self._written.notify)
            except RuntimeError:  # the loop has closed
                return


class _Copy:
    """The two files in one folder. The marks that it finds are added to `marks`."""

    def __init__(self, folder: Path, marks: PurgeMarks) -> None:
        self._marks_path, self._log_path = folder / "purges.json", folder / "purge-log.json"
        self._marks: list[PurgeMark] | None = None
        self._has_failed = False
        for mark in _read(self._marks_path, list[PurgeMark], marks) or ():
            marks.add(mark.target)
        self.replica = _read(self._log_path, StoredReplica, marks)

    def write(self, marks: list[PurgeMark], replica: StoredReplica | None) -> bool:
        """A purge that is in the log is not applied again, so its mark must be there before it."""
        try:
            if marks != self._marks:
                if marks:
                    write_whole(self._marks_path, msgspec.json.encode(marks))
                elif self._marks_path.exists():
                    remove_file(self._marks_path)
                self._marks = marks
            if replica != self.replica:
                write_whole(self._log_path, msgspec.json.encode(replica))
                self.replica = replica
        except OSError as error:
            if not self._has_failed:
                log.error("cannot record purges in %s: %s", self._log_path.parent, error.strerror)
            self._has_failed = True
        else:
            self._has_failed = False
        return not self._has_failed


def _read(path: Path, kind: type[_T], marks: PurgeMarks) -> _T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        log.error("cannot read %s, so every block on disk counts as purged: %s", path, error)
        marks.add(EVERYTHING)
    return None


def _extent(replica: StoredReplica) -> tuple[bytes, int]:
    return replica.log.floor, len(replica.log.records)
