"""The groups' pages that one tier has for each spine block, and which of them a conversation has left behind.

    k0 ── k1 ── k2 ── k3 ── k4 ── k5 ── k6      a request resumes from s5
          s1          s3          s5            s3 ended an earlier turn, so it is superseded
           └── other prompts part here          s1 is shared, so it stays

A page is shared if it was made for a block that an earlier request had computed, or if two requests have used it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block
from kvtier.core.groups import PARTIAL, group_of, leaf_key
from kvtier.core.keys import Key

_SHARED_USES = 2


class Leaves:
    """`entries` are all of the tier's."""

    def __init__(self, entries: Mapping[Key, Entry]) -> None:
        self.count = 0  # with partial blocks
        self.superseded: set[Key] = set()
        self._entries = entries
        self._groups: dict[Key, int] = {}  # a bit for each
        self._uses: Counter[Key] = Counter()

    def add(self, block: Block) -> None:
        self.count += 1
        if block.parent and (group := group_of(block.key)) < PARTIAL:
            self._groups[block.parent] = self._groups.get(block.parent, 0) | 1 << group

    def discard(self, block: Block) -> None:
        self.count -= 1
        self.superseded.discard(block.key)
        self._uses.pop(block.key, None)
        if block.parent and (rest := self._groups.pop(block.parent, 0) & ~(1 << group_of(block.key))):
            self._groups[block.parent] = rest

    def of(self, keys: Iterable[Key]) -> Iterator[Key]:
        for key in filter(self._groups.__contains__, keys) if self._groups else ():
            groups = self._groups[key]
            yield from (leaf_key(key, group) for group in range(groups.bit_length()) if groups >> group & 1)

    def in_step_with(self, keys: Iterable[Key]) -> list[Key]:
        """The pages that the latest user of these spine blocks has made or used."""
        pages = (self._with_parent(key) for key in self.of(keys))
        return [page.block.key for page, parent in pages if parent and page.used_at >= parent.used_at]

    def use(self, spine: list[Key], leaves: list[Key]) -> list[Key]:
        """A request is to resume from `leaves`. Returns the pages that it supersedes.

        It supersedes none unless its point is here. That may be a peer's, and fail to come.
        """
        self._uses.update(filter(self._entries.__contains__, leaves))
        spine, used = spine[: resume_depth(spine, leaves)], set(leaves)
        if used.isdisjoint(self.of(spine[-1:])):
            return []
        passed = [key for key in self.of(spine) if key not in used and key not in self.superseded]
        passed = [key for key in passed if not self._may_be_shared(key)]
        self.superseded.update(passed)
        return passed

    def _may_be_shared(self, key: Key) -> bool:
        page, parent = self._with_parent(key)
        return not parent or parent.block.created_at < page.block.created_at or self._uses[key] >= _SHARED_USES

    def _with_parent(self, key: Key) -> tuple[Entry, Entry | None]:
        page = self._entries[key]
        return page, self._entries.get(page.block.parent) if page.block.parent else None


def resume_depth(spine: list[Key], leaves: Iterable[Key]) -> int:
    """How many blocks of a chain lie up to the deepest parent of these groups' pages."""
    stems = {stem(key) for key in leaves}
    depths = reversed(range(len(spine) if stems else 0))
    return next((depth + 1 for depth in depths if stem(spine[depth]) in stems), 0)


def stem(key: Key) -> bytes:
    """What the key of a group's page shares with its parent's."""
    return key[8:24]
