"""A cache of values computed from prompts, kept separately for each tenant, and bounded in bytes and idle time."""

import heapq
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

MAX_IDLE_S = 600.0
_SWEEP_S = 30.0
_SWEEP_STEPS, _SWEEP_PAUSE_S = 1000, 0.001  # the event loop takes the lock too, so a sweep holds it only briefly
_ENTRY_BYTES = 320  # what an entry takes besides its text and its value
_TENANT_BYTES = 600
_LOW_WATER = 0.99  # ranking the tenants is not worth it for a single entry
_MAX_ENTRY_SHARE = 1 / 16

_V = TypeVar("_V", bound=Sized)


class Epoch:
    """A tenant's time between two purges. A request that outlasts the one that it came in adds nothing to a cache."""

    has_ended = False


class Epochs:
    """Each tenant's present epoch, for as long as a request holds it."""

    def __init__(self) -> None:
        self._present: WeakValueDictionary[str, Epoch] = WeakValueDictionary()

    def of(self, tenant: str) -> Epoch:
        return self._present.get(tenant) or self._present.setdefault(tenant, Epoch())

    def end(self, tenant: str | None) -> None:
        """A tenant's, or with None all. Call it before the caches are cleared, or a thread could add in between."""
        for name in list(self._present) if tenant is None else [tenant]:
            if epoch := self._present.pop(name, None):
                epoch.has_ended = True


@dataclass(frozen=True, slots=True, repr=False)
class CachePartition:
    """Where a request's entries go. A tenant has a scope for each `cache_salt`, so room is shared out by tenant."""

    scope: bytes  # entries are found only within it; the empty one holds nothing
    tenant: str
    epoch: Epoch | None = None  # without one, a purge does not stop it

    @property
    def is_writable(self) -> bool:
        return bool(self.scope) and not (self.epoch and self.epoch.has_ended)

    def tagged(self, tag: bytes) -> "CachePartition":
        """For another kind of entry, under the same rules."""
        return CachePartition(self.scope and self.scope + tag, self.tenant, self.epoch)


@dataclass(slots=True)
class _Entry:
    key: tuple[bytes, str]  # scope and text; renewing by this very object spares a comparison of texts
    value: Any
    used_at: float
    size_bytes: int


@dataclass(slots=True)
class _TenantEntries:
    entries: OrderedDict[tuple[bytes, str], _Entry] = field(default_factory=OrderedDict)  # least recently used first
    size_bytes: int = _TENANT_BYTES


class TenantCache(Generic[_V]):
    """A thread-safe LRU cache. When it is full, the tenant that holds most loses entries first."""

    def __init__(self, budget_bytes: int, clock: Callable[[], float] = monotonic, unit_bytes: int = 1) -> None:
        self._unit_bytes = unit_bytes  # of a value's length
        self._budget_bytes = budget_bytes
        self._clock = clock
        self._lock = threading.Lock()
        self._tenants: dict[str, _TenantEntries] = {}
        self._sweep_due = False
        self.size_bytes = 0

    def get(self, partition: CachePartition, texts: Sequence[str]) -> list[_V | None]:
        found: list[_V | None] = [None] * len(texts)
        with self._lock:
            if held := self._tenants.get(partition.tenant):
                now = self._clock()
                for index, text in enumerate(texts):
                    if (entry := held.entries.get((partition.scope, text))) and now - entry.used_at < MAX_IDLE_S:
                        entry.used_at = now
                        held.entries.move_to_end(entry.key)
                        found[index] = entry.value
        return found

    def put(self, partition: CachePartition, items: Iterable[tuple[str, _V]]) -> None:
        with self._lock:
            if not partition.is_writable:
                return
            now = self._clock()
            for text, value in items:
                size_bytes = sys.getsizeof(text) + len(value) * self._unit_bytes + _ENTRY_BYTES
                if size_bytes <= self._budget_bytes * _MAX_ENTRY_SHARE:
                    self._add(partition.tenant, _Entry((partition.scope, text), value, now, size_bytes))
            if self.size_bytes > self._budget_bytes:
                self._make_room()
            self._plan_sweep()

    def clear(self, tenant: str | None) -> None:
        """Drop a tenant's entries, or with None all."""
        with self._lock:
            for name in list(self._tenants) if tenant is None else self._tenants.keys() & {tenant}:
                self.size_bytes -= self._tenants.pop(name).size_bytes

    def sweep(self) -> None:
        """Drop what would expire before the next sweep. A timer calls this while anything is held."""
        with self._lock:
            oldest, tenants = self._clock() - MAX_IDLE_S + _SWEEP_S, list(self._tenants)
        while tenants:
            with self._lock:
                self._sweep_some(tenants, oldest)
            if tenants:
                sleep(_SWEEP_PAUSE_S)
        with self._lock:
            self._sweep_due = False
            self._plan_sweep()

    def _sweep_some(self, tenants: list[str], oldest: float) -> None:
        """Those that are done are taken off `tenants`."""
        for _ in range(_SWEEP_STEPS):
            if not tenants:
                return
            held = self._tenants.get(tenants[-1])
            if held and next(iter(held.entries.values())).used_at <= oldest:
                self._drop_oldest(tenants[-1])
            else:
                tenants.pop()

    def _plan_sweep(self) -> None:
        if self._tenants and not self._sweep_due:
            self._sweep_due = True
            timer = threading.Timer(_SWEEP_S, self.sweep)
            timer.daemon = True
            timer.start()

    def _add(self, tenant: str, entry: _Entry) -> None:
        if (held := self._tenants.get(tenant)) is None:
            held = self._tenants[tenant] = _TenantEntries()
            self.size_bytes += held.size_bytes
        earlier = held.entries.pop(entry.key, None)
        size_bytes = entry.size_bytes - (earlier.size_bytes if earlier else 0)
        held.entries[entry.key] = entry
        held.size_bytes += size_bytes
        self.size_bytes += size_bytes

    def _make_room(self) -> None:
        largest = [(-held.size_bytes, tenant) for tenant, held in self._tenants.items()]
        heapq.heapify(largest)
        while self.size_bytes > self._budget_bytes * _LOW_WATER:
            _, tenant = heapq.heappop(largest)
            self._drop_oldest(tenant)
            if held := self._tenants.get(tenant):
                heapq.heappush(largest, (-held.size_bytes, tenant))

    def _drop_oldest(self, tenant: str) -> None:
        held = self._tenants[tenant]
        size_bytes = held.entries.popitem(last=False)[1].size_bytes
        held.size_bytes -= size_bytes
        self.size_bytes -= size_bytes
        if not held.entries:
            self.size_bytes -= self._tenants.pop(tenant).size_bytes


def partition_for(
    max_age_s: float, scope: bytes, tenant: str, now: float, epoch: Epoch | None = None
) -> CachePartition:
    """A partition whose entries are gone within `max_age_s`: its scope changes early enough for them to idle out."""
    period_s = max_age_s - MAX_IDLE_S
    return CachePartition(scope + b"%d" % (now // period_s) if period_s > 0 else b"", tenant, epoch)
