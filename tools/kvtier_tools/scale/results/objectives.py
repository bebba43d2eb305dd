"""What a scale test must show, and the result of its runs held against that."""

import dataclasses
import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from kvtier.core.errors import quoted
from kvtier_tools.scale.results.result import Figures, RunResult

FIGURES = [field.name for field in dataclasses.fields(Figures)]


@dataclass(frozen=True)
class Objective:
    figure: str
    sense: Literal["at most", "at least"]
    limit: float

    @classmethod
    def parse(cls, text: str, sense: Literal["at most", "at least"]) -> Self:
        figure, _, limit = (part.strip() for part in text.partition("="))
        if figure not in FIGURES:
            raise ValueError(f"{quoted(text)} is not FIGURE=NUMBER with one of {', '.join(FIGURES)}")
        try:
            value = float(limit)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise ValueError(f"{quoted(text)} needs a plain number after the =; a share is written like 0.5")
        if figure == "hit_rate" and not 0 <= value <= 1:
            raise ValueError(f"{quoted(text)}: the hit rate is a share from 0 to 1")
        return cls(figure, sense, value)

    def miss(self, run: RunResult) -> str | None:
        """A figure that was not measured does not meet it."""
        value, goal = getattr(run, self.figure), f"it must be {self.sense} {self.limit:g}"
        if value is None:
            return f"{run.label}: {self.figure} could not be measured; {goal}"
        met = value <= self.limit if self.sense == "at most" else value >= self.limit
        return None if met else f"{run.label}: {self.figure} is {value:.6g}; {goal}"


_DEFAULTS = [Objective("failed", "at most", 0), Objective("lost_workers", "at most", 0)]


def judged(runs: list[RunResult]) -> list[RunResult]:
    """Round robin is only there to compare with, unless it is alone."""
    return [run for run in runs if run.policy == "kvtier"] or runs


def misses(objectives: list[Objective], runs: list[RunResult]) -> list[str]:
    """No request may fail and no worker stop unasked, unless an objective says how many."""
    stated, found = {(objective.figure, objective.sense) for objective in objectives}, list[str]()
    for run in judged(runs):
        defaults = [o for o in _DEFAULTS if (o.figure, o.sense) not in stated and getattr(run, o.figure) is not None]
        found += filter(None, (objective.miss(run) for objective in (*defaults, *objectives)))
    return found


def with_cpu_ratios(runs: list[RunResult]) -> list[RunResult]:
    """Each run's router CPU over that of the smallest fleet with the same policy and rate."""

    def ratio(run: RunResult) -> float | None:
        alike = (other for other in runs if (other.policy, other.rate) == (run.policy, run.rate))
        base_ms = min(alike, key=lambda other: other.workers).router_cpu_ms
        return run.router_cpu_ms / base_ms if run.router_cpu_ms and base_ms else None

    return [replace(run, router_cpu_ratio=ratio(run)) for run in runs]
