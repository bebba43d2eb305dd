"""A further process of a router. It answers requests itself, and leaves admin calls and scrapes to the primary."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
import time
import zlib
from collections import Counter
from collections.abc import Iterator

import uvloop

from kvtier.runtime.logs import start_logging
from kvtier.v1.relay_pb2 import RouterQuestion
from kvtier_router.admin.local_router import LocalRouter
from kvtier_router.frontends.http.monitoring import page_route, probe_routes
from kvtier_router.process import RouterProcess, RouterSetup, running_process
from kvtier_router.processes.admin_calls import AdminProxy
from kvtier_router.processes.channel import Body, Channel, MetricsReport, Question, Scrape, Start, Stop
from kvtier_router.processes.shared import Health, SharedState
from kvtier_router.processes.whole_router import request_prefix
from kvtier_router.settings import RouterSettings
from kvtier_router.telemetry.page import MAX_SCRAPES, check_token

_REPORT_EVERY_S = 2.0
_SPARE_LABELS = 4096  # between two reports, so that it is the primary's limits that decide which have series
_PIECE_BYTES = 1 << 16


def run_secondary(setup: RouterSetup, shared: SharedState, router_id: str, number: int, end: socket.socket) -> None:
    logging.getLogger().handlers.clear()  # the primary's, with its name
    start_logging(f"router-{number}")
    uvloop.run(_Secondary(setup, shared, router_id, number).run(end))


class _Secondary:
    _primary: Channel
    _life: asyncio.Task[None]
    _process: RouterProcess
    _this: LocalRouter

    def __init__(self, setup: RouterSetup, shared: SharedState, router_id: str, number: int) -> None:
        self._setup = setup
        self._shared = shared
        self._number = number
        self._prefix = request_prefix(router_id, number)
        self._starts: asyncio.Queue[Start] = asyncio.Queue()
        self._listening = asyncio.Event()
        self._scrapes = asyncio.Semaphore(MAX_SCRAPES)

    async def run(self, end: socket.socket) -> None:
        """Until the primary says stop. If that dies instead, the lifeline ends this process."""
        self._primary = await Channel.over(end)
        self._life = asyncio.create_task(self._serve())
        serving = asyncio.create_task(self._primary.serve(self._handle))
        with contextlib.suppress(asyncio.CancelledError):
            await self._life
        serving.cancel()

    async def _serve(self) -> None:
        start, shared = await self._starts.get(), self._shared
        settings = _own_settings(self._setup.settings, start)
        setup = dataclasses.replace(self._setup, settings=settings)
        async with running_process(setup, shared.limits, self._prefix) as process:
            self._process, self._this = process, LocalRouter(process.fleet, setup.access.tenants, process.pipeline)
            process.pipeline.dispatcher.poison_requests = shared.poison_requests
            health = Health(shared, self._number, process.fleet)
            process.start(self._keep_reporting(health), setup.access.admin_tokens.follow())
            probes = probe_routes(health, settings.min_workers, health.silent)
            await process.listen(AdminProxy(self._primary), [*probes, page_route(self._read_metrics)], join=True)
            self._listening.set()
            await process.run(health)

    async def _handle(self, body: Body) -> bytes:
        match body:
            case Start():
                self._starts.put_nowait(body)
                await self._listening.wait()
            case Stop():
                self._life.cancel()
            case Question():
                await self._listening.wait()
                question = RouterQuestion.FromString(body.question)
                reply = await self._this.answer(question)
                if reply.HasField("status"):
                    self._report()
                return reply.SerializeToString()
        return b""

    async def _keep_reporting(self, health: Health) -> None:
        """Also when nobody asks, because this process's own table is bounded, and drops idle rows."""
        while True:
            await asyncio.sleep(_REPORT_EVERY_S)
            if 1 not in health.silent():
                self._report()

    def _report(self) -> None:
        telemetry, dispatcher = self._process.pipeline.telemetry, self._process.pipeline.dispatcher
        failovers, dispatcher.failovers = dispatcher.failovers, Counter()
        aborted, dispatcher.aborted = dispatcher.aborted, 0
        self._primary.tell(MetricsReport(telemetry.take(time.monotonic()), failovers, aborted, telemetry.in_flight))

    async def _read_metrics(self, credential: str) -> Iterator[bytes]:
        check_token(self._process.pipeline.telemetry, credential)  # or anyone could fill the channel
        async with self._scrapes:
            return _pieces(await self._primary.call(Scrape(credential)))


def _own_settings(settings: RouterSettings, start: Start) -> RouterSettings:
    """It is the primary that limits the labels of the metrics."""
    return settings.model_copy(
        update={
            "grpc_port": start.grpc_port,
            "http_port": start.http_port,
            "metrics_max_tenants": settings.metrics_max_tenants + _SPARE_LABELS,
            "metrics_max_routes": settings.metrics_max_routes + _SPARE_LABELS,
            "metrics_tenant_routes": settings.metrics_tenant_routes + _SPARE_LABELS,
        }
    )


def _pieces(compressed: bytes) -> Iterator[bytes]:
    decompressor = zlib.decompressobj()
    while not decompressor.eof:
        yield decompressor.decompress(compressed, _PIECE_BYTES)
        compressed = decompressor.unconsumed_tail
