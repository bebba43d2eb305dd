"""What one tier holds, and who is using it. A block is listed only once its bytes are complete."""

from collections.abc import Callable, Iterable, Iterator

from kvtier.blocks import Block, Cause, Change, Tier
from kvtier.eviction import Entry, TailFirstLru, rank
from kvtier.keys import Key

Notify = Callable[[Change], None]


class Directory:
    def __init__(self, tier: Tier, notify: Notify) -> None:
        self._tier = tier
        self._notify = notify
        self._entries: dict[Key, Entry] = {}
        self._order = TailFirstLru()
        self.idle_count = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def match(self, keys: Iterable[Key]) -> list[Entry]:
        """The entries of the longest prefix of `keys` that is here."""
        entries = []
        for key in keys:
            if (entry := self._entries.get(key)) is None:
                break
            entries.append(entry)
        return entries

    def add(self, entry: Entry) -> None:
        assert entry.block.key not in self._entries
        self._entries[entry.block.key] = entry
        self._mark_idle(entry)
        self._notify(Change(entry.block, self._tier))

    def remove(self, entry: Entry, cause: Cause) -> None:
        assert not entry.holders, "a block is never removed while it is read"
        del self._entries[entry.block.key]
        entry.listed = False
        self.idle_count -= 1
        self._notify(Change(entry.block, self._tier, cause))

    def touch(self, keys: Iterable[Key], used_at: float) -> None:
        for key in keys:
            if (entry := self._entries.get(key)) and entry.used_at < used_at:
                entry.used_at = used_at

    def victim(self) -> Entry | None:
        return self._order.first()

    def outranks(self, block: Block, used_at: float) -> bool:
        """Whether even the next victim is worth more than this newcomer, as a chain's head is than its tail."""
        victim = self.victim()
        return victim is not None and rank(victim.block, victim.used_at) > rank(block, used_at)

    def _mark_idle(self, entry: Entry) -> None:
        self.idle_count += 1
        self._order.add(entry)


class Lease:
    """A hold on blocks of one directory. None of them can be evicted until it is released."""

    __slots__ = ("_directory", "entries")

    def __init__(self, directory: Directory, entries: Iterable[Entry] = ()) -> None:
        self._directory = directory
        self.entries: list[Entry] = []
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        assert entry.listed
        if not entry.holders:
            self._directory.idle_count -= 1
        entry.holders += 1
        self.entries.append(entry)

    def release(self) -> None:
        """Safe to call twice."""
        for entry in self.entries:
            entry.holders -= 1
            if not entry.holders:
                self._directory._mark_idle(entry)
        self.entries = []
