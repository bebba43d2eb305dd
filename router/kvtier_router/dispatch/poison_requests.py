"""Requests under which workers were lost, remembered so that a client's retries do not start the count afresh."""

from collections import OrderedDict

import xxhash
from msgspec.structs import replace

from kvtier_router.routing.request_state import PreparedRequest

REMEMBER_S = 120.0
_MAX_REMEMBERED = 4096


class PoisonRequests:
    def __init__(self) -> None:
        self._lost_workers: OrderedDict[tuple[str, bytes], tuple[int, float]] = (
            OrderedDict()
        )  # and until when, soonest first

    def lost_workers(self, prepared: PreparedRequest, now: float) -> int:
        while self._lost_workers and next(iter(self._lost_workers.values()))[1] <= now:
            self._lost_workers.popitem(last=False)
        return self._lost_workers.get(request_digest(prepared), (0, now))[0] if self._lost_workers else 0

    def record(self, prepared: PreparedRequest, lost_workers: int, now: float) -> None:
        """Counts do not add up: equal requests on one worker have lost one worker."""
        name = request_digest(prepared)
        self._lost_workers[name] = max(lost_workers, self._lost_workers.pop(name, (0, now))[0]), now + REMEMBER_S
        if len(self._lost_workers) > _MAX_REMEMBERED:
            self._lost_workers.popitem(last=False)

    def clear(self, prepared: PreparedRequest) -> None:
        if self._lost_workers:
            self._lost_workers.pop(request_digest(prepared), None)


def request_digest(prepared: PreparedRequest) -> tuple[str, bytes]:
    """Without the seed, which a retry draws anew."""
    request = prepared.request
    digest = xxhash.xxh3_128(prepared.root + prepared.packed_tokens)
    digest.update(repr((request.grammar, replace(request.sampling, seed=0))).encode())
    return prepared.tenant.id, digest.digest()
