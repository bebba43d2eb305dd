"""Tokens to streamed text: whole characters only, and never a part of a stop string."""

import bisect
from collections.abc import Callable, Mapping, Sequence

from kvtier.core.keys import TOKEN_BYTES

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 6
TAIL_BYTES = _CONTEXT_TOKENS * TOKEN_BYTES  # of a packed prompt, which a detokenizer needs `before`
_MAX_PENDING_TOKENS = 64  # a character has at most 4 bytes, so by then the bytes are just not text


class Detokenizer:
    """A token's text depends on its neighbours, so new tokens are decoded behind those of the last piece."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context = list(before[-_CONTEXT_TOKENS:])
        self._context_text = decode(self._context) if self._context else ""
        self._pending: list[int] = []
        self._sent_chars = 0  # of the pending tokens' text

    def add(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._pending_text()
        if text.endswith(_INCOMPLETE) and len(self._pending) < _MAX_PENDING_TOKENS:
            whole = text.rstrip(_INCOMPLETE)[self._sent_chars :]
            self._sent_chars += len(whole)
            return whole
        return self._settle(text)

    def flush(self) -> str:
        return self._settle(self._pending_text()) if self._pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._pending)  # a stray byte can spoil the characters before it, which are already out

    def _settle(self, text: str) -> str:
        rest = text[self._sent_chars :]
        if text:  # a special token has none, and as the only context it would cost the next word its space
            self._context = self._pending
            self._context_text = self._decode(self._context)
        elif not self._context_text:
            self._context = (self._context + self._pending)[-_CONTEXT_TOKENS:]
        self._pending = []
        self._sent_chars = 0
        return rest


class ByteDetokenizer(Detokenizer):
    """For tokens that stand for bytes, whatever their neighbours. `texts` has those that are whole characters."""

    def __init__(self, decode: Callable[[list[int]], str], texts: Mapping[int, str]) -> None:
        super().__init__(decode)
        self._texts = texts

    def add(self, token_id: int) -> str:
        if self._pending or (text := self._texts.get(token_id)) is None:
            return super().add(token_id)
        return text

    def _settle(self, text: str) -> str:
        rest, self._pending, self._sent_chars = text[self._sent_chars :], [], 0
        return rest


class StopFilter:
    """Passes text on up to the stop string that is completed first. Text that may begin one is held back.

    A character costs two binary searches on average, however many and however alike the stop strings are.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._last_chars = frozenset(stop[-1] for stop in stops)
        self._longest = max(map(len, stops), default=0)
        self._endings: list[str] = []  # reversed and sorted; none begins another, so only one can match at a place
        for ending in sorted(stop[::-1] for stop in stops):
            if not (self._endings and ending.startswith(self._endings[-1])):
                self._endings.append(ending)
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str) -> str:
        if not self._held and self._first_chars.isdisjoint(text):
            return text
        old, text = len(self._held), self._held + text
        if (end := self._first_end(text, old)) is not None:
            self.matched = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
            self._held = ""
            return text[: end - len(self.matched)]
        start = max(len(text) - self._longest, 0)  # text that is passed on here is never looked at again
        while start < len(text) and not (text[start] in self._first_chars and self._begins_one(text[start:])):
            start += 1
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_end(self, text: str, old: int) -> int | None:
        """Where the first stop string ends that is not within the `old` characters."""
        for end in range(old + 1, len(text) + 1):
            if text[end - 1] in self._last_chars:
                backwards = text[max(end - self._longest, 0) : end][::-1]
                if backwards.startswith(self._endings[bisect.bisect_right(self._endings, backwards) - 1]):
                    return end
        return None

    def _begins_one(self, text: str) -> bool:
        at = bisect.bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
