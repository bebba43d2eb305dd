"""The routes that watch a router: `/metrics`, `/healthz`, and `/readyz`, which vLLM's clients know as `/health`."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol

from aiohttp import web

from kvtier.core.steps import Steps
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier_router.dispatch.dispatcher import Dispatcher
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.frontends.http.app import credentials
from kvtier_router.telemetry.exposition import CONTENT_TYPE
from kvtier_router.telemetry.file_metrics import FileMetrics
from kvtier_router.telemetry.page import MetricsPage
from kvtier_router.telemetry.recorder import Telemetry

_WRITE_BYTES = 1 << 16


def metrics_route(
    fleet: Fleet, dispatcher: Dispatcher, telemetry: Telemetry | None = None, files: FileMetrics | None = None
) -> web.RouteDef:
    """For a router that is one process."""
    return page_route(MetricsPage(fleet, dispatcher, telemetry or Telemetry(), files=files).read)


def page_route(read: Callable[[str], Awaitable[Iterator[bytes]]]) -> web.RouteDef:
    slicer = TimeSlicer()

    async def metrics(http: web.Request) -> web.StreamResponse:
        pieces = await read(credentials(http)[0])
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})
        with contextlib.suppress(ConnectionError):
            await response.prepare(http)
            while text := await slicer.run(_next_write(pieces)):
                await response.write(text)
            await response.write_eof()
        return response

    return web.get("/metrics", metrics, allow_head=False)


def _next_write(pieces: Iterator[bytes]) -> Steps[bytearray]:
    """The page is made only as fast as the scraper reads it, so a slow one does not hold megabytes."""
    text = bytearray()
    while len(text) < _WRITE_BYTES and (piece := next(pieces, None)) is not None:
        text += piece
        yield None
    return text


class WorkerCount(Protocol):
    @property
    def serving(self) -> int:
        """How many take requests."""

    @property
    def draining(self) -> int: ...


def probe_routes(workers: WorkerCount, min_workers: int, silent: Callable[[], list[int]] = list) -> list[web.RouteDef]:
    """`silent` gives the numbers of the router's processes that hang."""

    async def healthz(_: web.Request) -> web.Response:
        if numbers := silent():
            return web.Response(text=f"silent processes: {', '.join(map(str, numbers))}\n", status=503)
        return web.Response(text="ok\n")

    async def readyz(http: web.Request) -> web.Response:
        if silent():
            return await healthz(http)
        serving = workers.serving
        draining = f"; draining: {workers.draining}" if workers.draining else ""
        text = f"workers serving: {serving}{draining}; needed: {min_workers}\n"
        return web.Response(text=text, status=200 if serving >= min_workers else 503)

    return [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/health", readyz)]
