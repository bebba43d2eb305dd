"""An answer on its way to the client. The status waits for the first token, and a client that stalls is dropped."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterator

from aiohttp import web

from kvtier_router.frontends.exchange import AnswerFormatter
from kvtier_router.frontends.http.errors import error_event, id_headers, json_response
from kvtier_router.request import Delta
from kvtier_router.telemetry.record import RequestRecord

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_BATCH_BYTES = 16 * 1024
_SMALL_BYTES = 32 * 1024  # well below the 64 KiB at which a transport has its writer wait


async def send_whole(
    http: web.Request, answer: AnswerFormatter, deltas: AsyncIterator[Delta], record: RequestRecord, stall_s: float
) -> web.StreamResponse:
    received = [delta async for delta in deltas]
    response = json_response(answer.whole(received), record.request_id)
    with _dropping_on_failure(http):
        await response.prepare(http)
        if _takes_at_once(http.transport, response.content_length or 0):
            await response.write_eof()
        else:
            await _within(stall_s, response.write_eof())
    return response


async def send_stream(
    http: web.Request, answer: AnswerFormatter, deltas: AsyncIterator[Delta], record: RequestRecord, stall_s: float
) -> web.StreamResponse:
    """Tokens that are here together go out in one write. None waits for a later one."""
    delta = await anext(deltas)
    response = web.StreamResponse(headers=_STREAM_HEADERS | id_headers(record.request_id))
    events = b""
    with _dropping_on_failure(http):
        await response.prepare(http)
        # A chunk that cannot wait goes straight to the socket: aiohttp's layers would cost more than the token did.
        direct = http.transport if response.headers.get("Transfer-Encoding") == "chunked" else None
        try:
            events = answer.events(delta)
            while not delta.finish_reason:
                if events and not (delta.more and len(events) < _BATCH_BYTES):
                    if direct and _takes_at_once(direct, size_bytes := len(events)):
                        direct.write(b"%x\r\n%b\r\n" % (size_bytes, events))
                    else:
                        await _within(stall_s, response.write(events))
                    events = b""
                delta = await anext(deltas)
                events += answer.events(delta)
        except (TimeoutError, ConnectionError):
            raise
        except Exception as error:
            events += error_event(http, error, record)
        await _within(stall_s, response.write_eof(events))
    return response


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
