"""Long work on the event loop, in stints, so that requests are routed in between."""

import asyncio
import time
import weakref
from collections.abc import Iterator

from kvtier_router.index.index import Index

_LEAST_STINT_S = 0.0005
_LONGEST_STINT_S = 0.005


class TimeSlicer:
    """One stint runs in each pass of the loop, however many jobs wait, and the jobs take turns.

    A stint lasts as long as the rest of the pass did, within bounds: with a fixed length, a busy router would fall
    behind its workers.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._paused_s = 0.0

    async def run(self, steps: Iterator[None]) -> None:
        """Each step must be short. The first runs at once, so a job that never yields never waits."""
        for _ in steps:
            queued_s = time.perf_counter()
            async with self._lock:
                if self._paused_s <= queued_s:  # otherwise the wait for the lock has let the loop run
                    await asyncio.sleep(0)
                self._stint(steps, max(queued_s, self._paused_s))

    def _stint(self, steps: Iterator[None], idle_since_s: float) -> None:
        now_s = time.perf_counter()
        ends_at = now_s + min(max(now_s - idle_since_s, _LEAST_STINT_S), _LONGEST_STINT_S)
        for _ in steps:
            if time.perf_counter() > ends_at:
                break
        self._paused_s = time.perf_counter()


_TURNS: weakref.WeakKeyDictionary[Index, TimeSlicer] = weakref.WeakKeyDictionary()


def turns_of(index: Index) -> TimeSlicer:
    """All connections that feed one index share its turns."""
    return _TURNS.setdefault(index, TimeSlicer())
