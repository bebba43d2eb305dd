"""Where the work on a prompt runs when it leaves the event loop: on shared threads, or in children that can be killed.

Both are shared fairly among tenants. Neither uses asyncio's default executor, which reloads keys and tenants.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from grpc import StatusCode

from kvtier.fairness.fair_threads import FairThreads
from kvtier.runtime.killable import ChildFailed, KillableProcess
from kvtier.runtime.refusal import Refusal

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_IDLE_S = 600.0
_RETRY_S = 1.0
_PER_TENANT = min(4, max(2, os.cpu_count() or 1))  # more would take the GIL from the event loop too often

THREADS = FairThreads("prompt", 2 * _PER_TENANT, _PER_TENANT)


@dataclass(frozen=True, slots=True)
class _Idle:
    process: KillableProcess
    setup: tuple[Any, ...]
    since: float


class FairChildren:
    """At most `count` child processes, of which a tenant uses one at a time. Each ends after ten idle minutes."""

    def __init__(self, name: str, count: int, memory_bytes: int) -> None:
        self._name = name
        self._count = count
        self._memory_bytes = memory_bytes
        self._threads = FairThreads(name, count, per_tenant=1)
        self._lock = threading.Lock()
        self._idle: list[_Idle] = []  # the longest first
        self._busy = 0
        self._sweep_due = False

    async def run(
        self, tenant: str, work: Callable[[KillableProcess, Callable[[], bool]], _Result], *setup: Any
    ) -> _Result:
        """`work` runs on a thread. It gets a child that has run `setup`, and a way to ask if its caller has left."""
        left = threading.Event()
        try:
            return await self._threads.run(tenant, lambda: self.run_here(work, left.is_set, *setup))
        finally:
            left.set()

    def run_here(
        self, work: Callable[[KillableProcess, Callable[[], bool]], _Result], abandoned: Callable[[], bool], *setup: Any
    ) -> _Result:
        process = self._take(setup)
        try:
            return work(process, abandoned)
        except ChildFailed as failure:
            log.error("the router's %s process failed: %s", self._name, failure)
            raise Refusal(StatusCode.UNAVAILABLE, f"the router's {self._name} process failed", _RETRY_S) from None
        finally:
            with self._lock:
                self._busy -= 1
                if process.is_running:
                    self._idle.append(_Idle(process, setup, time.monotonic()))
                    self._plan_sweep()

    def _take(self, setup: tuple[Any, ...]) -> KillableProcess:
        with self._lock:
            self._busy += 1
            for index in reversed(range(len(self._idle))):
                if self._idle[index].setup == setup:
                    return self._idle.pop(index).process
            if self._idle and self._busy + len(self._idle) > self._count:
                self._idle.pop(0).process.close()
        return KillableProcess(self._memory_bytes, *setup)

    def _plan_sweep(self) -> None:
        if self._idle and not self._sweep_due:
            self._sweep_due = True
            timer = threading.Timer(self._idle[0].since + _IDLE_S - time.monotonic(), self._sweep)
            timer.daemon = True
            timer.start()

    def _sweep(self) -> None:
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0].since >= _IDLE_S:
                self._idle.pop(0).process.close()
            self._sweep_due = False
            self._plan_sweep()
