"""Waiting on the event loop for some state to change, without polling it."""

import asyncio
import contextlib
from collections.abc import Callable


class Notifier:
    """Whoever changes the state calls `notify`. Unlike `asyncio.Condition` it needs no lock, so plain code can."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, timeout_s: float | None = None) -> None:
        """Until the next `notify`, or the timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._event.wait()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """Until the condition holds, or the timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._event.wait()
