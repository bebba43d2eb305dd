"""Purges whose deletes the disk has not confirmed. Each is applied again to whatever the disk lists when it opens."""

from collections.abc import Callable, Collection

from msgspec import Struct

from kvtier.core.purge_target import Target

_MAX_MARKS = 32  # each costs a pass over the disk's index when it opens
_MAX_NAMES = 16_384  # in one mark
_SKEW_S = 60.0  # a block from a peer has its time of creation from that peer's clock


class Mark(Struct, frozen=True):
    target: Target
    created_before_s: float


class Marks:
    """At its bounds it widens a mark, and never forgets one."""

    def __init__(self) -> None:
        self.all: list[Mark] = []  # oldest first
        self.on_change: Callable[[], None] = lambda: None

    def add(self, target: Target, wall_s: float) -> None:
        earlier = [mark.created_before_s for mark in self.all if mark.target == target]
        self.all = [mark for mark in self.all if mark.target != target]
        self.all.append(Mark(target, max([wall_s + _SKEW_S, *earlier])))
        if len(self.all) > _MAX_MARKS:
            self.all[:2] = [_joined(*self.all[:2])]
        self.on_change()

    def clear(self, marks: Collection[Mark]) -> None:
        self.all = [mark for mark in self.all if mark not in marks]
        self.on_change()


def _joined(first: Mark, second: Mark) -> Mark:
    a, b = first.target, second.target
    target = Target(False, a.tenants | b.tenants, a.owners | b.owners, a.keys | b.keys, a.key_tenants | b.key_tenants)
    if a.everything or b.everything or len(target.tenants) + len(target.owners) + len(target.keys) > _MAX_NAMES:
        target = Target(everything=True)
    return Mark(target, max(first.created_before_s, second.created_before_s))
