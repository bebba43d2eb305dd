"""The file system that a folder is on, or would be on once it is made."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

IN_MEMORY = ("tmpfs", "ramfs")


@dataclass(frozen=True, slots=True)
class FileSystem:
    device: int
    total_bytes: int
    free_bytes: int
    in_memory: bool


def file_system_of(folder: Path) -> FileSystem:
    path = Path(os.path.realpath(folder))
    path = next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))  # noqa: PTH110 (never raises)
    usage = shutil.disk_usage(path)
    return FileSystem(path.stat().st_dev, usage.total, usage.free, file_system_type(path) in IN_MEMORY)


def file_system_type(folder: Path) -> str:
    """The type of the innermost mount around the folder. Of two at one place, the later hides the earlier."""
    path = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"
