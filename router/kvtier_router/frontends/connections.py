"""Which of a port's connections are busy and for whom, and which to close when there are too many."""

import contextlib
import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from grpc import StatusCode

from kvtier.fairness.shares import has_room
from kvtier.runtime.refusal import Refusal
from kvtier_router.tenancy.limits import RETRY_S

FIRST_REQUEST_S = 10.0  # for a new connection, with its TLS handshake
_OWN_FILES = 256  # left for workers, logs and the files that are reloaded
_FEWEST_CONNECTIONS = 4096


@dataclass(slots=True)
class Connection:
    tenant: str = ""  # of its latest request with a good key
    requests: int = 0  # with a good key, that run now
    active_at: float = field(default_factory=time.monotonic)


class Connections:
    """At most three quarters of `limit` are busy, and only idle ones are closed. So a new caller always gets in."""

    def __init__(self, limit: int = _FEWEST_CONNECTIONS) -> None:
        self.limit = limit
        self.open: dict[Hashable, Connection] = {}
        self.busy = 0
        self._busy_by_tenant: Counter[str] = Counter()

    @contextlib.contextmanager
    def serving(self, key: Hashable, tenant: str) -> Iterator[None]:
        """Around a request with a good key. A connection with several counts for the tenant of the first."""
        connection, counts = self.open.get(key) or Connection(), self._busy_by_tenant
        if not connection.requests:
            if not has_room(counts[tenant], self.busy, len(counts), self.limit // 2, self.limit // 4):
                message = f"this tenant has {counts[tenant]} busy connections, its share of the router's; try later"
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, RETRY_S)
            connection.tenant = tenant
            counts[tenant] += 1
            self.busy += 1
        connection.requests += 1
        try:
            yield
        finally:
            connection.requests -= 1
            if not connection.requests:
                connection.active_at = time.monotonic()
                self.busy -= 1
                counts[connection.tenant] -= 1
                if not counts[connection.tenant]:
                    del counts[connection.tenant]

    def surplus(self) -> list[Hashable]:
        """The longest idle of whoever has most idle ones; callers without a key count as one.

        It names a sixteenth more than needed, so that a flood does not cost a search for each connection.
        """
        if len(self.open) <= self.limit:
            return []
        idle: defaultdict[str, list[Hashable]] = defaultdict(list)
        for key, connection in sorted(self.open.items(), key=lambda item: item[1].active_at):
            if not connection.requests:
                idle[connection.tenant].append(key)
        ranked = [(len(keys) - place, key) for keys in idle.values() for place, key in enumerate(keys)]
        count = len(self.open) - self.limit + self.limit // 16
        return [key for _, key in heapq.nlargest(count, ranked, key=lambda item: item[0])]


def connection_limits(max_requests: int, max_files: int) -> tuple[int, int]:
    """For HTTP and for gRPC, which may exceed its limit by a quarter until its next sweep."""
    wanted, files = max(3 * max_requests, _FEWEST_CONNECTIONS), max(max_files - _OWN_FILES, max_files // 2)
    return min(wanted, files * 5 // 8), min(wanted, files // 4)
