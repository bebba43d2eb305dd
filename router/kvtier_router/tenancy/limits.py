"""Limits on concurrent requests and on their rate, per tenant and in all. Each router counts its own requests."""

import contextlib
import math
from collections.abc import Iterator

from grpc import StatusCode

from kvtier.runtime.refusal import Refusal
from kvtier.runtime.shared_table import Row, SharedTable
from kvtier_router.tenancy.tenants import Tenant

_RETRY_S = 1.0
_MAX_RETRY_S = 86_400.0
_ALL = ""  # no tenant's id
_UNUSED: Row = 0, math.inf, 0  # requests that run; requests that a tenant may still send, and as of when


class RequestLimits:
    """Admits or refuses requests. With `shared`, the processes of a router count together."""

    def __init__(self, max_requests: int, shared: SharedTable | None = None) -> None:
        self._max_requests = max_requests
        self._usage: dict[str, Row] | SharedTable = shared or {}
        self._lock = shared or contextlib.nullcontext()

    def admitted(self, tenant: Tenant, now: float) -> contextlib.AbstractContextManager[None]:
        """Count a request against both the rate and the concurrency limits. A refused one uses up nothing."""
        return self._counted(tenant, now if tenant.requests_per_minute < math.inf else None)

    def running(self, tenant: Tenant) -> contextlib.AbstractContextManager[None]:
        return self._counted(tenant, None)

    @contextlib.contextmanager
    def _counted(self, tenant: Tenant, spend_at: float | None) -> Iterator[None]:
        with self._lock:
            running, left, counted_at = self._usage.get(tenant.id, _UNUSED)
            if running >= tenant.max_concurrent:
                message = f"this tenant has {running:.0f} requests running; its limit is {tenant.max_concurrent}"
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, _RETRY_S)
            if (total := self._usage.get(_ALL, _UNUSED)[0]) >= self._max_requests:
                message = f"the router has {self._max_requests} requests, its limit; try later"
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, _RETRY_S)
            if spend_at is not None:
                now = max(spend_at, counted_at)  # another process may have read the clock later, and come first
                left, counted_at = _spend(tenant.requests_per_minute, left, now - counted_at), now
            self._usage[tenant.id] = running + 1, left, counted_at
            self._usage[_ALL] = total + 1, 0, 0
        try:
            yield
        finally:
            with self._lock:
                self._release(tenant.id)
                self._release(_ALL)

    def _release(self, name: str) -> None:
        running, left, counted_at = self._usage.get(name, _UNUSED)
        if running > 1 or left < math.inf:
            self._usage[name] = running - 1, left, counted_at
        else:
            self._usage.pop(name, None)


def _spend(per_minute: float, left: float, elapsed_s: float) -> float:
    """What is left after one more request, in a token bucket that holds one minute's requests."""
    left = min(max(per_minute, 1), left + elapsed_s * per_minute / 60)
    if left < 1:
        message = f"this tenant is above its limit of {per_minute:g} requests a minute"
        raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, min((1 - left) * 60 / per_minute, _MAX_RETRY_S))
    return left - 1
