"""What `result.json` holds. Scripts depend on these names; docs/operating/scale-test.md describes them."""

import statistics
from dataclasses import dataclass

MIN_GROWTH_S = 120  # the last third of a shorter run may have too few measurements of memory


@dataclass(frozen=True)
class Point:
    """A point of a run's timeline, over the requests that ended since the last. Only some points have memory."""

    at_s: float
    requests: int
    failed: int
    hit_rate: float | None
    ttft_p50_s: float | None
    ttft_p99_s: float | None
    router_memory_bytes: int | None
    worker_memory_bytes: int | None


@dataclass(frozen=True)
class FleetChange:
    at_s: float
    action: str  # an event's, or "lost" for a worker that stopped unasked
    workers: list[str]


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The figures that objectives may name. None is one that the run could not give."""

    requests: int
    failed: int
    failovers: int | None
    lost_workers: int | None
    hit_rate: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_p99_s: float | None
    imbalance: float | None
    late_p99_s: float | None
    router_cpu_ms: float | None
    router_cpu_ratio: float | None = None
    router_memory_growth: float | None
    worker_memory_growth: float | None


@dataclass(frozen=True, kw_only=True)
class RunResult(Figures):
    policy: str
    workers: int
    rate: float
    generator_behind: bool
    hit_rate_by_tier: dict[str, float]
    requests_by_worker: dict[str, int]
    errors: dict[str, int]
    events: list[FleetChange]
    timeline: list[Point]

    @property
    def label(self) -> str:
        return run_label(self.policy, self.workers, self.rate)


@dataclass(frozen=True)
class Result:
    simulated: bool
    model: str
    trace: str
    duration_s: float
    tenants: int
    requests: int
    failed: int
    passed: bool
    problems: list[str]
    warnings: list[str]
    runs: list[RunResult]


def run_label(policy: str, workers: int, rate: float) -> str:
    return f"{policy}, {workers} worker{'s' * (workers != 1)}, {rate:g}/s"


def mean_growth(samples: list[tuple[float, dict[str, int]]], duration_s: float) -> float | None:
    """`growth` of the workers that were measured throughout, for one that leaves or joins would move the mean."""
    late = [(at_s, sizes) for at_s, sizes in samples if at_s >= duration_s * 2 / 3]
    steady = set.intersection(*(set(sizes) for _, sizes in late)) if late else set()
    return growth([(at_s, sum(sizes[name] for name in steady)) for at_s, sizes in late], duration_s)


def growth(samples: list[tuple[float, int | None]], duration_s: float) -> float | None:
    """By what share the values grew in the last third of a run, along the line that fits them best."""
    late = [(at_s, value) for at_s, value in samples if value and at_s >= duration_s * 2 / 3]
    if duration_s < MIN_GROWTH_S or len(late) < 3:
        return None
    times_s, values = zip(*late, strict=True)
    return statistics.linear_regression(times_s, values).slope * duration_s / 3 / statistics.fmean(values)
