"""A request's body, within bounds on its size and on the time that it takes to arrive."""

import asyncio
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvtier.core.errors import quoted

_MIN_BYTES_PER_S = 16 * 1024
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def read_body(http: web.Request, max_bytes: int, stall_s: float) -> bytes:
    """The limit holds both as sent and decompressed. The server must not decompress by itself."""
    encoding = http.headers.get("content-encoding", "").lower() or "identity"
    if encoding != "identity" and encoding not in _WINDOW_BITS:
        raise web.HTTPUnsupportedMediaType(text=f"the content encoding {quoted(encoding)} is not gzip or deflate")
    if (http.content_length or 0) > max_bytes:
        raise _too_large(max_bytes)
    try:
        body = await _receive(http, max_bytes, stall_s)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text="the body arrived too slowly; send it again") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise web.HTTPBadRequest(text="the body is cut short, or its chunks are malformed") from None
    return body if encoding == "identity" else await asyncio.to_thread(_decompress, body, encoding, max_bytes)


async def _receive(http: web.Request, max_bytes: int, stall_s: float) -> bytes:
    now = asyncio.get_running_loop().time
    chunks: list[bytes] = []
    size = 0
    deadline_at = now() + stall_s
    while not http.content.at_eof():
        if not (chunk := http.content.read_nowait()):
            async with asyncio.timeout_at(deadline_at):
                chunk = await http.content.readany()
        size += len(chunk)
        if size > max_bytes:
            raise _too_large(max_bytes)
        chunks.append(chunk)
        # Bytes buy time, so that a trickle runs out of it just as silence does.
        deadline_at = min(deadline_at + len(chunk) / _MIN_BYTES_PER_S, now() + stall_s)
    return b"".join(chunks)


def _decompress(body: bytes, encoding: str, max_bytes: int) -> bytes:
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
