"""The folders that a disk is measured in: scratch space, what it lies on, and its pages in the page cache."""

import contextlib
import ctypes
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes
from kvtier.runtime.file_systems import IN_MEMORY, file_system_type
from kvtier.runtime.resources import usable_memory

_MAX_CACHED_SHARE = 0.05


def nearest_folder(path: Path) -> Path:
    """The folder itself or, if it is yet to be made, the one that it would be made in."""
    path = path.absolute()
    try:
        found = next(candidate for candidate in (path, *path.parents) if candidate.exists())
    except OSError as error:
        raise SetupError(f"cannot use the folder {path}: {error.strerror}") from None
    if not found.is_dir():
        raise SetupError(f"{found} is not a folder; choose another")
    return found


@contextlib.contextmanager
def scratch_folders(parents: list[Path]) -> Iterator[list[Path]]:
    """A new folder in each parent, removed afterwards."""
    with contextlib.ExitStack() as stack:
        folders = []
        for parent in parents:
            try:
                name = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-scratch-", dir=parent))
            except OSError as error:
                raise SetupError(f"cannot write to {parent}: {error.strerror}; choose another folder") from None
            folders.append(Path(name))
        yield folders


def require_space(folders: list[Path], size_bytes: int) -> None:
    for folder in folders:
        if (free_bytes := shutil.disk_usage(folder).free) < size_bytes:
            raise SetupError(
                f"measuring needs {format_bytes(size_bytes)} in {folder}, which has {format_bytes(free_bytes)} free; "
                "make room or choose another folder"
            )


def require_memory(size_bytes: int) -> None:
    if (free_bytes := usable_memory().free_bytes) < size_bytes:
        raise SetupError(
            f"measuring needs {format_bytes(size_bytes)} of memory, but only {format_bytes(free_bytes)} is free"
        )


def files_in(folders: list[Path]) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def drop_page_cache(folders: list[Path]) -> float:
    """Returns the share of the files' bytes that is still cached, as pages that some process maps will be."""
    cached_bytes = total_bytes = 0
    for path in files_in(folders):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages are not dropped
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            stat = os.fstat(file.fileno())
            cached_bytes += _cached_bytes(file.fileno(), stat.st_size) if stat.st_size else 0
            total_bytes += min(stat.st_size, stat.st_blocks * 512)
    return min(cached_bytes / max(total_bytes, 1), 1.0)


def _cached_bytes(fd: int, size_bytes: int) -> int:
    """All of it, if the system does not tell."""
    flags = np.zeros(-(-size_bytes // mmap.PAGESIZE), np.uint8)
    with mmap.mmap(fd, size_bytes, prot=mmap.PROT_READ) as memory:
        start = ctypes.c_void_p(np.frombuffer(memory, np.uint8).ctypes.data)
        failed = ctypes.CDLL(None).mincore(start, ctypes.c_size_t(size_bytes), ctypes.c_void_p(flags.ctypes.data))
    return size_bytes if failed else int(np.count_nonzero(flags & 1)) * mmap.PAGESIZE


def disk_caveats(folders: list[Path], cached_share: float) -> list[str]:
    """Why speeds that were measured in these folders are not those of a disk."""
    caveats = [
        f"{folder} is on {kind}, which is memory: the disk's speeds are not a disk's, and a reboot empties it."
        for folder in folders
        if (kind := file_system_type(folder)) in IN_MEMORY
    ]
    if cached_share > _MAX_CACHED_SHARE and not caveats:
        caveats.append(
            f"The page cache could not be dropped: up to {cached_share:.0%} of the files stayed in it, "
            "so reads look faster than they are."
        )
    return caveats
