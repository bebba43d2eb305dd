"""What the disk process finds at its start, on its way into the directory. Every loop here runs once for each block."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import force_setattr

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Owner
from kvtier.core.groups import is_group_page
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS, Steps, portions
from kvtier.format.index_row import Stored
from kvtier.store.purge_marks import PurgeMark


class Inventory:
    def __init__(self, namespace: bytes) -> None:
        self._namespace = namespace
        self._entries: dict[Key, Entry] = {}
        self._by_depth: defaultdict[int, list[Entry]] = defaultdict(list)
        self._owners: dict[Owner, Owner] = {}  # blocks share one object for each
        self._newest_at = 0.0
        self.used_bytes: defaultdict[int, int] = defaultdict(int)
        self.retained: list[Stored] = []
        self.foreign: list[tuple[int, Stored]] = []  # of other models and layouts
        # A crash came between the block's deletion in one environment and its writing in another.
        self.doubles: list[tuple[int, Stored]] = []

    def add(self, environment: int, records: list[Stored]) -> None:
        namespace, entries, by_depth = self._namespace, self._entries, self._by_depth
        self.used_bytes[environment] += sum([record.size_bytes for record in records])
        self.retained += [record for record in records if record.retention_ends_at and record.namespace == namespace]
        for record in records:
            block = record.block
            force_setattr(block, "owner", self._owners.setdefault(block.owner, block.owner))
            entry = Entry(block, environment, block.created_at, record.size_bytes)
            if record.namespace != namespace:
                self.foreign.append((environment, record))
            elif entries.setdefault(block.key, entry) is entry:
                by_depth[block.depth].append(entry)
            else:
                self.doubles.append((environment, record))

    def forget(self, environment: int) -> None:
        if self.used_bytes.pop(environment, 0):
            self._entries = {key: entry for key, entry in self._entries.items() if entry.slot != environment}
            for entries in self._by_depth.values():
                entries[:] = [entry for entry in entries if entry.slot != environment]
            for records in (self.foreign, self.doubles):
                records[:] = [item for item in records if item[0] != environment]

    def take_marked(self, mark: PurgeMark) -> Steps[list[Entry]]:
        """Leave out and return what a purge was meant to delete. Foreign records join `doubles`, to be deleted."""
        taken = []
        for some in portions((yield from mark.target.select(list(self._entries.values())))):
            taken += [self._entries.pop(block.key) for block in some]
            yield None
        for depth in {entry.block.depth for entry in taken}:
            self._by_depth[depth] = [entry for entry in self._by_depth[depth] if entry.block.key in self._entries]
            yield None
        foreign = yield from mark.target.select([record for _, record in self.foreign])
        keys = {block.key for block in foreign}
        self.doubles += [item for item in self.foreign if item[1].block.key in keys]
        self.foreign = [item for item in self.foreign if item[1].block.key not in keys]
        return taken

    def stamp(self) -> Iterator[None]:
        """A block is as new as its newest descendant. Going by depth keeps the table of those times small."""
        above: dict[Key | None, float] = {}
        done = 0
        for depth in sorted(self._by_depth, reverse=True):
            here, above = above, {}
            for entry in self._by_depth[depth]:
                block, used_at = entry.block, entry.used_at
                if (newest_at := here.get(block.key, 0.0)) > used_at:
                    entry.used_at = used_at = newest_at
                if above.setdefault(block.parent, used_at) < used_at:
                    above[block.parent] = used_at
                if (done := done + 1) % STEP_BLOCKS == 0:
                    yield
            self._newest_at = max(self._newest_at, max(above.values(), default=0.0))

    def hand_over(self) -> Iterator[list[Entry]]:
        """The stamped entries, parents first. All are older than any later use, whose times start at 0.

        A group's page is as new as its parent. Its own age would put a shared prefix's snapshot first in line to go.
        """
        entries = itertools.chain.from_iterable(self._by_depth[depth] for depth in sorted(self._by_depth))
        while some := list(itertools.islice(entries, STEP_BLOCKS)):
            for entry in some:
                entry.used_at -= self._newest_at + 1
            for entry in some:
                if is_group_page(entry.block.key) and (parent := self._entries.get(entry.block.parent or Key(b""))):
                    entry.used_at = parent.used_at
            yield some
