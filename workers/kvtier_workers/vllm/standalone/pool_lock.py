"""Keeps tiers that are started again from handing out host slots that a replica still copies for the old ones.

A replica shares a lock on the host pool's file while it has transfers. New tiers wait until nobody does.
"""

import fcntl
import os

from kvtier.core.errors import SetupError
from kvtier.runtime.datadir import take_lock

_COPIES_S = 60.0


class PoolLock:
    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDONLY)  # anew, for a lock goes with all copies of a descriptor
        self._is_held = False

    def hold(self) -> None:
        if not self._is_held:
            fcntl.flock(self._fd, fcntl.LOCK_SH)
            self._is_held = True

    def release(self) -> None:
        if self._is_held:
            fcntl.flock(self._fd, fcntl.LOCK_UN)
            self._is_held = False

    def close(self) -> None:
        os.close(self._fd)


def outlast_copies(host_fd: int) -> None:
    fd = os.open(f"/proc/self/fd/{host_fd}", os.O_RDONLY)
    try:
        if not take_lock(fd, _COPIES_S):
            raise SetupError(f"a replica has not ended its copies in {_COPIES_S:.0f} s")
    finally:
        os.close(fd)
