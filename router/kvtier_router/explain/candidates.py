"""The workers that were compared for a request, as `kvtier admin explain` and `lookup` show them."""

import heapq
from collections.abc import Sequence

from msgspec import Struct

from kvtier.v1 import admin_pb2 as admin
from kvtier.v1 import inference_pb2 as inference
from kvtier_router.fleet.view import WorkerView
from kvtier_router.index.index import Match
from kvtier_router.routing.policy import Choice, Option, predicted_ttft_s

_CHEAPEST = 5
_LONGEST = 3


class Candidate(Struct, frozen=True, array_like=True, gc=False):
    """What one worker can resume from, in tokens by tier, and its predicted times, if it takes requests."""

    worker: str
    requests: int
    device: int
    host: int
    disk: int
    unusable: int  # past those, KV without a snapshot
    peer: int = 0
    ttft_s: float = 0.0
    cost_s: float = 0.0
    chosen: bool = False

    @property
    def held_tokens(self) -> int:
        return self.device + self.host + self.disk

    def message(self) -> admin.Candidate:
        return admin.Candidate(
            worker=self.worker,
            chosen=self.chosen,
            match=inference.TierTokens(device=self.device, host=self.host, disk=self.disk, peer=self.peer),
            predicted_ttft_ms=round(self.ttft_s * 1000, 3),
            cost_ms=round(self.cost_s * 1000, 3),
            requests=self.requests,
            unusable_tokens=self.unusable,
        )


def candidates_of(choice: Choice, options: Sequence[Option]) -> list[Candidate]:
    """Call it before the request counts as load."""
    assert choice.estimator
    estimator, candidates = choice.estimator, []
    for cost_s, _, _, number, estimate in options:
        worker, match, size = estimator.workers[number], estimator.matches[number], estimator.block_size
        tokens = *_tokens(match, size), (estimate.peer.blocks - match.resumable) * size if estimate.peer else 0
        ttft_s = predicted_ttft_s(estimator, number, estimate)
        candidates.append(
            Candidate(worker.name, worker.backlog.requests, *tokens, ttft_s, cost_s, worker is choice.worker)
        )
    return candidates


def shortlist(options: Sequence[Option]) -> list[Option]:
    """The options by cost. Of a large fleet, only the cheapest and those with the longest match are kept."""
    ranked = sorted(options)
    if len(ranked) <= _CHEAPEST + _LONGEST:
        return ranked
    return ranked[:_CHEAPEST] + sorted(heapq.nsmallest(_LONGEST, ranked[_CHEAPEST:], key=lambda option: option[1]))


def unavailable(worker: WorkerView, match: Match, block_size: int) -> Candidate:
    return Candidate(worker.name, worker.backlog.requests, *_tokens(match, block_size))


def _tokens(match: Match, size: int) -> tuple[int, int, int, int]:
    """On the device, on the host, on disk, and unusable."""
    device, host, disk = match.device, match.host, match.disk
    if not match.resume:
        return device * size, host * size, disk * size, 0
    point = match.resume.blocks
    on_device, in_memory = min(device, point), min(device + host, point)
    return on_device * size, (in_memory - on_device) * size, (point - in_memory) * size, (match.blocks - point) * size
