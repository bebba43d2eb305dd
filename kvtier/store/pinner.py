"""Pinning and unpinning chains, in steps. A block is pinned in the lowest tier that has it, and never on the device."""

from collections import Counter
from dataclasses import dataclass, field

from kvtier.core.blocks import Tier
from kvtier.core.keys import Key
from kvtier.core.steps import Steps, portions
from kvtier.store.store import Store


@dataclass(slots=True)
class Pinned:
    blocks: Counter[Tier] = field(default_factory=Counter)
    full: Tier | None = None  # the tier that had no room for more pins
    problem: str | None = None  # why the disk may not have recorded the change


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
        with self._host.directory.needing(keys), self._disk.directory.needing(keys):
            for entry in filter(None, map(self._host.directory.get, keys)):
                if self._tiers.may_write(entry):
                    self._disk.write(entry)
            yield from self._store.flush(keys, now)
            yield from self._disk.outlast_writes(keys)
            self._host.directory.keep(keys)  # a pinned block would count as room that is about to be free
            pinned = self._pin_held(tenant, keys, ends_at)
        return (yield from self._recorded(pinned))

    def _pin_held(self, tenant: str, keys: list[Key], ends_at: float) -> Pinned:
        pinned = Pinned()
        for key in keys:
            found = ((tier, entry) for tier, directory in self._directories.items() if (entry := directory.get(key)))
            if not (lowest := next(found, None)) or lowest[1].tenant != tenant:
                break
            tier, entry = lowest
            if not self._pins[tier].pin(entry, ends_at):
                pinned.full = tier
                break
            if tier == Tier.DISK:
                self._pins[Tier.HOST].unpin(key)
            pinned.blocks[tier] += 1
        return pinned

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
            needed = {parent for key, parent in own.items() if key not in chain}
            shared = max((index + 1 for index, key in enumerate(keys) if key in needed), default=0)
            keys = [key for key in keys[shared:] if key in own]
        else:
            keys = list(own)
        unpinned = Pinned()
        for some in portions(keys):
            unpinned.blocks.update(tier for key in some for tier, pins in self._pins.items() if pins.unpin(key))
            yield None
        return (yield from self._recorded(unpinned))

    def _recorded(self, change: Pinned) -> Steps[Pinned]:
        if change.blocks[Tier.DISK]:
            change.problem = yield from self._disk.commit()
        return change
