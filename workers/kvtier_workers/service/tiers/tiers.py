"""A worker's host and disk tiers, wired to their processes and to its peers."""

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from kvtier.cache.eviction.lru import DEFAULT_EVICTION, Eviction
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Change, Policy, Tier
from kvtier.core.incidents import Incidents
from kvtier.core.steps import Steps
from kvtier.core.units import format_bytes
from kvtier.disk_process.layout import data_files, footprint_bytes
from kvtier.disk_process.messages import Open, ToDisk
from kvtier.runtime.host_memory import map_host_file
from kvtier.runtime.notifier import Notifier
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier.store import messages as m
from kvtier.store.catalog import Catalog
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.supervisor import DiskSupervisor
from kvtier.store.disk.tier import DiskTier
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.peers.messages import FromPeers, HandoverRun
from kvtier.store.persist import persist
from kvtier.store.pinner import Pinner
from kvtier.store.purger import Purger
from kvtier.store.store import Store
from kvtier.transfer.endpoint import Endpoint
from kvtier.transfer.handshake import Handshake
from kvtier.transfer.transport import Transport
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.messages import Changes, Held, Lookup
from kvtier_workers.service.tiers.age_clock import AgeClock
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.service.tiers.peer_inbox import PeerInbox
from kvtier_workers.service.tiers.stats import TierStats

log = logging.getLogger(__name__)

_RECHECK_S = 0.1  # steps that wait are woken by every message; this is for deadlines

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Peering:
    """How a worker meets its peers. `host` is what it advertises, if anything."""

    handshake: Handshake
    ip: str
    port: int = 0
    host: str = ""


class Tiers:
    """`on_change` is called whenever the catalog may have changed."""

    def __init__(
        self,
        name: str,
        budgets: Budgets,
        disk: Open,
        lock_fd: int,
        to_engine: Callable[[m.ToEngine], None],
        on_change: Callable[[], None],
        eviction: Eviction = DEFAULT_EVICTION,
        peering: Peering | None = None,
        send_command: Callable[[m.Command], None] = lambda _: None,
    ) -> None:
        self.budgets = budgets
        self.catalog = Catalog()
        self.clock = AgeClock()
        self.incidents = Incidents()
        self.incidents.now = time.monotonic()
        self._disk_settings = disk
        self._on_change = on_change
        self._to_engine = to_engine
        self._next_step: asyncio.Handle | None = None
        self._persisted = False
        self._slicer = TimeSlicer()
        self._changed = Notifier()
        self._stats = TierStats(budgets)
        self._supervisor = DiskSupervisor(name, disk, lock_fd, self.advance, self.incidents)
        staging = not budgets.host_blocks
        self.host = host = Pool(
            Tier.HOST,
            budgets.host_slots,
            (lambda _: None) if staging else self.apply,
            "lru" if staging else eviction,
        )
        record_bytes = footprint_bytes(disk.block_bytes)
        space = DiskSpace(
            disk.namespace, record_bytes, self._supervisor.send, self.apply, self.catalog.add_all, eviction
        )
        self._disk = DiskTier(host, space, self._tell_disk, self.incidents)
        self._disk.is_off = not disk.budget_bytes
        self._disk.find_unused = lambda: next((name for name in disk.unused_folders if data_files(Path(name))), None)
        self.daily_writes = self._disk.daily_writes
        self.transport = self._listen(peering) if peering and budgets.host_slots else None
        to_peers = self.transport.send if self.transport else None
        self.store = Store(
            LocalTiers(host, self._disk, staging=staging, groups=budgets.groups),
            self._tell_engine,
            device_blocks=budgets.device_blocks,
            to_peers=to_peers,
            incidents=self.incidents,
            send_command=send_command,
        )
        self.marks = space.marks
        self.purger = Purger(self.store)
        self.pinner = Pinner(self.store)

    def apply(self, change: Change) -> None:
        self._stats.note_change(change)
        self.catalog.apply(change)

    def hear(self, message: m.FromEngine | Changes | Lookup, reply: Callable[[Held], None]) -> None:
        """From the engine. Call `advance` after the last of those that came together."""
        if isinstance(message, Changes):
            now = time.monotonic()
            for change in message.changes:
                self.apply(change)
                self.store.device_changed(change, now)
        elif isinstance(message, Lookup):
            reply(Held(message.lookup_id, self.store.locate(message.keys), self.store.locate_leaves(message.keys)))
        else:
            self.store.handle(message, time.monotonic())

    def apply_rules(self, policies: Mapping[str, Policy]) -> None:
        """All owners that have any rule, in place of the last set. What they no longer allow is dropped in steps."""
        self.store.apply_rules(policies)
        self.advance()

    @property
    def is_empty(self) -> bool:
        """Whether it is sure to hold no block."""
        disk, is_listed = self._disk, self._disk.is_open or not self._disk_settings.budget_bytes
        holds_some = any(self.store.device) or self.host.directory or disk.directory or disk.space.has_foreign
        return is_listed and not (holds_some or disk.space.environments.left_out or disk.find_unused())

    def stats(self) -> pb.Update:
        tiers = self._stats.report(self._disk, has_peers=self.transport is not None)
        return pb.Update(tiers=tiers, pinned_blocks=self.pinner.blocks)

    async def run(self, steps: Steps[_T]) -> _T:
        """The loop runs between the steps. Their changes are announced by the time this returns."""
        with contextlib.closing(steps):
            result: _T = await self._slicer.run(self._advancing(steps), partial(self._changed.wait, _RECHECK_S))
        return result

    def _advancing(self, steps: Steps[_T]) -> Steps[_T]:
        while True:
            try:
                blocked = next(steps)
            except StopIteration as end:
                self.advance()
                result: _T = end.value
                return result
            if not blocked:  # what a blocked step waits for comes with an `advance` of its own
                self.advance()
            yield blocked

    def _tell_engine(self, message: m.ToEngine) -> None:
        self._stats.note_message(message)
        self._to_engine(message)

    def _tell_disk(self, message: ToDisk) -> None:
        self._stats.note_message(message)
        self._supervisor.send(message)

    def _listen(self, peering: Peering) -> Transport:
        disk = self._disk_settings
        pool = memoryview(map_host_file(disk.host_fd, self.host.slot_count * disk.block_bytes))
        endpoint = Endpoint(pool, peering.handshake, PeerInbox(self._hear_peers).put)
        return Transport(endpoint, peering.ip, peering.port, peering.host)

    def _hear_peers(self, messages: list[FromPeers]) -> None:
        for message in messages:
            self._stats.note_message(message)
            self.store.handle_peer(message, time.monotonic())
        self.advance()

    async def choose_handovers(self, peers: int, blocks: int) -> list[list[HandoverRun]]:
        """The loop runs in between: a large disk tier takes seconds, and routers drop a worker that is silent."""
        steps = choose_handovers(self.store.tiers, self.store.device, peers, blocks, time.monotonic())
        handovers: list[list[HandoverRun]] = await self._slicer.run(steps)
        return handovers

    async def start(self) -> None:
        if self._disk_settings.budget_bytes:
            await self._supervisor.start(self._disk)
            self._check_free_space()

    def _check_free_space(self) -> None:
        folders, usages = self._disk_settings.folders, self._disk.space.environments.all
        for index, folder in enumerate(folders if self._disk.is_open else ()):
            needed_bytes = sum(usage.free_bytes for usage in usages[index :: len(folders)])
            if (free_bytes := shutil.disk_usage(folder).free) < needed_bytes:
                needed, free = format_bytes(needed_bytes), format_bytes(free_bytes)
                log.warning("--disk-cache allows %s more in %s, but the disk has only %s free", needed, folder, free)

    def advance(self) -> None:
        now = time.monotonic()
        self.incidents.now = now
        self._supervisor.check()
        self._disk.advance(now, time.time())
        self.store.advance(now, self.clock.now())
        self.catalog.settle()
        self._on_change()
        self._changed.notify()
        if (self.store.is_expiring or not self.catalog.is_settled) and not self._next_step:
            self._next_step = asyncio.get_running_loop().call_soon(self._go_on)

    def _go_on(self) -> None:
        self._next_step = None
        self.advance()

    def leave_peers(self) -> None:
        if self.transport:
            self.transport.close()

    async def persist(self) -> None:
        """Before the engine stops: write the hottest chains of the device and the host."""
        await self.run(persist(self.store, with_device=True))
        self._persisted = True

    async def flush(self) -> None:
        """After the engine has stopped: wait until the disk has all that it takes of the host pool."""
        if not self._persisted:
            await self.run(persist(self.store, with_device=False))
        await self._changed.until(lambda: not (self._disk.busy and self._disk.is_open))

    async def close(self) -> None:
        self.leave_peers()
        await self._supervisor.close()
