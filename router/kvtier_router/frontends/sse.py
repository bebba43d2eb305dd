"""Server-sent events that carry JSON."""

from typing import Any

import msgspec


def data_event(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % _one_line(data)


def typed_event(kind: str, **data: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), _one_line({"type": kind, **data}))


def _one_line(data: dict[str, Any]) -> bytes:
    """JSON allows three raw characters at which clients that use `str.splitlines` would cut an event."""
    line = msgspec.json.encode(data)
    if line.isascii():
        return line
    return (
        line.replace(b"\xc2\x85", rb"\u0085").replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    )
