"""Tells an engine which partial blocks are below the device, so that it never asks for one in vain."""

from collections import Counter
from collections.abc import Callable

from kvtier.core.blocks import Block
from kvtier.core.groups import PARTIAL, group_of
from kvtier.core.keys import Key
from kvtier.store import messages as m
from kvtier.store.local_tiers import LocalTiers

_KEYS_AT_ONCE = 4096


class PartialsFeed:
    """It is silent until the engine has sent `WatchPartials`."""

    def __init__(self, tiers: LocalTiers, send: Callable[[m.Partials], None]) -> None:
        self._tiers = tiers
        self._send = send
        self._unsent: Counter[tuple[bytes, Key]] = Counter()

    @property
    def is_behind(self) -> bool:
        return bool(self._unsent)

    def watch(self) -> None:
        self._unsent.clear()
        for directory in self._tiers.directories.values():
            directory.on_leaf = self._count
            for entry in directory:
                self._count(entry.block, 1)

    def advance(self) -> None:
        if self._unsent:
            some = [self._unsent.popitem() for _ in range(min(len(self._unsent), _KEYS_AT_ONCE))]
            if changes := [(place, key, copies) for (place, key), copies in some if copies]:
                self._send(m.Partials(changes))

    def _count(self, block: Block, copies: int) -> None:
        if group_of(block.key) == PARTIAL:
            self._unsent[block.parent or block.owner.tenant.encode(), block.key] += copies
