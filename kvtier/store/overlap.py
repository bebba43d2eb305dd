"""Keeps the tiers from filling up with each other's blocks, so that each adds to the worker's capacity.

Each tier is told what the faster ones hold. An exclusive tier (see `Directory`) takes copies of that only while it has
room, and drops them first. In return the faster tier spills its next victims to it (see `runway`).
"""

from collections.abc import Iterator

from kvtier.cache.entry import Entry
from kvtier.cache.leaves import Leaves
from kvtier.cache.runway import Runway
from kvtier.core.blocks import Block, Change
from kvtier.core.groups import is_leaf
from kvtier.core.keys import Key
from kvtier.store.local_tiers import LocalTiers

_MOST_AHEAD = 1 / 3  # of a tier, for blocks that were spilled to it and are not evicted yet
_MOST_DISK_COPIES = 0.4  # more than a host affords, for they are what a kill leaves; `auto`'s sizes stay within it


class DeviceView:
    """What the device holds, as the engine has announced it.

    Its entries have no slot. They say when a block was used, how often it was hit, and whether it is leaving.
    """

    def __init__(self) -> None:
        self._entries: dict[Key, Entry] = {}
        self._newest_children: dict[Key, Key] = {}
        self.leaves = Leaves(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def add(self, block: Block, now: float) -> Entry:
        parent = self._entries.get(block.parent) if block.parent else None
        is_new = block.key not in self._entries  # an engine may announce all its blocks again
        entry = self._entries[block.key] = Entry(block, 0, parent.used_at if parent else now)
        if is_leaf(block.key) and is_new:
            self.leaves.add(block)
        elif parent and not is_leaf(block.key):
            self._newest_children[parent.block.key] = block.key
        return entry

    def remove(self, key: Key) -> None:
        self._newest_children.pop(key, None)
        if entry := self._entries.pop(key, None):
            entry.listed = False
            if is_leaf(key):
                self.leaves.discard(entry.block)

    def descendants(self, key: Key) -> Iterator[Key]:
        """How the block's spine goes on. Where it forks, that is a guess."""
        while (child := self._newest_children.get(key)) and child in self._entries:
            yield (key := child)


class TierOverlap:
    def __init__(self, tiers: LocalTiers, device_blocks: int) -> None:
        host, disk, staging = tiers.host, tiers.disk, tiers.staging
        self._tiers = tiers
        self.device = DeviceView()
        self._host = host
        self._disk = disk
        self._host_blocks = 0 if staging else host.slot_count
        self._runway = Runway(host.directory)
        disk.directory.size_above = (device_blocks + self._host_blocks) * disk.space.record_bytes
        disk.directory.most_copies = _MOST_DISK_COPIES
        if not staging:
            host.directory.size_above = device_blocks
            host.directory.on_move = self._host_moved

    @property
    def device_spill_blocks(self) -> int:
        """How far ahead the device may spill. Not at all, if it is always written through."""
        if not (self._host.directory.is_exclusive or self._host_spill_blocks):
            return 0
        return _ahead(self._host_blocks + self._disk.capacity_blocks)

    @property
    def _host_spill_blocks(self) -> int:
        return _ahead(self._disk.capacity_blocks) if self._disk.directory.is_exclusive else 0

    def device_changed(self, change: Change, now: float) -> None:
        block = change.block
        if change.removed:
            self.device.remove(block.key)
        else:
            entry = self.device.add(block, now)
            if source := self._host.directory.get(block.key):
                entry.hits = source.hits
        self._tell_both(block)

    def device_used(self, keys: list[Key], used_at: float, *, hit: bool) -> None:
        for key in keys:
            if entry := self.device.get(key):
                entry.used_at = max(entry.used_at, used_at)
                entry.hits += hit
                if entry.leaving:
                    entry.leaving = False
                    self._tell_both(entry.block)

    def allow_disk(self, blocks: list[Block]) -> None:
        """Those of these blocks that may go to disk lift the marks of their other copies."""
        for key in [block.key for block in blocks if not block.memory_only]:
            for entry in filter(None, (self.device.get(key), self._host.directory.get(key))):
                entry.allow_disk()

    def device_spilled(self, blocks: list[Block]) -> None:
        for block in blocks:
            if entry := self.device.get(block.key):
                entry.leaving = True
                self._tell_both(block)

    def spill_host(self) -> None:
        """Write the host pool's next victims."""
        for stretch in self._runway.extend(self._host_spill_blocks if self._host_blocks else 0):
            for entry in stretch:
                if self._tiers.may_write(entry) and self._host.directory.get(entry.block.key):
                    self._disk.write(entry)

    def is_host_spilling(self, tenant: str) -> bool:
        """Whether a slot would now cost a block that no other tier has, but will not once the disk has caught up."""
        order = self._host.directory.order
        if self._host.free or not (self._host_blocks and self._host_spill_blocks):
            return False
        if not order.leaving_size:
            self.spill_host()
        victim = order.first(tenant)
        return bool(order.leaving_size) and not (victim and (victim.leaving or victim.spare))

    def _host_moved(self, entry: Entry) -> None:
        self._tell_disk(entry.block, entry if entry.listed else None)

    def _tell_both(self, block: Block) -> None:
        if entry := self.device.get(block.key):
            self._host.directory.note_above(block, entry.used_at, staying=not entry.leaving)
        else:
            self._host.directory.forget_above(block.key)
        self._tell_disk(block, self._host.directory.get(block.key) if self._host_blocks else None)

    def _tell_disk(self, block: Block, in_host: Entry | None) -> None:
        if above := [entry for entry in (self.device.get(block.key), in_host) if entry]:
            self._disk.directory.note_above(block, above[0].used_at, staying=not all(e.leaving for e in above))
        else:
            self._disk.directory.forget_above(block.key)


def _ahead(capacity_blocks: int) -> int:
    return max(int(capacity_blocks * _MOST_AHEAD), min(capacity_blocks, 1))
