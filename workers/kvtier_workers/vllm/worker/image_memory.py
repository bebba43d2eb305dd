"""Bounds the processed images of a worker's requests. vLLM keeps a request's tensors from its arrival to its end."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass

from kvtier.core.units import GIB, format_bytes
from kvtier.fairness.shares import ByteShares

_LEAST_BYTES, _MOST_BYTES = GIB, 8 * GIB
_MEMORY_PARTS = 16  # the reserve doubles the limit, and both this process and vLLM's core have each tensor


class ImagesTooLargeError(Exception):
    """No wait would make room for them."""


@dataclass(slots=True, eq=False)
class _Lease:
    number: int
    size_bytes: int
    granted: asyncio.Event


def image_memory_bytes(memory_bytes: int) -> int:
    return min(max(memory_bytes // _MEMORY_PARTS, _LEAST_BYTES), _MOST_BYTES)


class ImageMemory:
    """A request waits for room before its images are processed. The tenant that holds least goes first."""

    def __init__(self, limit_bytes: int) -> None:
        self._shares = ByteShares(limit_bytes)
        self._numbers = itertools.count()
        self._waiting: dict[str, dict[_Lease, None]] = {}  # by tenant, oldest first

    @contextlib.asynccontextmanager
    async def lease(self, tenant: str, size_bytes: int) -> AsyncIterator[None]:
        if size_bytes > (limit_bytes := self._shares.limit_bytes):
            raise ImagesTooLargeError(
                f"the images take {format_bytes(size_bytes)} once processed, and this worker's limit is "
                f"{format_bytes(limit_bytes)}; send fewer or smaller ones"
            )
        lease = _Lease(next(self._numbers), size_bytes, asyncio.Event())
        self._waiting.setdefault(tenant, {})[lease] = None
        try:
            self._grant()
            await lease.granted.wait()
            yield
        finally:
            if lease.granted.is_set():
                self._shares.add(tenant, -size_bytes)
            else:
                self._stop_waiting(tenant, lease)
            self._grant()

    def _grant(self) -> None:
        while due := self._next_due():
            tenant, lease = due
            self._stop_waiting(tenant, lease)
            self._shares.add(tenant, lease.size_bytes)
            lease.granted.set()

    def _next_due(self) -> tuple[str, _Lease] | None:
        held_bytes = self._shares.held_bytes
        oldest = [(tenant, next(iter(leases))) for tenant, leases in self._waiting.items()]
        for tenant, lease in sorted(oldest, key=lambda pair: (held_bytes(pair[0]), pair[1].number)):
            if self._shares.has_room(tenant, lease.size_bytes):
                return tenant, lease
            if not held_bytes(tenant):
                break  # smaller requests could pass it for ever
        return None

    def _stop_waiting(self, tenant: str, lease: _Lease) -> None:
        del self._waiting[tenant][lease]
        if not self._waiting[tenant]:
            del self._waiting[tenant]
