"""A request's body, within bounds on its size, on the memory of all bodies, and on the time that it takes to arrive."""

import asyncio
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvtier.core.errors import quoted
from kvtier_router.tenancy.limits import MemoryLease

_MIN_BYTES_PER_S = 16 * 1024
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def encoding_of(http: web.Request) -> str:
    """Empty if the body is not compressed. The server must not decompress by itself."""
    encoding = http.headers.get("content-encoding", "").lower()
    if encoding not in ("", "identity", *_WINDOW_BITS):
        raise web.HTTPUnsupportedMediaType(text=f"the content encoding {quoted(encoding)} is not gzip or deflate")
    return encoding.removeprefix("identity")


async def read_body(http: web.Request, max_bytes: int, stall_s: float, memory: MemoryLease) -> bytearray:
    """As it was sent. `memory` grows with it, so a slow sender holds only what it has sent."""
    if (http.content_length or 0) > max_bytes:
        raise _too_large(max_bytes)
    try:
        return await _receive(http, max_bytes, stall_s, memory)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text="the body arrived too slowly; send it again") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise web.HTTPBadRequest(text="the body is cut short, or its chunks are malformed") from None


async def _receive(http: web.Request, max_bytes: int, stall_s: float, memory: MemoryLease) -> bytearray:
    now = asyncio.get_running_loop().time
    body = bytearray()
    deadline_at = now() + stall_s
    while not http.content.at_eof():
        if not (chunk := http.content.read_nowait()):
            async with asyncio.timeout_at(deadline_at):
                chunk = await http.content.readany()
        if (size_bytes := len(body) + len(chunk)) > max_bytes:
            raise _too_large(max_bytes)
        memory.resize(size_bytes)
        body += chunk
        # Bytes buy time, so that a trickle runs out of it just as silence does.
        deadline_at = min(deadline_at + len(chunk) / _MIN_BYTES_PER_S, now() + stall_s)
    return body


def decompress(body: bytearray, encoding: str, max_bytes: int) -> bytes:
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, max_bytes + 1)
    except zlib.error:
        raise web.HTTPBadRequest(text=f"the body is not valid {encoding} data") from None
    if len(plain) > max_bytes:
        raise _too_large(max_bytes)
    if not stream.eof or stream.unused_data:
        raise web.HTTPBadRequest(text=f"the body is not one whole {encoding} stream")
    return plain


def _too_large(max_bytes: int) -> web.HTTPException:
    return web.HTTPRequestEntityTooLarge(max_bytes, 0, text=f"the body is larger than the limit of {max_bytes} bytes")
