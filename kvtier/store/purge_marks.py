"""Purges whose deletes the disk has not confirmed. Each is applied again to whatever the disk lists when it opens."""

from collections.abc import Callable, Collection

from msgspec import Struct

from kvtier.core.purge_target import EVERYTHING, PurgeTarget, union

_MAX_MARKS = 32  # each costs a pass over the disk's index when it opens
_MAX_NAMES = 16_384  # in one mark


class PurgeMark(Struct, frozen=True, eq=False):
    """An item of `purges.json`, which is a released format. It takes newer blocks too, so that no clock matters."""

    target: PurgeTarget


class PurgeMarks:
    """At its bounds it widens a mark, and never forgets one."""

    def __init__(self) -> None:
        self.all: list[PurgeMark] = []  # oldest first
        self.on_change: Callable[[], None] = lambda: None

    def add(self, target: PurgeTarget) -> None:
        self.all = [*(mark for mark in self.all if mark.target != target), PurgeMark(target)]
        if len(self.all) > _MAX_MARKS:
            joined = union([mark.target for mark in self.all[:2]])
            names = len(joined.tenants) + len(joined.owners) + len(joined.keys) + len(joined.parents)
            self.all[:2] = [PurgeMark(joined if names <= _MAX_NAMES else EVERYTHING)]
        self.on_change()

    def clear(self, marks: Collection[PurgeMark]) -> None:
        """Only these very marks: an equal one that was added since stands for a later purge."""
        self.all = [mark for mark in self.all if mark not in marks]
        self.on_change()
