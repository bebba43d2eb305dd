"""The tokens of the device's blocks, by their parents. So a prompt finds the block that it parts from latest."""

import bisect
from typing import NamedTuple

from kvtier.core.keys import TOKEN_BYTES, Key


class Sibling(NamedTuple):
    packed_tokens: bytes
    key: Key


class Siblings:
    """A parent's children are sorted, so the one that shares most with any tokens is next to where those would go.

    The parent of a chain's first block is its root here. Each caller sees only the blocks that it has computed: in a
    group of tenants, one could else read another's prompt by guessing a token at a time.
    """

    def __init__(self) -> None:
        self._children: dict[tuple[Key, str], list[Sibling]] = {}
        self._places: dict[Key, tuple[Key, str, bytes]] = {}

    def add(self, parent: Key, caller: str, packed_tokens: bytes, key: Key) -> Key | None:
        """Returns a tail that is now superseded: one that this block goes on from, or itself."""
        if self._places.setdefault(key, (parent, caller, packed_tokens))[1] != caller:
            return None
        new = Sibling(packed_tokens, key)
        if (children := self._children.get((parent, caller))) is None:
            self._children[parent, caller] = [new]
            return None
        index = bisect.bisect_left(children, new)
        if children[index : index + 1] == [new]:
            return None
        children.insert(index, new)
        if index + 1 < len(children) and children[index + 1].packed_tokens.startswith(packed_tokens):
            return key
        return children[index - 1].key if index and packed_tokens.startswith(children[index - 1][0]) else None

    def discard(self, key: Key) -> None:
        if (place := self._places.pop(key, None)) and (children := self._children.get(place[:2])):
            index = bisect.bisect_left(children, (place[2], key))
            if index < len(children) and children[index].key == key:
                del children[index]
            if not children:
                del self._children[place[:2]]

    def nearest(self, parent: Key, caller: str, packed_tokens: bytes) -> list[tuple[int, Key]]:
        """Two children at most, and how many of their first tokens are these. The best comes first."""
        if not (children := self._children.get((parent, caller))):
            return []
        index = bisect.bisect_left(children, (packed_tokens,))
        shared = [
            (shared_tokens(packed_tokens, tokens), key) for tokens, key in children[max(index - 1, 0) : index + 1]
        ]
        return sorted([each for each in shared if each[0]], reverse=True)


def shared_tokens(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size], "big") ^ int.from_bytes(other[:size], "big")
    return (size - (difference.bit_length() + 7) // 8) // TOKEN_BYTES
