"""The first of a router's processes. It starts and stops the others, and fails if one of them dies."""

import asyncio
import functools
import logging
import time
import zlib

from kvtier.core.errors import SetupError
from kvtier.runtime.grpc_server import run_until_signal
from kvtier.runtime.refusal import Refusal
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier_router.admin.service import AdminService
from kvtier_router.fleet.fleet import new_router_id
from kvtier_router.frontends.http.monitoring import page_route, probe_routes
from kvtier_router.process import RouterProcess, RouterSetup, running_process
from kvtier_router.processes.admin_calls import make_call
from kvtier_router.processes.channel import AdminCall, Body, Channel, MetricsReport, Scrape, Start, Stop
from kvtier_router.processes.forks import ForkedProcess, forked
from kvtier_router.processes.secondary import run_secondary
from kvtier_router.processes.shared import Health, SharedState
from kvtier_router.processes.whole_router import WholeRouter, request_prefix
from kvtier_router.telemetry.file_metrics import FileMetrics
from kvtier_router.telemetry.page import MetricsPage

log = logging.getLogger(__name__)

_START_S = 60.0
_STOP_S = 5.0  # beyond `drain_s`


def run_primary(setup: RouterSetup) -> None:
    """Secrets and tenants are in `setup`, so every process starts from the same ones."""
    router_id, shared = new_router_id(), SharedState(setup.settings)
    secondary = functools.partial(run_secondary, setup, shared, router_id)
    with forked(range(2, setup.settings.processes + 1), secondary) as forks:
        run_until_signal(_serve(setup, shared, router_id, forks), second_signal_ends=True)


async def _serve(setup: RouterSetup, shared: SharedState, router_id: str, forks: list[ForkedProcess]) -> None:
    channels = {fork.number: await Channel.over(fork.end) for fork in forks}
    async with running_process(setup, shared.limits, request_prefix(router_id, 1)) as process:
        await _Primary(setup, shared, process, forks, channels).run()


class _Primary:
    def __init__(
        self,
        setup: RouterSetup,
        shared: SharedState,
        process: RouterProcess,
        forks: list[ForkedProcess],
        channels: dict[int, Channel],
    ) -> None:
        self._settings = setup.settings
        self._process = process
        self._channels = channels
        fleet, pipeline = process.fleet, process.pipeline
        pipeline.dispatcher.poison_requests = shared.poison_requests
        whole = WholeRouter(fleet, setup.access.tenants, pipeline, channels)
        self._admin = AdminService(setup.access, fleet, pipeline, whole, edit_tenants=setup.settings.edit_tenants)
        pids = [fork.pid for fork in forks]
        files = FileMetrics(setup.access.tenants, self._settings.identity(), self._settings.worker_identity())
        self._metrics = MetricsPage(fleet, pipeline.dispatcher, pipeline.telemetry, pids, whole.collect, files)
        self._slicer = TimeSlicer()
        self._health = Health(shared, 1, fleet)
        self._stop_deadline_at = 0.0
        self._serving = {asyncio.create_task(self._serve(fork.number)): fork for fork in forks}  # each until it ends

    async def run(self) -> None:
        process = self._process
        process.start(self._admin.run(), self._until_one_ends())
        process.exit_stack.push_async_callback(self._await_secondaries)  # after this process's own requests
        try:
            probes = probe_routes(self._health, self._settings.min_workers, self._health.silent)
            await process.listen(self._admin, [*probes, page_route(self._metrics.read)])
            if await self._start_secondaries():
                process.announce()
            await process.run(self._health)
        finally:
            self._stop_deadline_at = time.monotonic() + self._settings.drain_s + _STOP_S
            for channel in self._channels.values():
                channel.tell(Stop())
        ended = next(task for task in self._serving if task.done())
        ended.result()
        log.error("%s; the others finish their requests", ending := self._serving[ended].ending())
        raise SetupError(ending)

    async def _start_secondaries(self) -> bool:
        """False if one has ended."""
        start = Start(self._process.grpc_port, self._process.http_port)
        try:
            async with asyncio.timeout(_START_S):
                await asyncio.gather(*(channel.call(start) for channel in self._channels.values()))
        except TimeoutError:
            raise SetupError(f"the router's processes did not all start within {_START_S:g} s") from None
        except Refusal:
            return False
        return True

    async def _until_one_ends(self) -> None:
        await asyncio.wait(self._serving, return_when=asyncio.FIRST_COMPLETED)

    async def _await_secondaries(self) -> None:
        _, late = await asyncio.wait(self._serving, timeout=self._stop_deadline_at - time.monotonic())
        for task in late:
            log.warning("process %d did not stop in time, and is killed", self._serving[task].number)

    async def _serve(self, number: int) -> None:
        await self._channels[number].serve(functools.partial(self._handle, number))

    async def _handle(self, number: int, body: Body) -> bytes:
        match body:
            case MetricsReport():
                pipeline = self._process.pipeline
                pipeline.telemetry.merge(body.requests, number, body.in_flight)
                pipeline.dispatcher.failovers.update(body.failovers)
                pipeline.dispatcher.aborted += body.aborted
            case AdminCall():
                return await make_call(self._admin, body)
            case Scrape():
                return await self._compressed_page(body.credential)
        return b""

    async def _compressed_page(self, credential: str) -> bytes:
        """A page can have megabytes, which a secondary would hold for as long as its scraper takes."""
        compressor = zlib.compressobj(1)
        parts: list[bytes] = []
        await self._slicer.run(map(parts.append, map(compressor.compress, await self._metrics.read(credential))))
        return b"".join([*parts, compressor.flush()])
