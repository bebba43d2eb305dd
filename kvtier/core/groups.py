"""Models whose layers do not all keep the same thing: their groups of layers, and the keys of those groups' pages.

    spine    k0 ── k1 ── k2 ── k3 ── k4      full attention: a page for each block of tokens
    leaves               │     │
                         w2    w3, s3        a window of two blocks and a snapshot, to resume after k3

A leaf is a block like any other, whose parent is the spine block of the same tokens. Where a message lists the keys of
a chain, its leaves follow its spine. The bytes of a leaf's key are a stored format (docs/internals/formats.md).
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from kvtier.core.keys import TOKEN_BYTES, Key

MAX_GROUPS = 127
PARTIAL = 0x80  # in a leaf's last byte: its block is not full

_LEAF_TAG = b"\xffkvleaf"
_PARTIAL_DOMAIN = b"kvtier partial block"
_STRIDE = 0x9E3779B97F4A7C15  # odd, so no two groups have one mask


class Group(Struct, frozen=True, array_like=True):
    """Layers whose pages are leaves. A model's groups are numbered from 1, for 0 is the spine.

    To resume at a point, a `full` group needs all pages before it, and any other only the `last_blocks`.
    """

    kind: Literal["full", "window", "state"]
    last_blocks: int = 1

    def first_needed(self, end: int) -> int:
        """The depth of its first page that is needed to resume after `end` blocks."""
        return 0 if self.kind == "full" else max(end - self.last_blocks, 0)


Groups = tuple[Group, ...]

FULL = Group("full", 0)
STATE = Group("state")


def window(window_tokens: int, block_size: int) -> Group:
    """A token attends to itself and to the `window_tokens - 1` before it."""
    return Group("window", -(-(window_tokens - 1) // block_size))


def leaf_mask(group: int) -> int:
    """What a leaf's first 8 bytes differ by from its parent's, as a little-endian number."""
    return group * _STRIDE % 2**64


def leaf_key(spine_key: bytes, group: int) -> Key:
    """It takes no hash, so that a router can look for a snapshot at every depth of a long prompt at once."""
    word = int.from_bytes(spine_key[:8], "little") ^ leaf_mask(group)
    return Key(b"%b%b%b%c" % (word.to_bytes(8, "little"), spine_key[8:24], _LEAF_TAG, group))


def partial_key(parent: bytes, packed_tokens: bytes, group: int = 0, extras: bytes = b"") -> Key:
    """The key of a group's page for the tokens after `parent`, which is the last full block or else the root."""
    count = (len(packed_tokens) // TOKEN_BYTES).to_bytes(2, "little")
    digest = hashlib.sha256(_PARTIAL_DOMAIN + parent + packed_tokens + extras + count).digest()
    return partial_in_group(digest[:22] + count, group)


def partial_keys(parent: bytes, packed_tokens: bytes, extras: bytes = b"") -> Iterator[Key]:
    """As `partial_key` in the spine for the first of these tokens, the first two, and so on, in linear time."""
    start = hashlib.sha256(_PARTIAL_DOMAIN + parent)
    for count, at in enumerate(range(0, len(packed_tokens), TOKEN_BYTES), 1):
        start.update(packed_tokens[at : at + TOKEN_BYTES])
        (whole := start.copy()).update(extras + (length := count.to_bytes(2, "little")))
        yield Key(b"%b%b%b%c" % (whole.digest()[:22], length, _LEAF_TAG, PARTIAL))


def partial_tokens(key: Key) -> int:
    """How many a partial block has. So a search hashes only the lengths that a tier holds."""
    return int.from_bytes(key[22:24], "little")


def partial_in_group(spine_partial: bytes, group: int) -> Key:
    """From the key of a partial block's page in the spine, the key of its page in another group."""
    return Key(b"%b%c" % (leaf_key(spine_partial, group)[:31], PARTIAL | group))


def is_partial(key: Key) -> bool:
    return key[24:31] == _LEAF_TAG and key[31] >= PARTIAL


def is_leaf(key: Key) -> bool:
    return key[24:31] == _LEAF_TAG


def group_of(key: Key) -> int:
    """With the `PARTIAL` bit, if it is set."""
    return key[31] if key[24:31] == _LEAF_TAG else 0


def spine_length(keys: Sequence[Key]) -> int:
    """How many of a chain's keys come before its leaves."""
    length = len(keys)
    while length and is_leaf(keys[length - 1]):
        length -= 1
    return length


def split_chain(keys: list[Key]) -> tuple[list[Key], list[Key]]:
    """Its spine and its leaves."""
    length = spine_length(keys)
    return (keys, []) if length == len(keys) else (keys[:length], keys[length:])


def is_group_page(key: Key) -> bool:
    """A leaf that has the tokens of its parent."""
    return key[24:31] == _LEAF_TAG and key[31] < PARTIAL


def pages_to_resume(groups: Groups, end: int) -> list[tuple[int, int]]:
    """The group and depth of each leaf that is needed to resume after `end` blocks."""
    return [(number, depth) for number, group in enumerate(groups, 1) for depth in range(group.first_needed(end), end)]


def leaves_to_resume(groups: Groups, keys: Sequence[Key], end: int) -> list[Key]:
    """The keys of those leaves, for a chain from its start."""
    return [leaf_key(keys[depth], group) for group, depth in pages_to_resume(groups, end)]
