"""Runs long work (see `kvtier.core.steps`) on the event loop in slices, so that requests are served in between."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

_SHORTEST_SLICE_S = 0.0005
_LONGEST_SLICE_S = 0.005


class TimeSlicer:
    """One slice runs in each pass of the loop, however many jobs wait, and the jobs take turns.

    A slice lasts as long as the rest of the pass did, within bounds: with a fixed length, a busy router would fall
    behind its workers.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._paused_at = 0.0

    async def run(self, steps: Iterator[bool | None], wait: Callable[[], Awaitable[None]] | None = None) -> Any:
        """Each step must be short. The first runs at once, so a job that never yields never waits.

        After a step that is blocked on some other part, `wait` says when to go on. Returns what the steps return.
        """
        try:
            while True:
                if not (blocked := next(steps)):
                    queued_at = time.perf_counter()
                    async with self._lock:
                        if self._paused_at <= queued_at:  # otherwise the wait for the lock has let the loop run
                            await asyncio.sleep(0)
                        blocked = self._slice(steps, max(queued_at, self._paused_at))
                if blocked:
                    assert wait, "these steps wait for something"
                    await wait()
        except StopIteration as end:
            return end.value

    def _slice(self, steps: Iterator[bool | None], idle_since: float) -> bool | None:
        now = time.perf_counter()
        ends_at = now + min(max(now - idle_since, _SHORTEST_SLICE_S), _LONGEST_SLICE_S)
        try:
            while not (blocked := next(steps)) and time.perf_counter() <= ends_at:
                pass
        finally:
            self._paused_at = time.perf_counter()
        return blocked
