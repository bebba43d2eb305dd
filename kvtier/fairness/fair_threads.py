"""Threads that tenants share by the time that they take, so that one tenant's backlog delays nobody else."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

_Result = TypeVar("_Result")


@dataclass(slots=True)
class _Share:
    used_s: float
    running: int = 0
    waiting: dict[Future[Any], Callable[[], Any]] = field(default_factory=dict)  # oldest first


class FairThreads:
    """A free thread goes to the waiting tenant that has had least time. No tenant holds more than `per_tenant`.

    Threads start with the first calls, so a process may fork before those.
    """

    def __init__(self, name: str, threads: int, per_tenant: int) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._free = threads
        self._per_tenant = per_tenant
        self._lock = threading.Lock()
        self._shares: dict[str, _Share] = {}  # of the tenants with work
        self._level_s = 0.0  # where a tenant joins, so that idle time earns nothing

    async def run(self, tenant: str, work: Callable[[], _Result]) -> _Result:
        """Cancelling drops work that has not begun."""
        future: Future[_Result] = Future()
        with self._lock:
            share = self._shares.get(tenant) or self._shares.setdefault(tenant, _Share(self._level_s))
            share.waiting[future] = work
            self._start_next()
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._lock:
                if share.waiting.pop(future, None):
                    self._drop_if_idle(tenant, share)
            del future  # an error's traceback would keep this frame, and with it a prompt, in a cycle

    def _start_next(self) -> None:
        while self._free:
            ready = [item for item in self._shares.items() if item[1].waiting and item[1].running < self._per_tenant]
            if not ready:
                return
            tenant, share = min(ready, key=lambda item: (item[1].running, item[1].used_s))
            work = share.waiting.pop(future := next(iter(share.waiting)))
            if future.set_running_or_notify_cancel():
                self._free -= 1
                share.running += 1
                self._level_s = max(self._level_s, share.used_s)
                self._executor.submit(self._work, tenant, share, future, work)
            else:
                self._drop_if_idle(tenant, share)

    def _work(self, tenant: str, share: _Share, future: Future[Any], work: Callable[[], Any]) -> None:
        started_at = time.monotonic()
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        del future
        with self._lock:
            self._free += 1
            share.running -= 1
            share.used_s += time.monotonic() - started_at
            self._drop_if_idle(tenant, share)
            self._start_next()

    def _drop_if_idle(self, tenant: str, share: _Share) -> None:
        if not (share.running or share.waiting):
            del self._shares[tenant]
