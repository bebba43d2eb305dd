"""A worker's byte budgets as whole blocks, once the model has said how large a block is.

With groups of layers a block here is one group's page. A size in tokens has room for their pages in every group, so it
holds them however short the prompts are. Long prompts need few leaves, and it holds more of those.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import psutil

from kvtier.config.sizes import Size
from kvtier.core.errors import SetupError
from kvtier.core.groups import Groups
from kvtier.core.units import GIB, MIB, format_bytes
from kvtier.disk_process.layout import DiskLayout, budget_for, budget_keeping, data_files, environments_in
from kvtier.runtime.file_systems import FileSystem, file_system_of
from kvtier.runtime.host_memory import grow_host_file
from kvtier.runtime.resources import usable_memory
from kvtier_workers.messages import CacheSpec
from kvtier_workers.service.tiers import auto_sizes, stored_layout
from kvtier_workers.service.tiers.auto_sizes import DiskFolder, Machine
from kvtier_workers.settings import WorkerSettings

_STAGING_BYTES = 64 * MIB
_STAGING_SLOTS = (4, 256)


@dataclass(frozen=True, slots=True)
class Budgets:
    block_size: int
    block_bytes: int
    context_tokens: int
    device_blocks: int
    host_blocks: int
    disk_blocks: int
    disk_bytes: int
    host_reason: str = ""  # why `auto` chose that size
    disk_reason: str = ""
    disk_reserve_bytes: int = 0  # with less free space, its files do not grow
    groups: Groups = ()
    longest_tokens: int = 0  # see `CacheSpec.device_tokens`

    @classmethod
    def plan(cls, settings: WorkerSettings, model: CacheSpec, machine: Machine | None = None) -> Self:
        """What a worker would take now. It takes nothing."""
        machine = machine or _survey(settings)
        block_size = model.block_size or settings.block_size
        block, host, folders = (block_size, model.block_bytes), settings.host_cache, settings.disk_folders
        host_blocks = _in_all_groups(host, model.groups, block[0]).blocks("--host-cache", *block) if host else 0
        shape = (model.block_bytes, environments_in(folders), len(folders))
        if settings.disk_cache:
            size = _in_all_groups(settings.disk_cache, model.groups, block[0])
            disk_bytes, disk_reason = _given_disk_bytes(size, block[0], shape), ""
        else:
            most_bytes = machine.disk_bytes(host_blocks * model.block_bytes)
            disk_bytes, disk_reason = _auto_disk_bytes(settings, model, most_bytes, shape)
        disk_blocks, host_reason = DiskLayout.plan(disk_bytes, *shape).blocks(model.block_bytes), ""
        if not host:
            machine = machine.with_tiers(model.device_blocks, disk_blocks)
            host_blocks, host_reason = _auto_host_blocks(model, machine.host_bytes(disk_bytes))
        sizes = (model.device_blocks, host_blocks, disk_blocks)
        reserve_bytes = machine.disk_reserve_bytes if disk_reason else 0
        reasons = host_reason, disk_reason
        return cls(
            *block, model.context_tokens, *sizes, disk_bytes, *reasons, reserve_bytes, model.groups, model.device_tokens
        )

    @classmethod
    def allocate(
        cls, settings: WorkerSettings, model: CacheSpec, host_fd: int, named: Callable[[str], str] = "--{}-cache".format
    ) -> Self:
        """Plan, and give the host pool's file its memory. A file that has a size keeps it: ranks may have mapped it.

        `named` makes a setting's name from `host` or `disk`.
        """
        machine = _survey(settings)
        budgets = cls.plan(settings, model, machine)
        if not os.fstat(host_fd).st_size:
            budgets._grow(host_fd, machine.with_tiers(model.device_blocks, budgets.disk_blocks), named)
        if budgets.disk_bytes:
            folders = settings.disk_folders
            layout = DiskLayout.plan(budgets.disk_bytes, model.block_bytes, environments_in(folders), len(folders))
            stored_layout.save_share(settings.data_dir, budgets.disk_bytes // layout.environments)
        return budgets.fitted_to(host_fd)

    def fitted_to(self, host_fd: int) -> Self:
        """An `auto` host pool is as large as its file, which the engine shortens if it cannot pin it all."""
        slots = os.fstat(host_fd).st_size // self.block_bytes
        if not self.host_reason or slots == self.host_blocks:
            return self
        return replace(self, host_blocks=slots, host_reason="all that it could get")

    def _grow(self, host_fd: int, machine: Machine, named: Callable[[str], str]) -> None:
        memory, size_bytes = machine.memory, self.host_slots * self.block_bytes
        needed_bytes = _staging_slots(self.block_bytes) * self.block_bytes if self.host_reason else size_bytes
        memory.require(named("host"), needed_bytes)
        growth_bytes = machine.tmpfs_growth_bytes(self.disk_bytes)
        if memory.limited and not self.disk_reason:
            left = replace(memory, free_bytes=memory.free_bytes - needed_bytes)
            left.require(f"the unwritten part of {named('disk')}, on tmpfs,", growth_bytes)
        got_bytes = grow_host_file(host_fd, needed_bytes, self.block_bytes, keep_free_bytes=0)
        replace(memory, free_bytes=got_bytes).require(named("host"), needed_bytes)  # another worker was quicker
        grow_host_file(host_fd, size_bytes, self.block_bytes, machine.reserve_bytes + machine.workers * growth_bytes)

    @property
    def device_tokens(self) -> int:
        return self.longest_tokens or self.device_blocks * self.block_size

    @property
    def host_slots(self) -> int:
        """With the host tier off, blocks still pass through a few slots on their way to and from the disk."""
        return self.host_blocks if self.host_blocks or not self.disk_bytes else _staging_slots(self.block_bytes)

    def blocks_in(self, size: Size) -> int:
        size = _in_all_groups(size, self.groups, self.block_size)
        return size.amount // (self.block_size if size.in_tokens else self.block_bytes)

    def __str__(self) -> str:
        def tier(name: str, blocks: int, size_bytes: int, reason: str = "") -> str:
            notes = [format_bytes(size_bytes)] * bool(blocks) + [f"auto: {reason}"] * bool(reason)
            tokens = blocks // (1 + len(self.groups)) * self.block_size
            size = f"{tokens:,} tokens{' or more' * bool(self.groups)}" if blocks else "off"
            return f"{name} {size} ({', '.join(notes)})" if notes else f"{name} {size}"

        return (
            f"budgets: {tier('device', self.device_blocks, self.device_blocks * self.block_bytes)}, "
            f"{tier('host', self.host_blocks, self.host_blocks * self.block_bytes, self.host_reason)}, "
            f"{tier('disk', self.disk_blocks, self.disk_bytes, self.disk_reason)}; "
            f"the longest prompt that fits is {min(self.context_tokens, self.device_tokens):,} tokens"
        )


def _in_all_groups(size: Size, groups: Groups, block_size: int) -> Size:
    if not (size.in_tokens and groups):
        return size
    return Size(-(-size.amount // block_size) * block_size * (1 + len(groups)), in_tokens=True)


def _staging_slots(block_bytes: int) -> int:
    fewest, most = _STAGING_SLOTS
    return min(max(_STAGING_BYTES // block_bytes, fewest), most)


def _auto_host_blocks(model: CacheSpec, most_bytes: int) -> tuple[int, str]:
    """Never fewer than the slots that the disk tier would need anyway."""
    wanted, most = auto_sizes.HOST_POOLS * model.device_blocks, most_bytes // model.block_bytes
    if min(wanted, most) < (fewest := _staging_slots(model.block_bytes)):
        return fewest, "the minimum" if wanted < fewest else "memory is short"
    return (wanted, f"{auto_sizes.HOST_POOLS} device pools") if wanted <= most else (most, "its share of memory")


def _given_disk_bytes(size: Size, block_size: int, shape: tuple[int, int, int]) -> int:
    block_bytes = shape[0]
    if size.in_tokens and size.amount:
        return budget_for(size.blocks("--disk-cache", block_size, block_bytes), *shape)
    if size.amount and not DiskLayout.plan(size.amount, *shape).blocks(block_bytes):
        raise SetupError(
            f"--disk-cache is {format_bytes(size.amount)}, too small for one block of this model; "
            f"give at least {format_bytes(budget_for(1, *shape) * 1.01)}, or 0 for off"
        )
    return size.amount


def _auto_disk_bytes(
    settings: WorkerSettings, model: CacheSpec, most_bytes: int, shape: tuple[int, int, int]
) -> tuple[int, str]:
    size_bytes = auto_sizes.wanted_disk_bytes(model.device_blocks * model.block_bytes)
    reason = (
        f"{auto_sizes.DISK_POOLS} device pools" if size_bytes > auto_sizes.wanted_disk_bytes(0) else "the usual size"
    )
    if size_bytes > most_bytes:
        size_bytes, reason = most_bytes, "its share of the free space"
    size_bytes -= size_bytes % (GIB if size_bytes >= 8 * GIB else MIB)  # free space is never twice the same
    if share_bytes := stored_layout.needed_share_bytes(settings.data_dir, settings.disk_folders, model.block_bytes):
        least_bytes = budget_for(1, *shape)
        below_and_above = [budget_keeping(share_bytes, max(start, least_bytes), *shape) for start in (0, size_bytes)]
        kept_bytes = min(below_and_above, key=lambda kept: abs(kept - size_bytes))
        return kept_bytes, reason if kept_bytes == size_bytes else "what its files need"
    if not DiskLayout.plan(size_bytes, *shape).blocks(model.block_bytes):
        return 0, "no room"
    return size_bytes, reason


def _survey(settings: WorkerSettings) -> Machine:
    systems: dict[int, FileSystem] = {}  # one reading of each, so that its folders agree
    folders = []
    for folder in settings.disk_folders:
        try:
            system = file_system_of(folder)
        except OSError:
            system = FileSystem(-1, 0, 0, in_memory=False)
        stored_bytes = sum(file.st_blocks * 512 for file in data_files(folder))
        folders.append(DiskFolder(systems.setdefault(system.device, system), stored_bytes))
    return Machine(usable_memory(), folders, settings.machine_workers or settings.local_workers, _process_bytes())


def _process_bytes() -> int:
    """Of this process and its descendants, without libraries and mapped weights, which workers share."""
    own, total_bytes = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total_bytes += memory.rss - getattr(memory, "shared", 0)
    return total_bytes
