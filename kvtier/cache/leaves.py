"""Which groups' pages a tier has for each spine block, so that a chain's leaves are found without trying every key."""

from collections.abc import Iterable, Iterator

from kvtier.core.blocks import Block
from kvtier.core.groups import PARTIAL, group_of, leaf_key
from kvtier.core.keys import Key


class Leaves:
    def __init__(self) -> None:
        self._groups: dict[Key, int] = {}  # a bit for each

    def add(self, block: Block) -> None:
        if block.parent and (group := group_of(block.key)) < PARTIAL:
            self._groups[block.parent] = self._groups.get(block.parent, 0) | 1 << group

    def discard(self, block: Block) -> None:
        if block.parent and (rest := self._groups.pop(block.parent, 0) & ~(1 << group_of(block.key))):
            self._groups[block.parent] = rest

    def of(self, keys: Iterable[Key]) -> Iterator[Key]:
        for key in filter(self._groups.__contains__, keys) if self._groups else ():
            groups = self._groups[key]
            yield from (leaf_key(key, group) for group in range(groups.bit_length()) if groups >> group & 1)
