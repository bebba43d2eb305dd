"""Purges whose deletes the disk has not confirmed. Each is applied again to whatever the disk lists when it opens."""

from collections.abc import Callable, Collection

from msgspec import Struct, field

from kvtier.core.purge_target import PurgeTarget

_MAX_MARKS = 32  # each costs a pass over the disk's index when it opens
_MAX_NAMES = 16_384  # in one mark
_SKEW_S = 60.0  # a block from a peer has its time of creation from that peer's clock


class PurgeMark(Struct, frozen=True):
    """An item of `purges.json`, which is a released format."""

    target: PurgeTarget
    cutoff_at: float = field(name="created_before_s")  # blocks created before then are purged


class PurgeMarks:
    """At its bounds it widens a mark, and never forgets one."""

    def __init__(self) -> None:
        self.all: list[PurgeMark] = []  # oldest first
        self.on_change: Callable[[], None] = lambda: None

    def add(self, target: PurgeTarget, wall_now: float) -> None:
        earlier = [mark.cutoff_at for mark in self.all if mark.target == target]
        self.all = [mark for mark in self.all if mark.target != target]
        self.all.append(PurgeMark(target, max([wall_now + _SKEW_S, *earlier])))
        if len(self.all) > _MAX_MARKS:
            self.all[:2] = [_joined(*self.all[:2])]
        self.on_change()

    def clear(self, marks: Collection[PurgeMark]) -> None:
        self.all = [mark for mark in self.all if mark not in marks]
        self.on_change()


def _joined(first: PurgeMark, second: PurgeMark) -> PurgeMark:
    a, b = first.target, second.target
    target = PurgeTarget(
        False, a.tenants | b.tenants, a.owners | b.owners, a.keys | b.keys, a.key_tenants | b.key_tenants
    )
    if a.everything or b.everything or len(target.tenants) + len(target.owners) + len(target.keys) > _MAX_NAMES:
        target = PurgeTarget(everything=True)
    return PurgeMark(target, max(first.cutoff_at, second.cutoff_at))
