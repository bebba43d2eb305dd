"""Tokens to streamed text: whole characters only, and never a part of a stop string."""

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
    """Passes text on up to the stop string that is completed first. Text that may begin one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._held = ""
        self._begun = [0] * len(stops)  # for each, the characters of it that the text ends with
        self.matched: str | None = None

    def add(self, text: str) -> str:
        if not self._held and (not self._stops or self._first_chars.isdisjoint(text)):
            return text
        # No stop string can start before its own beginning so far, so no text is searched twice in vain.
        searches = [(stop, len(self._held) - begun) for stop, begun in zip(self._stops, self._begun, strict=True)]
        text = self._held + text
        found = [(start + len(stop), start, stop) for stop, at in searches if (start := text.find(stop, at)) >= 0]
        if found:
            _, start, self.matched = min(found)
            self.flush()
            return text[:start]
        self._begun = [len(text) - _partial_start(text, stop, at) for stop, at in searches]
        start = len(text) - max(self._begun)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held, self._begun = self._held, "", [0] * len(self._stops)
        return held


def _partial_start(text: str, stop: str, earliest: int) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = max(earliest, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
