"""The two ports of a router's process, from their first connection to the end of a stop."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
import sys
import time
from collections.abc import Iterable

from aiohttp import web

from kvtier.runtime.grpc_server import GrpcServer
from kvtier.v1 import admin_pb2, inference_pb2
from kvtier.v1.admin_pb2_grpc import AdminServicer
from kvtier_router.admin.access import Access
from kvtier_router.admin.door import AdminDoor
from kvtier_router.frontends.connections import Connections, connection_limits
from kvtier_router.frontends.grpc_api import GrpcApi
from kvtier_router.frontends.http.app import http_app
from kvtier_router.frontends.http.hosts import own_hosts_only
from kvtier_router.frontends.http.server import HttpServer
from kvtier_router.frontends.rpc.intake import Intake
from kvtier_router.frontends.rpc.keyless import KeylessCalls
from kvtier_router.frontends.rpc.sweeper import ConnectionSweeper
from kvtier_router.pipeline import Pipeline
from kvtier_router.settings import RouterSettings

log = logging.getLogger(__name__)

_LAST_WORDS_S = 1.0  # for the status of a gRPC call that has just ended
_POLL_S = 0.02
_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name


class Listeners:
    """Start `grpc`, then call `serve`."""

    def __init__(self, settings: RouterSettings, access: Access, pipeline: Pipeline, admin: AdminServicer) -> None:
        self._settings = settings
        self._tenants = access.tenants
        self._pipeline = pipeline
        max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limits = connection_limits(settings.max_requests, max_files if max_files > 0 else sys.maxsize)
        self._http_connections, self._grpc_connections = map(Connections, limits)
        self.grpc = GrpcServer(
            _INFERENCE,
            settings.max_body_size.amount,
            also=[_ADMIN],
            share_port=settings.processes > 1,
            interceptors=[KeylessCalls()],
            idle_s=settings.idle_timeout_s,
            options=[
                ("grpc.max_allowed_incoming_connections", self._grpc_connections.limit * 5 // 4),
                ("grpc.http2.bdp_probe", 0),  # so it takes 64 KiB of a message that nobody reads yet, not megabytes
            ],
        )
        intake = Intake(settings.max_body_size.amount, settings.stall_timeout_s, self._grpc_connections)
        GrpcApi(access.tenants, pipeline, intake).add_to(self.grpc.server)
        AdminDoor(admin, access.admin_tokens, intake, pipeline.limits).add_to(self.grpc.server)
        self._http: HttpServer | None = None

    async def serve(self, listener: socket.socket, tls: ssl.SSLContext | None, routes: Iterable[web.RouteDef]) -> None:
        settings = self._settings
        app = http_app(self._tenants, self._pipeline, settings.max_body_size.amount, self._http_connections)
        app.add_routes(routes)
        if not settings.tenants:
            app.middlewares.append(own_hosts_only(settings.bind, listener.getsockname()[0], settings.allowed_hosts))
        http = HttpServer(app, self._http_connections, settings.idle_timeout_s)
        await http.start(listener, tls)
        self._http = http

    async def sweep(self, grpc_port: int) -> None:
        """Until cancelled."""
        await ConnectionSweeper(grpc_port, self._grpc_connections, self._http_connections).run()

    async def stop(self) -> None:
        """Take no more connections, tell the open ones to leave, and finish their answers for up to `drain_s`."""
        drain_s = self._settings.drain_s
        deadline_at = time.monotonic() + drain_s
        if self._http:
            self._http.stop_accepting()
        going_away = asyncio.create_task(self.grpc.stop(drain_s + _LAST_WORDS_S))
        with contextlib.suppress(asyncio.CancelledError):  # a signal, while the process stops for another reason
            await asyncio.sleep(_POLL_S)
            while self._is_answering() and time.monotonic() < deadline_at:
                await asyncio.sleep(_POLL_S)
        if is_cut := self._is_answering():
            log.warning("answers are still running after --drain-s %g, and are cut", drain_s)
        if self._http:
            await self._http.close()
        # A health watch never ends by itself.
        await asyncio.gather(going_away, self.grpc.server.stop(0 if is_cut else _LAST_WORDS_S))

    def _is_answering(self) -> bool:
        return self._grpc_connections.busy > 0 or bool(self._http and self._http.is_answering)
