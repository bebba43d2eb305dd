"""The longest beginning that a text shares with any earlier one, in bounded memory."""

import bisect
from collections.abc import Hashable
from typing import AnyStr

from kvtier.core.units import MIB

GENERATION_BYTES = 128 * MIB
_STEP_BYTES = 1024
_ENTRY_BYTES = 256  # what Python adds to each step


def common_length(first: AnyStr, second: AnyStr) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class Prefixes:
    """A tree with a level for each step of text. A node is the hash of its path, and lists its next steps in order.

    When the young generation is full it becomes the old one, so what was not used for a generation is forgotten.
    """

    def __init__(self, generation_bytes: int = GENERATION_BYTES) -> None:
        self._generation_bytes = generation_bytes
        self._young: dict[int, list[bytes]] = {}
        self._old: dict[int, list[bytes]] = {}
        self._young_bytes = 0
        self.forgot = False

    def match(self, cache: Hashable, text: bytes) -> int:
        return max(_match(tree, hash(cache), text) for tree in (self._young, self._old))

    def add(self, cache: Hashable, text: bytes) -> None:
        if self._young_bytes > self._generation_bytes:
            self.forgot = self.forgot or bool(self._old)
            self._old, self._young, self._young_bytes = self._young, {}, 0
        node = hash(cache)
        for start in range(0, len(text), _STEP_BYTES):
            step = text[start : start + _STEP_BYTES]
            steps = self._young.setdefault(node, [])
            at = bisect.bisect_left(steps, step)
            if at == len(steps) or not steps[at].startswith(step):
                steps.insert(at, step)
                self._young_bytes += len(step) + _ENTRY_BYTES
            node = hash((node, step))


def _match(tree: dict[int, list[bytes]], node: int, text: bytes) -> int:
    for start in range(0, len(text), _STEP_BYTES):
        step, steps = text[start : start + _STEP_BYTES], tree.get(node, [])
        at = bisect.bisect_left(steps, step)
        if at == len(steps) or steps[at] != step:
            return start + max((common_length(step, near) for near in steps[max(at - 1, 0) : at + 1]), default=0)
        node = hash((node, step))
    return len(text)
