"""The generations that routers have called retired. Time is passed in.

One that a later list leaves out stays retired for a while: that list may be from a router with an old tenants file.
It does not stay for ever, because an operator may have brought the old file back.
"""

import math

from kvtier.core.blocks import Owner

MAX_GENERATIONS = 8192
_GRACE_S = 3600.0


class Retired:
    def __init__(self) -> None:
        self._lapses_at: dict[Owner, float] = {}
        self._purged: set[Owner] = set()

    @property
    def all(self) -> frozenset[Owner]:
        return frozenset(self._lapses_at)

    def name(self, owners: frozenset[Owner], now: float) -> frozenset[Owner]:
        """Take a router's list, and return those of it whose blocks may still be here."""
        left_out = [(min(at, now + _GRACE_S), owner) for owner, at in self._lapses_at.items() if owner not in owners]
        left_out.sort(key=lambda item: -item[0])
        self._lapses_at = {owner: at for at, owner in left_out[: MAX_GENERATIONS - len(owners)]}
        self._lapses_at |= dict.fromkeys(owners, math.inf)
        self.lapse(now)
        return owners - self._purged

    def note_purged(self, owners: frozenset[Owner]) -> None:
        self._purged |= owners & self._lapses_at.keys()

    def lapse(self, now: float) -> None:
        self._lapses_at = {owner: at for owner, at in self._lapses_at.items() if at > now}
        self._purged &= self._lapses_at.keys()
