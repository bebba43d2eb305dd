"""Zeroes every byte of an LMDB file that its last commit does not use. LMDB leaves deleted data in four places:

- Free pages: a deleted record's own, and older copies of the trees' pages.
- The gap in the middle of a tree's page.
- The rest of a value's last page, where it was written from a buffer that had been used before.
- A branch's keys, which go on parting its children after the records of those names are gone.

No write here changes what LMDB reads, so a power cut at any moment damages nothing.
"""

import ctypes
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import lmdb
import numpy as np

from kvtier.core.units import MIB
from kvtier.disk_process.lmdb_pages import IS_DATABASE, ON_OWN_PAGES, Node, Page, Pages, Tree
from kvtier.format.record import PAGE_HEADER_BYTES

_PUNCH_BYTES = MIB // 4  # smaller holes would only fragment the file
_ZEROS = memoryview(bytes(4 * MIB))
_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_LIBC = ctypes.CDLL(None)


class Eraser:
    """LMDB never changes a page that is in use. So a page stays clean, with all below it, until a commit frees it."""

    def __init__(self, path: Path, page_bytes: int) -> None:
        self._path = path
        self._page_bytes = page_bytes
        self._clean: set[int] = set()
        self._commit = -1  # the last that `_clean` accounts for

    def note_commit(self, fd: int) -> None:
        if not self._clean:
            return
        try:
            pages = Pages(fd, self._page_bytes)
            if pages.meta.commit == self._commit + 1 and pages.meta.free.depth:
                leaf = pages.last_leaf(pages.meta.free)
                if int.from_bytes(leaf.key(leaf.nodes[-1]), "little") == pages.meta.commit:
                    self._clean.difference_update(pages.free_pages(leaf, leaf.nodes[-1]).tolist())
                    self._commit = pages.meta.commit
        except (lmdb.Error, OSError):  # the commit stands, and the next erasure will report this
            self.forget()

    def forget(self) -> None:
        """Any page may have been written."""
        self._clean.clear()

    def steps(self) -> Iterator[bool]:
        """Nothing may be committed meanwhile. Where it yields True, a caller who stops loses none of the work."""
        fd = os.open(self._path, os.O_RDWR)
        try:
            pages = Pages(fd, self._page_bytes)
            if pages.meta.commit != self._commit:
                self.forget()
            self._commit = pages.meta.commit
            if os.fstat(fd).st_size > (used_bytes := pages.meta.page_count * self._page_bytes):
                os.ftruncate(fd, used_bytes)  # a commit that failed has written there
            walk = _Walk(fd, pages, self._clean)
            yield from walk.erase(pages.meta.free, is_free_list=True)
            yield from walk.erase(pages.meta.main, is_free_list=False)
            os.fsync(fd)
        except OSError:
            self.forget()
            raise
        finally:
            os.close(fd)


class _Walk:
    def __init__(self, fd: int, pages: Pages, clean: set[int]) -> None:
        self._fd = fd
        self._pages = pages
        self._clean = clean

    def erase(self, tree: Tree, *, is_free_list: bool, is_main: bool = True) -> Iterator[bool]:
        if not tree.depth or tree.root in self._clean:
            return
        page = self._pages.root_of(tree)
        self._zero_in(page, page.gap_start, page.gap_end)
        if tree.depth > 1:
            children = [Tree(tree.depth - 1, number) for number in page.children]
            self._pages.prefetch(child.root for child in children if child.root not in self._clean)
            for child in children:
                yield from self.erase(child, is_free_list=is_free_list, is_main=is_main)
            for left, node in () if is_free_list else zip(children, page.nodes[1:], strict=False):
                self._cut_key(page, node, left)
        elif is_free_list:
            for node in page.nodes:
                yield from self._erase_free_pages(page, node)
        else:
            for node in page.nodes:
                if node.flags == IS_DATABASE and is_main:
                    yield from self.erase(Tree.parse(page.value(node)), is_free_list=False, is_main=False)
                elif node.flags == ON_OWN_PAGES and node.value_bytes < self._pages.page_bytes - PAGE_HEADER_BYTES:
                    start, end = self._pages.room_of(page, node)  # LMDB itself clears the last of several pages
                    self._zero(start + node.value_bytes, end)
        self._clean.add(tree.root)
        yield True

    def _cut_key(self, page: Page, node: Node, left: Tree) -> None:
        """Keep only the bytes that tell it from the keys on its left. Half of such a write is as good a key."""
        key = page.key(node)
        if not any(key[-8:]):
            return
        leaf = self._pages.last_leaf(left)
        if (below := leaf.key(leaf.nodes[-1])) >= key:
            raise lmdb.CorruptedError("its keys are out of order")
        same = next((at for at, (a, b) in enumerate(zip(below, key, strict=False)) if a != b), len(below))
        self._zero_in(page, node.key_at + same + 1, node.value_at)

    def _erase_free_pages(self, page: Page, node: Node) -> Iterator[bool]:
        own_page = page.own_page(node) if node.flags & ON_OWN_PAGES else None
        if own_page in self._clean:
            return
        numbers = np.sort(self._pages.free_pages(page, node))
        start, end = self._pages.room_of(page, node)
        self._zero(start + 8 * (1 + len(numbers)), end)
        if len(numbers):
            breaks = np.flatnonzero(np.diff(numbers) != 1)
            firsts, lasts = numbers[np.append(0, breaks + 1)].tolist(), numbers[np.append(breaks, -1)].tolist()
            for first, last in zip(firsts, lasts, strict=True):
                yield from self._erase_range(first * self._pages.page_bytes, (last + 1) * self._pages.page_bytes)
        if own_page:
            self._clean.add(own_page)
            yield True

    def _erase_range(self, start: int, end: int) -> Iterator[bool]:
        start = _next_data(self._fd, start, end)
        if end - start < _PUNCH_BYTES or not _punch(self._fd, start, end):
            for at in range(start, end, len(_ZEROS)):
                self._zero(at, min(at + len(_ZEROS), end))
                yield False
        yield False

    def _zero_in(self, page: Page, start: int, end: int) -> None:
        if page.data.count(0, start, end) < (size_bytes := min(end, len(page.data)) - start):
            self._write_zeros(page.offset + start, size_bytes)

    def _zero(self, start: int, end: int) -> None:
        """Reading first spares the drive the wear of zeroing twice."""
        if start < end and (data := os.pread(self._fd, end - start, start)) != bytes(len(data)):
            self._write_zeros(start, len(data))

    def _write_zeros(self, offset: int, size_bytes: int) -> None:
        while size_bytes:
            written = os.pwrite(self._fd, _ZEROS[:size_bytes], offset)
            offset, size_bytes = offset + written, size_bytes - written


def _next_data(fd: int, start: int, end: int) -> int:
    """Where the range's first byte is that is not in a hole, or else its end."""
    try:
        return min(os.lseek(fd, start, os.SEEK_DATA), end)
    except OSError as error:
        return end if error.errno == errno.ENXIO else start


def _punch(fd: int, start: int, end: int) -> bool:
    """The file takes the room back at once, because a tier on a full disk counts on its free pages."""
    if sys.platform != "linux":
        return False
    fallocate, span = _LIBC.fallocate, (ctypes.c_int64(start), ctypes.c_int64(end - start))
    if fallocate(fd, _PUNCH_HOLE | _KEEP_SIZE, *span):
        return False
    fallocate(fd, _KEEP_SIZE, *span)
    return True
