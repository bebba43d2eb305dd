"""What the disk process finds at its start, on its way into the directory. Every loop here runs once for each block."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from kvtier.eviction import Entry
from kvtier.keys import Key
from kvtier.tiers.disk_messages import Stored

STEP_BLOCKS = 8192  # the work between two turns of the event loop


class Inventory:
    def __init__(self, namespace: bytes) -> None:
        self._namespace = namespace
        self._entries: dict[Key | None, Entry] = {}
        self._by_depth: defaultdict[int, list[Entry]] = defaultdict(list)
        self.used_bytes: defaultdict[int, int] = defaultdict(int)
        self.retained: list[Stored] = []
        self.foreign: list[tuple[int, Stored]] = []  # of other models and layouts
        # A crash came between the block's deletion in one environment and its writing in another.
        self.doubles: list[tuple[int, Stored]] = []

    def add(self, environment: int, records: list[Stored]) -> None:
        namespace, entries, by_depth = self._namespace, self._entries, self._by_depth
        self.used_bytes[environment] += sum([record.size_bytes for record in records])
        self.retained += [record for record in records if record.retain_until_s and record.namespace == namespace]
        for record in records:
            block = record.block
            entry = Entry(block, environment, block.created_s, record.size_bytes)
            if record.namespace != namespace:
                self.foreign.append((environment, record))
            elif entries.setdefault(block.key, entry) is entry:
                by_depth[block.depth].append(entry)
            else:
                self.doubles.append((environment, record))

    def forget(self, environment: int) -> None:
        if self.used_bytes.pop(environment, 0):
            self._entries = {key: entry for key, entry in self._entries.items() if entry.place != environment}
            for entries in self._by_depth.values():
                entries[:] = [entry for entry in entries if entry.place != environment]
            for records in (self.foreign, self.doubles):
                records[:] = [item for item in records if item[0] != environment]

    def stamp(self) -> Iterator[None]:
        """A block is as new as its newest descendant. All are older than any later use, whose times start at 0."""
        find = self._entries.get
        newest_s = 0.0
        for some in self.in_steps(deepest_first=True):
            for entry in some:
                if (parent := find(entry.block.parent)) is not None and parent.used_at < entry.used_at:
                    parent.used_at = entry.used_at
            newest_s = max(newest_s, max([entry.used_at for entry in some]))
            yield
        for some in self.in_steps():
            for entry in some:
                entry.used_at -= newest_s + 1
            yield

    def in_steps(self, *, deepest_first: bool = False) -> Iterator[list[Entry]]:
        depths = sorted(self._by_depth, reverse=deepest_first)
        entries = itertools.chain.from_iterable(self._by_depth[depth] for depth in depths)
        while some := list(itertools.islice(entries, STEP_BLOCKS)):
            yield some
