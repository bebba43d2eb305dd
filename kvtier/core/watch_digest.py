"""The digest of a set of blocks and their tiers, which a worker and its routers must compute alike.

A block's entry is the first 8 bytes of its key, little-endian, with the tiers in place of the lowest byte. The digest
is the sum of e·(2e + 1) over the entries, modulo 2^64. That polynomial is one-to-one, so any one wrong entry shows,
and it is not linear, so two blocks with each other's tiers show too. An entry of 0 adds nothing.
"""

import numpy as np
from numpy.typing import NDArray

from kvtier.core.keys import KEY_BYTES

DIGEST_MODULUS = 1 << 64

Words = NDArray[np.uint64]
WORD = np.dtype("<u8")
_KEY_BITS = np.uint64(DIGEST_MODULUS - 256)


def first_words(joined_keys: bytes) -> Words:
    return np.frombuffer(joined_keys, WORD)[:: KEY_BYTES // WORD.itemsize]


def digest_change(key: bytes, tiers_before: int, tiers: int) -> int:
    bits = int.from_bytes(key[1:8], "little") << 8
    old, new = tiers_before and bits | tiers_before, tiers and bits | tiers
    return (new - old) * (2 * (new + old) + 1)


def digest_blocks(joined_keys: bytes, tiers: int) -> int:
    return digest_entries(first_words(joined_keys) & _KEY_BITS | np.uint64(tiers))


def digest_entries(entries: Words) -> int:
    return 2 * int(entries.dot(entries)) + int(entries.sum())
