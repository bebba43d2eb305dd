"""The choice of worker: the least predicted time to first token, plus charges for what it costs other requests.

    cost = wait + load + prefill       the request's own time, at that worker's speeds
         + charge * (load + prefill)   the work that the choice adds to the fleet, at a typical worker's speed
         + stall * prefill             the decodes there that it holds up, while they hold the device pool
         + crowding * prefill          new blocks for a worker that already gets most of them
         - credit * unusable prefill   with groups of layers: KV that is there already, and gets the snapshot it lacks

All in seconds. Without the first charge, a short queue at the holder would have every worker compute the same prefix.
Without the last, a quiet fleet would send all prompts with one system prompt to one worker, and use only its cache.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import xxhash

from kvtier.cache.hit_plan import HitPlan
from kvtier.cache.resume_points import resume_points
from kvtier.core.blocks import Peer
from kvtier.core.costs import Speeds
from kvtier.core.groups import Groups
from kvtier.core.keys import Key
from kvtier_router.fleet.view import EXACT_REQUESTS, Backlog, WorkerView
from kvtier_router.index.index import Index
from kvtier_router.routing.estimates import Estimate, Estimator

_WORK_CHARGE = 2.0
_STALL_CHARGE = 4.0  # on a worker whose device pool and batch are both full
_CROWDING_CHARGE = 0.5
_SNAPSHOT_CREDIT = 1.0
_FAIR_SHARES = 1.5  # of the fleet's recent prefill, before a worker counts as crowded
_AGED_SHARE = 0.1  # of a queue, taken to have waited so long that no cheaper prompt may overtake it

# The cost, the blocks matched (negated), the tie-break, the worker's index in the estimator, and the estimate.
Option = tuple[float, int, float, int, Estimate]


@dataclass(frozen=True, slots=True)
class Choice:
    worker: WorkerView
    cached_tokens: int
    settled_blocks: int
    cost_s: float
    peer: Peer | None = None  # from which the worker is to fetch; its blocks are among `cached_tokens`
    estimator: Estimator | None = None  # this and the options are for explanations
    options: Sequence[Option] = ()
    kv_blocks: int = 0  # with groups: where the prompt parts from the worker's KV
    shared_blocks: int = 0  # and from that of all workers

    def resume_points(self, prompt_tokens: int, block_size: int, breakpoints: Iterable[int] = ()) -> list[int]:
        """With groups, the points that the worker will be able to resume from once it has computed the prompt."""
        if not self.worker.groups:
            return []
        hit, wanted = HitPlan(self.cached_tokens, {}, False), [self.kv_blocks, self.shared_blocks, *breakpoints]
        return [hit.tokens // block_size, *resume_points(prompt_tokens, block_size, hit, wanted)]


# What stands in for `choose` takes the same arguments.
Choose = Callable[[Index, Sequence[WorkerView], list[Key], int, int, str, Sequence[WorkerView]], Choice]


def choose(
    index: Index,
    workers: Sequence[WorkerView],
    keys: list[Key],
    prompt_tokens: int,
    block_size: int,
    hint: str = "",
    sources: Sequence[WorkerView] = (),
) -> Choice:
    """The cheapest worker. A tie goes to the hint's worker, or else to the one chosen longest ago, so prefixes spread.

    `sources` are siblings that cannot take the request, but can give their blocks.
    """
    estimator = Estimator(index, workers, keys, prompt_tokens, block_size, sources)
    crowded = {} if hint else _crowding(workers, estimator.now)
    options: list[Option] = []
    for worker, match in zip(workers, estimator.matches, strict=True):
        estimate = estimator.estimate(worker, match)
        cached_tokens, _, load_s, prefill_s, slowness = estimate
        cost_s = load_s + prefill_s + (load_s + prefill_s / slowness) * _WORK_CHARGE
        cost_s += prefill_s * _CROWDING_CHARGE * crowded.get(worker, 0.0)
        if worker.backlog.requests:
            cost_s += _sharing_s(worker, estimate, prompt_tokens - match.device * block_size, estimator)
        if match.resume and (kv_tokens := match.blocks * block_size) > cached_tokens:
            cost_s -= estimator.speeds.prefill_s(cached_tokens, kv_tokens) * _SNAPSHOT_CREDIT
        options.append((cost_s, -match.blocks, _tie_break(worker, hint), len(options), estimate))
    cost_s, _, _, number, estimate = min(options)
    worker, match = workers[number], estimator.matches[number]
    forks = (match.blocks, estimator.longest_kv_blocks()) if match.resume else ()
    return Choice(worker, estimate.cached_tokens, match.settled, cost_s, estimate.peer, estimator, options, *forks)


def predicted_ttft_s(estimator: Estimator, number: int, estimate: Estimate) -> float:
    """An option's cost, without what is charged for other requests."""
    worker, speeds, own_s = estimator.workers[number], estimator.speeds, estimate.load_s + estimate.prefill_s
    if not (backlog := worker.backlog).requests:
        return own_s
    new_tokens = estimator.prompt_tokens - estimator.matches[number].device * estimator.block_size
    stride, queue_s = _sample_s(worker, estimate, speeds)
    delayed = stride * sum([seconds > estimate.prefill_s for seconds in queue_s]) if speeds.prefill_token_s else 0
    pool_share, _ = _pool_shares(worker, backlog, new_tokens, estimator)
    stall_s = _stall_s(estimate, pool_share, backlog.requests / worker.max_running)
    return own_s + _sharing_s(worker, estimate, new_tokens, estimator) - stall_s - delayed * estimate.prefill_s


def _sharing_s(worker: WorkerView, estimate: Estimate, new_tokens: int, estimator: Estimator) -> float:
    """The time that this request and those already on the worker cost each other."""
    speeds, backlog = estimator.speeds, worker.backlog
    batch_share = backlog.requests / worker.max_running
    pool_share, new_share = _pool_shares(worker, backlog, new_tokens, estimator)
    excess = max(pool_share + new_share - 1, batch_share + 1 / worker.max_running - 1, 0.0)
    room_s = excess * speeds.request_s / 2  # so many must end first, and each is half done
    return room_s + _stall_s(estimate, pool_share, batch_share) + _queue_s(worker, estimate, speeds)


def _pool_shares(worker: WorkerView, backlog: Backlog, new_tokens: int, estimator: Estimator) -> tuple[float, float]:
    """Of the device pool: what the worker's requests hold, and what this one would add."""
    if not worker.groups:
        return backlog.held_tokens / worker.device_tokens, new_tokens / worker.device_tokens
    leaf_tokens = partial(_leaf_tokens, worker.groups, estimator.block_size)
    pool_tokens = worker.device_tokens + leaf_tokens(worker.device_tokens)  # the longest request fills it
    held_tokens = backlog.held_tokens + backlog.requests * leaf_tokens(backlog.held_tokens / backlog.requests)
    return held_tokens / pool_tokens, (new_tokens + leaf_tokens(estimator.prompt_tokens)) / pool_tokens


def _leaf_tokens(groups: Groups, block_size: int, tokens: float) -> float:
    """The room that the windows and states of a request of so many tokens take, in tokens of its other pages."""
    recent = [min(group.last_blocks * block_size, max(tokens, block_size)) for group in groups if group.kind != "full"]
    return sum(recent) / (1 + len(groups) - len(recent))


def _stall_s(estimate: Estimate, pool_share: float, batch_share: float) -> float:
    return estimate.prefill_s * _STALL_CHARGE * min(pool_share, 1) * min(batch_share, 1)


def _queue_s(worker: WorkerView, estimate: Estimate, speeds: Speeds) -> float:
    """The step under way must end. Then, of two prompts, the cheaper goes first and delays the other."""
    backlog, slowness = worker.backlog, estimate.slowness
    decodes_s = backlog.requests * speeds.prefill_token_s * slowness
    if not (backlog.prefills and speeds.prefill_token_s):
        return decodes_s
    stride, queue_s = _sample_s(worker, estimate, speeds)
    start, total_s = backlog.prefills[stride * queue_s.index(min(queue_s))].start, stride * sum(queue_s)
    step_s = speeds.prefill_s(start, start + round(speeds.step_s / speeds.prefill_token_s)) * slowness
    overtaking_s = stride * sum([min(seconds, estimate.prefill_s) for seconds in queue_s])
    return decodes_s + min(step_s, total_s) + overtaking_s + _AGED_SHARE * total_s


def _sample_s(worker: WorkerView, estimate: Estimate, speeds: Speeds) -> tuple[int, list[float]]:
    """A number n, and the prefill time of every nth prompt in the worker's queue."""
    prefills = worker.backlog.prefills
    stride = len(prefills) // EXACT_REQUESTS + 1
    return stride, [speeds.prefill_s(item.start, item.end) * estimate.slowness for item in prefills[::stride]]


def _crowding(workers: Sequence[WorkerView], now: float) -> dict[WorkerView, float]:
    """By how much of the fleet's recent prefill each is above its share. It matters once that fills a device pool."""
    recent = [worker.recent_tokens(now) for worker in workers]
    total = sum(recent)
    fair = total * _FAIR_SHARES / len(workers)
    return {
        worker: (tokens - fair) / total * min(tokens / worker.device_tokens, 1)
        for worker, tokens in zip(workers, recent, strict=True)
        if tokens > fair
    }


def _tie_break(worker: WorkerView, hint: str) -> float:
    """With a hint, rendezvous hashing: every router picks the same worker."""
    return xxhash.xxh3_64_intdigest(f"{hint}/{worker.name}".encode()) if hint else worker.chosen_at
