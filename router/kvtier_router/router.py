"""A router's life."""

import asyncio
import contextlib
import logging

from aiohttp import web

from kvtier.addresses import bind_address, cannot_listen, free_port, is_loopback, join_address
from kvtier.errors import SetupError
from kvtier.logs import start_logging
from kvtier.serving import GrpcServer, run_until_signal
from kvtier.v1 import admin_pb2
from kvtier.v1 import inference_pb2 as pb
from kvtier.v1.admin_pb2_grpc import add_AdminServicer_to_server
from kvtier.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from kvtier_router.access import Access, load_access
from kvtier_router.admin.service import AdminService
from kvtier_router.connection import WorkerAccess
from kvtier_router.fleet import Fleet
from kvtier_router.frontends.grpc_api import GrpcApi
from kvtier_router.frontends.http_api import http_app
from kvtier_router.frontends.metrics import metrics_route
from kvtier_router.frontends.probes import probe_routes
from kvtier_router.limits import Limits
from kvtier_router.pipeline import Pipeline
from kvtier_router.policy import Choose, choose
from kvtier_router.settings import RouterSettings
from kvtier_router.telemetry.setup import running_telemetry

log = logging.getLogger(__name__)

_FINISH_S = 5.0  # for running requests, at a stop
_HEALTH_EVERY_S = 0.05
_INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name


def run_router(settings: RouterSettings, policy: Choose = choose) -> None:
    if not (settings.worker_addresses or settings.worker_dns):
        raise SetupError("the router has no workers; give --worker-addresses HOST:PORT,... or --worker-dns NAME:PORT")
    start_logging("router", settings.log_format)
    ip = bind_address(settings.bind)
    access = load_access(settings, ip)
    for warning in access.warnings:
        log.warning("%s", warning)
    identity = settings.worker_identity()
    credentials = identity.channel_credentials() if identity else None
    to_workers = WorkerAccess(access.worker_token, credentials, settings.worker_tls_name)
    fleet = Fleet(settings.worker_addresses, settings.worker_dns, to_workers, settings.worker_stall_s)
    run_until_signal(_serve(settings, ip, access, fleet, policy))


async def _serve(settings: RouterSettings, ip: str, access: Access, fleet: Fleet, policy: Choose) -> None:
    identity, tenants = settings.identity(), access.tenants
    async with contextlib.AsyncExitStack() as parts:
        exposed = bool(settings.tenants) and not is_loopback(ip)
        telemetry = parts.enter_context(running_telemetry(settings, settings.log_format, exposed=exposed))
        pipeline = Pipeline(
            fleet, settings.stall_timeout_s, Limits(settings.max_requests), settings.worker_wait_s, telemetry, policy
        )
        admin = AdminService(access, fleet, pipeline, edit_tenants=settings.edit_tenants)
        chores = [asyncio.create_task(chore) for chore in (fleet.run(), tenants.follow(), admin.run())]
        parts.push_async_callback(asyncio.wait, chores)
        for chore in chores:
            parts.callback(chore.cancel)

        server = GrpcServer(_INFERENCE, settings.max_body_size.amount, also=[_ADMIN])
        add_AdminServicer_to_server(admin, server.server)
        add_InferenceServicer_to_server(GrpcApi(tenants, pipeline), server.server)
        grpc_port = free_port(ip, settings.grpc_port, "--grpc-port")
        await server.start(ip, grpc_port, identity)
        parts.push_async_callback(server.stop, _FINISH_S)

        app = http_app(tenants, pipeline, settings.max_body_size.amount)
        app.add_routes(
            [*probe_routes(fleet, settings.min_workers), metrics_route(fleet, pipeline.dispatcher, telemetry)]
        )
        http = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_FINISH_S)
        await http.setup()
        parts.push_async_callback(http.cleanup)
        try:
            await web.TCPSite(
                http, ip, settings.http_port, ssl_context=identity.context() if identity else None
            ).start()
        except OSError as error:
            raise cannot_listen(ip, settings.http_port, "--http-port", error) from None

        log.info("gRPC on %s, HTTP on %s", join_address(ip, grpc_port), join_address(ip, http.addresses[0][1]))
        serving = False
        while not (ended := [chore for chore in chores if chore.done()]):
            if serving != (fleet.serving >= settings.min_workers):
                serving = not serving
                await server.set_serving(serving)
            await asyncio.sleep(_HEALTH_EVERY_S)
        ended[0].result()
