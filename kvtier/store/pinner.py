"""Pinning and unpinning chains, in steps. A block is pinned in the lowest tier that has it, and never on the device.

With groups of layers, only a prefix that can be resumed is pinned, and its leaves with it. Counts are of the spine.
"""

import bisect
import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass, field

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Tier
from kvtier.core.groups import is_leaf
from kvtier.core.keys import Key
from kvtier.core.steps import Steps, portions
from kvtier.store.store import Store


@dataclass(slots=True)
class Pinned:
    blocks: Counter[Tier] = field(default_factory=Counter)
    full: Tier | None = None  # the tier that had no room for more pins
    problem: str | None = None  # why the disk may not have recorded the change
    on_disk: bool = False

    def count(self, tier: Tier, key: Key) -> None:
        self.on_disk |= tier == Tier.DISK
        if not is_leaf(key):
            self.blocks[tier] += 1


class Pinner:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._tiers = tiers = store.tiers
        self._host = tiers.host
        self._disk = tiers.disk
        self._directories = (
            {Tier.DISK: tiers.disk.directory} if tiers.staging else dict(reversed(tiers.directories.items()))
        )
        self._pins = {tier: retentions.pins for tier, retentions in reversed(tiers.retentions.items())}

    @property
    def blocks(self) -> int:
        return sum(map(len, self._pins.values()))

    def can_hold(self, tenant: str) -> bool:
        return not self._tiers.staging or self._disk.takes(tenant)

    def pin(self, tenant: str, keys: list[Key], ends_at: float, now: float) -> Steps[Pinned]:
        """Pin the start of the chain, as far as it is held. Blocks that were just computed get time to move down."""
        with contextlib.ExitStack() as needs:
            yield from self._move_down(keys, now, needs)
            if self._tiers.groups:  # the engine has answered, so the store knows all that the device has
                leaves = self._tiers.resumable(self._held(tenant, keys), self._store.has)[1]
                yield from self._move_down(leaves, now, needs)
            pinned = self._pin_held(tenant, keys, ends_at)
        return (yield from self._recorded(pinned))

    def _move_down(self, keys: list[Key], now: float, needs: contextlib.ExitStack) -> Steps[None]:
        for directory in self._tiers.directories.values():
            needs.enter_context(directory.needing(keys))
        self._tiers.touch(keys, now)  # a full tier declines what is older than its next victim
        for entry in filter(None, map(self._host.directory.get, keys)):
            if self._tiers.may_write(entry):
                self._disk.write(entry)
        yield from self._store.flush(keys, now)
        yield from self._disk.outlast_writes(keys)

    def _pin_held(self, tenant: str, keys: list[Key], ends_at: float) -> Pinned:
        pinned, spine, leaves = Pinned(), self._held(tenant, keys), list[Key]()
        if self._tiers.groups:
            spine, leaves, pinned.full = self._fitting(spine)
        self._host.directory.keep(spine + leaves)  # a pinned block would count as room that is about to be free
        for key, (tier, entry) in [(key, found) for key in spine + leaves if (found := self._lowest(key))]:
            if not self._pins[tier].pin(entry, ends_at):
                pinned.full = tier
                break
            if tier == Tier.DISK:
                self._pins[Tier.HOST].unpin(key)
            pinned.count(tier, key)
        return pinned

    def _held(self, tenant: str, keys: list[Key]) -> list[Key]:
        return list(itertools.takewhile(lambda key: (found := self._lowest(key)) and found[1].tenant == tenant, keys))

    def _lowest(self, key: Key) -> tuple[Tier, Entry] | None:
        return next(((tier, entry) for tier, each in self._directories.items() if (entry := each.get(key))), None)

    def _fitting(self, keys: list[Key]) -> tuple[list[Key], list[Key], Tier | None]:
        """The longest resumable prefix that has room with its leaves, and the tier that has none for a longer one."""

        def full_tier(blocks: int) -> Tier | None:
            spine, leaves = self._tiers.resumable(keys[:blocks], self._lowest)
            found = list(filter(None, map(self._lowest, spine + leaves)))
            entries = {tier: [entry for its, entry in found if its == tier] for tier in self._pins}
            return next((tier for tier, pins in self._pins.items() if not pins.has_room_for(entries[tier])), None)

        blocks = len(keys)
        if full := full_tier(blocks):
            blocks = bisect.bisect_left(range(1, blocks), True, key=lambda blocks: bool(full_tier(blocks)))
        return *self._tiers.resumable(keys[:blocks], self._lowest), full

    def unpin(self, tenant: str, keys: list[Key]) -> Steps[Pinned]:
        """With no keys, all of the tenant's. A chain's head stays pinned as far as another pinned chain needs it."""
        own = {
            entry.block.key: entry.block.parent
            for pins in self._pins.values()
            for entry in pins
            if entry.tenant == tenant
        }
        if keys:
            chain = set(keys)
            needed = {parent for key, parent in own.items() if key not in chain and not is_leaf(key)}
            shared = max((index + 1 for index, key in enumerate(keys) if key in needed), default=0)
            tail = set(keys[shared:])
            keys = [key for key in keys[shared:] if key in own]
            keys += [key for key, parent in own.items() if parent in tail and is_leaf(key)]
        else:
            keys = list(own)
        unpinned = Pinned()
        for some in portions(keys):
            for tier, key in [(tier, key) for key in some for tier, pins in self._pins.items() if pins.unpin(key)]:
                unpinned.count(tier, key)
            yield None
        return (yield from self._recorded(unpinned))

    def _recorded(self, change: Pinned) -> Steps[Pinned]:
        if change.on_disk:
            change.problem = yield from self._disk.commit()
        return change
