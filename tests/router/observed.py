"""Both real frontends and the real pipeline on loopback, before a mock worker whose cache report a test writes."""

import contextlib

import aiohttp
import grpc
from aiohttp import web

from kvtier import AsyncClient
from kvtier.v1 import inference_pb2 as pb
from kvtier.v1.inference_pb2_grpc import InferenceStub
from kvtier_router.frontends.grpc_api import GrpcApi
from kvtier_router.frontends.http.app import http_app
from kvtier_router.frontends.http.monitoring import metrics_route
from kvtier_router.pipeline import Pipeline
from kvtier_router.telemetry.recorder import running_telemetry
from kvtier_router.telemetry.settings import TelemetrySettings
from kvtier_router.tenancy.tenants import Tenants
from tests.e2e.running import write_tenants
from tests.router.mock_worker import MockWorker, serving_fleet
from tests.scraping import Page
from tests.waiting import until

PROMPT = list(range(21))  # five whole blocks


class ReportingWorker(MockWorker):
    report = pb.CacheReport()

    async def Generate(self, request, context):
        report = self.report

        class Reporting:
            abort = context.abort

            async def write(self, response):
                if response.HasField("cache"):
                    response.cache.MergeFrom(report)
                await context.write(response)

        await super().Generate(request, Reporting())


class Observed:
    def __init__(self, worker, fleet, pipeline, session, grpc_address, channel):
        self.worker, self.fleet, self.pipeline, self.session = worker, fleet, pipeline, session
        self.stub = InferenceStub(channel)
        self._grpc_address = grpc_address

    def client(self, tenant="acme"):
        return AsyncClient(self._grpc_address, api_key=f"key-{tenant}")

    async def generate(self, prompt=PROMPT, tenant="acme", **options):
        async with self.client(tenant) as client:
            return await client.generate(prompt, **{"max_tokens": 3, "seed": 0} | options)

    async def post(self, headers=(), **fields):
        body = {"prompt": PROMPT, "max_tokens": 3, "seed": 0} | fields
        response = await self.session.post(
            "/v1/completions", json=body, headers={"x-api-key": "key-acme"} | dict(headers)
        )
        await response.read()
        return response

    async def settled(self):
        await until(lambda: not self.pipeline.telemetry.traffic().in_flight)

    async def page(self):
        await self.settled()
        return Page(await (await self.session.get("/metrics", raise_for_status=True)).text())


@contextlib.asynccontextmanager
async def observed(folder, log_format="text", *, exposed=False, rules=(), **settings):
    """The tenants are acme and beta. `rules` adds to their entries."""
    tenants = Tenants(write_tenants(folder / "tenants.json", "acme", "beta", **dict(rules)), bytes(32))
    async with contextlib.AsyncExitStack() as parts:
        telemetry = parts.enter_context(running_telemetry(TelemetrySettings(**settings), log_format, exposed=exposed))
        fleet = await parts.enter_async_context(serving_fleet(worker := ReportingWorker()))
        pipeline = Pipeline(fleet, wait_s=0, telemetry=telemetry)

        server = grpc.aio.server()
        GrpcApi(tenants, pipeline).add_to(server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        parts.push_async_callback(server.stop, None)

        app = http_app(tenants, pipeline, 1 << 20)
        app.add_routes([metrics_route(fleet, pipeline.dispatcher, telemetry)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        parts.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()

        session = await parts.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}"))
        channel = await parts.enter_async_context(grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
        yield Observed(worker, fleet, pipeline, session, address, channel)
