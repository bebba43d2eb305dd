"""Limits on concurrent requests, on their memory and on their rate. Each router counts its own requests."""

import contextlib
import math
from collections.abc import Iterator

from grpc import StatusCode

from kvtier.core.units import MIB, format_bytes
from kvtier.fairness.shares import has_room
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.runtime.shared_table import Row, SharedTable
from kvtier_router.tenancy.tenants import Tenant

RETRY_S = 1.0
_MAX_RETRY_S = 86_400.0
_STEP_BYTES = 16 * 1024  # memory is counted in whole steps, so a small request needs no count
_ALL = ""  # no tenant's id
_MEMORY = "memory of "  # starts no tenant's id
_NOTHING: Row = 0, 0, 0  # in the row of all: what is held, and by how many tenants
_UNUSED: Row = 0, math.inf, 0  # in a tenant's row: what it holds; requests that it may still send, and as of when


class RequestLimits:
    """Admits or refuses requests. With `shared`, the processes of a router count together."""

    def __init__(self, max_requests: int, shared: SharedTable | None = None, memory_bytes: int = 256 * MIB) -> None:
        self._max_requests = max_requests
        self.memory_bytes = memory_bytes
        self._usage: dict[str, Row] | SharedTable = shared or {}
        self._lock = shared or contextlib.nullcontext()

    def admitted(self, tenant: Tenant, now: float, *, spend: bool = True) -> contextlib.AbstractContextManager[None]:
        """Hold a request to both the rate and the concurrency limits. A refused one uses up nothing."""
        return self._counted(tenant, now if tenant.requests_per_minute < math.inf else None, spend)

    def running(self, tenant: Tenant) -> contextlib.AbstractContextManager[None]:
        return self._counted(tenant, None, False)

    def memory(self, holder: str) -> "MemoryLease":
        return MemoryLease(self, holder)

    def change_memory(self, holder: str, more_bytes: int) -> None:
        with self._lock:
            if more_bytes > 0 and not self._has_room(_MEMORY, holder, self.memory_bytes, more_bytes):
                message = (
                    f"the router's {format_bytes(self.memory_bytes)} for requests are full, and this tenant has "
                    "its share of them; send fewer large requests at once"
                )
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, RETRY_S)
            self._add(_MEMORY, holder, more_bytes)

    @contextlib.contextmanager
    def _counted(self, tenant: Tenant, now: float | None, spend: bool) -> Iterator[None]:
        with self._lock:
            running, left, counted_at = self._usage.get(tenant.id, _UNUSED)
            if running >= tenant.max_concurrent:
                message = f"this tenant has {running:.0f} requests running; its limit is {tenant.max_concurrent}"
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, RETRY_S)
            if not self._has_room("", tenant.id, self._max_requests, 1):
                message = (
                    f"the router has {self._max_requests} requests, its limit, and this tenant has {running:.0f} "
                    "of them; try later"
                )
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, RETRY_S)
            if now is not None:
                now = max(now, counted_at)  # another process may have read the clock later, and come first
                left = _spend(tenant.requests_per_minute, left, now - counted_at)
                if spend:
                    self._usage[tenant.id] = running, left, now
            self._add("", tenant.id, 1)
        try:
            yield
        finally:
            with self._lock:
                self._add("", tenant.id, -1)

    def _has_room(self, kind: str, holder: str, limit: int, more: int) -> bool:
        total, holders, _ = self._usage.get(kind + _ALL, _NOTHING)
        return total + more <= limit or has_room(
            self._usage.get(kind + holder, _UNUSED)[0], total, holders, limit, limit, more
        )

    def _add(self, kind: str, holder: str, more: int) -> None:
        held, left, counted_at = self._usage.get(kind + holder, _UNUSED)
        total, holders, _ = self._usage.get(kind + _ALL, _NOTHING)
        self._usage[kind + _ALL] = total + more, holders + (held + more > 0) - (held > 0), 0
        if held + more > 0 or left < math.inf:
            self._usage[kind + holder] = held + more, left, counted_at
        else:
            self._usage.pop(kind + holder, None)


class MemoryLease:
    """One request's part of the router's memory, until the end of `with`."""

    def __init__(self, limits: RequestLimits, holder: str) -> None:
        self.holder = holder
        self._limits = limits
        self.size_bytes = 0

    def __enter__(self) -> "MemoryLease":
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def resize(self, size_bytes: int) -> None:
        """It refuses if there is no room to grow."""
        if more_steps := size_bytes // _STEP_BYTES - self.size_bytes // _STEP_BYTES:
            if size_bytes > (limit := self._limits.memory_bytes):
                raise invalid(f"the request needs more than the router's {format_bytes(limit)} for requests; split it")
            self._limits.change_memory(self.holder, more_steps * _STEP_BYTES)
        self.size_bytes = size_bytes


def _spend(per_minute: float, left: float, elapsed_s: float) -> float:
    """What is left after one more request, in a token bucket that holds one minute's requests."""
    left = min(max(per_minute, 1), left + elapsed_s * per_minute / 60)
    if left < 1:
        message = f"this tenant is above its limit of {per_minute:g} requests a minute"
        raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, min((1 - left) * 60 / per_minute, _MAX_RETRY_S))
    return left - 1
