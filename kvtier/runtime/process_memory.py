"""How our processes keep and return memory."""

import contextlib
import ctypes
import mmap
import os
import platform

from kvtier.core.units import MIB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def bound_kernel_caches() -> None:
    """oneDNN keeps kernels for each batch size, over 400 MiB of them by default. It reads these at its first use."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")


def keep_scratch_memory() -> None:
    """Return what starting left over, and from now on keep what a step or a commit frees for the next one."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        # By default large buffers go back to the system and fault in again: a fifth of a prefill's time.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 * MIB)


def return_large_buffers() -> None:
    """By default glibc learns to keep buffers of up to 32 MiB, in a heap for each thread: hundreds of MiB in all."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 * MIB)
        libc.mallopt(_M_ARENA_MAX, 2)


def map_huge_pages(size_bytes: int) -> mmap.mmap:
    """Private memory, in huge pages where the system has them. Reading through it misses the TLB less."""
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
