"""`/metrics`, for Prometheus."""

import asyncio
import contextlib
import hmac
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from aiohttp import web
from grpc import StatusCode

from kvtier.runtime.refusal import Refusal
from kvtier_router.dispatch.dispatcher import Dispatcher
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.frontends.http.app import credential
from kvtier_router.telemetry.exposition import CONTENT_TYPE
from kvtier_router.telemetry.fleet_metrics import fleet_lines
from kvtier_router.telemetry.process_metrics import ProcessMetrics
from kvtier_router.telemetry.recorder import Telemetry

_STEP_LINES = 256  # then requests get a turn


class MetricsPage:
    """`secondaries` are the pids of the router's other processes, and `collect` fetches what they have counted."""

    def __init__(
        self,
        fleet: Fleet,
        dispatcher: Dispatcher,
        telemetry: Telemetry,
        secondaries: Sequence[int] = (),
        collect: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._telemetry = telemetry
        self._processes = ProcessMetrics(secondaries)
        self._collect = collect

    async def read(self, shown: str) -> Iterator[bytes]:
        """The page in pieces, each made when it is asked for, to one who has shown that credential."""
        if (token := self._telemetry.token) and not hmac.compare_digest(shown.encode(), token.encode()):
            raise Refusal(StatusCode.UNAUTHENTICATED, "send the metrics token as `authorization: Bearer TOKEN`")
        if self._collect:
            await self._collect()
        return self._pieces(time.monotonic())

    def _pieces(self, now: float) -> Iterator[bytes]:
        lines = itertools.chain(
            fleet_lines(self._fleet, self._dispatcher, now), self._telemetry.lines(now), self._processes.lines()
        )
        while step := list(itertools.islice(lines, _STEP_LINES)):
            yield "".join(step).encode()


def metrics_route(fleet: Fleet, dispatcher: Dispatcher, telemetry: Telemetry | None = None) -> web.RouteDef:
    """For a router that is one process."""
    return page_route(MetricsPage(fleet, dispatcher, telemetry or Telemetry()).read)


def page_route(read: Callable[[str], Awaitable[Iterator[bytes]]]) -> web.RouteDef:
    async def metrics(http: web.Request) -> web.StreamResponse:
        pieces = await read(credential(http))
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})
        with contextlib.suppress(ConnectionError):
            await response.prepare(http)
            for piece in pieces:
                if piece:
                    await response.write(piece)
                await asyncio.sleep(0)
            await response.write_eof()
        return response

    return web.get("/metrics", metrics, allow_head=False)
