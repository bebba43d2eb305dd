"""Where things lie in an LMDB file, so that they can be read in large requests instead of a page fault at a time.

This knows version 1 of LMDB's file format on 64-bit little-endian machines. With any other, LMDB does the reading.
These are only hints: whatever is read by them is checked against its key and its checksum.
"""

import ctypes
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvtier.format.record import PAGE_HEADER_BYTES

_META = struct.pack("<II", 0xBEEFC0DE, 1)
_NODE = struct.Struct("<IHH")  # size of the value, flags, size of the key; the key and the value follow
_ON_OWN_PAGES = 1  # then the node has a page number in place of the value
_PAGE = struct.Struct("<QHHH")  # number, padding, flags, end of the nodes' offsets
_BRANCH = 1
_TREE = struct.Struct("<IHHQQQQQ")  # padding, flags, depth, branch pages, leaf pages, overflow pages, entries, root


@dataclass(frozen=True, slots=True)
class Extent:
    """A value starts PAGE_HEADER_BYTES after `page_offset`."""

    page_offset: int
    value_bytes: int


def is_known(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), len(_META), PAGE_HEADER_BYTES) == _META


def extent_of(key: memoryview, page_bytes: int) -> Extent | None:
    """`key` must point into LMDB's map, as a cursor's does. None if the value is small, and lies beside it."""
    address = np.frombuffer(key, np.uint8).ctypes.data
    value_bytes, flags, _ = _NODE.unpack(ctypes.string_at(address - _NODE.size, _NODE.size))
    if flags != _ON_OWN_PAGES:
        return None
    return Extent(int.from_bytes(ctypes.string_at(address + len(key), 8), "little") * page_bytes, value_bytes)


def prefetch_tree(fd: int, tree: bytes, page_bytes: int) -> None:
    """Have the system read all pages of a database, many at a time. `tree` is its entry in the main database."""
    if len(tree) != _TREE.size or not hasattr(os, "posix_fadvise"):
        return
    _, _, depth, *_, root = _TREE.unpack(tree)
    seen: set[int] = set()  # a damaged tree can have cycles
    page_count = os.fstat(fd).st_size // page_bytes
    level = {root}
    for height in reversed(range(depth)):
        pages = sorted(page for page in level - seen if page < page_count)
        seen |= level
        for page in pages:
            os.posix_fadvise(fd, page * page_bytes, page_bytes, os.POSIX_FADV_WILLNEED)
        if height:
            level = {child for page in pages for child in _children(os.pread(fd, page_bytes, page * page_bytes))}


def _children(page: bytes) -> Iterator[int]:
    _, _, flags, end = _PAGE.unpack_from(page)
    if flags & _BRANCH and end <= len(page):
        for offset in memoryview(page)[PAGE_HEADER_BYTES : end & ~1].cast("H"):
            yield int.from_bytes(page[offset : offset + 6], "little")
