"""The deepest point of a prompt at which a table has the pages of every group of layers (see `kvtier.core.groups`).

A leaf's place in a table follows from its spine block's, without a hash. So each round probes a stretch of depths, in
all groups and tables at once. The first stretch is the end of the spine, and each further one is longer.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kvtier.core.groups import Group, Groups, leaf_mask
from kvtier.core.keys import Key
from kvtier.core.watch_digest import first_words
from kvtier_router.index.pages import BUCKET_SLOTS, PAGE_BUCKETS, Pages
from kvtier_router.index.table import ANY, Table

_FIRST_POINTS = 4
_GROWTH = 16
_PROBES_AT_ONCE = 1 << 16  # each reads a bucket into a temporary array

_Numbers = NDArray[np.int64]

# A point, in blocks, and for each group the tiers of the pages that it needs there, of which the last is the deepest.
Point = tuple[int, tuple[bytes, ...]]


@cache
def as_probed(groups: Groups) -> Groups:
    """A `full` group's pages come and go with the spine's, so its last page stands for all."""
    return tuple(Group("state") if group.kind == "full" else group for group in groups)


def leaf_words(keys: Sequence[Key], group_count: int) -> _Numbers:
    """The first 8 bytes of each leaf's key, by group and depth."""
    masks = np.array([leaf_mask(number) for number in range(1, group_count + 1)], np.uint64)
    words: _Numbers = (first_words(b"".join(keys)) ^ masks[:, None]).view(np.int64)
    return words


class PointSearch:
    """For one prompt, of which the tables hold no more than `keys`."""

    def __init__(self, pages: Pages, keys: list[Key], groups: Groups) -> None:
        self._pages = pages
        self._words = leaf_words(keys, len(groups))
        self._needed = [min(group.last_blocks, len(keys)) for group in as_probed(groups)]

    def deepest(self, tables: list[Table], ends: list[int], tiers: int) -> list[Point]:
        """For each table, the last point up to its end whose pages are all in some of `tiers`."""
        found: list[Point] = [(0, ())] * len(tables)
        pending = [(number, end) for number, end in enumerate(ends) if end]
        points, behind = _FIRST_POINTS, max(*self._needed, 1) - 1
        while pending:
            numbers, lasts = zip(*pending, strict=True)
            depths = np.array(lasts)[:, None] + np.arange(-points - behind, 0)
            held = self._probe([tables[number] for number in numbers], depths)
            pending = []
            for number, last, pages, stop in zip(numbers, lasts, held, self._stops(held & tiers == 0), strict=True):
                if not stop:
                    pending.append((number, last - points))
                elif (point := last - points - behind + stop) > 0:
                    needed = enumerate(self._needed)
                    found[number] = point, tuple(pages[group, stop - n : stop].tobytes() for group, n in needed)
            most = _PROBES_AT_ONCE // (len(pending) * len(self._needed) or 1)
            points = max(min(points * _GROWTH, most, self._words.shape[1]), behind, _FIRST_POINTS)
        return found

    def _probe(self, tables: list[Table], depths: _Numbers) -> NDArray[np.uint8]:
        """The tiers by table, group and depth. Before the prompt's start, nothing is lacking."""
        directories = [table.directory for table in tables]
        directory = np.frombuffer(b"".join(directories), np.uint32)
        sizes = np.fromiter(map(len, directories), np.int64, len(tables))
        numbers, columns = (depths >= 0).nonzero()
        words = self._words[:, depths[numbers, columns]]
        places = (words >> 8 & (sizes - 1)[numbers]) + (sizes.cumsum() - sizes)[numbers]
        slots = self._pages.buckets().view(np.int64).take(directory.take(places) + (words & PAGE_BUCKETS - 1), axis=0)
        hits = np.flatnonzero(slots | 0xFF == (words | 0xFF)[:, :, None])
        probed = np.zeros(words.shape, np.uint8)
        probed.put(hits // BUCKET_SLOTS, slots.take(hits) & ANY)
        held = np.full((len(tables), len(self._needed), depths.shape[1]), ANY, np.uint8)
        held[numbers, :, columns] = probed.T
        return held

    def _stops(self, lacking: NDArray[np.bool_]) -> list[int]:
        """For each table, the last place in its stretch before which each group has enough pages in a row, or 0."""
        places = np.arange(1, lacking.shape[2] + 1)
        in_a_row = places - np.maximum.accumulate(places * lacking, axis=2)
        stops: list[int] = (places * (in_a_row >= np.array(self._needed)[:, None]).all(axis=1)).max(axis=1).tolist()
        return stops
