"""What one tier holds, and who is using it. A block is listed only once its bytes are complete."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from kvtier.cache.entry import Entry
from kvtier.cache.eviction.adaptive import Adaptive
from kvtier.cache.eviction.lru import Eviction, FairLru, rank
from kvtier.cache.expiry import Expiry
from kvtier.cache.leaves import Leaves, is_short_partial, resume_depth
from kvtier.core.blocks import Block, Change, RemovalCause, Tier
from kvtier.core.groups import is_leaf, split_chain
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS

Notify = Callable[[Change], None]
NotifyAll = Callable[[list[Block], Tier], None]  # these blocks have entered the tier


class Directory:
    """`on_unused` gets each removed entry as soon as nobody holds it, which is when its slot may be written again.

    Its owner may set `drop`, which removes an expired entry, and `on_move`, which hears of each entry that is added or
    removed, or that begins or ceases to be leaving.
    """

    def __init__(
        self,
        tier: Tier,
        capacity: int,
        notify: Notify,
        on_unused: Callable[[Entry], None] = lambda _: None,
        notify_all: NotifyAll | None = None,
        eviction: Eviction = "lru",
        entry_size: int = 1,  # roughly, until there are entries
    ) -> None:
        self._tier = tier
        self._notify = notify
        self._notify_all = notify_all
        self._on_unused = on_unused
        self._entries: dict[Key, Entry] = {}
        self._expiry = Expiry(self._entries)
        self.leaves = Leaves(self._entries)
        self._untidy: dict[str, None] = {}  # tenants whose order may begin with removed blocks
        self._above: dict[Key, bool] = {}  # what faster tiers hold, and whether it is staying there
        self._needed: Counter[Key] = Counter()
        self.size_above = 0  # the room of the faster tiers, in this one's unit
        self.most_copies = 0.25  # of this tier; if they are no larger than that, it can afford a copy of all they hold
        self.reserved_count = 0  # ever
        self.last_taker = ""
        self.on_leaf: Callable[[Block, int], None] = lambda *_: None  # with 1 as one is added, and -1 as it goes
        self.drop: Callable[[Entry, RemovalCause], None] = self.remove
        self.on_move: Callable[[Entry], None] = lambda _: None
        self.order = FairLru(capacity)
        self.idle_count = 0
        self._adaptive = (
            Adaptive(self._entries, self.leaves, self.order, entry_size) if eviction == "adaptive" else None
        )
        if self._adaptive:
            self.order.as_if_used_at = self._adaptive.as_if_used_at
            self.order.on_empty = self._adaptive.note_empty

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Key) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[Entry]:
        """Also those that have expired, and are yet to be dropped."""
        return iter(self._entries.values())

    @property
    def is_exclusive(self) -> bool:
        """Whether it gives up its copies of what the faster tiers hold, when it needs the room."""
        return self.size_above > self.order.capacity * self.most_copies > 0

    @property
    def is_expiring(self) -> bool:
        """Whether `expire` has more to do at once."""
        return self._expiry.is_behind or bool(self._untidy) or self.order.has_remains

    def get(self, key: Key) -> Entry | None:
        """An expired block that `expire` has not reached yet is dropped here, so it is never found."""
        entry = self._entries.get(key)
        if entry and self._expiry.is_behind and self._expiry.has_passed(entry):
            self.drop(entry, RemovalCause.EXPIRED)
            return None
        return entry

    def match(self, keys: Iterable[Key]) -> list[Entry]:
        """The entries of the longest prefix of `keys` that is here."""
        entries = []
        for key in keys:
            if (entry := self.get(key)) is None:
                break
            entries.append(entry)
        return entries

    def reserve(self, tenant: str) -> None:
        """Count a slot that is being filled."""
        self.reserved_count += 1
        self.last_taker = tenant
        self.order.charge(tenant, 1)

    def expect(self, block: Block, used_at: float) -> None:
        """Announce, parents first, blocks that may be added in any order."""
        if self._adaptive:
            self._adaptive.expect(block, used_at)

    def add(self, entry: Entry) -> None:
        assert entry.block.key not in self._entries
        if self._adaptive:
            self._adaptive.add(entry)
        self._entries[entry.block.key] = entry
        if is_leaf(entry.block.key):
            self.leaves.add(entry.block)
            self.on_leaf(entry.block, 1)
        self.order.charge(entry.tenant, entry.size)
        self._expiry.add(entry)
        entry.spare = self._is_spare(entry.block.key)
        self._let_go(entry)
        self._notify(Change(entry.block, self._tier))
        self.on_move(entry)

    def add_all(self, entries: list[Entry]) -> None:
        """As `add` for each, quickly enough for the millions of a start."""
        self._entries.update([(entry.block.key, entry) for entry in entries])
        for block in [entry.block for entry in entries if is_leaf(entry.block.key)]:
            self.leaves.add(block)
            self.on_leaf(block, 1)
        self.order.add_new(entries)
        self.idle_count += len(entries)
        self._expiry.add_all(entries)
        for entry in entries if self._above else ():
            self._review(entry.block.key)
        if self._notify_all:
            self._notify_all([entry.block for entry in entries], self._tier)
        else:
            for entry in entries:
                self._notify(Change(entry.block, self._tier))

    def remove(self, entry: Entry, cause: RemovalCause) -> None:
        """Nobody finds the block from now on. Those who hold it keep its bytes."""
        del self._entries[entry.block.key]
        if is_leaf(entry.block.key):
            self.leaves.discard(entry.block)
            self.on_leaf(entry.block, -1)
        self._expiry.discard(entry.block.key)
        entry.listed = False
        if entry.leaving:
            self.order.set_leaving(entry, leaving=False)
        if cause != RemovalCause.EVICTED:
            self._untidy[entry.tenant] = None
        elif entry.spare:
            self.order.forget_spare(entry)
        self.order.charge(entry.tenant, -entry.size)
        if self._adaptive:
            self._adaptive.remove(entry)
        if not entry.holders:
            self.idle_count -= 1
            self._on_unused(entry)
        self._notify(Change(entry.block, self._tier, cause))
        self.on_move(entry)

    def use(self, tenant: str, keys: list[Key], used_at: float, *, again: bool = False) -> None:
        """A request begins to use this chain and resumes from the leaves after it, whether or not the tier has them."""
        spine, leaves = split_chain(keys)
        if self._adaptive and not again:
            self.keep(spine)
            size_above = self.size_above if self.is_exclusive else 0
            self._adaptive.use(tenant, spine, used_at, size_above, resume_depth(spine, leaves))
        else:
            self._touch_spine(spine, used_at)
        if leaves:
            self._touch_leaves(leaves, used_at)
            for key in () if again else self.leaves.use(spine, leaves):
                self._review(key)

    def touch(self, keys: list[Key], used_at: float) -> None:
        """A stretch of a chain, and then leaves. The pages that its latest user has made or used go along."""
        spine, leaves = split_chain(keys)
        if self.leaves.count:
            leaves = leaves + self.leaves.in_step_with(spine)
        self._touch_spine(spine, used_at)
        if leaves:
            self._touch_leaves(leaves, used_at)

    def _touch_spine(self, keys: list[Key], used_at: float) -> None:
        self.keep(keys)
        if self._adaptive:
            self._adaptive.touch(keys, used_at)
        else:
            self._set_used_at(keys, used_at)

    def _touch_leaves(self, keys: list[Key], used_at: float) -> None:
        self.keep(keys)
        for key in self.leaves.superseded.intersection(keys):
            if self._entries[key].used_at < used_at:  # a flush before a stop is no use of it
                self.leaves.revive(key)
                self._review(key)
        if self._adaptive:
            self._adaptive.touch_leaves(keys, used_at)
        else:
            self._set_used_at(keys, used_at)

    def _set_used_at(self, keys: list[Key], used_at: float) -> None:
        for key in keys:
            if (entry := self._entries.get(key)) and entry.used_at < used_at:
                entry.used_at = used_at

    def limit_age(self, tenant: str, max_age_s: float) -> None:
        self._expiry.limit_age(tenant, max_age_s, has_blocks=bool(self.order.usage(tenant)))

    def update_ages(self, entries: Iterable[Entry]) -> None:
        """Apply lowered limits ahead of the sweep. A copy in another tier would escape one that is raised again."""
        for entry in entries if self._expiry.is_behind else ():
            self._expiry.bring_forward(entry)

    def expire(self, wall_now: float, most: int = STEP_BLOCKS) -> None:
        """Drop what is too old, or so much of it. The rest cannot be hit meanwhile."""
        for entry in self._expiry.take_due(wall_now, most):
            self.drop(entry, RemovalCause.EXPIRED)
        left = 2 * STEP_BLOCKS
        while self._untidy and left > 0:
            tenant, _ = self._untidy.popitem()
            if (count := self.order.tidy(tenant, left)) == left:
                self._untidy[tenant] = None
            left -= count + 1
        self.order.free_remains()

    def leave(self, entry: Entry) -> None:
        """The entry is among the next victims, unless it is used first."""
        self.order.set_leaving(entry, leaving=True)
        self.on_move(entry)

    def keep(self, keys: list[Key]) -> None:
        """Those of these blocks that were leaving no longer are."""
        for key in keys if self.order.leaving_size else ():
            if (entry := self._entries.get(key)) and entry.leaving:
                self.order.set_leaving(entry, leaving=False)
                self.on_move(entry)

    def note_above(self, block: Block, used_at: float, *, staying: bool) -> None:
        """A faster tier holds the block, and either keeps it or is about to evict it."""
        if self.is_exclusive:
            self._above[block.key] = staying
            if self._adaptive:
                self._adaptive.add_above(block, used_at)
            self._review(block.key)

    def forget_above(self, key: Key) -> None:
        if self._above.pop(key, None) is not None:
            if self._adaptive:
                self._adaptive.remove_above(key)
            self._review(key)

    @contextlib.contextmanager
    def needing(self, keys: list[Key]) -> Iterator[None]:
        """Meanwhile these blocks are taken and kept as if no faster tier had them."""
        self._needed.update(keys)
        for key in keys:
            self._review(key)
        try:
            yield
        finally:
            for key in keys:
                self._needed[key] -= 1
                if not self._needed[key]:
                    del self._needed[key]
                    self._review(key)

    def is_needed(self, key: Key) -> bool:
        return key in self._needed

    def declines(self, block: Block, used_at: float, *, retained: bool = False) -> bool:
        """Whether a full tier is better off without this newcomer.

        A copy gets room only from another tenant, and within its own tenant's share. Any other block is declined if it
        would displace a better one of its tenant, as a chain's tail would its head. A low priority alone keeps out only
        a spilled block: another may be one to retain, or that a preempted request will need.
        """
        if is_short_partial(block.key) and block.key not in self._needed:
            return True
        tenant = block.owner.tenant
        victim = self.order.first(tenant)
        staying = None if retained or block.key in self._needed else self._above.get(block.key)
        if staying:
            return not victim or victim.tenant == tenant or self.order.usage(tenant) >= self.order.share(tenant)
        if victim is None or victim.tenant != tenant or victim.spare or victim.leaving:
            return False
        priority = self._adaptive.value(block)[0] if self._adaptive else 0.0
        if staying is None:
            return victim.priority >= priority and rank(victim.block, victim.used_at) > rank(block, used_at)
        return rank(victim.block, victim.used_at, victim.priority) > rank(block, used_at, priority)

    def _is_spare(self, key: Key) -> bool:
        is_spare = self._above.get(key, False) or key in self.leaves.superseded or is_short_partial(key)
        return is_spare and key not in self._needed

    def _review(self, key: Key) -> None:
        if (entry := self._entries.get(key)) and entry.spare != self._is_spare(key):
            entry.spare = not entry.spare
            if entry.leaving:
                self.keep([key])
            elif not entry.holders:
                self.order.add(entry)

    def _let_go(self, entry: Entry) -> None:
        if entry.listed:
            self.idle_count += 1
            self.order.add(entry)
        else:
            self._on_unused(entry)


class Lease:
    """A hold on blocks of one directory. None of them is evicted or overwritten until it is released."""

    __slots__ = ("_directory", "entries")

    def __init__(self, directory: Directory, entries: Iterable[Entry] = ()) -> None:
        self._directory = directory
        self.entries: list[Entry] = []
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        if not entry.holders:
            assert entry.listed
            self._directory.idle_count -= 1
        entry.holders += 1
        self.entries.append(entry)

    def release(self) -> None:
        """Safe to call twice. A chain's tail is let go first, which keeps the order of blocks that are leaving."""
        for entry in reversed(self.entries):
            entry.holders -= 1
            if not entry.holders:
                self._directory._let_go(entry)
        self.entries = []
