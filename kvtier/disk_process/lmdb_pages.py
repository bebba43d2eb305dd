"""Where things lie in an LMDB file: to read them in large requests, and to erase what lies between them.

This knows version 1 of LMDB's file format on 64-bit little-endian machines. With any other, LMDB does the reading,
and nothing can be erased.
"""

import ctypes
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import lmdb
import numpy as np
from numpy.typing import NDArray

from kvtier.format.record import PAGE_HEADER_BYTES

_META = struct.pack("<II", 0xBEEFC0DE, 1)
_META_FIELDS = struct.Struct("<40x48s48sQQ")  # the free list, the main database, the last page, the transaction
_META_PAGES = 2
_NODE = struct.Struct("<IHH")  # size of the value, flags, size of the key; the key and the value follow
ON_OWN_PAGES = 1  # a node's flag: it has a page number in place of the value
IS_DATABASE = 2  # a node's flag: its value is a `Tree`
_PAGE = struct.Struct("<Q2xHHH")  # number, flags, end of the nodes' offsets, start of the nodes
_OWN_PAGES = struct.Struct("<Q2xHI")  # number, flags, count
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4
_KINDS = _BRANCH | _LEAF | _OVERFLOW
_TREE = struct.Struct("<6xH32xQ")  # depth, root
_MAX_DEPTH = 32


@dataclass(frozen=True, slots=True)
class Extent:
    """A value starts PAGE_HEADER_BYTES after `page_offset`."""

    page_offset: int
    value_bytes: int


class Tree(NamedTuple):
    """A database, or a subtree of one. A leaf has the depth 1, and an empty database 0."""

    depth: int
    root: int

    @classmethod
    def parse(cls, entry: bytes) -> Self:
        """From its entry in the main database."""
        if len(entry) != _TREE.size or (tree := cls(*_TREE.unpack(entry))).depth > _MAX_DEPTH:
            raise lmdb.CorruptedError("a database's entry is damaged")
        return tree


class Meta(NamedTuple):
    """The last commit. Its free list maps each commit's number to the pages that it freed."""

    free: Tree
    main: Tree
    page_count: int
    commit: int


class Node(NamedTuple):
    """Offsets are from the start of its page."""

    key_at: int
    value_at: int
    value_bytes: int
    flags: int


@dataclass(frozen=True, slots=True)
class Page:
    """A branch or a leaf. The gap between its table of nodes and the nodes is unused."""

    offset: int
    data: bytes
    gap_start: int
    gap_end: int
    nodes: list[Node]

    def key(self, node: Node) -> bytes:
        return self.data[node.key_at : node.value_at]

    def value(self, node: Node) -> bytes:
        return self.data[node.value_at : node.value_at + node.value_bytes]

    def own_page(self, node: Node) -> int:
        return int.from_bytes(self.data[node.value_at : node.value_at + 8], "little")

    @property
    def children(self) -> list[int]:
        """Of a branch, whose nodes have a page number in place of the size and the flags."""
        return [node.value_bytes | node.flags << 32 for node in self.nodes]


class Pages:
    """Reads a file as its last commit left it. What does not fit together raises `lmdb.CorruptedError`."""

    def __init__(self, fd: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._fd = fd
        metas = (_META_FIELDS.unpack(self._read(at * page_bytes, _META_FIELDS.size)) for at in range(_META_PAGES))
        free, main, last_page, commit = max(metas, key=lambda fields: fields[-1])
        self.meta = Meta(Tree.parse(free), Tree.parse(main), last_page + 1, commit)

    def root_of(self, tree: Tree) -> Page:
        self._check_range(tree.root, tree.root + 1)
        data = self._read(offset := tree.root * self.page_bytes, self.page_bytes)
        number, flags, gap_start, gap_end = _PAGE.unpack_from(data)
        try:
            starts = struct.unpack_from(f"<{(gap_start - PAGE_HEADER_BYTES) // 2}H", data, PAGE_HEADER_BYTES)
            fields = [(start + _NODE.size, *_NODE.unpack_from(data, start)) for start in starts]
        except struct.error:
            starts = ()
        is_expected = number == tree.root and flags & _KINDS == (_LEAF if tree.depth == 1 else _BRANCH)
        if not (is_expected and starts and gap_start <= gap_end == min(starts)):
            raise lmdb.CorruptedError(f"its page {tree.root} is damaged")
        nodes = [Node(at, at + key_bytes, value_bytes, flags) for at, value_bytes, flags, key_bytes in fields]
        return Page(offset, data, gap_start, gap_end, nodes)

    def last_leaf(self, tree: Tree) -> Page:
        while tree.depth > 1:
            tree = Tree(tree.depth - 1, self.root_of(tree).children[-1])
        return self.root_of(tree)

    def room_of(self, page: Page, node: Node) -> tuple[int, int]:
        """Where in the file a value starts, and where the room for it ends."""
        if not node.flags & ON_OWN_PAGES:
            start, limit = page.offset + node.value_at, page.offset + self.page_bytes
            end = min(start + node.value_bytes, limit)
        else:
            self._check_range(first := page.own_page(node), first + 1)
            number, flags, count = _OWN_PAGES.unpack(self._read(first * self.page_bytes, _OWN_PAGES.size))
            self._check_range(first, first + count)
            if number != first or flags & _KINDS != _OVERFLOW:
                raise lmdb.CorruptedError(f"its page {first} is damaged")
            start, end = first * self.page_bytes + PAGE_HEADER_BYTES, (first + count) * self.page_bytes
        if start + node.value_bytes > end:
            raise lmdb.CorruptedError("a value is longer than its pages")
        return start, end

    def free_pages(self, page: Page, node: Node) -> NDArray[np.int64]:
        """Of a node in the free list. Its value is a count, and so many page numbers."""
        start, _ = self.room_of(page, node)
        words = np.frombuffer(self._read(start, node.value_bytes // 8 * 8), "<i8")
        if not (len(words) and 0 <= words[0] < len(words)):
            raise lmdb.CorruptedError("its free list is damaged")
        if len(numbers := words[1 : 1 + words[0]]):
            self._check_range(int(numbers.min()), int(numbers.max()) + 1)
        return numbers

    def prefetch(self, numbers: Iterable[int]) -> None:
        for number in sorted(numbers) if hasattr(os, "posix_fadvise") else ():
            if number < self.meta.page_count:
                os.posix_fadvise(self._fd, number * self.page_bytes, self.page_bytes, os.POSIX_FADV_WILLNEED)

    def prefetch_tree(self, tree: Tree) -> None:
        """Have the system read all pages of a database, many at a time."""
        level = {tree.root}
        for depth in range(tree.depth, 0, -1):
            self.prefetch(level)
            if depth > 1:
                level = {child for number in sorted(level) for child in self.root_of(Tree(depth, number)).children}

    def _check_range(self, first: int, end: int) -> None:
        if not _META_PAGES <= first < end <= self.meta.page_count:
            raise lmdb.CorruptedError(f"it has no page {first}")

    def _read(self, offset: int, size_bytes: int) -> bytes:
        if len(data := os.pread(self._fd, size_bytes, offset)) < size_bytes:
            raise lmdb.InvalidError("its file is truncated")
        return data


def is_known(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), len(_META), PAGE_HEADER_BYTES) == _META


def extent_of(key: memoryview, page_bytes: int) -> Extent | None:
    """`key` must point into LMDB's map, as a cursor's does. None if the value is small, and lies beside it.

    This is only a hint: whatever is read by it is checked against its key and its checksum.
    """
    address = np.frombuffer(key, np.uint8).ctypes.data
    value_bytes, flags, _ = _NODE.unpack(ctypes.string_at(address - _NODE.size, _NODE.size))
    if flags != ON_OWN_PAGES:
        return None
    return Extent(int.from_bytes(ctypes.string_at(address + len(key), 8), "little") * page_bytes, value_bytes)
