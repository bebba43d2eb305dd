"""What one prompt would take on each worker, if it had the worker to itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from kvtier.cache.hit_plan import Span, plan_hit
from kvtier.core.blocks import Peer, Tier
from kvtier.core.costs import Speeds
from kvtier.core.groups import Groups, is_partial
from kvtier.core.keys import Key, reusable_blocks
from kvtier_router.fleet.view import WorkerView
from kvtier_router.index.index import Index, Match, Resume

_SAME_SPEED = 1.25  # a worker that measures within this factor of the median is taken for typical
_DOUBT_S = 60.0  # the half-life of the belief that an idle worker is slow, so that it gets measured again
_UNTRIED_FETCH = 0.2  # of the prefill that it saves
_MEDIAN_OF = 16  # workers
_DEVICE, _HOST, _DISK, _PEER = Tier
_FASTEST = bytes(tiers & -tiers for tiers in range(256))


class Estimate(NamedTuple):
    cached_tokens: int  # with those from the peer
    peer: Peer | None
    load_s: float
    prefill_s: float
    slowness: float  # the worker's time for a prefill, over the typical one


# The tokens at which a worker can resume by itself, how many of those take no load, and the pages to load from each
# tier. Then a peer that takes it further, if any, the pages to fetch, and what that adds to the loads.
_Plan = tuple[int, int, dict[Tier, int], Peer | None, int, dict[Tier, int]]


class Estimator:
    """`sources` are siblings that cannot take the request, but can give their blocks.

    The prompt's partial last block may follow its other `keys`.
    """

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
        self._tail = keys[-1] if keys and is_partial(keys[-1]) else None
        self._all_matches = matches
        self._offers = _offers(everyone, matches)
        self._plans: dict[tuple[Match, bytes], _Plan] = {}  # most workers share their match with others
        self._plans_with_pauses: dict[tuple[Match, bytes, Peer | None], _Plan] = {}

    def longest_kv_blocks(self) -> int:
        return max([match.blocks for match in self._all_matches])

    def estimate(self, worker: WorkerView, match: Match) -> Estimate:
        speeds, own, size = self.speeds, worker.speeds, self.block_size
        ratio = own.prefill_token_s / speeds.prefill_token_s if own.prefill_token_s and speeds.prefill_token_s else 1.0
        slowness = 1.0 if 1 / _SAME_SPEED <= ratio <= _SAME_SPEED else self._slowness(worker, ratio)
        plan: _Plan | None
        if worker.failing_peers.paused_until > self.now:
            plan = self._plan_around_pauses(worker, match)
        elif not (plan := self._plans.get(key := (match, worker.block_format))):
            plan = self._plans[key] = self._plan(worker, match, next(self._sources(worker, match), None))
        cached_tokens, on_device, loads, source, fetched, more_loads = plan
        peer, load_s = None, 0.0
        if loads:
            for tier, pages in loads.items():
                load_s += pages * size * (own.load_token_s(tier) or speeds.load_token_s(tier))
            load_s = min(load_s, speeds.prefill_s(on_device, cached_tokens) * slowness)  # it waits no longer
        if source and worker.peer_address:
            saved_s = speeds.prefill_s(cached_tokens, end := source.blocks * size) * slowness
            fetch_s = fetched * size * (own.peer_token_s or speeds.peer_token_s) or saved_s * _UNTRIED_FETCH
            for tier, pages in more_loads.items():
                fetch_s += pages * size * (own.load_token_s(tier) or speeds.load_token_s(tier))
            if fetch_s <= saved_s:
                cached_tokens, peer, load_s = end, source, load_s + fetch_s
        if self._tail and self.prompt_tokens - cached_tokens < size and not peer and worker.mirror.tiers_of(self._tail):
            cached_tokens = self.prompt_tokens - 1
        prefill_s = speeds.prefill_s(cached_tokens, self.prompt_tokens) * slowness
        return Estimate(cached_tokens, peer, load_s, prefill_s, slowness)

    def _plan_around_pauses(self, worker: WorkerView, match: Match) -> _Plan:
        failing = worker.failing_peers
        sources = () if failing.pauses_all(self.now) else self._sources(worker, match)
        source = next((peer for peer in sources if not failing.is_paused(peer.address, self.now)), None)
        if (key := (match, worker.block_format, source)) not in self._plans_with_pauses:
            self._plans_with_pauses[key] = self._plan(worker, match, source)
        return self._plans_with_pauses[key]

    def _plan(self, worker: WorkerView, match: Match, source: Peer | None) -> _Plan:
        size, present = self.block_size, [(_DEVICE, match.device), (_HOST, match.host), (_DISK, match.disk)]
        if not (resume := match.resume):
            hit = plan_hit(self.prompt_tokens, size, present)
            hit.blocks.pop(_DEVICE, None)
            return (
                hit.tokens,
                match.device * size,
                hit.blocks,
                source,
                source.blocks - match.blocks if source else 0,
                {},
            )
        tokens, loads = resume.blocks * size, _pages_to_load(worker.groups, present, resume, resume.blocks)
        more = _pages_to_load(worker.groups, present, resume, source.blocks) if source else {}
        fetched = more.pop(_PEER, 0)
        more = {tier: more.get(tier, 0) - loads.get(tier, 0) for tier in (_HOST, _DISK)}
        return tokens, 0 if loads else tokens, loads, source, fetched, more

    def _sources(self, worker: WorkerView, match: Match) -> Iterator[Peer]:
        """The peers that can take the worker further, best first. One that may have missed a purge serves nothing."""
        own_blocks = match.resumable
        for blocks, _, _, address, _, source in self._offers:
            if blocks <= own_blocks:
                return
            if source.block_format == worker.block_format and not source.purges.is_withholding:
                yield Peer(address, blocks)

    def _slowness(self, worker: WorkerView, ratio: float) -> float:
        """Noise between equal workers must not outweigh a match."""
        if ratio > _SAME_SPEED and not worker.backlog.requests:
            ratio **= 0.5 ** ((self.now - worker.chosen_at) / _DOUBT_S)
        return 1.0 if 1 / _SAME_SPEED <= ratio <= _SAME_SPEED else ratio


def _pages_to_load(groups: Groups, spine: Sequence[Span], own: Resume, point: int) -> dict[Tier, int]:
    """To resume at the worker's own point, or at a later one with a peer's help. Workers time a page as a block."""
    blocks = plan_hit(point + 1, 1, [*spine, (_PEER, point)]).blocks
    per_block, ahead, fetched, held = 1, point - own.blocks, 0, b""
    for number, group in enumerate(groups):
        if group.kind == "full":
            per_block += 1
            continue
        fetched += min(group.last_blocks, ahead)
        if own.blocks and ahead < group.last_blocks:
            held += own.pages[number][ahead - group.last_blocks :]
    held = held.translate(_FASTEST)
    leaves = ((_HOST, held.count(_HOST)), (_DISK, held.count(_DISK)), (_PEER, fetched))
    return {tier: pages for tier, count in leaves if (pages := count + blocks.get(tier, 0) * per_block)}


def _offers(workers: list[WorkerView], matches: list[Match]) -> list[tuple[int, int, float, str, int, WorkerView]]:
    """Best first: the deepest point that can be served; of equal ones, that with least on disk, then the least busy."""
    offers = [
        (blocks, -match.disk, -worker.chosen_at, worker.peer_address, id(worker), worker)
        for worker, match in zip(workers, matches, strict=True)
        if (blocks := match.resume.stored if match.resume else match.stored) and worker.peer_address
    ]
    return sorted(offers, reverse=True)


def _typical_speeds(workers: Sequence[WorkerView]) -> Speeds:
    """The median of what has been measured."""
    columns = zip(*(astuple(worker.speeds) for worker in workers[:: len(workers) // _MEDIAN_OF + 1]), strict=True)
    measured = [sorted(filter(None, column)) for column in columns]
    return Speeds(*[values[(len(values) - 1) // 2] if values else 0.0 for values in measured])
