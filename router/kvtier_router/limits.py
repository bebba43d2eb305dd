"""How much one router takes: from each tenant, and in all. Each router counts its own requests."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator

from grpc import StatusCode

from kvtier_router.refusal import Refusal
from kvtier_router.tenants import Tenant

_RETRY_S = 1.0


class Limits:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._total = 0
        self._running: Counter[str] = Counter()
        self._buckets: dict[str, tuple[float, float]] = {}  # requests that a tenant may still send, and as of when

    @contextlib.contextmanager
    def admitted(self, tenant: Tenant, now: float) -> Iterator[None]:
        """A refused request uses up nothing."""
        with self.running(tenant):
            self._spend(tenant, now)
            yield

    @contextlib.contextmanager
    def running(self, tenant: Tenant) -> Iterator[None]:
        if self._running[tenant.id] >= tenant.max_concurrent:
            message = (
                f"this tenant has {self._running[tenant.id]} requests running; its limit is {tenant.max_concurrent}"
            )
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, _RETRY_S)
        if self._total >= self._max_requests:
            message = f"the router has {self._max_requests} requests, its limit; try later"
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, _RETRY_S)
        self._total += 1
        self._running[tenant.id] += 1
        try:
            yield
        finally:
            self._total -= 1
            self._running[tenant.id] -= 1
            if not self._running[tenant.id]:
                del self._running[tenant.id]

    def _spend(self, tenant: Tenant, now: float) -> None:
        """A token bucket that holds one minute's requests."""
        if tenant.requests_per_minute == math.inf:
            return
        size, per_s = max(tenant.requests_per_minute, 1), tenant.requests_per_minute / 60
        left, counted_at = self._buckets.get(tenant.id, (size, now))
        left = min(size, left + (now - counted_at) * per_s)
        if left < 1:
            message = f"this tenant is above its limit of {tenant.requests_per_minute:g} requests a minute"
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, (1 - left) / per_s)
        self._buckets[tenant.id] = left - 1, now
