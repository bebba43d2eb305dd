"""The copies of a `StoreClient`: loads from the store, and write-through and spills to it.

Copies may finish late and in any order. So each holds both its ends until it is seen to be complete: device slots by
a lease or a block table, host slots by the store's lease.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import Span
from kvtier.core.blocks import Block, Peer, Tier
from kvtier.core.groups import is_group_page, is_partial
from kvtier.core.keys import Key
from kvtier.store import messages as m
from kvtier_workers.bridge.device_cache import DeviceLease

ANSWER_S = 0.002  # the store takes less to answer from what it knows
_READ_S = 0.02  # a disk that is worth waiting for takes less to read a block


class Copy(Protocol):
    def query(self) -> bool:
        """Whether the copy is complete."""


class Copier(Protocol):
    def to_device(self, host_slots: list[int], device_slots: list[int]) -> Copy: ...

    def to_host(self, device_slots: list[int], host_slots: list[int]) -> Copy: ...


class Table(Protocol):
    """The device slots of one request, of which the first hold `sealed`."""

    tenant: str
    used_at: float
    slots: list[int]

    @property
    def sealed(self) -> list[Entry]: ...

    def seal(self, block: Block) -> None: ...

    def release(self) -> None: ...


class LeafSlot(NamedTuple):
    key: Key
    slot: int


@dataclass(slots=True, eq=False)
class _Move:
    """The blocks of one lease, copied in one piece or in several."""

    lease_id: int
    start_copy: Callable[[list[int], list[int]], Copy]
    sources: list[int]
    targets: list[int]
    started: int = 0
    copies: list[Copy] = field(default_factory=list)

    @property
    def left(self) -> int:
        return len(self.sources) - self.started

    @property
    def done(self) -> bool:
        return not self.left and all(copy.query() for copy in self.copies)

    def start(self, count: int) -> Copy:
        piece = slice(self.started, self.started + count)
        self.started += count
        self.copies.append(self.start_copy(self.sources[piece], self.targets[piece]))
        return self.copies[-1]


@dataclass(slots=True, eq=False)
class Load:
    """Blocks on their way into a table, which seals them in order: a stretch of the spine, and then leaves."""

    fetch_id: int
    table: Table
    first_depth: int
    end_depth: int
    slots: list[int]  # for all that it has asked for
    heard_at: float  # until the store answers, when it was asked
    found: int = 0  # of those; they may not be copied yet
    leaves: dict[Key, Tier] = field(default_factory=dict)  # that are copied, and from where
    moves: deque[tuple[_Move, m.Found]] = field(default_factory=deque)
    loaded: list[Span] = field(default_factory=list)  # in order
    latest: m.Found | None = None
    short_of_slots: bool = False
    ended: bool = False
    abandoned: bool = False
    private: bool = False  # what arrives is not sealed
    has_partials: bool = False  # among what it may bring

    @property
    def next_depth(self) -> int:
        return min(self.first_depth + self.found, self.end_depth)

    @property
    def done(self) -> bool:
        return self.ended and not self.moves

    def pages_from(self, tier: Tier) -> int:
        """Of those that are copied."""
        return sum(count for source, count in self.loaded if source == tier) + [*self.leaves.values()].count(tier)


@dataclass(slots=True)
class _Save:
    lease: DeviceLease
    moves: list[_Move] = field(default_factory=list)
    ended: bool = False
    hurried_at: float | None = None


class Transfers:
    """Without a copier there is no tier below the device, and nothing moves."""

    def __init__(self, copier: Copier | None, send: Callable[[m.FromEngine], None]) -> None:
        self._copier = copier
        self._send = send
        self._ids = itertools.count()
        self._loads: dict[int, Load] = {}
        self._saves: dict[int, _Save] = {}
        self._unstarted: deque[_Move] = deque()
        self.spill_blocks = 0  # the store's limit
        self.before_save: Callable[[list[Entry]], None] = lambda _: None  # gets what is about to be copied down

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._saves)

    @property
    def copying(self) -> bool:
        return any(load.moves for load in self._loads.values()) or any(save.moves for save in self._saves.values())

    @property
    def answer_due_at(self) -> float:
        """Until when to expect a message from the store that should not have to wait for a step to end."""
        due = [s.hurried_at + ANSWER_S for s in self._saves.values() if s.hurried_at is not None and not s.ended]
        for load in self._loads.values():
            if load.ended:
                continue
            if not load.latest:
                due.append(load.heard_at + ANSWER_S)
            elif load.short_of_slots:  # the store cannot read far ahead during a step
                due.append(math.inf if load.latest.paused else load.heard_at + _READ_S)
        return max(due, default=-math.inf)

    def load(
        self,
        table: Table,
        keys: list[Key],
        skip: tuple[Tier, ...],
        peer: Peer | None,
        now: float,
        leaves: Sequence[LeafSlot] = (),
        after: tuple[int, Key] | None = None,
        endings: Mapping[int, Key] = {},
    ) -> Load:
        """Start to fill the table's next slots, and then the leaves', with as many of these blocks as the store has.

        `after` is the depth and the parent of the first, if it does not follow the table's sealed blocks. `endings` are
        partial blocks by depth. If the store lacks the block at one, that comes in its slot, and the load ends there.
        """
        depth, parent = after or (len(table.sealed), table.sealed[-1].block.key if table.sealed else None)
        end = depth + len(keys)
        load = Load(next(self._ids), table, depth, end, table.slots[depth:end] + [leaf.slot for leaf in leaves], now)
        self._loads[load.fetch_id] = load
        keys = keys + [leaf.key for leaf in leaves]
        load.has_partials = bool(endings) or any(is_partial(leaf.key) for leaf in leaves)
        by_index = {at - depth: key for at, key in endings.items()}
        at_peer = (len(keys) if peer.blocks >= end else peer.blocks - depth) if peer else 0
        rest = Peer(peer.address, at_peer, peer.writes) if peer and at_peer > 0 else None
        self._send(m.Fetch(load.fetch_id, keys, table.used_at, skip, rest, table.tenant, parent, depth, by_index))
        return load

    def cut_short(self, load: Load) -> None:
        """Take no more blocks. Reads in flight go to host slots, so the load is done when its copies are."""
        if not load.ended:
            self._send(m.EndFetch(load.fetch_id, too_slow=not (load.abandoned or load.private)))
        load.ended = True
        self._poll_load(load)

    def abandon(self, load: Load) -> None:
        """Take over the load's table, and release it once no copy writes to it."""
        load.abandoned = True
        self._loads[load.fetch_id] = load
        self.cut_short(load)

    def keep_private(self, load: Load) -> None:
        load.private = True
        if load.fetch_id in self._loads:
            self.cut_short(load)

    def keep_abandoned_private(self) -> None:
        for load in self._loads.values():
            load.private |= load.abandoned

    def offer(
        self, lease: DeviceLease, retention: tuple[tuple[int, float], ...], used_at: float, *, spill: bool = False
    ) -> None:
        """`retention` lists (blocks from the chain's start, seconds)."""
        offer_id = next(self._ids)
        self._saves[offer_id] = _Save(lease)
        blocks = [entry.block for entry in lease.entries]
        ttls_s = [max((ttl_s for end, ttl_s in retention if _lies_within(block, end)), default=0.0) for block in blocks]
        self._send(m.Offer(offer_id, blocks, ttls_s, used_at, spill))

    def hurry(self, now: float, offer_ids: Iterable[int] | None = None) -> None:
        """These saves, or all, stop waiting for room in the host pool."""
        for offer_id in self._saves if offer_ids is None else offer_ids:
            if not (save := self._saves[offer_id]).ended and save.hurried_at is None:
                save.hurried_at = now
                self._send(m.EndOffer(offer_id))

    def lose_store(self, now: float) -> None:
        """No answer will come any more. Copies that have been allowed still run to their end."""
        for load in list(self._loads.values()):
            self.handle(m.Found(load.fetch_id, None, [], [], [], last=True, end_reason="failed"), now)
        for save in self._saves.values():
            save.ended = True

    def handle(self, message: m.Found | m.Grant, now: float) -> None:
        """Queue the copies that the message allows; `copy` starts them."""
        assert self._copier
        if isinstance(message, m.Grant):
            save = self._saves[message.offer_id]
            save.ended, self.spill_blocks = message.last, message.spill_blocks
            if message.lease_id is not None:
                self.before_save(entries := [save.lease.entries[index] for index in message.indexes])
                sources = [entry.slot for entry in entries]
                save.moves.append(move := _Move(message.lease_id, self._copier.to_host, sources, message.slots))
                self._unstarted.append(move)
        elif (load := self._loads.get(message.fetch_id)) and not load.ended:
            load.latest, load.heard_at, load.ended = message, now, message.last
            load.short_of_slots |= message.paused
            if message.lease_id is not None:
                targets = load.slots[load.found : load.found + len(message.slots)]
                load.found += len(targets)
                move = _Move(message.lease_id, self._copier.to_device, message.slots, targets)
                load.moves.append((move, message))
                self._unstarted.append(move)
        elif message.lease_id is not None:
            self._send(m.Release(message.lease_id))

    def copy(self, max_blocks: int | None = None) -> bool:
        """Start the queued copies, and say whether any was complete at once.

        Such a copy has taken this thread's time, and only those count against `max_blocks`.
        """
        copied = 0
        while self._unstarted and copied != max_blocks:
            move = self._unstarted[0]
            count = move.left if max_blocks is None else min(move.left, max_blocks - copied)
            if move.start(count).query():
                copied += count
            elif move.left:
                move.start(move.left)
            if not move.left:
                self._unstarted.popleft()
        return copied > 0

    def poll(self) -> None:
        """Act on the copies that are complete."""
        for load in list(self._loads.values()):
            self._poll_load(load)
        for offer_id, save in list(self._saves.items()):
            for move in [move for move in save.moves if move.done]:
                save.moves.remove(move)
                self._send(m.Release(move.lease_id))
            if save.ended and not save.moves:
                save.lease.release()
                del self._saves[offer_id]

    def _poll_load(self, load: Load) -> None:
        while load.moves and load.moves[0][0].done:
            move, found = load.moves.popleft()
            self._send(m.Release(move.lease_id))
            for block in () if load.private else found.blocks:
                load.table.seal(block)
            spine = load.end_depth - load.first_depth - sum([count for _, count in load.loaded])
            if load.has_partials:
                spine = min(spine, len(found.blocks) - sum(is_partial(block.key) for block in found.blocks))
            load.loaded += [(tier, len(list(run))) for tier, run in itertools.groupby(found.tiers[:spine])]
            load.leaves.update(zip([block.key for block in found.blocks[spine:]], found.tiers[spine:], strict=True))
        if load.done:
            del self._loads[load.fetch_id]
            if load.abandoned:
                load.table.release()

    @property
    def only_load_id(self) -> int | None:
        """None unless there is just one load."""
        return next(iter(self._loads)) if len(self._loads) == 1 else None

    def reclaim(self, slot_count: int, now: float) -> bool:
        """Whether so many device slots are about to be free. Saves that hold them stop waiting for the host.

        It counts on the entries' `holders`, so it is for a device cache whose leases are ours.
        """
        holds = Counter(entry.slot for save in self._saves.values() for entry in save.lease.entries)
        pinned = {
            offer_id: slots
            for offer_id, save in self._saves.items()
            if (slots := {entry.slot for entry in save.lease.entries if entry.holders == holds[entry.slot]})
        }
        if len(set().union(*pinned.values())) < slot_count:
            return any(load.abandoned for load in self._loads.values())
        self.hurry(now, pinned)
        return True


def _lies_within(block: Block, end: int) -> bool:
    """Whether its tokens are among those of a chain's first `end` blocks. A group's page has its parent's tokens."""
    return block.depth - is_group_page(block.key) < end
