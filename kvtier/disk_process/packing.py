"""Whether to compress what goes to one folder. Decisions only; the speeds are measured beside it.

Compression always adds capacity. In `auto` it is used where it costs no speed: where the codec's share of the cores
keeps up with the drive, in both directions.
"""

import math

from kvtier.core.costs import Meter
from kvtier.disk_process.messages import Compression

_MIN_SAVING = 1 / 8  # less is not worth any time on a hit
_TRIAL_EVERY_S = 60.0


class Packing:
    """Meters are in seconds a byte: of a block for the codec, of a record for the drive."""

    def __init__(self, mode: Compression, cores: int) -> None:
        self._mode = mode
        self._threads = min(max(cores / 4, 0.5), 4)  # the engine needs the rest
        self._tried_at = -math.inf
        self.pack, self.unpack, self.read, self.write = Meter(), Meter(), Meter(), Meter()
        self.size = Meter()  # packed bytes for each byte of a block

    @property
    def pays(self) -> bool:
        if self._mode != "auto":
            return self._mode == "on"
        return (
            0 < self.size.unit_s <= 1 - _MIN_SAVING
            and self.unpack.unit_s / self._threads <= self.read.unit_s
            and self.pack.unit_s / self._threads <= self.write.unit_s
        )

    def start_trial(self, now: float) -> bool:
        """Whether it is time to measure the codec and the drive on a block that was just written."""
        if due := self._mode == "auto" and now - self._tried_at >= _TRIAL_EVERY_S:
            self._tried_at = now
        return due
