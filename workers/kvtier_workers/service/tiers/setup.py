"""From a worker's settings to its running tiers, with the files that they keep in the data folder."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from kvtier.disk_process.messages import Open
from kvtier.store import messages as m
from kvtier_workers.messages import CacheSpec
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.service.tiers.purge_files import PurgeFiles
from kvtier_workers.service.tiers.state_file import WorkerStateFile
from kvtier_workers.service.tiers.tiers import Peering, Tiers
from kvtier_workers.settings import WorkerSettings


@dataclass(frozen=True, slots=True)
class TierSetup:
    name: str
    settings: WorkerSettings
    model: CacheSpec
    budgets: Budgets
    host_fd: int
    lock_fd: int

    @property
    def _unused_folders(self) -> list[Path]:
        folders = self.settings.disk_folders
        used = {folder.resolve() for folder in folders} if self.budgets.disk_bytes else set()
        return [folder for folder in (*folders, self.settings.data_dir / "disk") if folder.resolve() not in used]

    @contextlib.asynccontextmanager
    async def running(
        self,
        send: Callable[[m.ToEngine | m.Command], None],
        on_change: Callable[[], None],
        peering: Peering | None = None,
    ) -> AsyncIterator[tuple[Tiers, PurgeFiles]]:
        settings, model = self.settings, self.model
        disk = Open(
            folders=list(map(str, settings.disk_folders)),
            namespace=model.namespace,
            budget_bytes=self.budgets.disk_bytes,
            block_bytes=model.block_bytes,
            host_fd=self.host_fd,
            value_bytes=model.value_bytes,
            compression=settings.disk_compression,
            reserve_bytes=self.budgets.disk_reserve_bytes,
            unused_folders=list(map(str, self._unused_folders)),
            secrets=settings.disk_secrets(),
        )
        tiers = Tiers(self.name, self.budgets, disk, self.lock_fd, send, on_change, settings.eviction, peering, send)
        if settings.disk_writes_per_day:
            tiers.daily_writes.limit_bytes = settings.disk_writes_per_day.amount
        purge_files = PurgeFiles([settings.data_dir, *(settings.disk_dirs if disk.budget_bytes else ())], tiers.marks)
        state_file = WorkerStateFile(settings.data_dir, tiers.daily_writes, tiers.clock, tiers.incidents)
        async with contextlib.AsyncExitStack() as parts:
            parts.push_async_callback(state_file.close)
            parts.push_async_callback(tiers.close)
            await tiers.start()
            state_file.start()
            purge_files.start()
            yield tiers, purge_files
