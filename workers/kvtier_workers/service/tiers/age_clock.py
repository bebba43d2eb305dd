"""The clock by which blocks age, and pins and retentions end."""

import contextlib
import math
import time
from pathlib import Path

from msgspec import Struct

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Reading(Struct, frozen=True):
    """One moment on three clocks. The monotonic one means something only within its boot."""

    at: float
    wall_at: float
    monotonic_at: float
    boot: str


class AgeClock:
    """Unix time that follows the system's clock forward, and runs on when that steps back."""

    def __init__(self) -> None:
        self._offset_s = -math.inf  # from the monotonic clock
        self._boot = ""
        with contextlib.suppress(OSError):
            self._boot = _BOOT_ID.read_text().strip()

    def now(self) -> float:
        wall_now, now = time.time(), time.monotonic()  # in this order, a pause between the two adds nothing
        self._offset_s = max(self._offset_s, wall_now - now)
        return now + self._offset_s

    def read(self) -> Reading:
        return Reading(self.now(), time.time(), time.monotonic(), self._boot)

    def resume(self, last: Reading) -> None:
        """Go on from an earlier run. After a reboot, only the system's clock can tell how long ago that was."""
        here = self.read()
        is_same_boot = bool(here.boot) and here.boot == last.boot
        passed_s = here.monotonic_at - last.monotonic_at if is_same_boot else here.wall_at - last.wall_at
        self._offset_s += max(last.at + max(passed_s, 0.0) - here.at, 0.0)
