"""The room in each environment, and where a block goes. Decisions only.

A chain stays in one environment of each folder as far as room allows, so that losing a file costs some chains and
not a part of all of them. Its blocks take the folders in turn, so that every drive works on its load.
"""

import math
from dataclasses import dataclass

from kvtier.core.units import MIB

_RETRY_S = 30.0
_QUEUE_BYTES = 32 * MIB  # beyond this, an environment with an idle writer is the better place


@dataclass(slots=True)
class EnvironmentUsage:
    free_bytes: int
    queued_bytes: int = 0
    withheld_bytes: int = 0  # within the budget, but not to be had: the disk is full, or free pages are scattered
    writable: bool = True
    retry_at: float = math.inf


class EnvironmentSpace:
    def __init__(self, capacities_bytes: list[int], folders: int) -> None:
        self.all = [EnvironmentUsage(capacity, writable=capacity > 0) for capacity in capacities_bytes]
        self._capacities_bytes = capacities_bytes
        self._folders = folders
        self._now = 0.0

    @property
    def writable(self) -> bool:
        return any(usage.writable for usage in self.all)

    @property
    def left_out(self) -> list[int]:
        return [index for index, capacity in enumerate(self._capacities_bytes) if not capacity]

    @property
    def failed_share(self) -> float:
        """Of the room that the budget allows, the part that takes no writes. Every environment has an equal part."""
        shares = [
            min(usage.withheld_bytes / capacity, 1.0) if usage.writable else 1.0
            for usage, capacity in zip(self.all, self._capacities_bytes, strict=True)
        ]
        return sum(shares) / len(shares)

    def choose(self, parents_environment: int | None, size_bytes: int) -> int | None:
        """None if no environment has room."""
        wanted = None
        if parents_environment is not None:
            wanted = (
                parents_environment - parents_environment % self._folders + (parents_environment + 1) % self._folders
            )

        def drawbacks(index: int) -> tuple[bool, bool, bool, int]:
            usage = self.all[index]
            other_folder = wanted is not None and (index - wanted) % self._folders != 0
            return usage.queued_bytes >= _QUEUE_BYTES, index != wanted, other_folder, -usage.free_bytes

        fitting = (index for index, usage in enumerate(self.all) if usage.writable and usage.free_bytes >= size_bytes)
        return min(fitting, key=drawbacks, default=None)

    def stop_growing(self, environment: int) -> None:
        """For a while it takes a block only in place of another."""
        usage = self.all[environment]
        self.withhold(environment, max(usage.free_bytes + usage.queued_bytes, 0))

    def withhold(self, environment: int, size_bytes: int) -> None:
        usage = self.all[environment]
        usage.free_bytes -= size_bytes
        usage.withheld_bytes += size_bytes
        if usage.writable:
            usage.retry_at = self._now + _RETRY_S

    def pause(self, environment: int) -> None:
        if (usage := self.all[environment]).writable:
            usage.writable, usage.retry_at = False, self._now + _RETRY_S

    def advance(self, now: float) -> None:
        self._now = now
        for usage in self.all:
            if now >= usage.retry_at:
                usage.free_bytes += usage.withheld_bytes
                usage.withheld_bytes, usage.writable, usage.retry_at = 0, True, math.inf
