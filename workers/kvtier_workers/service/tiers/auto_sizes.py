"""What `auto` takes for the host and the disk tier. Decisions only: `budgets` looks at the machine."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from kvtier.core.units import GIB
from kvtier.runtime.file_systems import FileSystem
from kvtier.runtime.resources import Memory

HOST_POOLS = 2  # device pools that a tier wants, if there is room
DISK_POOLS = 10
_MIN_WANTED_DISK_BYTES = 10 * GIB

_WORKING_BYTES = GIB  # what a worker's processes may still grow by: steps, commits, and the tiers' tables
_TABLE_BYTES = 1024  # for each block of a tier. Half of the above is for these, and a large tier needs more
_DISK_RESERVE_BYTES = 2 * GIB
_DESKTOP_MEMORY_BYTES = 32 * GIB
_DESKTOP_DISK_BYTES = 256 * GIB


def wanted_disk_bytes(device_bytes: int) -> int:
    return max(DISK_POOLS * device_bytes, _MIN_WANTED_DISK_BYTES)


@dataclass(frozen=True, slots=True)
class DiskFolder:
    file_system: FileSystem
    stored_bytes: int  # what the tier's own files take there


@dataclass(frozen=True, slots=True)
class Machine:
    """As a worker finds it once its model is loaded."""

    memory: Memory
    folders: Sequence[DiskFolder]
    workers: int  # that share it
    process_bytes: int  # of this worker, so what each of the others will take if it has not started yet
    working_bytes: int = _WORKING_BYTES

    def with_tiers(self, device_blocks: int, disk_blocks: int) -> Self:
        """The engine and the service each list the device's blocks."""
        table_bytes = ((2 + HOST_POOLS) * device_blocks + disk_blocks) * _TABLE_BYTES
        return replace(self, working_bytes=max(_WORKING_BYTES, _WORKING_BYTES // 2 + table_bytes))

    @property
    def reserve_bytes(self) -> int:
        """The memory that `auto` leaves free."""
        later_bytes = self.workers * self.working_bytes + (self.workers - 1) * self.process_bytes
        return self.memory.total_bytes // 16 + later_bytes

    @property
    def disk_reserve_bytes(self) -> int:
        """The free space at which an `auto` tier stops growing, should other programs fill the disk."""
        return min(_DISK_RESERVE_BYTES, *(folder.file_system.total_bytes // 20 for folder in self.folders))

    def host_bytes(self, disk_bytes: int) -> int:
        """The most for this worker's host pool, beside a disk tier of that size."""
        in_memory_bytes = disk_bytes // len(self.folders) * len(self._in_memory)
        spare_bytes = self.memory.free_bytes - self.reserve_bytes - self.workers * self.tmpfs_growth_bytes(disk_bytes)
        return max(min(self._memory_share_bytes() - in_memory_bytes, spare_bytes), 0)

    def disk_bytes(self, host_bytes: int) -> int:
        """The most for this worker's disk tier, beside a host pool of that size. Its folders get equal parts."""
        stored_bytes: Counter[FileSystem] = Counter()
        for folder in self.folders:
            stored_bytes[folder.file_system] += folder.stored_bytes
        folders = Counter(folder.file_system for folder in self.folders)
        parts = [
            _share(system.free_bytes + stored_bytes[system], 4, _DESKTOP_DISK_BYTES) // (count * self.workers)
            for system, count in folders.items()
            if system.total_bytes or not system.in_memory  # ramfs has no size
        ]
        if in_memory := self._in_memory:
            spare_bytes = (self.memory.free_bytes - self.reserve_bytes) // self.workers
            room_bytes = min(self._memory_share_bytes(), spare_bytes + sum(each.stored_bytes for each in in_memory))
            parts.append(max(room_bytes - host_bytes, 0) // 2 // len(in_memory))
        return min(parts) * len(self.folders)

    def tmpfs_growth_bytes(self, disk_bytes: int) -> int:
        """The memory that a disk tier of that size has yet to take."""
        part_bytes = disk_bytes // len(self.folders)
        growths = [(max(part_bytes - each.stored_bytes, 0), each.file_system) for each in self._in_memory]
        return sum(min(growth, system.free_bytes) if system.total_bytes else growth for growth, system in growths)

    @property
    def _in_memory(self) -> list[DiskFolder]:
        return [folder for folder in self.folders if folder.file_system.in_memory]

    def _memory_share_bytes(self) -> int:
        """From the total and not from what is free, so that it does not matter which worker starts first.

        A container's memory is meant for its workers. A machine's is for other programs too.
        """
        total_bytes = self.memory.total_bytes
        if self.memory.limited:
            return (total_bytes - self.reserve_bytes) // self.workers - self.process_bytes
        return _share(total_bytes, 8, _DESKTOP_MEMORY_BYTES) // self.workers


def _share(total_bytes: int, divisor: int, desktop_bytes: int) -> int:
    """A small part of what a desktop has, and most of what a server has beyond that."""
    return max(total_bytes // divisor, (total_bytes - desktop_bytes) * 3 // 4)
