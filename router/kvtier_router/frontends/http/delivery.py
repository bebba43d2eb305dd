"""An answer on its way to the client. A client that stalls is dropped."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Iterator

from aiohttp import web

from kvtier_router.answers.delta import Delta
from kvtier_router.frontends.exchange import AnswerFormatter, Exchange
from kvtier_router.frontends.http.errors import id_headers, json_response, stream_error
from kvtier_router.telemetry.record import RequestRecord
from kvtier_router.text.pools import THREADS

KEEP_ALIVE_S = 10.0  # a silence is at most twice this, which is below the idle timeout of usual proxies
_INLINE_TOKENS = 4096
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_BATCH_BYTES = 16 * 1024
_SMALL_BYTES = 32 * 1024  # well below the 64 KiB at which a transport has its writer wait


async def send_whole(
    http: web.Request, exchange: Exchange, deltas: AsyncIterator[Delta], record: RequestRecord, stall_s: float
) -> web.StreamResponse:
    received = [delta async for delta in deltas]
    whole = exchange.answer.whole
    is_large = exchange.is_large or len(received) > _INLINE_TOKENS
    answer = await THREADS.run(record.labels.tenant, lambda: whole(received)) if is_large else whole(received)
    response = json_response(answer, record.request_id)
    del answer  # a slow client would keep it in memory
    return await send_response(http, response, stall_s)


async def send_response(http: web.Request, response: web.Response, stall_s: float) -> web.Response:
    with _dropping_on_failure(http):
        await response.prepare(http)
        if _takes_at_once(http.transport, response.content_length or 0):
            await response.write_eof()
        else:
            await _within(stall_s, response.write_eof())
    return response


async def send_stream(
    http: web.Request, exchange: Exchange, deltas: AsyncIterator[Delta], record: RequestRecord, stall_s: float
) -> web.StreamResponse:
    """Tokens that are here together go out in one write. None waits for a later one."""
    answer, events = exchange.answer, b""
    stream = _EventStream(http, answer, record.request_id, stall_s)
    with _dropping_on_failure(http), contextlib.closing(stream):
        try:
            while True:
                delta = await anext(deltas)
                if exchange.is_large:
                    events += await THREADS.run(record.labels.tenant, functools.partial(answer.events, delta))
                else:
                    events += answer.events(delta)
                if answer.is_done:
                    break
                if events or not stream.response.prepared:
                    stream.is_silent = False
                    if delta.more and len(events) < _BATCH_BYTES:
                        continue
                    # What cannot wait goes straight to the socket: aiohttp's layers would cost more than the token did.
                    if (direct := stream.direct) and _takes_at_once(direct, size_bytes := len(events)):
                        direct.write(b"%x\r\n%b\r\n" % (size_bytes, events))
                    else:
                        await stream.write(events)
                    events = b""
        except (TimeoutError, ConnectionError):
            raise
        except Exception as error:
            if not (events or stream.response.prepared):
                raise
            events += answer.failure(record.request_id, stream_error(http, error, record))
        await stream.write(events, last=True)
    return stream.response


class _EventStream:
    """A response whose status goes out with its first events, or with a keep-alive if those take long."""

    def __init__(self, http: web.Request, answer: AnswerFormatter, request_id: str, stall_s: float) -> None:
        self.response = web.StreamResponse(headers=_STREAM_HEADERS | id_headers(request_id))
        self.direct: asyncio.Transport | None = None  # once whole chunks may be written to it
        self.is_silent = True  # since the last tick
        self._http = http
        self._answer = answer
        self._request_id = request_id
        self._stall_s = stall_s
        self._keeping_alive: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._tick)

    async def write(self, events: bytes, *, last: bool = False) -> None:
        self.is_silent = False
        await self._send(events, last=last)

    def close(self) -> None:
        self._timer.cancel()
        if self._keeping_alive:
            self._keeping_alive.cancel()

    async def _send(self, events: bytes, *, last: bool = False) -> None:
        response = self.response
        if not response.prepared:
            await response.prepare(self._http)
            self.direct = self._http.transport if response.headers.get("Transfer-Encoding") == "chunked" else None
        if not last and _takes_at_once(self._http.transport, len(events)):
            await response.write(events)
        else:
            await _within(self._stall_s, response.write_eof(events) if last else response.write(events))

    def _tick(self) -> None:
        if self.is_silent:
            self._keeping_alive = asyncio.create_task(self._keep_alive())
        self.is_silent = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._tick)

    async def _keep_alive(self) -> None:
        """Only when the write cannot wait, so that it never interleaves with another."""
        if self.is_silent and _takes_at_once(self._http.transport, 0):
            with _dropping_on_failure(self._http):
                await self._send(self._answer.keep_alive(self._request_id))


def _takes_at_once(transport: asyncio.Transport | None, size_bytes: int) -> bool:
    """A small write to an empty buffer never waits, so it needs no timer."""
    return not (
        size_bytes > _SMALL_BYTES or not transport or transport.is_closing() or transport.get_write_buffer_size()
    )


async def _within(stall_s: float, write: Awaitable[None]) -> None:
    async with asyncio.timeout(stall_s):
        await write


@contextlib.contextmanager
def _dropping_on_failure(http: web.Request) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ConnectionError):
        if http.transport:
            http.transport.abort()  # closing would wait for the client to take what is buffered
