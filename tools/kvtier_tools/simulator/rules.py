"""Other routers' rules, as we read each project's defaults. They see the same index and load as our policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvtier.core.keys import Key
from kvtier_router.fleet.view import WorkerView
from kvtier_router.index.index import Index, Match
from kvtier_router.routing.estimates import Estimator
from kvtier_router.routing.policy import Choice

_LLM_D_PREFILL_TOKENS_PER_S = 15_928


@dataclass(frozen=True, slots=True)
class _Option:
    """One worker, in tokens."""

    worker: WorkerView
    match: Match
    block_size: int
    prompt: int
    requests: int
    queued: int  # not cached, and not yet computed
    active: int  # of all its requests' prompts

    @property
    def matched(self) -> int:
        return self.match.blocks * self.block_size

    @property
    def to_prefill(self) -> int:
        return self.queued + self.prompt - self.matched


# Of options that are equal, each rule takes the first.
_Rule = Callable[[list[_Option]], _Option]


def _longest_match(options: list[_Option]) -> _Option:
    return min(options, key=lambda option: (-option.matched, option.requests))


def _sglang(options: list[_Option]) -> _Option:
    best, idlest = _longest_match(options), min(options, key=lambda option: option.requests)
    most = max(option.requests for option in options)
    unbalanced = most - idlest.requests > 64 and most > 1.5 * idlest.requests
    return idlest if unbalanced or best.matched <= 0.3 * best.prompt else best


def _dynamo(options: list[_Option]) -> _Option:
    def cost(option: _Option) -> float:
        credit = (option.match.device + 0.75 * option.match.host + 0.25 * option.match.disk) * option.block_size
        return option.queued + option.prompt - credit + option.active + option.prompt

    return min(options, key=cost)


def _lmetric(options: list[_Option]) -> _Option:
    return min(options, key=lambda option: option.to_prefill * (option.requests + 1))


def _llm_d(options: list[_Option]) -> _Option:
    sticky = [option for option in options if option.matched >= 0.8 * option.prompt]
    if sticky:
        penalty = min(option.queued for option in sticky) - min(option.queued for option in options)
        options = options if penalty > 18 * _LLM_D_PREFILL_TOKENS_PER_S else sticky
    return min(options, key=lambda option: option.to_prefill)


RULES: dict[str, _Rule] = {
    "round-robin": lambda options: options[0],
    "longest-match": _longest_match,
    "sglang": _sglang,
    "dynamo": _dynamo,
    "llm-d": _llm_d,
    "lmetric": _lmetric,
}


def choose_by_rule(
    name: str, index: Index, workers: Sequence[WorkerView], keys: list[Key], prompt_tokens: int, block_size: int
) -> Choice:
    """Ties go to the worker chosen longest ago. Where workers fetch from peers, the chosen one is told of the best."""
    estimator = Estimator(index, workers, keys, prompt_tokens, block_size)
    options = []
    for worker, match in zip(workers, estimator.matches, strict=True):
        load = worker.load()
        queued, active = sum(item.end - item.start for item in load), sum(item.end for item in load)
        options.append(_Option(worker, match, block_size, prompt_tokens, len(load), queued, active))
    best = RULES[name](sorted(options, key=lambda option: option.worker.chosen_at))
    estimate = estimator.estimate(best.worker, best.match)
    return Choice(best.worker, estimate.cached_tokens, best.match.settled, 0.0, estimate.peer)
