"""Calls in both directions between the primary and one secondary, over a socket pair."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Self

from grpc import StatusCode
from msgspec import Struct

from kvtier.core.units import MIB
from kvtier.runtime.link import AsyncLink
from kvtier.runtime.refusal import Refusal
from kvtier_router.routing.request_state import FailoverCause
from kvtier_router.telemetry.request_metrics import MetricsDelta

log = logging.getLogger(__name__)

MAX_UNANSWERED = 1024
MAX_UNANSWERED_BYTES = 128 * MIB
_SMALL_BYTES = 16 * 1024  # such calls pass that limit, so that large ones cannot shut out `status`


class Start(Struct, tag=True):
    """To a secondary, which replies once it listens."""

    grpc_port: int
    http_port: int


class Stop(Struct, tag=True):
    """To a secondary."""


class Question(Struct, tag=True):
    """To a secondary: a RouterQuestion, for a RouterReply."""

    question: bytes


class MetricsReport(Struct, tag=True):
    """To the primary: what a secondary has counted since its last report."""

    requests: MetricsDelta
    failovers: dict[FailoverCause, int]
    aborted: int
    in_flight: int  # now


class AdminCall(Struct, tag=True):
    """To the primary, for the method's response."""

    method: str
    request: bytes
    token: str
    peer: str


class Scrape(Struct, tag=True):
    """To the primary, for the page of metrics, compressed with zlib."""

    credential: str


Body = Start | Stop | Question | MetricsReport | AdminCall | Scrape
Handler = Callable[[Body], Awaitable[bytes]]


class _Call(Struct, tag=True):
    number: int | None  # without one, it gets no reply
    body: Body


class _Reply(Struct, tag=True):
    number: int
    result: bytes = b""
    refusal: tuple[str, str] | None = None  # the name of a status, and a message


class Channel:
    """One end of the socket pair. Handlers start in the order of their calls, and a Refusal reaches the caller."""

    def __init__(self, link: AsyncLink) -> None:
        self._link = link
        self._numbers = itertools.count()
        self._unanswered: dict[int, asyncio.Future[_Reply]] = {}  # also if the caller has left, to bound what is queued
        self._large_bytes: dict[int, int] = {}  # of the unanswered calls that are not small
        self._handling: set[asyncio.Task[None]] = set()
        self._closed = False

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        """It takes a copy of `end`, so the other side sees the socket close only when this process has ended."""
        return cls(AsyncLink(*await asyncio.open_connection(sock=end.dup()), _Call | _Reply))

    def tell(self, body: Body) -> None:
        self._link.send(_Call(None, body))

    async def call(self, body: Body) -> bytes:
        if self._closed:
            raise Refusal(StatusCode.UNAVAILABLE, "a process of the router has ended")
        if len(self._unanswered) >= MAX_UNANSWERED:
            message = f"a process of the router has {MAX_UNANSWERED} calls to answer, the limit; try later"
            raise Refusal(StatusCode.UNAVAILABLE, message)
        number = next(self._numbers)
        if isinstance(body, AdminCall) and len(body.request) > _SMALL_BYTES:
            if (held_bytes := sum(self._large_bytes.values())) >= MAX_UNANSWERED_BYTES:
                message = f"a process of the router has {held_bytes} bytes of calls to answer; try later"
                raise Refusal(StatusCode.UNAVAILABLE, message)
            self._large_bytes[number] = len(body.request)
        self._unanswered[number] = asyncio.get_running_loop().create_future()
        self._link.send(_Call(number, body))
        if refusal := (reply := await self._unanswered[number]).refusal:
            raise Refusal(StatusCode[refusal[0]], refusal[1])
        return reply.result

    async def serve(self, handler: Handler) -> None:
        """Until the other process has ended. Calls get their replies only meanwhile."""
        try:
            while messages := await self._link.receive():
                for message in messages:
                    if isinstance(message, _Call):
                        self._handling.add(task := asyncio.create_task(self._handle(handler, message)))
                        task.add_done_callback(self._handling.discard)
                    else:
                        self._large_bytes.pop(message.number, None)
                        if not (waiting := self._unanswered.pop(message.number)).done():
                            waiting.set_result(message)
        finally:
            self._closed = True
            self._link.close()
            for waiting in self._unanswered.values():
                if not waiting.done():
                    waiting.set_exception(Refusal(StatusCode.UNAVAILABLE, "a process of the router has ended"))

    async def _handle(self, handler: Handler, call: _Call) -> None:
        result, refusal = b"", None
        try:
            result = await handler(call.body)
        except Refusal as error:
            refusal = error.code.name, error.message
        except Exception:
            log.exception("could not answer another process")
            refusal = StatusCode.INTERNAL.name, "a process of the router failed; see its log"
        if call.number is not None:
            self._link.send(_Reply(call.number, result, refusal))
