"""Keeps the purge marks in the data folder, so that they outlast a restart."""

import asyncio
import contextlib
import logging
import threading
import time
from pathlib import Path

import msgspec

from kvtier.core.purge_target import PurgeTarget
from kvtier.runtime.datadir import write_whole
from kvtier.runtime.notifier import Notifier
from kvtier.store.purge_marks import PurgeMark, PurgeMarks

log = logging.getLogger(__name__)

_SAVE_S = 5.0


class MarkFile:
    """It writes on a thread that nothing waits long for, because the disk may hang."""

    def __init__(self, data_dir: Path, marks: PurgeMarks) -> None:
        self._path = data_dir / "purges.json"
        self._marks = marks
        self._wanted: list[PurgeMark] = []
        self._tried: list[PurgeMark] | None = None
        self._wake = threading.Event()
        self._loop, self._written = asyncio.get_running_loop(), Notifier()
        try:
            marks.all = msgspec.json.decode(self._path.read_bytes(), type=list[PurgeMark])
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            log.error("cannot read %s, so every block on disk counts as purged: %s", self._path, error)
            marks.add(PurgeTarget(everything=True), time.time())
        self._saved: list[PurgeMark] | None = None if self._path.exists() else []
        marks.on_change = self._save_soon
        threading.Thread(target=self._keep, daemon=True).start()
        self._save_soon()

    async def saved(self) -> bool:
        """Whether the marks as they are now have reached the file."""
        await self._written.until(lambda: self._tried is self._wanted, _SAVE_S)
        return self._saved == self._wanted

    def _save_soon(self) -> None:
        self._wanted = self._marks.all.copy()
        self._wake.set()

    def _keep(self) -> None:
        while self._wake.wait():
            self._wake.clear()
            if (marks := self._wanted) != self._saved:
                try:
                    if marks:
                        write_whole(self._path, msgspec.json.encode(marks))
                    else:
                        self._path.unlink(missing_ok=True)
                    self._saved = marks
                except OSError as error:
                    log.error("cannot write %s: %s", self._path, error.strerror)
            self._tried = marks
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._written.notify)
