"""What the processes of a router have in shared memory. It is made before they are forked."""

import mmap
import time

from kvtier.runtime.shared_table import SharedTable
from kvtier_router.dispatch.poison_requests import REMEMBER_S, Digest, PoisonRequests, request_digest
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.routing.request_state import PreparedRequest
from kvtier_router.settings import RouterSettings
from kvtier_router.tenancy.limits import RequestLimits

SILENT_S = 10.0
_TENANT_SLOTS = 1 << 19  # so that even with 100,000 tenants, none loses its row to another
_POISON_SLOTS = 4096


class SharedState:
    def __init__(self, settings: RouterSettings) -> None:
        self.limits = RequestLimits(settings.max_requests, SharedTable(_TENANT_SLOTS), settings.request_memory_bytes)
        self.poison_requests = SharedPoisonRequests()
        self.serving = _numbers(settings.processes, 0)  # workers, as each process sees them
        self.heartbeats = _numbers(settings.processes, time.monotonic())


def _numbers(count: int, value: float) -> "memoryview[float]":
    numbers = memoryview(mmap.mmap(-1, 8 * count)).cast("d")
    for index in range(count):
        numbers[index] = value
    return numbers


class Health:
    """The health of the whole router, as the process with that number sees it. The primary is number 1."""

    def __init__(self, shared: SharedState, number: int, fleet: Fleet) -> None:
        self._shared = shared
        self._index = number - 1
        self._fleet = fleet

    @property
    def serving(self) -> int:
        """The fewest workers that any process has. Reading it is also this process's heartbeat."""
        self._shared.serving[self._index] = self._fleet.serving
        self._shared.heartbeats[self._index] = time.monotonic()
        return 0 if self.silent() else int(min(self._shared.serving))

    @property
    def draining(self) -> int:
        return self._fleet.draining

    def silent(self) -> list[int]:
        """The numbers of the processes that have had no heartbeat for `SILENT_S`."""
        since = time.monotonic() - SILENT_S
        return [index + 1 for index, at in enumerate(self._shared.heartbeats) if at < since and index != self._index]


class SharedPoisonRequests(PoisonRequests):
    """The same counts in shared memory, since a client's retry may reach another process."""

    def __init__(self) -> None:
        self._table = SharedTable(_POISON_SLOTS)

    def lost_workers(self, prepared: PreparedRequest, now: float) -> int:
        name = str(request_digest(prepared))
        with self._table:
            return self._remembered(name, now)

    def record(self, prepared: PreparedRequest, lost_workers: int, now: float) -> None:
        name = str(request_digest(prepared))
        with self._table:
            self._table[name] = max(lost_workers, self._remembered(name, now)), now + REMEMBER_S, 0

    def add_loss(self, name: Digest, now: float) -> None:
        with self._table:
            self._table[str(name)] = self._remembered(str(name), now) + 1, now + REMEMBER_S, 0

    def clear(self, prepared: PreparedRequest) -> None:
        name = str(request_digest(prepared))
        with self._table:
            self._table.pop(name, None)

    def _remembered(self, name: str, now: float) -> int:
        lost_workers, until, _ = self._table.get(name, (0, 0, 0))
        return int(lost_workers) if until > now else 0
