"""A few slots that callers share fairly, for work whose size is not known before it ends."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator

from grpc import StatusCode

from kvtier.fairness.shares import has_room
from kvtier.runtime.refusal import Refusal
from kvtier_router.tenancy.limits import RETRY_S


class Slots:
    """One caller alone gets half of them, and then waits.

    If all are taken, a caller that has none ends the oldest work of whoever has most, once that is `patience_s` old.
    A caller's only work gets `sole_patience_s`.
    """

    def __init__(
        self, count: int, patience_s: float, max_waiting: float = float("inf"), sole_patience_s: float = 0
    ) -> None:
        self._count = count
        self._patience_s = patience_s
        self._sole_patience_s = max(sole_patience_s, patience_s)
        self._max_waiting = max_waiting  # for one caller
        self._taken = 0
        self._held: dict[str, dict[asyncio.Timeout, float]] = {}  # by caller, with when each was taken
        self._waiting: OrderedDict[str, OrderedDict[asyncio.Timeout, asyncio.Future[None]]] = OrderedDict()
        self._retry: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def held(self, caller: str, timeout_s: float | None) -> AsyncIterator[None]:
        """It raises TimeoutError after `timeout_s` of waiting or of holding, or if another caller needs the slot."""
        async with asyncio.timeout(timeout_s) as work:
            try:
                if caller not in self._waiting and self._has_room(caller):
                    self._take(caller, work)
                else:
                    await self._wait(caller, work)
                    if timeout_s and not work.expired():
                        work.reschedule(asyncio.get_running_loop().time() + timeout_s)
                yield
            finally:
                self._leave(caller, work)

    async def _wait(self, caller: str, work: asyncio.Timeout) -> None:
        if len(self._waiting.get(caller, ())) >= self._max_waiting:
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, "this connection has too many such calls; try later", RETRY_S)
        turn = self._waiting.setdefault(caller, OrderedDict())[work] = asyncio.get_running_loop().create_future()
        self._hand_out()
        await turn

    def _has_room(self, caller: str) -> bool:
        half = self._count // 2
        return has_room(len(self._held.get(caller, ())), self._taken, len(self._held), half, self._count - half)

    def _take(self, caller: str, work: asyncio.Timeout) -> None:
        self._held.setdefault(caller, {})[work] = time.monotonic()
        self._taken += 1

    def _leave(self, caller: str, work: asyncio.Timeout) -> None:
        if self._held.get(caller, {}).pop(work, None) is not None:
            self._taken -= 1
            if not self._held[caller]:
                del self._held[caller]
        elif work in self._waiting.get(caller, ()):
            del self._waiting[caller][work]
            if not self._waiting[caller]:
                del self._waiting[caller]
        self._hand_out()

    def _hand_out(self) -> None:
        """A newcomer goes first, and a caller that has had its turn goes last."""
        while self._waiting:
            idle = (caller for caller in reversed(self._waiting) if caller not in self._held)
            caller = next(idle, None) or min(reversed(self._waiting), key=lambda each: len(self._held[each]))
            if not self._has_room(caller):
                if caller not in self._held:
                    self._end_oldest()
                return
            work, turn = self._waiting[caller].popitem(last=False)
            self._waiting.move_to_end(caller, last=False)
            if not self._waiting[caller]:
                del self._waiting[caller]
            if not turn.done():
                self._take(caller, work)
                turn.set_result(None)

    def _end_oldest(self) -> None:
        most = max(self._held.values(), key=len)
        work, taken_at = next(iter(most.items()))
        patience_s = self._patience_s if len(most) > 1 else self._sole_patience_s
        loop = asyncio.get_running_loop()
        if self._retry:
            self._retry.cancel()
        if (left_s := taken_at + patience_s - time.monotonic()) > 0:
            self._retry = loop.call_later(left_s, self._hand_out)
        elif not work.expired():
            work.reschedule(loop.time())
