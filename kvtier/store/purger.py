"""A purge, in steps.

1. Fence the target off: the engine drops it from the device and shuts its requests out of the cache, and peers
   neither give nor get it. So no block of it begins to move.
2. Wait for the moves that had begun.
3. Remove it from the host and the disk, children first, so that none is announced as an orphan.
4. Wait for the disk's commits, and lift the fence. Unless the disk confirms, a mark stays (see `purge_marks`).
"""

from collections import Counter
from dataclasses import dataclass, field

from kvtier.core.blocks import Owner, RemovalCause, Tier
from kvtier.core.keys import Key
from kvtier.core.purge_target import PurgeTarget
from kvtier.core.steps import Steps, let_go, outlast, portions
from kvtier.store import messages as m
from kvtier.store.store import Store

_STEPS_PER_SYNC = 64  # bounds the deletes that wait for the disk


@dataclass(slots=True)
class Purged:
    blocks: Counter[Tier] = field(default_factory=Counter)
    problem: str | None = None  # why the disk may still have some


class Purger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._host = store.tiers.host
        self._disk = store.tiers.disk
        self._unswept: list[PurgeTarget] = []

    def refuse(self, retired: frozenset[Owner]) -> None:
        """Keep no new blocks of these generations, in place of those named before."""
        self._store.fence.retired = retired
        self._store.commands.send(m.Retire(retired))

    def purge(self, target: PurgeTarget) -> Steps[Purged]:
        """The fence is up when this returns. Run the steps to their end. Several purges may run at once."""
        next(steps := self._purge(target))
        return steps

    def _purge(self, target: PurgeTarget) -> Steps[Purged]:
        store, purged = self._store, Purged()
        command_id = next(store.commands.ids)
        self._unswept.append(target)
        self._disk.space.marks.add(target)
        store.raise_fence(command_id, target)
        purged.blocks[Tier.DEVICE] = yield from store.commands.ask(m.Purge(command_id, target))
        yield from store.outlast_offers()
        yield from self._disk.outlast_reads()
        yield from self._sweep(target, purged.blocks)
        self._unswept.remove(target)
        purged.problem = yield from self.confirm()
        store.lift_fence(command_id)
        store.commands.send(m.EndPurge(command_id))
        return purged

    def confirm(self) -> Steps[str | None]:
        """Clear the marks whose deletes are committed, or say why the disk cannot tell."""
        marks = self._disk.space.marks
        # A mark that was joined from several may stand for a purge that is still under way.
        swept = [mark for mark in marks.all if not any(mark.target.includes(target) for target in self._unswept)]
        if not (problem := (yield from self._disk.sync())):
            marks.clear(swept)
        return problem

    def _sweep(self, target: PurgeTarget, counts: Counter[Tier]) -> Steps[None]:
        disk = self._disk
        # A chain's head may be on the device alone, and blocks that cannot be traced to their head are purged.
        held = [*self._store.device, *self._host.directory, *disk.writing.values(), *disk.directory]
        foreign = disk.space.foreign_records()
        late: set[Key] = set()
        selected = yield from target.select(held)
        for step, some in enumerate(portions(selected), 1):
            writing = disk.writing.keys()
            for block in some:
                self._remove(block.key, Counter() if target.is_precaution(block) else counts)
                if block.key in writing:
                    late.add(block.key)
            yield from self._pause(step)
        yield from outlast(lambda: late & disk.writing.keys())
        for key in late:
            self._remove(key, counts)
        yield from let_go(held)
        yield from let_go(selected)
        for step, some in enumerate(portions((yield from target.select(foreign))), 1):
            counts[Tier.DISK] += sum(disk.space.remove_foreign(block.key) for block in some)
            yield from self._pause(step)

    def _remove(self, key: Key, counts: Counter[Tier]) -> None:
        if entry := self._host.directory.get(key):
            self._host.directory.drop(entry, RemovalCause.PURGED)
            counts[Tier.HOST] += not self._store.tiers.staging
        if entry := self._disk.directory.get(key):
            self._disk.space.remove(entry, RemovalCause.PURGED)
            counts[Tier.DISK] += 1

    def _pause(self, step: int) -> Steps[None]:
        yield None
        if not step % _STEPS_PER_SYNC:
            yield from self._disk.commit()
