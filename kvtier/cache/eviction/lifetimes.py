"""For how long to keep each kind of block, so that a given room yields the most hits. Times are in epochs."""

import itertools
from bisect import bisect_right
from dataclasses import dataclass, field

from kvtier.cache.eviction.survival import AGES, Forecast, Kind

_MIN_GAIN = 0.005  # of the blocks asked for
_MIN_TAIL = 0.02  # of a kind's waiting blocks


@dataclass(slots=True)
class _Step:
    """Keeping a kind from one age to another takes so many blocks of room, and yields so many hits an epoch."""

    start: float
    end: float
    room: float
    hits: float


@dataclass(frozen=True, slots=True)
class Plan:
    lru_life: float = 0.0  # the one lifetime for all kinds that would fill the room
    last_steps: dict[Kind, tuple[_Step, float]] = field(default_factory=dict)  # and the part of its runs that take it

    def bonus(self, kind: Kind, lot: float) -> float:
        """How much longer than under LRU to keep a run that has drawn this lot, from 0 to 1."""
        if kind not in self.last_steps:
            return 0.0
        step, part = self.last_steps[kind]
        return (step.end if lot < part else step.start) - self.lru_life


def plan(forecasts: list[Forecast], room: float, oldest: int) -> Plan:
    """The room goes to the steps that yield most for it. If that promises little more than LRU, the plan is LRU.

    It does not count on ages beyond `oldest`, the greatest seen so far, where forecasts are guesses.
    """
    steps = {forecast.kind: _steps(forecast) for forecast in forecasts}
    lru_life, lru_hits = _lru(list(steps.values()), room)
    seen = bisect_right(AGES, oldest) - 1
    offers = [(kind, step) for kind, own in steps.items() for step in _concave(_worthwhile(own)[:seen])]
    offers.sort(key=lambda offer: offer[1].room / offer[1].hits if offer[1].hits else float("inf"))
    last_steps, hits = {kind: (own[0], 0.0) for kind, own in steps.items()}, 0.0
    for kind, step in offers:
        part = _part(step.room, room)
        last_steps[kind] = step, part
        hits += part * step.hits
        if (room := room - step.room) <= 0:
            break
    gains = hits - lru_hits > _MIN_GAIN * sum(forecast.inflow for forecast in forecasts)
    return Plan(lru_life, last_steps if gains else {})


def _lru(kinds: list[list[_Step]], room: float) -> tuple[float, float]:
    life = hits = 0.0
    for steps in zip(*kinds, strict=True):
        part = _part(wanted := sum(step.room for step in steps), room)
        life += part * (steps[0].end - steps[0].start)
        hits += part * sum(step.hits for step in steps)
        if (room := room - wanted) <= 0:
            break
    return life, hits


def _part(wanted: float, room: float) -> float:
    return 1.0 if wanted <= room else room / wanted


def _steps(forecast: Forecast) -> list[_Step]:
    steps, waiting = [], forecast.inflow
    for (start, end), hazard in zip(itertools.pairwise(AGES), forecast.hazards, strict=True):
        left = waiting * (1 - hazard) ** (end - start)
        # What comes back within the epoch of its use is mostly a hot prefix, which has hardly waited at all.
        steps.append(_Step(start, end, (waiting + left) / 2 * (end - start) if start else left, waiting - left))
        waiting = left
    return steps


def _worthwhile(steps: list[_Step]) -> list[_Step]:
    """Without the ages at which next to nothing is left to come back.

    They would seem free for a kind that always returns. But a block keeps the life that it was once given, even after
    its last return.
    """
    least = _MIN_TAIL * steps[0].room
    tails = itertools.accumulate(step.hits for step in reversed(steps))
    return steps[: sum(tail > least for tail in tails)]


def _concave(steps: list[_Step]) -> list[_Step]:
    """A good age can be reached only through those before it, so it is joined with any that yield less."""
    joined: list[_Step] = []
    for step in steps:
        while joined and step.hits * joined[-1].room > joined[-1].hits * step.room:
            last = joined.pop()
            step = _Step(last.start, step.end, last.room + step.room, last.hits + step.hits)
        joined.append(step)
    return joined
