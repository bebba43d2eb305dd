"""What the device holds, as the engine has announced it."""

from collections.abc import Iterator

from kvtier.cache.eviction.lru import Entry
from kvtier.core.blocks import Block
from kvtier.core.keys import Key


class DeviceView:
    """Its entries have no place. They say when a block was used, how often it was hit, and whether it is leaving."""

    def __init__(self) -> None:
        self._entries: dict[Key, Entry] = {}
        self._newest_children: dict[Key, Key] = {}

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def add(self, block: Block, now: float) -> Entry:
        parent = self._entries.get(block.parent) if block.parent else None
        entry = self._entries[block.key] = Entry(block, 0, parent.used_at if parent else now)
        if parent:
            self._newest_children[parent.block.key] = block.key
        return entry

    def remove(self, key: Key) -> None:
        self._newest_children.pop(key, None)
        if entry := self._entries.pop(key, None):
            entry.listed = False

    def descendants(self, key: Key) -> Iterator[Key]:
        """How the block's chain goes on. Where it forks, that is a guess."""
        while (child := self._newest_children.get(key)) and child in self._entries:
            yield (key := child)
