"""Server-sent events that carry JSON."""

from typing import Any

import msgspec

TEXT = msgspec.Raw(b"\0")  # the place of the text in a `TextEvent`; no JSON has this byte
_encode = msgspec.json.encode


class TextEvent:
    """A template for an event that is sent for each token, and differs only in its text."""

    def __init__(self, event: bytes) -> None:
        self._around = event.split(bytes(TEXT))

    def of(self, text: str) -> bytes:
        return (_encode(text) if text.isascii() else _one_line(text)).join(self._around)


def data_event(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % _one_line(data)


def typed_event(kind: str, /, **data: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), _one_line({"type": kind, **data}))


def _one_line(data: object) -> bytes:
    """JSON allows three raw characters at which clients that use `str.splitlines` would cut an event."""
    line = _encode(data)
    if line.isascii():
        return line
    return (
        line.replace(b"\xc2\x85", rb"\u0085").replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    )
