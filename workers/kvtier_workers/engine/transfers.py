"""The engine's side of moving blocks: loads from the store, and write-through to it.

Copies may finish late and in any order. So each holds both its ends until it is seen to be complete: device slots by
a lease or a block table, host slots by the store's loan.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvtier.blocks import Tier
from kvtier.directory import Directory, Lease
from kvtier.eviction import Entry
from kvtier.keys import Key
from kvtier.tiers import messages as m
from kvtier_workers.engine.block_table import BlockTable


class Copy(Protocol):
    def query(self) -> bool:
        """Whether the copy is complete."""


class Copier(Protocol):
    def to_device(self, host_slots: list[int], device_slots: list[int]) -> Copy: ...

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> Copy: ...


@dataclass(slots=True, eq=False)
class Load:
    """Blocks on their way into a table, which seals them in order."""

    fetch_id: int
    table: BlockTable
    next_depth: int
    copies: deque[tuple[Copy, m.Found]] = field(default_factory=deque)
    loaded: Counter[Tier] = field(default_factory=Counter)
    answered: bool = False
    ended: bool = False
    abandoned: bool = False

    @property
    def done(self) -> bool:
        return self.ended and not self.copies


@dataclass(slots=True)
class _Save:
    lease: Lease
    copies: list[tuple[Copy, int]] = field(default_factory=list)
    ended: bool = False


class Transfers:
    """Without a copier there is no tier below the device, and nothing moves."""

    def __init__(self, device: Directory, copier: Copier | None, send: Callable[[m.FromEngine], None]) -> None:
        self._device = device
        self._copier = copier
        self._send = send
        self._ids = itertools.count()
        self._loads: dict[int, Load] = {}
        self._saves: dict[int, _Save] = {}

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._saves)

    @property
    def copying(self) -> bool:
        return any(load.copies for load in self._loads.values()) or any(save.copies for save in self._saves.values())

    @property
    def will_free_slots(self) -> bool:
        """Whether waiting may make device slots available without a preemption."""
        return bool(self._saves) or any(load.abandoned for load in self._loads.values())

    def touch(self, touch: m.Touch) -> None:
        self._device.touch(touch.keys, touch.used_at)
        if self._copier:
            self._send(touch)

    def load(self, table: BlockTable, keys: list[Key]) -> Load | None:
        """Start to fill the table's next slots with as many of these blocks as the store has."""
        if not (self._copier and keys):
            return None
        load = Load(next(self._ids), table, len(table.sealed))
        self._loads[load.fetch_id] = load
        self._send(m.Fetch(load.fetch_id, keys, table.used_at))
        return load

    def abandon(self, load: Load) -> None:
        """Take over the load's table, and release it once no copy writes to it."""
        if not load.ended:
            self._send(m.EndFetch(load.fetch_id))
        load.ended = load.abandoned = True
        self._loads[load.fetch_id] = load
        self._poll_load(load)

    def save(self, entries: list[Entry], retention: tuple[tuple[int, float], ...], used_at: float) -> None:
        """`retention` lists (blocks from the chain's start, seconds)."""
        if self._copier and (entries := [entry for entry in entries if entry.listed]):
            offer_id = next(self._ids)
            self._saves[offer_id] = _Save(Lease(self._device, entries))
            blocks = [entry.block for entry in entries]
            ttls_s = [max((ttl_s for end, ttl_s in retention if block.depth < end), default=0.0) for block in blocks]
            self._send(m.Offer(offer_id, blocks, ttls_s, used_at))

    def handle(self, message: m.ToEngine) -> None:
        assert self._copier
        if isinstance(message, m.Grant):
            save = self._saves[message.offer_id]
            save.ended = message.last
            if message.loan_id is not None:
                sources = [save.lease.entries[index].place for index in message.indexes]
                save.copies.append((self._copier.to_host(sources, message.slots), message.loan_id))
        elif (load := self._loads.get(message.fetch_id)) and not load.ended:
            load.answered, load.ended = True, message.last
            if message.slots:
                targets = load.table.slots[load.next_depth : load.next_depth + len(message.slots)]
                load.next_depth += len(targets)
                load.copies.append((self._copier.to_device(message.slots, targets), message))
        elif message.loan_id is not None:
            self._send(m.Release(message.loan_id))

    def poll(self) -> None:
        """Act on the copies that are complete."""
        for load in list(self._loads.values()):
            self._poll_load(load)
        for offer_id, save in list(self._saves.items()):
            for copy, loan_id in [item for item in save.copies if item[0].query()]:
                save.copies.remove((copy, loan_id))
                self._send(m.Release(loan_id))
            if save.ended and not save.copies:
                save.lease.release()
                del self._saves[offer_id]

    def _poll_load(self, load: Load) -> None:
        while load.copies and load.copies[0][0].query():
            _, found = load.copies.popleft()
            assert found.loan_id is not None
            self._send(m.Release(found.loan_id))
            for block in found.blocks:
                load.table.seal(block)
            load.loaded.update(found.tiers)
        if load.done:
            del self._loads[load.fetch_id]
            if load.abandoned:
                load.table.release()
