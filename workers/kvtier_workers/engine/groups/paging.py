"""How many of the pool's equal pages a sequence needs, when some groups of layers keep only their last few."""

import bisect
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from kvtier.core.groups import FULL, Group, Groups

_LEAST_CHUNK_TOKENS = 256  # a prompt is sure of pages for so many a step; it takes more if the pool has them
_CHUNKS_IN_POOL = 16  # at least, or a small pool would go to chunks rather than to prompts


@dataclass(frozen=True)
class Paging:
    groups: Groups = ()
    spine: Group = FULL  # a window, if every layer has one
    chunk_blocks: int = 1

    @cached_property
    def is_plain(self) -> bool:
        return not self.groups and self.spine == FULL

    @cached_property
    def has_state(self) -> bool:
        return any(group.kind == "state" for group in self.groups)

    @cached_property
    def recent(self) -> dict[int, Group]:
        """The groups that let go of old pages, by their numbers."""
        assert FULL not in self.groups
        return {number: group for number, group in enumerate((self.spine, *self.groups)) if group != FULL}

    def fitted(self, pages: int, block_size: int, max_batch_tokens: int) -> Self:
        """With the least chunk that suits a pool of so many pages."""
        wanted = -(-min(_LEAST_CHUNK_TOKENS, max_batch_tokens) // block_size)
        return replace(self, chunk_blocks=max(min(wanted, pages // (1 + len(self.groups)) // _CHUNKS_IN_POOL), 1))

    def pages(self, blocks: int, *, prefilling: bool = True) -> int:
        """With so many, a sequence of that length can always take its next step."""
        pages = blocks if self.spine.kind == "full" else 0
        for group, count in self._counts:
            chunk_blocks = self.chunk_blocks if prefilling and group.kind == "window" else 1
            pages += count * min(blocks, group.last_blocks + 1 + chunk_blocks)
        return pages

    def longest_tokens(self, pages: int, block_size: int, context_tokens: int) -> int:
        """Of the longest sequence that fits in so many pages. With only windows, that may be the whole context."""
        most = pages if self.spine.kind == "full" else max(pages, -(-context_tokens // block_size))
        return bisect.bisect_right(range(1, most + 1), pages, key=self.pages) * block_size

    @cached_property
    def _counts(self) -> list[tuple[Group, int]]:
        return list(Counter(self.recent.values()).items())


PLAIN = Paging()
