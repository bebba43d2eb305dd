"""Counts the workers that died or hung under each request, so that a client's retries do not start from zero."""

from collections import OrderedDict

import xxhash
from msgspec.structs import replace

from kvtier_router.routing.request_state import PreparedRequest

REMEMBER_S = 120.0
_MAX_REMEMBERED = 4096


class PoisonRequests:
    def __init__(self) -> None:
        self._counts: OrderedDict[tuple[str, bytes], tuple[int, float]] = OrderedDict()  # with expiry, soonest first

    def lost_workers(self, prepared: PreparedRequest, now: float) -> int:
        while self._counts and next(iter(self._counts.values()))[1] <= now:
            self._counts.popitem(last=False)
        return self._counts.get(request_digest(prepared), (0, now))[0] if self._counts else 0

    def record(self, prepared: PreparedRequest, lost_workers: int, now: float) -> None:
        """Counts do not add up: equal requests on one worker have lost one worker."""
        name = request_digest(prepared)
        self._counts[name] = max(lost_workers, self._counts.pop(name, (0, now))[0]), now + REMEMBER_S
        if len(self._counts) > _MAX_REMEMBERED:
            self._counts.popitem(last=False)

    def clear(self, prepared: PreparedRequest) -> None:
        if self._counts:
            self._counts.pop(request_digest(prepared), None)


def request_digest(prepared: PreparedRequest) -> tuple[str, bytes]:
    """Identifies a request across retries. So it leaves out the seed, which each retry draws anew."""
    request = prepared.request
    digest = xxhash.xxh3_128(prepared.root + prepared.packed_tokens)
    digest.update(repr((request.grammar, replace(request.sampling, seed=0))).encode())
    return prepared.tenant.id, digest.digest()
