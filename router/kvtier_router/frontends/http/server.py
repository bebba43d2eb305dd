"""The HTTP port. It accepts connections itself, so that those in a TLS handshake count and can be closed too."""

import asyncio
import contextlib
import functools
import socket
import ssl
import time
from http import HTTPStatus
from typing import Any, cast

from aiohttp import web
from aiohttp.streams import StreamReader
from aiohttp.typedefs import Handler

from kvtier.core.units import MIB
from kvtier_router.frontends.connections import FIRST_REQUEST_S, Connection, Connections
from kvtier_router.frontends.http.app import PROTOCOL_OPTIONS

_BACKLOG = 4096
_ACCEPTS_AT_ONCE = 16
_TICK_S = 0.1
_TICKS_A_SWEEP = 5
_PARTING_S = 1.0  # for an idle connection at a stop, whose next request may be on its way
_ONE_HEAD_BYTES = 64 * 1024
_FREE_CHUNKS = 2048
_CHUNK_BYTES = 256
_MAX_HEAD_BYTES = 32 * MIB  # in all: of heads that are unfinished, or queued behind another request


class _Protocol(web.RequestHandler):
    """One connection, from before its handshake."""

    __slots__ = ("_body", "_chunks", "_server", "_unfinished_bytes", "asked_at", "socket")

    def __init__(self, server: "HttpServer", manager: web.Server, accepted: socket.socket) -> None:
        # aiohttp's own idle timer is off: it misses a handshake, and a client that does not read.
        super().__init__(manager, loop=asyncio.get_running_loop(), keepalive_timeout=1e9, **PROTOCOL_OPTIONS)
        self.socket = accepted
        self.asked_at = 0.0
        self._server = server
        self._chunks = 0  # of the body
        self._unfinished_bytes = 0  # of the next request's head
        self._body: StreamReader | None = None

    def data_received(self, data: bytes) -> None:
        if self._body and not self._body.is_eof():
            self._read_body(data, self._body)
            return
        if data:
            self._server.head_bytes[self] = self._server.head_bytes.get(self, 0) + len(data)
        super().data_received(data)
        if not self._messages:
            self._unfinished_bytes += len(data)
            if self._unfinished_bytes > _ONE_HEAD_BYTES:
                self._refuse(431, f"the headers are over the limit of {_ONE_HEAD_BYTES} bytes")

    def _read_body(self, data: bytes, body: StreamReader) -> None:
        """A chunk costs the event loop as much as a kilobyte does, also in a body that is only thrown away."""
        unread = len(body._http_chunk_splits or ())
        super().data_received(data)
        self._chunks += max(len(body._http_chunk_splits or ()) - unread, 0)
        if self._chunks > _FREE_CHUNKS + body.total_bytes // _CHUNK_BYTES:
            self._refuse(400, f"the body's chunks are too small; they must average {_CHUNK_BYTES} bytes")

    def _refuse(self, status: int, message: str) -> None:
        if self.transport and not self.transport.is_closing():
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\nContent-Length: {len(message)}"
            )
            self.transport.write(f"{head}\r\n\r\n{message}".encode())
        self._server.drop(self)

    def on_request(self, body: StreamReader) -> None:
        self.asked_at, self._body = time.monotonic(), body
        self._unfinished_bytes = self._chunks = 0
        if not self._messages:
            self._server.head_bytes.pop(self, None)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._server.forget(self)
        self._body = None
        super().connection_lost(exc)


class HttpServer:
    """Serves `app`, which tells `connections` of its requests."""

    def __init__(self, app: web.Application, connections: Connections, idle_s: float) -> None:
        app.middlewares.append(self._unready_when_stopping)
        app.on_response_prepare.append(self._close_when_stopping)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_TICK_S)
        self._connections = connections
        self._open = cast(dict[_Protocol, Connection], connections.open)
        self._idle_s = idle_s
        self._stopped_at = 0.0
        self._tasks: set[asyncio.Task[Any]] = set()
        self.head_bytes: dict[_Protocol, int] = {}

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._listener, self._tls = listener, tls
        await self._runner.setup()
        assert self._runner.server
        self._manager = self._runner.server
        make_request = self._manager.request_factory

        def noting_request(message: Any, body: Any, protocol: Any, *others: Any) -> web.BaseRequest:
            protocol.on_request(body)
            return make_request(message, body, protocol, *others)

        self._manager.request_factory = noting_request
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._listen()
        self._tasks.add(asyncio.create_task(self._keep_sweeping()))

    def stop_accepting(self) -> None:
        """From now on every response ends its connection."""
        self._stopped_at = time.monotonic()
        self._accept()  # closing resets the connections that the kernel has queued
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()

    @property
    def is_answering(self) -> bool:
        return self._connections.busy > 0 or any(
            connection.tenant and protocol.transport and protocol.transport.get_write_buffer_size()
            for protocol, connection in self._open.items()
        )

    async def close(self) -> None:
        for protocol in list(self._open):
            self.drop(protocol)
        for task in self._tasks:
            task.cancel()
        await self._runner.cleanup()

    def forget(self, protocol: _Protocol) -> None:
        self._open.pop(protocol, None)
        self.head_bytes.pop(protocol, None)

    def _listen(self) -> None:
        if not self._stopped_at:
            asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                break
            except OSError:  # out of files or memory, and the listener stays readable
                loop.remove_reader(self._listener)
                loop.call_later(_TICK_S, self._listen)
                break
            self._open[protocol := _Protocol(self, self._manager, accepted)] = Connection()
            self._tasks.add(task := loop.create_task(self._connect(protocol)))
            task.add_done_callback(self._tasks.discard)
        for surplus in self._connections.surplus():
            self.drop(cast(_Protocol, surplus))

    async def _connect(self, protocol: _Protocol) -> None:
        connect = functools.partial(asyncio.get_running_loop().connect_accepted_socket, lambda: protocol)
        try:
            await connect(protocol.socket, ssl=self._tls)
        except OSError:
            self.forget(protocol)

    def drop(self, protocol: _Protocol) -> None:
        self.forget(protocol)
        if protocol.transport and not protocol.transport.is_closing():
            protocol.transport.abort()
        else:  # the event loop has the socket, and closes it when it reads the end
            with contextlib.suppress(OSError):
                protocol.socket.shutdown(socket.SHUT_RDWR)

    async def _keep_sweeping(self) -> None:
        while True:
            for _ in range(_TICKS_A_SWEEP):
                before = dict(self.head_bytes)
                await asyncio.sleep(_TICK_S)
                self._drop_long_heads(before)
            self._drop_idle(time.monotonic())

    def _drop_long_heads(self, before: dict[_Protocol, int]) -> None:
        """Only bytes that have lain for a tick count, for a first read may be mostly body."""
        lying = {protocol: min(size, self.head_bytes.get(protocol, 0)) for protocol, size in before.items()}
        if (excess_bytes := sum(lying.values()) - _MAX_HEAD_BYTES) > 0:
            for protocol in sorted(lying, key=lying.__getitem__, reverse=True):
                if excess_bytes > 0:
                    excess_bytes -= lying[protocol]
                    self.drop(protocol)

    def _drop_idle(self, now: float) -> None:
        is_parting = self._stopped_at and now > self._stopped_at + _PARTING_S
        for protocol, connection in list(self._open.items()):
            if not connection.requests:
                idle_s = now - max(connection.active_at, protocol.asked_at)
                if idle_s > (self._idle_s if protocol.asked_at else min(self._idle_s, FIRST_REQUEST_S)):
                    self.drop(protocol)
                elif is_parting and idle_s > _PARTING_S and protocol.transport:
                    protocol.transport.close()

    @web.middleware
    async def _unready_when_stopping(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._stopped_at and request.path in ("/readyz", "/health"):
            return web.Response(text="stopping\n", status=503)
        return await handler(request)

    async def _close_when_stopping(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._stopped_at:
            response.force_close()
            response.headers["Connection"] = "close"
