"""Spreads one tenant's burst of requests over turns of the event loop, so that other tenants' requests pass it."""

import asyncio
import weakref
from collections import deque

_PER_TURN = 8


class _Pacer:
    def __init__(self) -> None:
        self._started: dict[str, int] = {}  # in this turn of the loop
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def enter(self, tenant: str, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None] | None:
        if not self._started:
            loop.call_soon(self._next_turn, loop)
        if (started := self._started.get(tenant, 0)) < _PER_TURN:
            self._started[tenant] = started + 1
            return None
        self._waiting.setdefault(tenant, deque()).append(turn := loop.create_future())
        return turn

    def _next_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._started = dict.fromkeys(self._waiting, 0)
        for tenant, waiting in list(self._waiting.items()):
            while waiting and self._started[tenant] < _PER_TURN:
                if not (turn := waiting.popleft()).cancelled():
                    turn.set_result(None)
                    self._started[tenant] += 1
            if not waiting:
                del self._waiting[tenant]
        if self._started:
            loop.call_soon(self._next_turn, loop)


_pacers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Pacer] = weakref.WeakKeyDictionary()


async def take_turn(tenant: str) -> None:
    """Returns at once, unless eight of the tenant's requests have passed in this turn."""
    loop = asyncio.get_running_loop()
    if turn := (_pacers.get(loop) or _pacers.setdefault(loop, _Pacer())).enter(tenant, loop):
        await turn
