"""How images enter block keys. An image's tokens are the same for every picture of its size, so tokens are not enough.

The bytes hashed here are a stored format (docs/internals/formats.md).
"""

import struct
from collections.abc import Iterable
from typing import Protocol

from kvtier.core.keys import Key, digest_fields
from kvtier.core.units import MIB

MAX_PROMPT_IMAGE_BYTES = 64 * MIB  # all of a prompt's files together


class PlacedImage(Protocol):
    """The SHA-256 of an image's file, and its tokens in a prompt."""

    @property
    def digest(self) -> bytes: ...
    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...


def image_id(root: Key, digest: bytes) -> str:
    """What vLLM calls an image in a worker. It differs by root, so no cache of vLLM's is shared beyond the blocks."""
    return digest_fields(root=root, image=digest).hex()


def image_extras(root: Key, images: Iterable[PlacedImage], block_size: int, lookahead: int = 0) -> dict[int, bytes]:
    """The `extras` of `block_keys`, for a prompt that comes through a router."""
    media = ((image_id(root, each.digest), each.offset, each.length) for each in images)
    return block_extras(media, block_size, lookahead)


def block_extras(media: Iterable[tuple[str, int, int]], block_size: int, lookahead: int = 0) -> dict[int, bytes]:
    """The `extras` of `block_keys`, from the id, the offset and the length of each image, sound or video."""
    extras: dict[int, bytes] = {}
    for media_id, offset, length in media:
        extra = digest_fields(media=media_id.encode(), place=struct.pack("<II", offset, length))
        for depth in range(max(offset - lookahead, 0) // block_size, (offset + length - 1) // block_size + 1):
            extras[depth] = extras.get(depth, b"") + extra
    return extras
