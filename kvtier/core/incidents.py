"""What went wrong on a worker, or was given up on purpose. Each incident is counted, and each kind logs one line."""

import logging
import math
from enum import StrEnum

log = logging.getLogger(__name__)

_QUIET_S = 60.0


class Incident(StrEnum):
    """The values are labels of a metric, so they never change. docs/operating/disk.md explains each."""

    UNCLEAN_STOP = "unclean_stop"
    DISK_CRASHED = "disk_crashed"
    DISK_HUNG = "disk_hung"
    DISK_FULL = "disk_full"
    DISK_UNWRITABLE = "disk_unwritable"
    RECORD_DAMAGED = "record_damaged"
    ENVIRONMENT_DAMAGED = "environment_damaged"
    ENVIRONMENT_LEFT_OUT = "environment_left_out"
    BUDGET_LOWERED = "budget_lowered"
    FOREIGN_BLOCKS = "foreign_blocks"
    WRITE_SKIPPED_SLOW = "write_skipped_slow"
    WRITE_SKIPPED_BUDGET = "write_skipped_budget"
    PEER_FAILED = "peer_failed"
    PEER_REFUSED = "peer_refused"
    PURGES_UNKNOWN = "purges_unknown"
    LOAD_FAILED = "load_failed"
    RECOMPUTE_FASTER = "recompute_faster"


class Incidents:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(Incident, 0)
        self.now = 0.0  # kept up by whoever has a clock
        self._logged_at: dict[Incident, float] = {}

    def note(self, kind: Incident, text: str, count: int = 1) -> None:
        """A kind that has just been logged is only counted, for a minute."""
        self.counts[kind] += count
        if self.now - self._logged_at.get(kind, -math.inf) >= _QUIET_S:
            self._logged_at[kind] = self.now
            log.warning("%s: %s", kind, text)
