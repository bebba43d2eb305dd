"""Where a growing JSON text stands: in which string, and in which brackets."""

import json
import re
from collections.abc import Collection

from kvtier_router.request import Json

_CLOSERS = {"{": "}", "[": "]"}


class JsonNesting:
    """A scanner that only moves forward. `options` are those of a response template, and may add other quotes."""

    def __init__(self, options: Json) -> None:
        self._quotes: dict[str, str] = {'"': '"', **dict(options.get("string_delims", ()))}
        self._outside = _scanner(self._quotes, r"[][{}]")
        self._inside = {close: _scanner([close]) for close in self._quotes.values()}
        self._inside['"'] = re.compile(r'"|\\.|(?P<partial>\\)', re.DOTALL)
        self.restart(0)

    def restart(self, at: int) -> None:
        self._at = at
        self._quote = ""  # that closes the open string
        self._closers: list[str] = []

    def value_end(self, text: str) -> int | None:
        return self._at if self._advance(text, len(text), stop_at_end=True) else None

    def in_string(self, text: str, at: int) -> bool:
        self._advance(text, at)
        return bool(self._quote)

    def open_string(self, text: str, end: int | None) -> tuple[int, str]:
        """How far the open string is certain, and what would close it and all around it. ValueError if none is."""
        if end is not None:
            self._advance(text, end)
        if not self._quote:
            raise ValueError
        return self._at, self._quote + "".join(reversed(self._closers))

    def as_json(self, text: str) -> str:
        """With JSON's quotes around bare keys, and in place of the other quotes."""
        others = [f"{re.escape(start)}(.*?){re.escape(end)}" for start, end in self._quotes.items() if start != '"']
        # A string that never ends is taken too, or each escaped quote in it would start another search to the end.
        pattern = "|".join([*others, r'"(?:[^"\\]|\\.)*+"?', r'(?<=[{,])\s*+(?P<key>[^][{}",:<]++):'])

        def quoted(found: re.Match[str]) -> str:
            if found["key"]:
                return f"{json.dumps(found['key'].strip())}:"
            return json.dumps(found[found.lastindex], ensure_ascii=False) if found.lastindex else found[0]

        return re.sub(pattern, quoted, text, flags=re.DOTALL)

    def _advance(self, text: str, end: int, *, stop_at_end: bool = False) -> bool:
        """Whether it stopped at the end of the outermost value."""
        while self._at < end:
            pattern = self._inside[self._quote] if self._quote else self._outside
            found = pattern.search(text, self._at, end)
            if not found or found["partial"]:
                self._at = found.start() if found else end
                break
            self._at, token = found.end(), found[0]
            if self._quote:
                self._quote = "" if token == self._quote else self._quote
            elif token in self._quotes:
                self._quote = self._quotes[token]
            elif token in _CLOSERS:
                self._closers.append(_CLOSERS[token])
            else:
                del self._closers[-1:]
                if stop_at_end and not self._closers:
                    return True
        return False


def _scanner(quotes: Collection[str], *others: str) -> re.Pattern[str]:
    """It also finds the beginning of a quote at the end of the text, as `partial`."""
    beginnings = "|".join(re.escape(quote[:size]) for quote in quotes for size in range(1, len(quote))) or "(?!)"
    return re.compile("|".join([*map(re.escape, quotes), *others, rf"(?P<partial>{beginnings})\Z"]))
