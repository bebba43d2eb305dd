"""What a worker advertises: the blocks of all its tiers whose ancestors it holds too, since only those can be hit."""

from collections import defaultdict
from dataclasses import dataclass, field

from kvtier.blocks import Cause, Change
from kvtier.keys import Key


@dataclass(slots=True)
class Advert:
    """These blocks are now in exactly these tiers (a bit set of `Tier`); in none, if 0."""

    tiers: int
    cause: Cause | None = None
    keys: list[Key] = field(default_factory=list)


class Catalog:
    def __init__(self) -> None:
        self._advertised: dict[Key, int] = {}
        self._orphans: dict[Key, int] = {}
        self._children: dict[Key | None, set[Key]] = {}
        self._adverts: list[Advert] = []

    def apply(self, change: Change) -> None:
        key, parent = change.block.key, change.block.parent
        reachable = parent is None or parent in self._advertised
        table = self._advertised if reachable else self._orphans
        before = table.get(key, 0)
        tiers = before & ~change.tier if change.removed else before | change.tier
        if tiers == before:
            return
        if tiers:
            table[key] = tiers
            self._children.setdefault(parent, set()).add(key)
        else:
            del table[key]
            self._children[parent].remove(key)
            if not self._children[parent]:
                del self._children[parent]
        if reachable:
            self._announce(key, tiers, change.removed)
            if not before:
                self._adopt(key)
            elif not tiers:
                self._orphan(key)

    def take_adverts(self) -> list[Advert]:
        """The changes since the last call, in order."""
        adverts, self._adverts = self._adverts, []
        return adverts

    def snapshot(self) -> list[Advert]:
        by_tiers: defaultdict[int, list[Key]] = defaultdict(list)
        for key, tiers in self._advertised.items():
            by_tiers[tiers].append(key)
        return [Advert(tiers, keys=keys) for tiers, keys in by_tiers.items()]

    def _adopt(self, ancestor: Key) -> None:
        for key in self._descendants(ancestor):
            self._advertised[key] = self._orphans.pop(key)
            self._announce(key, self._advertised[key], None)

    def _orphan(self, ancestor: Key) -> None:
        for key in self._descendants(ancestor):
            self._orphans[key] = self._advertised.pop(key)
            self._announce(key, 0, Cause.ORPHANED)

    def _descendants(self, ancestor: Key) -> list[Key]:
        keys = list(self._children.get(ancestor, ()))
        for key in keys:
            keys.extend(self._children.get(key, ()))
        return keys

    def _announce(self, key: Key, tiers: int, cause: Cause | None) -> None:
        if not self._adverts or (self._adverts[-1].tiers, self._adverts[-1].cause) != (tiers, cause):
            self._adverts.append(Advert(tiers, cause))
        self._adverts[-1].keys.append(key)
