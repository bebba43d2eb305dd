"""What a worker advertises: the blocks of all its tiers whose ancestors it holds too, since only those can be hit."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvtier.core.blocks import Block, Change, RemovalCause, Tier
from kvtier.core.groups import is_leaf
from kvtier.core.keys import Key
from kvtier.core.watch_digest import DIGEST_MODULUS, digest_blocks, digest_change

_SNAPSHOT_STEP_BLOCKS = 8192
_MOVES_AT_ONCE = 4096


@dataclass(slots=True)
class Advert:
    """These blocks are now in exactly these tiers (a bit set of `Tier`); in none, if 0.

    `parents` are blocks that now have a child here; or, with tiers of 0, that have none any more. They tell routers
    where prompts went on, so a leaf is no child.
    """

    tiers: int
    cause: RemovalCause | None = None
    keys: list[Key] = field(default_factory=list)
    parents: list[Key] = field(default_factory=list)


class Catalog:
    """One block can orphan or restore a whole tier's worth of descendants. Past a few thousand, `settle` moves them."""

    def __init__(self) -> None:
        self._advertised: dict[Key, int] = {}
        self._orphans: dict[Key, int] = {}
        self._children: dict[Key, Key | set[Key]] = {}  # most have one, and a set would double the memory
        self._adverts: list[Advert] = []
        self._digest = 0
        # Blocks that came or went, the children that are to follow them, and why they went.
        self._unsettled: deque[tuple[Key, list[Key], RemovalCause | None]] = deque()
        self._latest_cause: RemovalCause | None = None  # routers give it to the orphans that follow
        self._moves_left = _MOVES_AT_ONCE

    @property
    def digest(self) -> int:
        """Of the blocks and tiers that all adverts so far, taken or not, add up to."""
        return self._digest % DIGEST_MODULUS

    @property
    def is_settled(self) -> bool:
        return not self._unsettled

    def settle(self) -> None:
        """Call it between turns of other work."""
        self._moves_left = _MOVES_AT_ONCE
        self._move_descendants()

    def apply(self, change: Change) -> None:
        key, parent = change.block.key, change.block.parent
        if self._unsettled and parent:
            self._follow(parent, key, self._unsettled[0][2])
        reachable = parent is None or parent in self._advertised
        table = self._advertised if reachable else self._orphans
        before = table.get(key, 0)
        tiers = before & ~change.tier if change.removed else before | change.tier
        if tiers == before:
            return
        if tiers:
            table[key] = tiers
            if parent and not before:
                self._link(parent, key)
        else:
            del table[key]
            if parent:
                self._unlink(parent, key)
        if reachable:
            self._announce(key, before, tiers, change.removed)
            if not before:
                if parent and not is_leaf(key):
                    self._adverts[-1].parents.append(parent)
                self._unsettle(key, None)
            elif not tiers:
                if parent and not is_leaf(key) and not self._is_continued(parent):
                    self._adverts[-1].parents.append(parent)
                self._unsettle(key, change.removed)
            self._move_descendants()

    def add_all(self, blocks: list[Block], tier: Tier) -> None:
        """As `apply` for each. It is quick for blocks that are new here, with parents before their children."""
        advertised, children, tiers = self._advertised, self._children, int(tier)
        known = bool(self._orphans or self._unsettled) or not advertised.keys().isdisjoint(
            [block.key for block in blocks]
        )
        new: list[Block] = []
        for block in blocks:
            key, parent = block.key, block.parent
            if (parent and parent not in advertised) or (known and (key in advertised or key in children)):
                self._announce_all(new, tiers)
                self.apply(Change(block, tier))
                known, new = True, []
                continue
            advertised[key] = tiers
            new.append(block)
            if parent and children.setdefault(parent, key) is not key:
                self._link(parent, key)
        self._announce_all(new, tiers)

    def take_adverts(self) -> list[Advert]:
        """The changes since the last call, in order."""
        adverts, self._adverts = self._adverts, []
        return adverts

    def snapshot(self) -> Iterator[Advert]:
        """The blocks as of this call. They are sorted out a few at a time, so that a large snapshot stalls nothing.

        Its parents may be newer than that. The adverts that follow lead to the same end.
        """
        return _by_tiers(iter(self._advertised.copy().items()), self._is_continued)

    def _is_continued(self, key: Key) -> bool:
        if isinstance(children := self._children.get(key), set):
            return not all(map(is_leaf, children))
        return children is not None and not is_leaf(children)

    def _link(self, parent: Key, key: Key) -> None:
        siblings = self._children.get(parent)
        if isinstance(siblings, set):
            siblings.add(key)
        else:
            self._children[parent] = {siblings, key} if siblings else key

    def _unlink(self, parent: Key, key: Key) -> None:
        siblings = self._children[parent]
        if isinstance(siblings, set) and len(siblings) > 1:
            siblings.remove(key)
        else:
            del self._children[parent]

    def _unsettle(self, key: Key, cause: RemovalCause | None) -> None:
        """The last advert has brought the block in or taken it out."""
        if children := self._children.get(key):
            if self._is_continued(key):
                self._adverts[-1].parents.append(key)
            self._unsettled.append((key, list(children) if isinstance(children, set) else [children], cause))

    def _move_descendants(self) -> None:
        while self._unsettled and self._moves_left:
            self._moves_left -= 1
            parent, children, cause = self._unsettled[0]
            key = children.pop()
            if not children:
                self._unsettled.popleft()
            self._follow(parent, key, cause)

    def _follow(self, parent: Key, key: Key, cause: RemovalCause | None) -> None:
        if parent in self._advertised:
            if tiers := self._orphans.pop(key, 0):
                self._advertised[key] = tiers
                self._announce(key, 0, tiers, None)
                self._unsettle(key, None)
        elif tiers := self._advertised.pop(key, 0):
            self._orphans[key] = tiers
            self._announce(key, tiers, 0, cause if cause and cause != self._latest_cause else RemovalCause.ORPHANED)
            self._unsettle(key, cause)

    def _announce_all(self, blocks: list[Block], tiers: int) -> None:
        if keys := [block.key for block in blocks]:
            self._digest += digest_blocks(b"".join(keys), tiers)
            parents = [block.parent for block in blocks if block.parent and not is_leaf(block.key)]
            self._adverts.append(Advert(tiers, None, keys, parents))

    def _announce(self, key: Key, before: int, tiers: int, cause: RemovalCause | None) -> None:
        self._digest += digest_change(key, before, tiers)
        if not tiers and cause != RemovalCause.ORPHANED:
            self._latest_cause = cause
        if not self._adverts or (self._adverts[-1].tiers, self._adverts[-1].cause) != (tiers, cause):
            self._adverts.append(Advert(tiers, cause))
        self._adverts[-1].keys.append(key)


def _by_tiers(items: Iterator[tuple[Key, int]], is_parent: Callable[[Key], bool]) -> Iterator[Advert]:
    while some := list(itertools.islice(items, _SNAPSHOT_STEP_BLOCKS)):
        by_tiers: defaultdict[int, list[Key]] = defaultdict(list)
        for key, tiers in some:
            by_tiers[tiers].append(key)
        for tiers, keys in by_tiers.items():
            yield Advert(tiers, None, keys, list(filter(is_parent, keys)))
