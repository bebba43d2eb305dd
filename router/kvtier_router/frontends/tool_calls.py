"""Tool calls in a model's text. A call comes out whole; what only looked like one comes out as the text it was.

Qwen, Hermes:  any text <tool_call>{"name": "f", "arguments": {...}}</tool_call> ...
Llama 3:       {"name": "f", "parameters": {...}}; ...       as the whole answer, behind a token that has no text
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

from kvtier.runtime.refusal import Refusal
from kvtier_router.frontends.json_input import parse_object, shallow

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_BETWEEN_CALLS = re.compile(r"[\s;]*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


Piece = str | ToolCall


class CallParser(Protocol):
    def add(self, text: str, *, last: bool) -> list[Piece]:
        """The pieces that are certain now. No text among them is empty."""


class NoCalls:
    def add(self, text: str, *, last: bool) -> list[Piece]:
        return [text] if text else []


class FirstCallOnly:
    """Drops everything behind the first call."""

    def __init__(self, parser: CallParser) -> None:
        self._parser = parser
        self._called = False

    def add(self, text: str, *, last: bool) -> list[Piece]:
        pieces = [] if self._called else self._parser.add(text, last=last)
        for index, piece in enumerate(pieces):
            if isinstance(piece, ToolCall):
                self._called = True
                return pieces[: index + 1]
        return pieces


class BareCalls:
    """Llama 3's format, and that of every forced call. An answer that opens with a brace is held to its end."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held: list[str] = []
        self._first_char = ""

    def add(self, text: str, *, last: bool) -> list[Piece]:
        self._held.append(text)
        self._first_char = self._first_char or text.lstrip()[:1]
        if self._first_char in ("", "{") and not last:
            return []
        text = "".join(self._held)
        self._held.clear()
        if self._first_char == "{" and (calls := self._calls(text.strip())):
            return calls
        return [text] if text else []

    def _calls(self, text: str) -> list[Piece]:
        calls: list[Piece] = []
        while text:
            try:
                _, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                return []
            if not (call := _call(text[:end], self._names)):
                return []
            calls.append(call)
            text = _BETWEEN_CALLS.sub("", text[end:], count=1)
        return calls


class TaggedCalls:
    """Qwen's and Hermes's format. White space next to a call is dropped: the template puts it back."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._searched_chars = 0  # of an open call, for its closing tag
        self._after_call = False

    def add(self, text: str, *, last: bool) -> list[Piece]:
        self._held += text
        pieces: list[Piece] = []
        while self._held and (piece := self._next(last=last)):
            self._after_call = isinstance(piece, ToolCall)
            pieces.append(piece)
        return pieces

    def _next(self, *, last: bool) -> Piece:
        """Empty if nothing is certain yet."""
        if self._after_call:
            self._held = self._held.lstrip()
        held = self._held
        start = held.find(_OPEN)
        if start < 0:
            return self._take(len(held) if last else len(held[: _partial_tag_start(held)].rstrip()))
        if before := held[:start].rstrip():
            return self._take(len(before))
        start += len(_OPEN)
        close = self._closing_tag(start)
        if close is None and not last:
            return ""
        whole = self._take(len(held) if close is None else close + len(_CLOSE))
        return _call(held[start:close], self._names) or whole

    def _closing_tag(self, start: int) -> int | None:
        """The first that is not inside a JSON string."""
        close = max(start, self._searched_chars - len(_CLOSE))
        while (close := self._held.find(_CLOSE, close)) >= 0:
            if '"' not in _STRING.sub("", self._held[start:close]):
                return close
            close += len(_CLOSE)
        self._searched_chars = len(self._held)
        return None

    def _take(self, chars: int) -> str:
        taken, self._held = self._held[:chars], self._held[chars:]
        self._searched_chars = 0
        return taken


def _partial_tag_start(text: str) -> int:
    start = text.rfind("<", -len(_OPEN))
    return start if start >= 0 and _OPEN.startswith(text[start:]) else len(text)


def _call(text: str, names: Collection[str]) -> ToolCall | None:
    try:
        fields = shallow(parse_object(text.encode()), "the call")
    except Refusal:
        return None
    name, arguments = fields.get("name"), fields.get("arguments", fields.get("parameters", {}))
    if isinstance(name, str) and name in names and isinstance(arguments, dict):
        return ToolCall(name, arguments)
    return None
