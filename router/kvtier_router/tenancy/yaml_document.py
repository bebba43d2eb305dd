"""A YAML document with long lists, which is parsed again at the cost of what has changed.

A run of list items whose text is known is folded: only its first item stays, to hold the run's place.

    - id: t0         - id: t0      stands for t0 to t31
    ...       ──▶    - id: t32     changed, so it is parsed
    - id: t32

A fold counts only if the parser finds that item and the next one at the expected places, in the same list and column.
The parser is then in the same state at both ends, so the run means what it meant before. If not, all is parsed.
"""

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from kvtier.config.yamlfile import ListLayout, load

_RUN_ITEMS = 32
_MAX_LOST_RUNS = 64  # each costs a search to the end of the text


class _Run(NamedTuple):
    """The items from `first` to `stop` of the list under `key`. Their text is at `start`, and ends where `stop` is."""

    key: str
    first: int
    stop: int
    start: int


class FoldedText:
    """A text without the spans `cuts`, which are in order. It translates places between the two."""

    def __init__(self, whole: str, cuts: Iterable[tuple[int, int]]) -> None:
        self._starts, self._whole_starts, pieces = [0], [0], []  # of the pieces that stay
        for start, end in cuts:
            pieces.append(whole[self._whole_starts[-1] : start])
            self._starts.append(self._starts[-1] + len(pieces[-1]))
            self._whole_starts.append(end)
        self.text = "".join(pieces) + whole[self._whole_starts[-1] :]

    def fold(self, whole_index: int) -> int:
        piece = bisect_right(self._whole_starts, whole_index) - 1
        return whole_index - self._whole_starts[piece] + self._starts[piece]

    def unfold(self, index: int) -> int:
        piece = bisect_right(self._starts, index) - 1
        return index - self._starts[piece] + self._whole_starts[piece]


@dataclass(frozen=True, slots=True, repr=False)
class YamlDocument:
    """Do not change `data`: later versions of the document share its items."""

    text: str
    data: Any
    lists: dict[str, ListLayout]

    @classmethod
    def parse(cls, text: str, earlier: "YamlDocument | None" = None) -> "YamlDocument":
        """Raises what `load` does. The result is the same with any `earlier` document, and with none."""
        if earlier and (runs := earlier._joined(earlier._runs_in(text))):
            with contextlib.suppress(yaml.YAMLError):  # its line number would be that in the folded text
                if document := earlier._parse_folded(text, runs):
                    return document
        return cls(text, *load(text))

    def folded(self, key: object, index: int) -> FoldedText:
        """The text with all long lists folded, except at their ends and around item `index` of that under `key`."""
        runs = (run for run in self._runs() if run.key != key or not run.first - 1 <= index <= run.stop)
        return self._fold(self.text, self._joined(runs))

    def _runs(self) -> Iterator[_Run]:
        for key, layout in self.lists.items():
            for first in range(0, len(layout.starts) - _RUN_ITEMS - 1, _RUN_ITEMS):
                columns = set(layout.columns[first : first + _RUN_ITEMS + 1])
                if len(columns) == 1 and None not in columns:
                    yield _Run(key, first, first + _RUN_ITEMS, layout.starts[first])

    def _runs_in(self, text: str) -> Iterator[_Run]:
        searched = lost = 0
        for run in self._runs():
            known = self.text[run.start : run.start + self._length(run)]
            if (start := searched if text.startswith(known, searched) else text.find(known, searched)) >= 0:
                yield run._replace(start=start)
                searched = start + len(known)
            elif (lost := lost + 1) > _MAX_LOST_RUNS:
                return

    def _joined(self, runs: Iterable[_Run]) -> list[_Run]:
        joined: list[_Run] = []
        for run in runs:
            last = joined[-1] if joined else None
            if last and (last.key, last.stop, last.start + self._length(last)) == (run.key, run.first, run.start):
                joined[-1] = last._replace(stop=run.stop)
            else:
                joined.append(run)
        return joined

    def _length(self, run: _Run) -> int:
        starts = self.lists[run.key].starts
        return starts[run.stop] - starts[run.first]

    def _fold(self, text: str, runs: list[_Run]) -> FoldedText:
        kept = (self._length(run._replace(stop=run.first + 1)) for run in runs)
        return FoldedText(text, ((r.start + n, r.start + self._length(r)) for r, n in zip(runs, kept, strict=True)))

    def _parse_folded(self, text: str, runs: list[_Run]) -> "YamlDocument | None":
        folded = self._fold(text, runs)
        data, lists = load(folded.text)
        for layout in lists.values():
            layout.starts = list(map(folded.unfold, layout.starts))
        for run in runs:
            old, new = self.lists[run.key], lists.get(run.key)
            if not new or new.dash_column != old.dash_column:
                return None
            at = bisect_left(new.starts, run.start)
            if new.starts[at : at + 2] != [run.start, run.start + self._length(run)]:
                return None
            if new.columns[at] != old.columns[run.first]:
                return None
            items, shift = slice(run.first, run.stop), run.start - old.starts[run.first]
            data[run.key][at : at + 1] = self.data[run.key][items]
            new.starts[at : at + 1] = [start + shift for start in old.starts[items]]
            new.columns[at : at + 1] = old.columns[items]
        return YamlDocument(text, data, lists)
