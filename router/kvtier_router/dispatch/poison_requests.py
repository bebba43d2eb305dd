"""Requests under which workers were lost, remembered so that a client's retries do not start the count afresh."""

from collections import OrderedDict

import xxhash
from msgspec.structs import replace

from kvtier_router.routing.request_state import PreparedRequest

REMEMBER_S = 120.0
_MAX_SUSPECTS = 4096


class PoisonRequests:
    def __init__(self) -> None:
        self._losses: OrderedDict[tuple[str, bytes], tuple[int, float]] = OrderedDict()  # and until when, soonest first

    def losses(self, job: PreparedRequest, now: float) -> int:
        while self._losses and next(iter(self._losses.values()))[1] <= now:
            self._losses.popitem(last=False)
        return self._losses.get(request_digest(job), (0, now))[0] if self._losses else 0

    def blame(self, job: PreparedRequest, losses: int, now: float) -> None:
        """Counts do not add up: equal requests on one worker have lost one worker."""
        name = request_digest(job)
        self._losses[name] = max(losses, self._losses.pop(name, (0, now))[0]), now + REMEMBER_S
        if len(self._losses) > _MAX_SUSPECTS:
            self._losses.popitem(last=False)

    def acquit(self, job: PreparedRequest) -> None:
        if self._losses:
            self._losses.pop(request_digest(job), None)


def request_digest(job: PreparedRequest) -> tuple[str, bytes]:
    """Without the seed, which a retry draws anew."""
    request = job.request
    digest = xxhash.xxh3_128(job.root + job.packed_tokens)
    digest.update(repr((request.grammar, replace(request.sampling, seed=0))).encode())
    return job.tenant.id, digest.digest()
