"""A worker's host and disk tiers, wired to their processes."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable

from kvtier.blocks import Tier
from kvtier.pool import Pool
from kvtier.sizes import format_bytes
from kvtier.tiers import messages as m
from kvtier.tiers.catalog import Catalog
from kvtier.tiers.disk_layout import footprint_bytes
from kvtier.tiers.disk_messages import Open
from kvtier.tiers.disk_space import DiskSpace
from kvtier.tiers.disk_tier import DiskTier
from kvtier.tiers.store import Store
from kvtier_workers.service.budgets import Budgets
from kvtier_workers.service.disk_keeper import DiskKeeper

log = logging.getLogger(__name__)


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
    ) -> None:
        self.catalog = Catalog()
        self._disk_settings = disk
        self._on_change = on_change
        self._keeper = DiskKeeper(name, disk, lock_fd, self.advance)
        staging = not budgets.host_blocks
        host = Pool(Tier.HOST, budgets.host_slots, (lambda _: None) if staging else self.catalog.apply)
        space = DiskSpace(disk.namespace, footprint_bytes(disk.block_bytes), self._keeper.send, self.catalog.apply)
        self._disk = DiskTier(host, space, self._keeper.send)
        self.store = Store(host, self._disk, to_engine, staging=staging)

    async def start(self) -> None:
        if not (budget_bytes := self._disk_settings.budget_bytes):
            return
        await self._keeper.start(self._disk)
        log.info("the disk tier holds %d blocks of this model", len(self._disk.directory))
        held_bytes = sum(entry.size for entry in self._disk.directory)
        if (free_bytes := shutil.disk_usage(self._disk_settings.folders[0]).free) + held_bytes < budget_bytes:
            log.warning(
                "--disk-cache is %s, but the disk has only %s free",
                format_bytes(budget_bytes),
                format_bytes(free_bytes),
            )

    def advance(self) -> None:
        now = time.monotonic()
        self.store.advance(now, time.time())
        if self._disk.is_open:
            self._keeper.check(now)
        self._on_change()

    async def flush(self) -> None:
        """Wait until every block that the host pool has taken is on disk."""
        while self._disk.busy:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        await self._keeper.close()
