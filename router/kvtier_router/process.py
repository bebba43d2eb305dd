"""What every process of a router runs: its view of the workers, the pipeline, and the two listeners."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from kvtier.runtime.addresses import cannot_listen, free_port, join_address
from kvtier.v1.admin_pb2_grpc import AdminServicer
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.admin.access import Access
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.frontends.http.monitoring import WorkerCount
from kvtier_router.listeners import Listeners
from kvtier_router.pipeline import Pipeline
from kvtier_router.routing.policy import Choose
from kvtier_router.settings import RouterSettings
from kvtier_router.telemetry.recorder import running_telemetry
from kvtier_router.tenancy.limits import RequestLimits

log = logging.getLogger(__name__)

_HEALTH_EVERY_S = 0.05


@dataclass(frozen=True, slots=True, repr=False)
class RouterSetup:
    """What every process of a router starts from. It is settled before they are forked."""

    settings: RouterSettings
    ip: str
    access: Access
    policy: Choose


class RouterProcess:
    """One process of a router. What is put on `exit_stack` is undone when it stops, the latest first."""

    def __init__(
        self, setup: RouterSetup, exit_stack: contextlib.AsyncExitStack, limits: RequestLimits, request_prefix: str
    ) -> None:
        self._setup = setup
        self.exit_stack = exit_stack
        settings = setup.settings
        to_workers = WorkerAccess(setup.access.worker_token, settings.worker_identity(), settings.worker_tls_name)
        self.fleet = Fleet(
            settings.worker_addresses, settings.worker_dns, to_workers, settings.worker_stall_s, request_prefix
        )
        self.fleet.purges.ignores_rosters = not settings.wait_for_unlisted
        self.fleet.purges.learn(setup.access.purges)
        exposed = bool(settings.tenants)
        telemetry = exit_stack.enter_context(running_telemetry(settings, settings.log_format, exposed=exposed))
        self.pipeline = Pipeline(
            self.fleet, settings.stall_timeout_s, limits, settings.worker_wait_s, telemetry, setup.policy
        )
        self._tasks: list[asyncio.Task[None]] = []
        self.grpc_port = self.http_port = 0

    def start(self, *tasks: Coroutine[Any, Any, None]) -> None:
        """Follow the workers and the tenants file. `tasks` also run until the stop."""
        self._tasks = list(map(asyncio.create_task, (self.fleet.run(), self._setup.access.tenants.follow(), *tasks)))
        self.exit_stack.push_async_callback(asyncio.wait, self._tasks)
        for task in self._tasks:
            self.exit_stack.callback(task.cancel)

    async def listen(self, admin: AdminServicer, routes: Iterable[web.RouteDef], *, join: bool = False) -> None:
        """The ports must be free, unless it is to `join` the primary on them."""
        settings, ip = self._setup.settings, self._setup.ip
        identity = settings.identity()
        listeners = Listeners(settings, self._setup.access, self.pipeline, admin)
        self._server = listeners.grpc
        self.grpc_port = settings.grpc_port
        with contextlib.ExitStack() as claim:  # gRPC opens a socket of its own
            if settings.processes == 1:
                self.grpc_port = free_port(ip, self.grpc_port, "--grpc-port")
            elif not join:
                self.grpc_port = claim.enter_context(self._bind(self.grpc_port, "--grpc-port")).getsockname()[1]
            await self._server.start(ip, self.grpc_port, identity)
        self.exit_stack.push_async_callback(listeners.stop)
        self._tasks.append(sweeping := asyncio.create_task(listeners.sweep(self.grpc_port)))
        self.exit_stack.callback(sweeping.cancel)

        listener = self._bind(settings.http_port, "--http-port", join=join)
        self.http_port = listener.getsockname()[1]
        await listeners.serve(listener, identity.context() if identity else None, routes)

    def announce(self) -> None:
        grpc, http = (join_address(self._setup.ip, port) for port in (self.grpc_port, self.http_port))
        processes = self._setup.settings.processes
        log.info("gRPC on %s, HTTP on %s%s", grpc, http, f" ({processes} processes)" if processes > 1 else "")

    async def run(self, workers: WorkerCount) -> None:
        """Keep gRPC's health up to date, until a background task ends."""
        serving = False
        while not (ended := [task for task in self._tasks if task.done()]):
            if serving != (workers.serving >= self._setup.settings.min_workers):
                serving = not serving
                await self._server.set_serving(serving)
            await asyncio.sleep(_HEALTH_EVERY_S)
        ended[0].result()

    def _bind(self, port: int, flag: str, *, join: bool = False) -> socket.socket:
        """The primary binds without SO_REUSEPORT, or it would share a port with another router and say nothing.

        It sets the option afterwards, which lets its secondaries in, and still no other router.
        """
        ip = self._setup.ip
        try:
            family = socket.AF_INET6 if ":" in ip else socket.AF_INET
            listener = socket.create_server((ip, port), family=family, reuse_port=join)
        except OSError as error:
            raise cannot_listen(ip, port, flag, error) from None
        if self._setup.settings.processes > 1:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        return listener


@contextlib.asynccontextmanager
async def running_process(
    setup: RouterSetup, limits: RequestLimits, request_prefix: str = ""
) -> AsyncIterator[RouterProcess]:
    async with contextlib.AsyncExitStack() as exit_stack:
        yield RouterProcess(setup, exit_stack, limits, request_prefix)
