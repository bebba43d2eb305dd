"""A prompt's tokens before and after a worker's processor has put the images' own in place of their placeholders.

    unexpanded   | text | P | text | P | .    the rest
    expanded     | text | image  | text | image  | .    the rest
                 '------------ head ---------------'

Only the head changes, so one `Expansion` serves every prompt that starts with it: a conversation's later turns.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from kvtier.core.keys import TOKEN_BYTES
from kvtier.fairness.tenant_cache import CachePartition, TenantCache
from kvtier_router.request import Image

_HEADS = 8  # that are remembered for the same images


class Expansion(msgspec.Struct, frozen=True, array_like=True):
    unexpanded_bytes: int  # of the head
    head: bytes
    places: list[tuple[int, int]]  # each image's offset and length
    processed_bytes: int  # of the images, in a worker's memory

    @classmethod
    def between(
        cls, unexpanded: bytes, expanded: bytes, places: list[tuple[int, int]], processed_bytes: int
    ) -> "Expansion":
        """The head has one token that did not change, since a processor may merge an image with its neighbour."""
        before, after = np.frombuffer(unexpanded, "<u4")[::-1], np.frombuffer(expanded, "<u4")[sum(places[-1]) :][::-1]
        differs = np.append(before[: len(after)] != after[: len(before)], True)
        rest_bytes = max(int(differs.argmax()) - 1, 0) * TOKEN_BYTES
        return cls(len(unexpanded) - rest_bytes, expanded[: len(expanded) - rest_bytes], places, processed_bytes)

    def apply(self, unexpanded: bytes) -> bytes:
        return self.head + unexpanded[self.unexpanded_bytes :]


@dataclass(frozen=True, slots=True, repr=False)
class PromptImage:
    digest: bytes
    data: bytes
    offset: int
    length: int


@dataclass(frozen=True, slots=True, repr=False)
class PromptImages:
    """A prompt's images, and how its positions before and after the expansion correspond."""

    placed: list[PromptImage]
    unexpanded: bytes
    expansion: Expansion

    @classmethod
    def of(cls, images: list[Image], unexpanded: bytes, expansion: Expansion) -> "PromptImages":
        pairs = zip(images, expansion.places, strict=True)
        return cls([PromptImage(image.digest, image.data, *place) for image, place in pairs], unexpanded, expansion)

    def to_expanded(self, tokens: int) -> int:
        gained = 0
        for image, start, end in self._placeholders():
            if tokens <= start:
                break
            gained = image.offset + image.length - min(end, tokens)
        return tokens + gained

    def to_unexpanded(self, tokens: int) -> int:
        """A position inside an image is the start of its placeholder."""
        gained = 0
        for image, start, end in self._placeholders():
            if tokens < image.offset + image.length:
                return min(tokens - gained, start)
            gained = image.offset + image.length - end
        return tokens - gained

    def _placeholders(self) -> Iterator[tuple[PromptImage, int, int]]:
        """Where each starts and ends. It ends where the text that follows its image is found again."""
        head, start = self.expansion.head, self.placed[0].offset
        for image, following in zip(self.placed, self.placed[1:], strict=False):
            text = head[(image.offset + image.length) * TOKEN_BYTES : following.offset * TOKEN_BYTES]
            end = max(self.unexpanded.find(text, (start + 1) * TOKEN_BYTES) // TOKEN_BYTES, start + 1)
            yield image, start, end
            start = end + len(text) // TOKEN_BYTES
        last = self.placed[-1]
        yield last, start, last.offset + last.length - (len(head) - self.expansion.unexpanded_bytes) // TOKEN_BYTES


class KnownExpansions:
    """Those of one row of images, in a tenant's cache. The row gives the lengths of the heads to look for."""

    def __init__(self, cache: TenantCache[bytes], partition: CachePartition, images: list[Image]) -> None:
        self._cache = cache
        self._partition = partition.tagged(b"i")
        self._row = hashlib.sha256(b"".join(image.digest for image in images)).hexdigest()

    def find(self, unexpanded: bytes) -> Expansion | None:
        for size_bytes in self._sizes():
            if found := self._cache.get(self._partition, [self._name(unexpanded, size_bytes)])[0]:
                return msgspec.msgpack.decode(found, type=Expansion)
        return None

    def add(self, unexpanded: bytes, expansion: Expansion) -> None:
        sizes = list(dict.fromkeys([expansion.unexpanded_bytes, *self._sizes()]))[:_HEADS]
        values = {self._row: sizes, self._name(unexpanded, expansion.unexpanded_bytes): expansion}
        self._cache.put(self._partition, [(name, msgspec.msgpack.encode(value)) for name, value in values.items()])

    def _sizes(self) -> list[int]:
        (found,) = self._cache.get(self._partition, [self._row])
        return msgspec.msgpack.decode(found, type=list[int]) if found else []

    def _name(self, unexpanded: bytes, size_bytes: int) -> str:
        """A head that is a whole prompt fits no longer one: some processors add to a prompt's end."""
        return f"{self._row} {len(unexpanded) > size_bytes} {hashlib.sha256(unexpanded[:size_bytes]).hexdigest()}"
