"""What one prompt would take on each worker, if it had the worker to itself."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from kvtier.cache.hit_plan import HitPlan, plan_hit
from kvtier.core.blocks import Peer, Tier
from kvtier.core.costs import Speeds
from kvtier.core.keys import Key, reusable_blocks
from kvtier_router.fleet.view import WorkerView
from kvtier_router.index.index import Index, Match

_SAME_SPEED = 1.25  # a worker that measures within this factor of the median is taken for typical
_DOUBT_S = 60.0  # the half-life of the belief that an idle worker is slow, so that it gets measured again
_UNTRIED_FETCH = 0.2  # of the prefill that it saves
_MEDIAN_OF = 16  # workers


class Estimate(NamedTuple):
    cached_tokens: int  # with those from the peer
    peer: Peer | None
    load_s: float
    prefill_s: float
    slowness: float  # the worker's time for a prefill, over the typical one


class Estimator:
    """`sources` are siblings that cannot take the request, but can give their blocks."""

    def __init__(
        self,
        index: Index,
        workers: Sequence[WorkerView],
        keys: list[Key],
        prompt_tokens: int,
        block_size: int,
        sources: Sequence[WorkerView] = (),
    ) -> None:
        everyone = [*workers, *sources]
        matches = index.match([w.mirror for w in everyone], keys[: reusable_blocks(prompt_tokens, block_size)])
        self.workers = workers
        self.matches = matches[: len(workers)]
        self.speeds = _typical_speeds(workers)
        self.now = max([worker.chosen_at for worker in workers])
        self.prompt_tokens = prompt_tokens
        self.block_size = block_size
        self._sources = _best_sources(everyone, matches)
        self._hits: dict[tuple[Match, bytes], tuple[HitPlan, int]] = {}  # most workers share their match with others

    def estimate(self, worker: WorkerView, match: Match) -> Estimate:
        speeds, own, size, slowness = self.speeds, worker.speeds, self.block_size, self._slowness(worker)
        hit, end = self._hits.get((match, worker.block_format)) or self._plan(match, worker.block_format)
        cached_tokens, peer, load_s = hit.tokens, None, 0.0
        if (on_device := match.device * size) < cached_tokens:
            for tier, blocks in hit.blocks.items():
                load_s += blocks * size * (own.load_token_s(tier) or speeds.load_token_s(tier))
            load_s = min(load_s, speeds.prefill_s(on_device, cached_tokens) * slowness)  # it waits no longer
        if end > cached_tokens and worker.peer_address:
            saved_s = speeds.prefill_s(cached_tokens, end) * slowness
            fetch_s = (end - cached_tokens) * (own.peer_token_s or speeds.peer_token_s) or saved_s * _UNTRIED_FETCH
            if fetch_s <= saved_s:
                cached_tokens, peer, load_s = end, self._sources[worker.block_format], load_s + fetch_s
        prefill_s = speeds.prefill_s(cached_tokens, self.prompt_tokens) * slowness
        return Estimate(cached_tokens, peer, load_s, prefill_s, slowness)

    def _plan(self, match: Match, block_format: bytes) -> tuple[HitPlan, int]:
        """A worker's own hit, and the tokens that it would have with the best peer's blocks too."""
        present = [(Tier.DEVICE, match.device), (Tier.HOST, match.host), (Tier.DISK, match.disk)]
        own = with_peer = plan_hit(self.prompt_tokens, self.block_size, present)
        if (source := self._sources.get(block_format)) and (more := source.blocks - match.blocks) > 0:
            with_peer = plan_hit(self.prompt_tokens, self.block_size, [*present, (Tier.PEER, more)])
        self._hits[match, block_format] = own, with_peer.tokens
        return own, with_peer.tokens

    def _slowness(self, worker: WorkerView) -> float:
        """Noise between equal workers must not outweigh a match."""
        if not (worker.speeds.prefill_token_s and self.speeds.prefill_token_s):
            return 1.0
        ratio = worker.speeds.prefill_token_s / self.speeds.prefill_token_s
        if ratio > _SAME_SPEED and not worker.backlog.requests:
            ratio **= 0.5 ** ((self.now - worker.chosen_at) / _DOUBT_S)
        return 1.0 if 1 / _SAME_SPEED <= ratio <= _SAME_SPEED else ratio


def _best_sources(workers: list[WorkerView], matches: list[Match]) -> dict[bytes, Peer]:
    """By block format, the longest stored match; of equal ones, that with least on disk, and then the least busy."""
    offers = [
        (match.stored, -match.disk, -worker.chosen_at, worker.peer_address, worker.block_format)
        for worker, match in zip(workers, matches, strict=True)
        if match.stored and worker.peer_address
    ]
    best = {offer[-1]: offer for offer in sorted(offers)}
    return {block_format: Peer(address, blocks) for blocks, _, _, address, block_format in best.values()}


def _typical_speeds(workers: Sequence[WorkerView]) -> Speeds:
    """The median of what has been measured."""
    columns = zip(*(astuple(worker.speeds) for worker in workers[:: len(workers) // _MEDIAN_OF + 1]), strict=True)
    return Speeds(*(statistics.median_low([value for value in column if value] or [0.0]) for column in columns))
