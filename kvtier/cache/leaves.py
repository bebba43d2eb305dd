"""The groups' pages that one tier has for each spine block, and which of them a conversation has left behind.

    k0 ── k1 ── k2 ── k3 ── k4 ── k5 ── k6      a request resumes from s5
          s1          s3          s5            s3 ended an earlier turn, so it is superseded
           └── other prompts part here          s1 is shared, so it stays

A page is shared if it was made for a block that an earlier request had computed, or if two requests have resumed at its
point. The windows of a conversation's short turns overlap, so it is not enough that two have used the page.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block
from kvtier.core.groups import is_group_page, is_partial, partial_tokens
from kvtier.core.keys import Key

LONG_TOKENS = 64  # a partial block of so many is worth a page, whatever the block size


class _ByParent(dict[Key, list[Key]]):
    def add(self, block: Block) -> None:
        self.setdefault(block.parent or Key(b""), []).append(block.key)

    def discard(self, block: Block) -> None:
        if block.key in (pages := self.get(parent := block.parent or Key(b""), [])):
            pages.remove(block.key)
            if not pages:
                del self[parent]

    def of(self, keys: Iterable[Key]) -> Iterator[Key]:
        return itertools.chain.from_iterable(filter(None, map(self.get, keys if self else ())))


class Leaves:
    """`entries` are all of the tier's."""

    def __init__(self, entries: Mapping[Key, Entry]) -> None:
        self.count = 0  # with partial blocks
        self.superseded: set[Key] = set()
        self._entries = entries
        self._all = _ByParent()
        self._current = _ByParent()  # not superseded: of a long conversation's pages, a request looks at few
        self._resumed: set[Key] = set()  # pages at the very point at which a request has resumed
        self._shared: set[Key] = set()

    def add(self, block: Block) -> None:
        self.count += 1
        if is_group_page(block.key):
            self._all.add(block)
            self._current.add(block)

    def discard(self, block: Block) -> None:
        self.count -= 1
        if is_group_page(block.key):
            for index in (self._all, self._current):
                index.discard(block)
            for marked in (self.superseded, self._resumed, self._shared):
                marked.discard(block.key)

    def of(self, keys: Iterable[Key]) -> list[Key]:
        return list(self._all.of(keys))

    def in_step_with(self, keys: Iterable[Key]) -> list[Key]:
        """The pages that the latest user of these spine blocks has made or used."""
        pages = map(self._with_parent, self._current.of(keys))
        return [page.block.key for page, parent in pages if parent and page.used_at >= parent.used_at]

    def use(self, spine: list[Key], leaves: list[Key]) -> list[Key]:
        """A request is to resume from `leaves`. Returns the pages that it supersedes.

        It supersedes none unless its point is here. That may be a peer's, and fail to come.
        """
        spine, used = spine[: resume_depth(spine, leaves)], set(leaves)
        if not (at_point := used.intersection(self._all.of(spine[-1:]))):
            return []
        if not self._resumed.isdisjoint(at_point):
            self._shared.update(filter(self._entries.__contains__, leaves))
        self._resumed |= at_point
        passed = [key for key in self._current.of(spine) if key not in used and not self._may_be_shared(key)]
        self.superseded.update(passed)
        for key in passed:
            self._current.discard(self._entries[key].block)
        return passed

    def revive(self, key: Key) -> None:
        """A superseded page is used again."""
        self.superseded.remove(key)
        self._current.add(self._entries[key].block)

    def _may_be_shared(self, key: Key) -> bool:
        page, parent = self._with_parent(key)
        return key in self._shared or not parent or parent.block.created_at < page.block.created_at

    def _with_parent(self, key: Key) -> tuple[Entry, Entry | None]:
        page = self._entries[key]
        return page, self._entries.get(page.block.parent) if page.block.parent else None


def resume_depth(spine: list[Key], leaves: Iterable[Key]) -> int:
    """How many blocks of a chain lie up to the deepest parent of these groups' pages."""
    stems = {stem(key) for key in leaves if is_group_page(key)}
    depths = reversed(range(len(spine) if stems else 0))
    return next((depth + 1 for depth in depths if stem(spine[depth]) in stems), 0)


def is_short_partial(key: Key) -> bool:
    """Such a block saves too little to cost a full one its place."""
    return is_partial(key) and partial_tokens(key) < LONG_TOKENS


def stem(key: Key) -> bytes:
    """What the key of a group's page shares with its parent's."""
    return key[8:24]
