"""How likely each kind of block is to be reused at each age: a life table, with ages in epochs.

A block waits from its use until it is reused, forgotten or past the horizon. So one that has not come back yet is
evidence only about the ages that it has reached. The blocks of a run come back together, so evidence is in runs.
"""

import itertools
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from operator import mul
from typing import NamedTuple

EPOCHS_PER_TURNOVER = 16
HORIZON_EPOCHS = 16 * EPOCHS_PER_TURNOVER
AGES = sorted({0, *(round(2 ** (step / 2)) for step in range(2 * HORIZON_EPOCHS.bit_length() - 1))})  # buckets' edges

_BUCKETS = [bisect_right(AGES, age) - 1 for age in range(HORIZON_EPOCHS)]
_PRIOR_HAZARDS = [0.1 / end for end in AGES[1:]]  # no time scale: as much comes back in each doubling of age
_PRIOR_REUSES = 4
_NEIGHBOUR_WEIGHT = 0.5
# Evidence is halved once both have passed: so many epochs, and so many runs of its kind.
_HALF_LIFE_EPOCHS = 2 * EPOCHS_PER_TURNOVER
_HALF_LIFE_RUNS = 256


class Kind(NamedTuple):
    returns: int  # in powers of two
    is_new: bool
    new_blocks: int  # of the whole request, in powers of two


@dataclass(frozen=True, slots=True)
class Forecast:
    kind: Kind
    inflow: float  # blocks an epoch
    hazards: list[float]  # by bucket, the chance that a waiting block is reused within an epoch


@dataclass(slots=True)
class _Counts:
    runs: int = 0  # since the last fading
    inflow: float = 0.0  # blocks; it fades at one pace for all kinds
    blocks: float = 0.0
    squares: float = 0.0  # over `blocks`, the length of the run that a typical block is in
    reused: list[float] = field(default_factory=lambda: [0.0] * len(_PRIOR_HAZARDS))
    waited: list[float] = field(default_factory=lambda: [0.0] * len(_PRIOR_HAZARDS))  # blocks times epochs


class Survival:
    def __init__(self) -> None:
        self.epoch = 0
        self._faded_in = 0
        self._inflow_epochs = 0.0
        self._waiting: defaultdict[int, Counter[Kind]] = defaultdict(Counter)  # by the epoch of their use
        self._counts: defaultdict[Kind, _Counts] = defaultdict(_Counts)

    def begin(self, kind: Kind, blocks: int) -> None:
        self._waiting[self.epoch][kind] += blocks
        counts = self._counts[kind]
        counts.runs += 1
        counts.inflow += blocks
        counts.blocks += blocks
        counts.squares += blocks * blocks

    def end(self, kind: Kind, epoch: int, blocks: int, *, reused: bool) -> None:
        if waiting := self._waiting.get(epoch):
            waiting[kind] -= blocks
            if not waiting[kind]:
                del waiting[kind]
            if reused:
                counts, bucket = self._counts[kind], _BUCKETS[self.epoch - epoch]
                counts.reused[bucket] += blocks
                counts.waited[bucket] += blocks

    def end_epoch(self) -> None:
        for epoch, waiting in self._waiting.items():
            bucket = _BUCKETS[self.epoch - epoch]
            for kind, blocks in waiting.items():
                self._counts[kind].waited[bucket] += blocks
        self.epoch += 1
        self._inflow_epochs += 1
        self._waiting.pop(self.epoch - HORIZON_EPOCHS, None)

    def fade(self) -> None:
        halvings = (self.epoch - self._faded_in) / _HALF_LIFE_EPOCHS
        self._faded_in = self.epoch
        common = 0.5 ** min(halvings, sum(counts.runs for counts in self._counts.values()) / _HALF_LIFE_RUNS)
        self._inflow_epochs *= common
        for counts in self._counts.values():
            counts.inflow *= common
            if counts.runs:
                own, counts.runs = 0.5 ** min(halvings, counts.runs / _HALF_LIFE_RUNS), 0
                counts.blocks *= own
                counts.squares *= own
                counts.reused = [count * own for count in counts.reused]
                counts.waited = [count * own for count in counts.waited]

    def forecasts(self) -> list[Forecast]:
        """One curve for all kinds, times a factor for each feature, then bent by each kind's own evidence.

        So a rare kind borrows from those like it, and a kind with little evidence is treated like all the rest.
        """
        fits = {kind: _Fit(counts) for kind, counts in self._counts.items() if counts.inflow >= 1}
        _bend(list(fits.values()))
        for feature in range(len(Kind._fields)):
            for value in {kind[feature] for kind in fits}:
                _scale([fit for kind, fit in fits.items() if kind[feature] == value])
        for fit in fits.values():
            _bend([fit])
        return [
            Forecast(kind, self._counts[kind].inflow / self._inflow_epochs, [min(h, 1.0) for h in fit.hazards])
            for kind, fit in fits.items()
        ]


class _Fit:
    """A kind's counts in runs, and its hazards so far.

    The first bucket is never pooled with the others: it has every use of a hot prefix, which would drown them.
    """

    def __init__(self, counts: _Counts) -> None:
        length = counts.squares / counts.blocks
        self.reused = [count / length for count in counts.reused]
        self.waited = [count / length for count in counts.waited]
        self.hazards = _PRIOR_HAZARDS

    @property
    def expected(self) -> list[float]:
        return list(map(mul, self.hazards, self.waited))


def _scale(fits: list[_Fit]) -> None:
    """Correct the hazards by one factor for all ages."""
    seen, expected = _totals(fits)
    _correct(fits, [_ratio(seen[0], expected[0])] + [_ratio(sum(seen[1:]), sum(expected[1:]))] * len(seen[1:]))


def _bend(fits: list[_Fit]) -> None:
    """Correct the hazards at each age by what happened around that age."""
    _correct(fits, list(map(_ratio, *map(_blur, _totals(fits)))))


def _totals(fits: list[_Fit]) -> tuple[list[float], list[float]]:
    """By bucket, the reuses seen and those that the hazards expect."""
    seen, expected = [fit.reused for fit in fits], [fit.expected for fit in fits]
    return [sum(bucket) for bucket in zip(*seen, strict=True)], [sum(bucket) for bucket in zip(*expected, strict=True)]


def _ratio(seen: float, expected: float) -> float:
    return (seen + _PRIOR_REUSES) / (expected + _PRIOR_REUSES)


def _correct(fits: list[_Fit], ratios: list[float]) -> None:
    for fit in fits:
        fit.hazards = list(map(mul, fit.hazards, ratios))


def _blur(counts: list[float]) -> list[float]:
    first, *rest = counts
    up = itertools.accumulate(rest, _carry)
    down = reversed(list(itertools.accumulate(reversed(rest), _carry)))
    return [first, *(below + above - own for below, above, own in zip(up, down, rest, strict=True))]


def _carry(total: float, count: float) -> float:
    return total * _NEIGHBOUR_WEIGHT + count
