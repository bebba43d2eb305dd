"""Counts a request's values before they are built, and estimates the memory that they will take."""

import contextlib
import contextvars
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvtier.core.keys import pack_tokens
from kvtier.runtime.refusal import invalid

MAX_PARTS = 500_000  # objects, arrays and strings, keys included
MAX_VALUES = 2_500_000  # of any kind, so numbers too
_PART_BYTES = 100
_VALUE_BYTES = 40
_PACKED_ID_BYTES = 8  # with its block's key, and a copy on the way to a worker
_SHORT_BYTES = 4096
_BACKSLASH = ord("\\")
_WINDOW_BYTES = 1 << 18  # a longer call would keep the event loop from the GIL


@dataclass(slots=True)
class Tally:
    parts: int = 0
    values: int = 0
    text_bytes: int = 0
    packed_ids: int = 0  # of the values

    @property
    def memory_bytes(self) -> int:
        values_bytes = max(self.values - self.packed_ids, 0) * _VALUE_BYTES + self.packed_ids * _PACKED_ID_BYTES
        return self.text_bytes + self.parts * _PART_BYTES + values_bytes

    def check(self, name: str) -> None:
        if self.parts > MAX_PARTS:
            raise invalid(f"{name} has more than {MAX_PARTS} objects, arrays and strings, the limit")
        if self.values > MAX_VALUES:
            raise invalid(f"{name} has more than {MAX_VALUES} values, the limit")

    def count_json(self, text: bytes | bytearray, name: str) -> None:
        """What stands inside a string does not count, unless the text is so short that it hardly matters."""
        if len(text) <= _SHORT_BYTES:
            self.parts += text.count(b"[") + text.count(b"{") + (text.count(b'"') - text.count(b'\\"') + 1) // 2
            self.values += text.count(b",")
            self.check(name)
            return
        view, in_string, escape = memoryview(text), 0, b""
        for start in range(0, len(text), _WINDOW_BYTES):
            window, quotes = _find_quotes(b"".join([b"  ", escape, view[start : start + _WINDOW_BYTES]]))
            edges = [0, *quotes, len(window)][in_string:]
            outside = b"".join([window[first:end] for first, end in zip(edges[::2], edges[1::2], strict=False)])
            self.parts += (len(quotes) + 1 - in_string) // 2 + outside.count(b"[") + outside.count(b"{")
            self.values += outside.count(b",")
            in_string, escape = (in_string + len(quotes)) % 2, b"\\" * window.endswith(b"\\")
            self.check(name)


def _find_quotes(window: bytes) -> tuple[bytes, list[int]]:
    """Those that are not escaped. Escaped backslashes are taken out if they stand before a quote or at the end."""
    chars = np.frombuffer(window, np.uint8)
    quotes = np.flatnonzero(chars == ord('"'))
    escaped = chars[quotes - 1] == _BACKSLASH
    if window.endswith(b"\\\\") or (chars[quotes[escaped] - 2] == _BACKSLASH).any():
        return _find_quotes(window.replace(b"\\\\", b""))
    return window, quotes[~escaped].tolist()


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


def pack_counted(token_ids: Sequence[int]) -> bytes:
    """From here on the ids count as packed, so the caller must let go of their list."""
    current_tally().packed_ids += len(token_ids)
    try:
        return pack_tokens(token_ids)
    except struct.error:
        position, token = next((at, token) for at, token in enumerate(token_ids) if not 0 <= token < 2**32)
        raise invalid(f"token id {token} at position {position} is outside the vocabulary") from None


def string_bytes(value: Any) -> int:
    """The memory of the text in lists and dicts. One emoji makes every character of its string take four bytes."""
    total, pending = 0, [[value]]
    while pending:
        for item in pending.pop():
            if (kind := type(item)) is str:
                total += len(item) if item.isascii() else sys.getsizeof(item)
            elif kind is list:
                if not (item and type(item[0]) is int and set(map(type, item)) == {int}):  # token ids
                    pending.append(item)
            elif kind is dict:
                pending.append([*item, *item.values()])
    return total
