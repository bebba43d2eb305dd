"""The room that the tier leaves on a file system, for its own deletes and for the small files beside it."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from kvtier.core.units import MIB
from kvtier.disk_process.layout import DELETE_RESERVE_BYTES

_LEAST_BYTES = 64 * MIB
_LEAST_SHARE = 8  # of a file system too small for that
_SPARE_SHARE = 64


class Reserve:
    """All writers share it, so that together they do not take what each of them saw as free."""

    def __init__(self, reserve_bytes: int) -> None:
        self._reserve_bytes = reserve_bytes
        self._promised_bytes = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def taking(self, folder: Path, size_bytes: int) -> Iterator[bool]:
        """Says whether a file in the folder may grow by so much."""
        with self._lock:
            self._promised_bytes += size_bytes
            promised_bytes = self._promised_bytes
        try:
            yield self._leaves_reserve(folder, promised_bytes)
        finally:
            with self._lock:
                self._promised_bytes -= size_bytes

    def _leaves_reserve(self, folder: Path, size_bytes: int) -> bool:
        try:
            total_bytes, _, free_bytes = shutil.disk_usage(folder)
        except OSError:  # the write will say what is wrong
            return True
        reserve_bytes = max(self._reserve_bytes, min(_LEAST_BYTES, total_bytes // _LEAST_SHARE))
        return free_bytes - size_bytes >= reserve_bytes or not total_bytes  # ramfs has no size


class SpareFile:
    """Holds room for an environment's deletes, in case other programs fill the disk to its last byte."""

    def __init__(self, folder: Path) -> None:
        self.is_kept = False
        self._path = folder / "spare"

    def keep(self) -> None:
        with contextlib.suppress(OSError):
            size_bytes = min(DELETE_RESERVE_BYTES, shutil.disk_usage(self._path.parent).total // _SPARE_SHARE)
            if not self._path.exists() or self._path.stat().st_size < size_bytes:
                self._path.write_bytes(os.urandom(size_bytes))  # zeros might be compressed
            self.is_kept = True

    def give_up(self) -> None:
        self.is_kept = False
        with contextlib.suppress(OSError):
            self._path.unlink()
