"""What every gRPC server of ours has: health checks, reflection, bearer credentials and an orderly stop."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
from collections.abc import Coroutine, Sequence
from typing import Any

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvtier.core import keepalive
from kvtier.core.units import MIB
from kvtier.runtime.addresses import cannot_listen, join_address
from kvtier.runtime.children import STOP_SIGNAL
from kvtier.runtime.notifier import Notifier
from kvtier.runtime.tls import ServerIdentity

MAX_REQUEST_BYTES = 32 * MIB
# Those that the event loop has not yet picked up. By default gRPC cancels some of a burst above 1,000, which our own
# limits would have served, or refused with a reason.
_MAX_PENDING_CALLS = 16_384
_PROBE_OPTIONS = [  # anyone may connect, and a probe is one small call
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 1024),
    ("grpc.max_allowed_incoming_connections", 256),
    ("grpc.max_concurrent_streams", 8),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_age_ms", 60_000),
    ("grpc.max_connection_age_grace_ms", 10_000),
]
# The trailing metadata of a call that a worker refuses or cuts because it drains. The status is that of a death.
DRAINING = ("kvtier-draining", "1")

Context = grpc.aio.ServicerContext[Any, Any]


class _Health(health.aio.HealthServicer):  # type: ignore[misc]
    """The library's Watch writes while it holds the lock that `set` needs, so a client could block that for ever."""

    def __init__(self) -> None:
        super().__init__()
        self._statuses: dict[str, int] = {}
        self._changed = Notifier()

    async def _set(self, service: str, status: int) -> None:
        await super()._set(service, status)
        self._statuses[service] = status
        self._changed.notify()

    async def Watch(self, request: Any, context: Context) -> None:
        told = None
        while True:
            if (status := self._statuses.get(request.service, health_pb2.HealthCheckResponse.SERVICE_UNKNOWN)) == told:
                await self._changed.wait()
            else:
                await context.write(health_pb2.HealthCheckResponse(status=(told := status)))


class GrpcServer:
    """Add servicers to `server`, then `start`. The services in `also` are healthy from the start to the stop.

    With `share_port`, a port that another server holds is shared without a word, so the caller must have claimed it.
    """

    def __init__(
        self,
        service_name: str,
        max_request_bytes: int = MAX_REQUEST_BYTES,
        also: Sequence[str] = (),
        *,
        share_port: bool = False,
        idle_s: float = 75.0,
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
        options: Sequence[tuple[str, int]] = (),
    ) -> None:
        self.server = grpc.aio.server(
            interceptors=interceptors,
            options=[
                *options,  # of two with one name, gRPC takes the first
                ("grpc.so_reuseport", int(share_port)),
                ("grpc.max_receive_message_length", max_request_bytes),
                ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
                ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
                ("grpc.server_handshake_timeout_ms", 10_000),
                ("grpc.max_connection_idle_ms", int(idle_s * 1000)),
                *keepalive.SERVER_OPTIONS,
            ],
        )
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_lost_client)
        self._service_name = service_name
        self._also = also
        self._probes: grpc.aio.Server | None = None
        self._health = _Health()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [service_name, *also, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)

    async def start(self, ip: str, port: int, identity: ServerIdentity | None) -> int:
        try:
            if identity:
                port = self.server.add_secure_port(join_address(ip, port), identity.server_credentials())
            else:
                port = self.server.add_insecure_port(join_address(ip, port))
        except RuntimeError:
            raise cannot_listen(ip, port, "--grpc-port") from None
        await self.set_serving(False)
        for name in self._also:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self.server.start()
        return port

    async def answer_probes(self, ip: str, port: int) -> None:
        """Serve the health check alone on a second port. It has no TLS, which the kubelet's probe cannot speak."""
        probes = grpc.aio.server(options=_PROBE_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, probes)
        try:
            probes.add_insecure_port(join_address(ip, port))
        except RuntimeError:
            raise cannot_listen(ip, port, "--health-port") from None
        await probes.start()
        self._probes = probes

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", self._service_name):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self, grace_s: float) -> None:
        await self._health.enter_graceful_shutdown()
        if self._probes:
            await self._probes.stop(None)
        await self.server.stop(grace_s)


def _is_not_a_lost_client(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a client leaves in the middle of a write, which is routine."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


def bearer(context: Context) -> str | None:
    """The credential in a call's `authorization: Bearer ...` metadata."""
    for name, value in context.invocation_metadata() or ():
        if name == "authorization" and isinstance(value, str):
            scheme, _, credential = value.partition(" ")
            if scheme.lower() == "bearer":
                return credential.strip()
    return None


def run_until_signal(main: Coroutine[Any, Any, None], *, second_signal_ends: bool = False) -> None:
    """Run a server. The first SIGINT, SIGTERM or `STOP_SIGNAL` cancels it.

    Later ones leave its clean-up undisturbed, unless a `second_signal_ends` the process. `STOP_SIGNAL` never does.
    """
    signals = itertools.count()

    def on_signal(task: asyncio.Task[None], number: int) -> None:
        if second_signal_ends and number != STOP_SIGNAL and next(signals):
            os._exit(128 + number)
        if not task.cancelling():
            task.cancel()

    async def run() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGINT, signal.SIGTERM, STOP_SIGNAL):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, task, number)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(run())
