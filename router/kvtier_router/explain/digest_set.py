"""A set of signed 64-bit numbers in about 12 bytes each, where Python's own takes 80."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np

_MIN_LOOSE = 32
_PACKED_PER_LOOSE = 32  # packing copies the whole array, so the larger that is, the more may wait
_FEW = 8  # for so many, calling numpy costs more than it saves


class DigestSet:
    """Most lie in a sorted array, and the latest in a set. No mark is in both."""

    __slots__ = ("_loose", "_packed")

    def __init__(self) -> None:
        self._packed = array("q")
        self._loose: set[int] = set()

    def __len__(self) -> int:
        return len(self._packed) + len(self._loose)

    def __contains__(self, mark: int) -> bool:
        if mark in self._loose:
            return True
        place = bisect_left(self._packed, mark)
        return place < len(self._packed) and self._packed[place] == mark

    def has_any(self, marks: Sequence[int]) -> bool:
        if len(marks) <= _FEW or not self._packed:
            return any(map(self.__contains__, marks)) if self._packed else not self._loose.isdisjoint(marks)
        packed, wanted = np.frombuffer(self._packed, np.int64), np.array(marks, np.int64)
        wanted.sort()
        found = packed.take(packed.searchsorted(wanted), mode="clip") == wanted
        return 1 in found.tobytes() or not self._loose.isdisjoint(marks)

    def update(self, marks: Iterable[int]) -> None:
        self._loose.update([mark for mark in marks if mark not in self])
        if len(self._loose) > max(_MIN_LOOSE, len(self._packed) // _PACKED_PER_LOOSE):
            packed, loose = np.frombuffer(self._packed, np.int64), np.sort(np.fromiter(self._loose, np.int64))
            self._packed, self._loose = (
                array("q", np.insert(packed, packed.searchsorted(loose), loose).tobytes()),
                set(),
            )
