"""The page that `/metrics` serves: the metrics of workers, of requests, and of the router's processes."""

import asyncio
import functools
import hmac
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from grpc import StatusCode
from prometheus_client import ProcessCollector

from kvtier.runtime.refusal import Refusal
from kvtier_router.dispatch.dispatcher import Dispatcher
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.telemetry.exposition import Family
from kvtier_router.telemetry.file_metrics import FileMetrics
from kvtier_router.telemetry.fleet_metrics import fleet_lines
from kvtier_router.telemetry.recorder import Telemetry

MAX_SCRAPES = 8  # that ask another process at once, so that admin calls still can
_STEP_LINES = 256  # in one piece of the page
_PROCESSES = Family("kvtier_router_processes", "The processes of this router.")


def check_token(telemetry: Telemetry, credential: str) -> None:
    if telemetry.token and not hmac.compare_digest(credential.encode(), telemetry.token.encode()):
        raise Refusal(StatusCode.UNAUTHENTICATED, "send the metrics token as `authorization: Bearer TOKEN`")


class MetricsPage:
    """All of a router's metrics. `secondaries` are the pids of its other processes; `collect` fetches their counts."""

    def __init__(
        self,
        fleet: Fleet,
        dispatcher: Dispatcher,
        telemetry: Telemetry,
        secondaries: Sequence[int] = (),
        collect: Callable[[], Awaitable[None]] | None = None,
        files: FileMetrics | None = None,
    ) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._telemetry = telemetry
        pids = ["self", *secondaries]
        self._processes = [ProcessCollector(pid=functools.partial(str, pid), registry=None) for pid in pids]
        self._collect = collect
        self._files = files
        self._collecting = asyncio.Semaphore(MAX_SCRAPES)

    async def read(self, credential: str) -> Iterator[bytes]:
        """The page in small pieces, each made when it is asked for, so that a `TimeSlicer` can pause in between."""
        check_token(self._telemetry, credential)
        if self._collect:
            async with self._collecting:
                await self._collect()
        return self._pieces(time.monotonic())

    def _pieces(self, now: float) -> Iterator[bytes]:
        lines = itertools.chain(
            fleet_lines(self._fleet, self._dispatcher, now),
            self._telemetry.lines(now),
            self._files.lines(self._fleet.snapshot().addresses) if self._files else (),
            self._process_lines(),
        )
        while step := list(itertools.islice(lines, _STEP_LINES)):
            yield "".join(step).encode()

    def _process_lines(self) -> Iterator[str]:
        """The usual `process_*` metrics, of all processes together."""
        found: dict[tuple[str, str], list[float]] = {}
        for collector in self._processes:
            for metric in collector.collect():
                (sample,) = metric.samples
                found.setdefault((sample.name, metric.documentation), []).append(sample.value)
        yield _PROCESSES.head() + _PROCESSES.line("", len(self._processes))
        for (name, text), values in found.items():
            family, join = Family(name, text), min if name == "process_start_time_seconds" else sum
            yield family.head() + family.line("", join(values))
