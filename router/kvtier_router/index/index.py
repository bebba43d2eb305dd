"""Which blocks each worker holds, and in which tiers: a mirror of their Watch streams.

A mirror must be given a block only with its ancestors, as workers advertise them. A gap gives a wrong match.
"""

from collections.abc import Iterator, Sequence
from operator import sub

from msgspec import Struct

from kvtier.core.groups import Groups, leaf_key, pages_to_resume
from kvtier.core.keys import KEY_BYTES, Key
from kvtier_router.index.in_flight import InFlightChains, InFlightPoints
from kvtier_router.index.pages import Pages
from kvtier_router.index.parents import ParentBits
from kvtier_router.index.removals import RemovalHistory
from kvtier_router.index.resuming import PointSearch, as_probed
from kvtier_router.index.search import search
from kvtier_router.index.table import ANY, DEVICE, DISK, HOST, Table


class Resume(Struct, frozen=True, gc=False):
    """Where a worker whose model has groups of layers can resume a prompt, in blocks."""

    blocks: int
    pages: tuple[bytes, ...]  # for each group, the tiers of its pages just before that point
    stored: int  # the deepest point for which it has everything on the host or on disk, from where a peer can fetch it


_NO_RESUME = Resume(0, (), 0)


class Match(Struct, frozen=True, gc=False):
    """A prompt's longest cached prefix on one worker, in blocks, each counted in its fastest tier.

    `blocks` is exact. The fields are exact where each tier holds a prefix, and estimates otherwise. With groups of
    layers they are about the spine, and the hit ends at `resume`.
    """

    device: int
    host: int
    disk: int
    settled: int  # how many at its start Watch has announced on the device
    stored: int  # how many at its start are on the host or on disk, from where a peer can fetch them
    resume: Resume | None = None

    @property
    def blocks(self) -> int:
        return self.device + self.host + self.disk

    @property
    def resumable(self) -> int:
        return self.resume.blocks if self.resume else self.device + self.host + self.disk


class ExpectedBlocks:
    """Blocks that are about to be on a worker's device. They match until this is released."""

    def __init__(self) -> None:
        self.listed_in: list[InFlightChains[WorkerIndex] | InFlightPoints[WorkerIndex]] = []

    def release(self) -> None:
        """Safe to call twice."""
        while self.listed_in:
            self.listed_in.pop().remove(self)


class WorkerIndex:
    """One worker's part of the index."""

    def __init__(self, index: "Index") -> None:
        self.incarnation = ""  # of the worker's process, if known
        self.groups: Groups = ()
        self._index = index
        self._table = Table(index._pages)
        self.parents = ParentBits(self._table)
        self._flights = index._flights
        self._cause = 0  # of the latest removal
        self._closed = False

    def __len__(self) -> int:
        return self._table.count

    def set_groups(self, groups: Groups) -> None:
        """Of the worker's model, before any match."""
        self.groups = groups
        self._index._has_groups |= bool(groups)

    def tiers_of(self, key: Key) -> int:
        return self._table.get(key)

    def holds(self, keys: list[Key]) -> bool:
        """Whether it has announced all that it takes to resume after the chain. A block comes with its ancestors."""
        pages = pages_to_resume(as_probed(self.groups), len(keys))
        return all(map(self._table.get, [keys[-1], *(leaf_key(keys[depth], group) for group, depth in pages)]))

    def apply(self, joined_keys: bytes, tiers: int) -> None:
        self.apply_each(joined_keys, bytes([tiers]) * (len(joined_keys) // KEY_BYTES))

    def apply_each(self, joined_keys: bytes, tiers_each: bytes) -> None:
        if not self._closed:
            self._table.put(joined_keys, tiers_each)

    def note_removals(self, removals: list[tuple[bytes, int]]) -> None:
        """Joined keys, and their cause."""
        if removals and (history := self._index.history):
            self._cause = history.removed(removals, self._cause)

    def note_earlier_removals(self) -> None:
        if history := self._index.history:
            history.missed(self.incarnation)

    def expect(self, keys: list[Key], start: int, points: Sequence[int] = ()) -> ExpectedBlocks:
        """`keys` is a whole chain, whose first `start` blocks are settled. It must not change until the release.

        With groups of layers, the chain will be resumable only after so many blocks as one of `points`.
        """
        expected = ExpectedBlocks()
        if not self._closed and start < len(keys):
            self._flights.add(expected, self, keys, start)
            expected.listed_in.append(self._flights)
        if points:
            self._index._points.add(expected, self, keys, points)
            expected.listed_in.append(self._index._points)
        return expected

    def digests(self) -> Iterator[int]:
        """Small parts, whose sum is the digest of what it holds. Nothing may be applied between them."""
        return self._table.digests()

    def take_over(self, other: "WorkerIndex") -> None:
        """Hold the blocks of `other` in place of its own, and close that. What is expected stays."""
        if not self._closed:
            self._table, other._table = other._table, self._table
            self.parents, other.parents = other.parents, self.parents
        other.incarnation = self.incarnation
        other.close()
        if (history := self._index.history) and not self._closed:
            history.returned(self.incarnation)

    def close(self) -> None:
        """Give its table to the history, or to other mirrors, and expect nothing more. It stays empty, and usable."""
        self._closed = True
        if self._table.count and (history := self._index.history):
            history.lost(self._table, self.incarnation)
            self._table = Table(self._index._pages)
        self.parents = ParentBits(self._table)
        self._table.clear()
        self._flights.remove_all(self)


class Index:
    def __init__(self) -> None:
        self.history: RemovalHistory | None = None
        self._pages = Pages()
        self._flights: InFlightChains[WorkerIndex] = InFlightChains()
        self._points: InFlightPoints[WorkerIndex] = InFlightPoints()
        self._has_groups = False

    @property
    def used_bytes(self) -> int:
        return self._pages.used_bytes

    def mirror(self) -> WorkerIndex:
        return WorkerIndex(self)

    def match(self, mirrors: Sequence[WorkerIndex], keys: list[Key]) -> list[Match]:
        """For distinct mirrors of this index. Equal matches are one object."""
        blocks, in_memory, settled, stored = search(self._pages, [mirror._table for mirror in mirrors], keys)
        on_device = settled.copy()
        places = dict(zip(mirrors, range(len(mirrors)), strict=True))
        for mirror, start, end in self._flights.covering(keys):
            if (place := places.get(mirror)) is not None and start <= blocks[place] and end > on_device[place]:
                on_device[place] = end  # the request brings the blocks before `start` there too
                if end > in_memory[place]:
                    in_memory[place] = end
                    if end > blocks[place]:
                        blocks[place] = end
        host, disk = map(sub, in_memory, on_device), map(sub, blocks, in_memory)
        resumes = [self._resumes(mirrors, keys, blocks, stored)] if self._has_groups else []
        matches = list(map(Match, on_device, host, disk, settled, stored, *resumes))
        distinct: dict[Match, Match] = {}
        return list(map(distinct.setdefault, matches, matches))

    def _resumes(
        self, mirrors: Sequence[WorkerIndex], keys: list[Key], blocks: list[int], stored: list[int]
    ) -> list[Resume | None]:
        resumes: list[Resume | None] = [_NO_RESUME if mirror.groups else None for mirror in mirrors]
        holders: dict[Groups, list[int]] = {}
        for place, mirror in enumerate(mirrors):
            if blocks[place] and mirror.groups:
                holders.setdefault(mirror.groups, []).append(place)
        expected = self._points.within(keys) if holders else {}
        for groups, places in holders.items():
            tables, ends = [mirrors[place]._table for place in places], [blocks[place] for place in places]
            search = PointSearch(self._pages, keys[: max(ends)], groups)
            points = search.deepest(tables, ends, ANY)
            # Most points are stored themselves, and need no second search.
            known = [
                point * (point <= stored[place] and not any(DEVICE in tiers for tiers in pages))
                for place, (point, pages) in zip(places, points, strict=True)
            ]
            ends = [0 if done else min(p[0], stored[at]) for at, p, done in zip(places, points, known, strict=True)]
            others = search.deepest(tables, ends, HOST | DISK)
            for place, (point, pages), done, (other, _) in zip(places, points, known, others, strict=True):
                resume = Resume(point, pages, done or other)
                if coming := [at for at in expected.get(mirrors[place], ()) if point <= at <= blocks[place]]:
                    resume = Resume(at := max(coming), _on_device(groups, at), resume.stored)
                resumes[place] = resume
        return resumes


def _on_device(groups: Groups, point: int) -> tuple[bytes, ...]:
    return tuple(bytes([DEVICE]) * min(group.last_blocks, point) for group in as_probed(groups))
