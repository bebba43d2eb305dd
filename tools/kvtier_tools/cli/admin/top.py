"""`top`."""

import contextlib
import itertools
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Annotated

from typer import Option

from kvtier.core.errors import one_line
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.admin.fleet import narrow_worker_table, problems_of, worker_table
from kvtier_tools.cli.admin.link import Link
from kvtier_tools.cli.admin.output import TIERS, percent, plain, print_json, seconds, table
from kvtier_tools.cli.admin.window import Recent, Window


def top(
    link: Link,
    interval_s: Annotated[float, Option(help="Between looks.")] = 2,
    window_s: Annotated[float, Option(help="Rates and times are of the last so many seconds.")] = 60,
    count: Annotated[int | None, Option("--count", "-n", min=1, help="Stop after so many looks.")] = None,
    once: Annotated[bool, Option("--once", help="One look, at the traffic since the routers started.")] = False,
) -> None:
    """Watch hit rate and fill by tier, queues, time to first token and miss reasons, until Ctrl-C."""
    if not (0.1 <= interval_s <= 3600 and 1 <= window_s <= 86_400):
        raise AdminError(Exit.USAGE, "--interval-s must be from 0.1 to 3600, and --window-s from 1 to 86400")
    count, window = 1 if once else count, Window(window_s)
    with contextlib.suppress(KeyboardInterrupt), _screen(live=not (link.as_json or count)) as show:
        for look in range(count) if count else itertools.count():
            time.sleep(interval_s if look else 0)
            try:
                response = link.call("Status", pb.StatusRequest())
            except AdminError as error:
                if not look or count or link.as_json or error.status != Exit.UNREACHABLE:
                    raise
                show(one_line(f"{error}; trying again"))
                continue
            recent = window.add(list(response.routers), time.monotonic())
            if link.as_json:
                print_json(asdict(recent) | {"workers": plain(response.workers), "problems": problems_of(response)})
            else:
                show(_frame(response, recent))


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


def _frame(response: pb.StatusResponse, recent: Recent) -> str:
    span = "since the routers started" if recent.window_s is None else f"in the last {seconds(recent.window_s)}"
    lines = [f"{recent.requests:,} requests {span}, {recent.failed:,} failed; {recent.in_flight:,} in flight"]
    if recent.hit_rate is not None:
        tiers = ", ".join(f"{tier} {recent.hit_rate_by_tier.get(tier, 0):.1%}" for tier in TIERS)
        times = {
            "mean": recent.ttft_mean_s,
            "p50": recent.ttft_p50_s,
            "p90": recent.ttft_p90_s,
            "p99": recent.ttft_p99_s,
        }
        lines.append(f"hit rate  {recent.hit_rate:.1%} of tokens, {recent.request_hit_rate or 0:.1%} of requests")
        lines.append(f"by tier   {tiers}")
        lines.append("TTFT      " + ", ".join(f"{name} {seconds(time_s or 0)}" for name, time_s in times.items()))
    lines += [f"PROBLEM   {problem}" for problem in problems_of(response)]
    if reasons := recent.miss_reasons:
        rows = ([reason, f"{count:,}", percent(count, sum(reasons.values()))] for reason, count in reasons.items())
        lines += ["", table(["miss reason", "requests", "share"], rows)]
    workers = worker_table(response.workers)
    if max(map(len, workers.splitlines())) > shutil.get_terminal_size((sys.maxsize, 24)).columns:
        workers = narrow_worker_table(response.workers)
    return "\n".join([*lines, "", workers])
