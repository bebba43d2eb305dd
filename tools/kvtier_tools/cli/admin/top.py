"""`top`, and the sliding window over the routers' counters that it shows."""

import contextlib
import itertools
import math
import shutil
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Option

from kvtier.core.errors import one_line
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.admin.fleet import narrow_worker_table, problems_of, worker_table
from kvtier_tools.cli.admin.output import TIERS, jsonable, percent, print_json, seconds, table

_Counts = Counter[tuple[str, object]]


@dataclass(frozen=True)
class TrafficSummary:
    """The traffic of all routers within a window. Rates and times are None if there was no request."""

    window_s: float | None  # None: since the routers started
    requests: int
    failed: int
    in_flight: int
    request_hit_rate: float | None
    hit_rate: float | None
    hit_rate_by_tier: dict[str, float]
    ttft_mean_s: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_p99_s: float | None
    miss_reasons: dict[str, int]


class TrafficWindow:
    """Turns the routers' totals since they started into the traffic of the last `length_s` seconds."""

    def __init__(self, length_s: float) -> None:
        self._length_s = length_s
        self._last: dict[str, _Counts] = {}
        self._deltas: deque[tuple[float, _Counts]] = deque()  # (start of an interval, counts added in it)
        self._last_at: float | None = None

    def add(self, routers: list[pb.RouterStatus], now: float) -> TrafficSummary:
        """A router that first answers late adds its totals only if it started within the window."""
        routers = [router for router in routers if not router.problem]
        counts, added = {router.id: _counts(router.traffic) for router in routers}, _Counts()
        for router in routers:
            if router.id in self._last or self._last_at is None or router.uptime_s <= self._length_s:
                added.update(counts[router.id] - self._last.get(router.id, Counter()))
        self._last |= counts
        in_flight, last_at, self._last_at = sum(router.traffic.in_flight for router in routers), self._last_at, now
        if last_at is None:
            return _summarize(added, None, in_flight)
        self._deltas.append((last_at, added))
        while len(self._deltas) > 1 and now - self._deltas[1][0] >= self._length_s:
            self._deltas.popleft()
        return _summarize(sum((delta for _, delta in self._deltas), Counter()), now - self._deltas[0][0], in_flight)


def _counts(traffic: pb.Traffic) -> _Counts:
    counts = _Counts({("all", n): getattr(traffic, n) for n in ("requests", "failed", "hit_requests", "prompt_tokens")})
    counts["all", "ttft_us"] = round(traffic.ttft_sum_s * 1e6)
    counts.update({("tier", tier): tokens for tier, tokens in traffic.cached_tokens.items()})
    counts.update({("reason", reason): count for reason, count in traffic.miss_reasons.items()})
    for bounds, count in zip(itertools.pairwise([0.0, *traffic.ttft_bounds_s]), traffic.ttft_counts, strict=False):
        counts["ttft", bounds] = count
    return counts


def _summarize(counts: _Counts, window_s: float | None, in_flight: int) -> TrafficSummary:
    def part(kind: str) -> list[tuple[Any, int]]:
        return [(name, count) for (of, name), count in counts.most_common() if of == kind and count]

    tokens, buckets = counts["all", "prompt_tokens"], sorted(part("ttft"))
    answered = sum(count for _, count in buckets)
    return TrafficSummary(
        window_s=window_s,
        requests=counts["all", "requests"],
        failed=counts["all", "failed"],
        in_flight=in_flight,
        request_hit_rate=counts["all", "hit_requests"] / answered if answered else None,
        hit_rate=sum(count for _, count in part("tier")) / tokens if tokens else None,
        hit_rate_by_tier={tier: count / tokens for tier, count in part("tier") if tokens},
        ttft_mean_s=counts["all", "ttft_us"] / 1e6 / answered if answered else None,
        ttft_p50_s=_quantile(buckets, 0.5 * answered),
        ttft_p90_s=_quantile(buckets, 0.9 * answered),
        ttft_p99_s=_quantile(buckets, 0.99 * answered),
        miss_reasons=dict(part("reason")),
    )


def _quantile(buckets: list[tuple[tuple[float, float], int]], rank: float) -> float | None:
    """Times are taken to be spread evenly within a bucket."""
    for (low_s, high_s), count in buckets:
        if rank <= count:
            return low_s if math.isinf(high_s) else low_s + (high_s - low_s) * rank / count
        rank -= count
    return None


def top(
    client: AdminClient,
    interval_s: Annotated[float, Option(help="Between looks.")] = 2,
    window_s: Annotated[float, Option(help="Rates and times are of the last so many seconds.")] = 60,
    count: Annotated[int | None, Option("--count", "-n", min=1, help="Stop after so many looks.")] = None,
    once: Annotated[bool, Option("--once", help="One look, at the traffic since the routers started.")] = False,
) -> None:
    """Watch hit rate and fill by tier, queues, time to first token and miss reasons, until Ctrl-C."""
    if not (0.1 <= interval_s <= 3600 and 1 <= window_s <= 86_400):
        raise AdminError(Exit.USAGE, "--interval-s must be from 0.1 to 3600, and --window-s from 1 to 86400")
    count, window = 1 if once else count, TrafficWindow(window_s)
    with contextlib.suppress(KeyboardInterrupt), _screen(live=not (client.as_json or count)) as show:
        for refresh in range(count) if count else itertools.count():
            time.sleep(interval_s if refresh else 0)
            try:
                response = client.call("Status", pb.StatusRequest())
            except AdminError as error:
                if not refresh or count or client.as_json or error.status != Exit.UNREACHABLE:
                    raise
                show(one_line(f"{error}; trying again"))
                continue
            traffic = window.add(list(response.routers), time.monotonic())
            if client.as_json:
                print_json(asdict(traffic) | {"workers": jsonable(response.workers), "problems": problems_of(response)})
            else:
                show(_frame(response, traffic))


@contextlib.contextmanager
def _screen(*, live: bool) -> Iterator[Callable[[str], None]]:
    if not (live and sys.stdout.isatty()):
        yield lambda frame: print(frame, end="\n\n", flush=True)
        return
    from rich.live import Live
    from rich.text import Text

    with Live(screen=True, auto_refresh=False) as screen:
        yield lambda frame: screen.update(Text(_fitted(frame, screen.console.height), no_wrap=True), refresh=True)


def _fitted(frame: str, height: int) -> str:
    if len(lines := frame.splitlines()) > height:
        lines[height - 1 :] = [f"and {len(lines) - height + 1:,} more lines; --once prints all"]
    return "\n".join(lines)


def _frame(response: pb.StatusResponse, traffic: TrafficSummary) -> str:
    span = "since the routers started" if traffic.window_s is None else f"in the last {seconds(traffic.window_s)}"
    lines = [f"{traffic.requests:,} requests {span}, {traffic.failed:,} failed; {traffic.in_flight:,} in flight"]
    if traffic.hit_rate is not None:
        tiers = ", ".join(f"{tier} {traffic.hit_rate_by_tier.get(tier, 0):.1%}" for tier in TIERS)
        times = {
            "mean": traffic.ttft_mean_s,
            "p50": traffic.ttft_p50_s,
            "p90": traffic.ttft_p90_s,
            "p99": traffic.ttft_p99_s,
        }
        lines.append(f"hit rate  {traffic.hit_rate:.1%} of tokens, {traffic.request_hit_rate or 0:.1%} of requests")
        lines.append(f"by tier   {tiers}")
        lines.append("TTFT      " + ", ".join(f"{name} {seconds(time_s or 0)}" for name, time_s in times.items()))
    lines += [f"PROBLEM   {problem}" for problem in problems_of(response)]
    if reasons := traffic.miss_reasons:
        rows = ([reason, f"{count:,}", percent(count, sum(reasons.values()))] for reason, count in reasons.items())
        lines += ["", table(["miss reason", "requests", "share"], rows)]
    workers = worker_table(response.workers)
    if max(map(len, workers.splitlines())) > shutil.get_terminal_size((sys.maxsize, 24)).columns:
        workers = narrow_worker_table(response.workers)
    return "\n".join([*lines, "", workers])
