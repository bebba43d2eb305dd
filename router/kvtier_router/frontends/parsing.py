"""Where a request is parsed: on the event loop if that is quick, and otherwise on threads that tenants share."""

import time
from collections.abc import Callable
from typing import TypeVar

from grpc import StatusCode

from kvtier.fairness.fair_threads import FairThreads
from kvtier.runtime.refusal import Refusal
from kvtier_router.tenancy.limits import RETRY_S, MemoryLease
from kvtier_router.tenancy.tally import tallying

_Result = TypeVar("_Result")

MAX_WAIT_S = 10.0
_LOOP_SHARE = 0.25  # of the event loop's time, that one tenant's parsing may take
_LOOP_AHEAD_S = 0.1
_MAX_DEBTORS = 4096
_LONG_S = 0.05


class Parsing:
    """What a parser builds is counted only afterwards, so at most two large requests are parsed at once."""

    def __init__(self) -> None:
        self._threads = FairThreads("parsing", 2, per_tenant=1)
        self._paid_at: dict[str, float] = {}  # when a tenant has made up for its time on the event loop
        self._rested_at: dict[str, float] = {}

    async def parse(self, memory: MemoryLease, parse: Callable[[], _Result], *, is_small: bool) -> _Result:
        """`memory` then holds what the result takes."""

        def counted() -> tuple[_Result, int]:
            with tallying() as tally:
                return parse(), tally.memory_bytes

        result, size_bytes = await self.run(memory.holder, counted, is_small=is_small)
        memory.resize(size_bytes)
        return result

    async def run(self, tenant: str, work: Callable[[], _Result], *, is_small: bool) -> _Result:
        started_at = time.monotonic()
        paid_at = max(self._paid_at.get(tenant, 0.0), started_at)
        if not is_small or paid_at > started_at + _LOOP_AHEAD_S:
            return await self._threads.run(tenant, lambda: self._after_rest(tenant, work, started_at))
        try:
            return work()
        finally:
            if len(self._paid_at) >= _MAX_DEBTORS:
                self._paid_at = {name: at for name, at in self._paid_at.items() if at > started_at}
            self._paid_at[tenant] = paid_at + (time.monotonic() - started_at) / _LOOP_SHARE

    def _after_rest(self, tenant: str, work: Callable[[], _Result], queued_at: float) -> _Result:
        """A parser keeps the GIL until it is done. So after a long one, the event loop gets as much time again."""
        if time.monotonic() > queued_at + MAX_WAIT_S:
            message = f"this tenant's large requests wait over {MAX_WAIT_S:g} s to be parsed; send fewer at once"
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, RETRY_S)
        if (rest_s := self._rested_at.pop(tenant, 0.0) - time.monotonic()) > 0:
            time.sleep(rest_s)
        started_s = time.thread_time()
        try:
            return work()
        finally:
            if (took_s := time.thread_time() - started_s) > _LONG_S:
                self._rested_at[tenant] = time.monotonic() + took_s
