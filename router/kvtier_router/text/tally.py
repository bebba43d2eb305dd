"""Counts a request's values before they are built, and estimates the memory that they will take."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvtier.runtime.refusal import invalid

MAX_PARTS = 500_000  # objects, arrays and strings, keys included
MAX_VALUES = 2_500_000  # of any kind, so numbers too
_PART_BYTES = 100
_VALUE_BYTES = 40
_WINDOW_BYTES = 1 << 18  # a longer call would keep the event loop from the GIL


@dataclass(slots=True)
class Tally:
    parts: int = 0
    values: int = 0
    text_bytes: int = 0

    @property
    def memory_bytes(self) -> int:
        return self.text_bytes + self.parts * _PART_BYTES + self.values * _VALUE_BYTES

    def check(self, name: str) -> None:
        if self.parts > MAX_PARTS:
            raise invalid(f"{name} has more than {MAX_PARTS} objects, arrays and strings, the limit")
        if self.values > MAX_VALUES:
            raise invalid(f"{name} has more than {MAX_VALUES} values, the limit")

    def count_json(self, text: bytes | bytearray, name: str) -> None:
        """What stands inside a string is text, and does not count."""
        view, in_string, escape = memoryview(text), 0, b""
        for start in range(0, len(text), _WINDOW_BYTES):
            window = escape + view[start : start + _WINDOW_BYTES]
            if b"\\" in window:
                window = window.replace(b"\\\\", b"")
                escape = b"\\" if window.endswith(b"\\") else b""
                window = window.replace(b'\\"', b"")
            pieces = window.split(b'"')
            outside = b"".join(pieces[in_string::2])
            self.parts += (len(pieces) - in_string) // 2 + outside.count(b"[") + outside.count(b"{")
            self.values += outside.count(b",")
            in_string = (in_string + len(pieces) - 1) % 2
            self.check(name)


_CURRENT = contextvars.ContextVar[Tally | None]("tally", default=None)


def current_tally() -> Tally:
    return _CURRENT.get() or Tally()


@contextlib.contextmanager
def tallying() -> Iterator[Tally]:
    """Around the reading of one request, so that the JSON inside its strings counts towards the same limits."""
    token = _CURRENT.set(tally := Tally())
    try:
        yield tally
    finally:
        _CURRENT.reset(token)
    tally.check("the request")  # a reader may have taken the refusal for malformed JSON, and gone on


def string_bytes(value: Any) -> int:
    """The memory of the text in lists and dicts. One emoji makes every character of its string take four bytes."""
    total, pending = 0, [[value]]
    while pending:
        for item in pending.pop():
            if (kind := type(item)) is str:
                total += len(item) if item.isascii() else sys.getsizeof(item)
            elif kind is list:
                pending.append(item)
            elif kind is dict:
                pending.append([*item, *item.values()])
    return total
