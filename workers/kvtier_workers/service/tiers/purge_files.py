"""Keeps the purge marks and the purge log in the data folder, so that they outlast a restart."""

import asyncio
import logging
import threading
from collections.abc import Callable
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
    """It writes on a thread that nothing waits long for, because the disk may hang.

    The marks go first. A purge that is in the log is not applied again, so its mark must be there before it.
    """

    def __init__(self, data_dir: Path, marks: PurgeMarks) -> None:
        self._marks_path, self._log_path = data_dir / "purges.json", data_dir / "purge-log.json"
        self._marks = marks
        self._wake = threading.Event()
        self._loop, self._written = asyncio.get_running_loop(), Notifier()
        marks.all = self._read(self._marks_path, list[PurgeMark]) or marks.all
        self.found = self._read(self._log_path, StoredReplica)
        self._replica: Callable[[], StoredReplica | None] = lambda: self.found
        self._saved: _State = ([] if not self._marks_path.exists() else [PurgeMark(EVERYTHING)]), self.found
        self._wanted = self._tried = self._saved
        marks.on_change = self.save_soon
        threading.Thread(target=self._keep, daemon=True).start()
        self.save_soon()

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

    def _read(self, path: Path, kind: type[_T]) -> _T | None:
        try:
            return msgspec.json.decode(path.read_bytes(), type=kind)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            log.error("cannot read %s, so every block on disk counts as purged: %s", path, error)
            self._marks.add(EVERYTHING)
        return None

    def _keep(self) -> None:
        while True:
            self._wake.wait(None if self._saved == self._wanted else _RETRY_S)
            self._wake.clear()
            wanted = self._wanted
            try:
                self._write(*wanted)
                self._saved = wanted
            except OSError as error:
                log.error("cannot record purges in %s: %s", self._log_path.parent, error.strerror)
            self._tried = wanted
            try:
                self._loop.call_soon_threadsafe(self._written.notify)
            except RuntimeError:  # the loop has closed
                return

    def _write(self, marks: list[PurgeMark], replica: StoredReplica | None) -> None:
        if marks != self._saved[0]:
            if marks:
                write_whole(self._marks_path, msgspec.json.encode(marks))
            else:
                remove_file(self._marks_path)
            self._saved = marks, self._saved[1]
        if replica != self._saved[1]:
            write_whole(self._log_path, msgspec.json.encode(replica))
