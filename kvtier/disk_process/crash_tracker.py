"""Which environments the disk process was working in when it died. A damaged file can crash LMDB without an error."""

import contextlib
import mmap
import threading
import time
from collections.abc import Iterator

_CAREFUL_S = 600.0


class CrashTracker:
    """A count for each environment, in a file that the service reads afterwards.

    If `careful`, for some minutes one thread at a time works in LMDB, so that a crash has a single suspect.
    """

    def __init__(self, fd: int, *, careful: bool) -> None:
        self._counts = mmap.mmap(fd, 0)
        self._counting = threading.Lock()
        self._turn = threading.Lock()
        self._careful_until = time.monotonic() + _CAREFUL_S * careful

    @contextlib.contextmanager
    def inside(self, environment: int) -> Iterator[None]:
        with self._turn if time.monotonic() < self._careful_until else contextlib.nullcontext():
            with self._counting:
                self._counts[environment] += 1
            try:
                yield
            finally:
                with self._counting:
                    self._counts[environment] -= 1
