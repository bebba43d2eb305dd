"""A worker's real host and disk tiers, with their disk process, driven as an engine would drive them.

The benchmarks and `kvtier doctor` reach into the tiers only here. It imports no torch, like the service.
"""

import asyncio
import contextlib
import itertools
import os
import secrets
import signal
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import uvloop
from numpy.typing import NDArray

from kvtier.core.blocks import Block, Owner, Tier
from kvtier.core.errors import SetupError
from kvtier.core.keys import Key, block_keys, digest_fields, pack_tokens
from kvtier.disk_process.layout import budget_for
from kvtier.disk_process.messages import Compression, Open
from kvtier.runtime.datadir import locked
from kvtier.runtime.host_memory import create_host_file, map_host_file
from kvtier.store import messages as m
from kvtier_tools.probes.folders import drop_page_cache
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.service.tiers.tiers import Tiers

Rows = NDArray[np.uint8]  # [block or slot, byte]

_NAMESPACE = b"kvtier-benchmark"
_TICK_S = 0.1

_T = TypeVar("_T")


def chain(name: int, length: int) -> list[Block]:
    """The blocks of one made-up prompt. The same name gives the same keys."""
    keys = block_keys(Key(digest_fields(chain=str(name).encode())), pack_tokens(range(length)), 1)
    owner, now = Owner("default", "0"), time.time()
    return [Block(key, keys[depth - 1] if depth else None, depth, owner, now) for depth, key in enumerate(keys)]


@dataclass(frozen=True)
class TierPlan:
    block_bytes: int
    batch_blocks: int  # the most that one `offer` or `fetch` has
    disk_blocks: int  # 0 for no disk tier
    value_bytes: int = 2
    compression: Compression = "auto"
    encrypted: bool = False

    @property
    def host_slots(self) -> int:
        """The disk tier skips writes once half of the host pool waits for it, so a batch stays below that."""
        return self.batch_blocks * 9 // 4 + 2

    def disk_bytes(self, folders: int = 1) -> int:
        """Roomy enough that nothing is evicted."""
        share = self.disk_blocks * 5 // 4 // folders + 4
        return folders * budget_for(share, self.block_bytes) if self.disk_blocks else 0


class TierDriver:
    """A context manager that owns the host pool. The tiers work only while a call is under way."""

    def __init__(self, folders: list[Path], plan: TierPlan) -> None:
        self.folders = folders
        self.plan = plan
        self._secrets = [secrets.token_hex(32)] if plan.encrypted else []
        self._tiers: Tiers | None = None
        self._inbox: list[m.Found | m.Grant] = []
        self._leases: list[int] = []
        self._ids = itertools.count()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as parts:
            self._lock_fd = parts.enter_context(locked(self.folders[0]))
            self.host_fd = create_host_file()
            parts.callback(os.close, self.host_fd)
            os.ftruncate(self.host_fd, size_bytes := self.plan.host_slots * self.plan.block_bytes)
            memory = map_host_file(self.host_fd, size_bytes)
            self.host: Rows = np.frombuffer(memory, np.uint8).reshape(self.plan.host_slots, -1)
            self._runner = parts.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
            self._changed = asyncio.Event()
            parts.callback(self.stop)
            self._parts = parts.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.close()
        del self.host

    def start(self) -> None:
        self._run(self._start())

    def stop(self) -> None:
        tiers, self._tiers = self._tiers, None
        self._leases.clear()
        if tiers:
            self._run(tiers.close())

    def restart_cold(self) -> float:
        """Leave the blocks on disk alone. Returns the share of the files that stays in the page cache."""
        self.stop()
        self.host.fill(0)
        drop_page_cache(self.folders)
        self.start()
        return drop_page_cache(self.folders)  # again, because listing the blocks reads ahead into them

    def offer(self, blocks: list[Block]) -> list[int]:
        """The host slots to fill with these new blocks, before `release`."""
        offer = m.Offer(next(self._ids), blocks, [0.0] * len(blocks), time.monotonic())
        slots = [slot for grant in self._run(self._ask(offer)) for slot in grant.slots]
        if len(slots) < len(blocks):
            raise SetupError(f"the host pool took only {len(slots):,} of {len(blocks):,} blocks")
        return slots

    def fetch(self, blocks: list[Block], tier: Tier) -> list[int]:
        """The host slots that hold these blocks until `release`. All must come from `tier`."""
        fetch = m.Fetch(next(self._ids), [block.key for block in blocks], time.monotonic())
        answers = self._run(self._ask(fetch))
        hits = sum(source == tier for found in answers if isinstance(found, m.Found) for source in found.tiers)
        if hits < len(blocks):
            raise SetupError(f"the {tier.name.lower()} tier gave back only {hits:,} of {len(blocks):,} blocks")
        return [slot for found in answers for slot in found.slots]

    def release(self) -> None:
        """Give back every slot, and wait until the new blocks are on disk."""
        self._run(self._release())

    def expect_on_disk(self, count: int) -> None:
        """Count what the catalog advertises, as for a router that subscribes."""
        found = sum(len(advert.keys) for advert in self._running.catalog.snapshot() if advert.tiers & Tier.DISK)
        if found != count:
            raise SetupError(f"the disk tier in {self.folders[0]} advertises {found:,} blocks instead of {count:,}")

    def stored_bytes(self) -> int:
        """What the blocks on disk take of its budget, with their headers and index entries."""
        return sum(entry.size for entry in self._running._disk.directory)

    @property
    def _running(self) -> Tiers:
        assert self._tiers, "call `start` first"
        return self._tiers

    def _run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Signals wait until it is done: inside the loop, a KeyboardInterrupt would pass for a broken link."""
        caught: list[int] = []
        numbers = (signal.SIGINT, signal.SIGTERM)
        handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
        try:
            return self._runner.run(work)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if caught:
                signal.raise_signal(caught[0])

    async def _start(self) -> None:
        plan = self.plan
        budgets = Budgets(
            block_size=1,
            block_bytes=plan.block_bytes,
            context_tokens=plan.batch_blocks,
            device_blocks=plan.batch_blocks,
            host_blocks=plan.host_slots,
            disk_blocks=plan.disk_blocks,
            disk_bytes=plan.disk_bytes(len(self.folders)),
        )
        folders = [str(folder / "disk") for folder in self.folders]
        sizes = (budgets.disk_bytes, plan.block_bytes)
        disk = Open(
            folders, _NAMESPACE, *sizes, self.host_fd, plan.value_bytes, plan.compression, secrets=self._secrets
        )
        self._tiers = Tiers("bench", budgets, disk, self._lock_fd, self._hear, self._changed.set)
        await self._tiers.start()

    def _hear(self, answer: m.ToEngine) -> None:
        assert not isinstance(answer, m.Partials), "it does not watch them"
        self._inbox.append(answer)

    async def _ask(self, question: m.Offer | m.Fetch) -> list[m.Found | m.Grant]:
        self._inbox.clear()
        self._running.store.handle(question, time.monotonic())
        await self._until(lambda: bool(self._inbox) and self._inbox[-1].last)
        self._leases += [answer.lease_id for answer in self._inbox if answer.lease_id is not None]
        return list(self._inbox)

    async def _release(self) -> None:
        tiers = self._running
        while self._leases:
            tiers.store.handle(m.Release(self._leases.pop(0)), time.monotonic())
        await self._until(lambda: not tiers.store.busy)
        await tiers.flush()

    async def _until(self, done: Callable[[], bool]) -> None:
        """The tiers bound every wait themselves, given the ticks that a worker gives them."""
        self._running.advance()
        while not done():
            self._changed.clear()
            try:
                async with asyncio.timeout(_TICK_S):
                    await self._changed.wait()
            except TimeoutError:
                self._running.advance()
