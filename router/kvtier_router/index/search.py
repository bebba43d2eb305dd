"""How far a chain of keys reaches in each table, by binary search: a table holds a block only with its ancestors.

The length is exact. The other ends are exact where each tier holds a prefix, and lie within the length regardless.
"""

import numpy as np
from numpy.typing import NDArray

from kvtier.core.keys import Key
from kvtier.core.watch_digest import Words, first_words
from kvtier_router.index.pages import BUCKET_SLOTS, PAGE_BUCKETS, Pages
from kvtier_router.index.table import ANY, DEVICE, DISK, HOST, MIDDLE, Table

_MANY_TABLES = 16  # from here on, numpy's cost for each call is repaid
_MEMORY, _STORED = DEVICE | HOST, HOST | DISK
_SOUGHT = np.array([[ANY], [DEVICE], [MIDDLE]])
_IGNORED = np.array([0xFF, 0xFF ^ DEVICE, 0xFF ^ MIDDLE])

_Numbers = NDArray[np.int64]

# How many blocks from the chain's start are held: at all, on the device or host, on the device, on the host or disk.
Ends = tuple[int, int, int, int]


def search(pages: Pages, tables: list[Table], keys: list[Key]) -> list[list[int]]:
    """Each of the `Ends`, for each table."""
    if not (keys and tables):
        return [[0] * len(tables) for _ in range(4)]
    if len(tables) >= _MANY_TABLES:
        return [ends.tolist() for ends in _search_together(pages.buckets(), tables, keys)]
    rows, shortest = [], len(keys)
    for table in tables:
        rows.append(ends := _search_one(table, keys, shortest))
        shortest = min(shortest, ends[0] or shortest)
    return list(map(list, zip(*rows, strict=True)))


def _search_one(table: Table, keys: list[Key], guess: int) -> Ends:
    """A right guess of the length, such as that of a prefix that all workers hold, saves the search for it."""
    if not (first := table.get(keys[0])):
        return 0, 0, 0, 0
    if guess < len(keys) and table.get(keys[guess]):
        blocks = table.prefix(keys, guess + 1, len(keys), ANY)
    else:
        blocks = table.prefix(keys, 1, guess, ANY)
    last = table.get(keys[blocks - 1])
    in_memory = first & _MEMORY and (blocks if last & _MEMORY else table.prefix(keys, 1, blocks - 1, _MEMORY))
    on_device = first & DEVICE and (blocks if last & DEVICE else table.prefix(keys, 1, in_memory, DEVICE))
    stored = first & _STORED and (blocks if last & _STORED else table.prefix(keys, 1, blocks - 1, _STORED))
    return blocks, in_memory, on_device, stored


def _search_together(buckets: Words, tables: list[Table], keys: list[Key]) -> list[_Numbers]:
    """Three searches in each table: for any entry, for DEVICE and for MIDDLE. All take each step at once.

    MIDDLE ends with the host and disk if the device holds the whole match, and otherwise tells where the device and
    host end. The other of those two ends is the length.
    """
    words = first_words(b"".join(keys)).astype(np.int64)
    wanted, places, offsets = words | 0xFF, words >> 8, words & PAGE_BUCKETS - 1
    directories = [table.directory for table in tables]
    directory = np.frombuffer(b"".join(directories), np.uint32)
    sizes = np.fromiter(map(len, directories), np.int64, len(tables))
    masks, bases = sizes - 1, sizes.cumsum() - sizes
    entries = buckets.view(np.int64)

    slots = entries.take(directory.take((places[0] & masks) + bases) + offsets[0], axis=0).ravel()
    (hits,) = (slots | 0xFF == wanted[0]).nonzero()
    first = np.zeros(len(tables), np.int64)
    first[hits // BUCKET_SLOTS] = slots.take(hits)

    masks, bases = np.concatenate([masks] * 3), np.concatenate([bases] * 3)
    ignored = _IGNORED.repeat(len(tables) * BUCKET_SLOTS)
    found = np.zeros(len(masks), np.int64)  # the last depth known to pass
    for bit in reversed(range((len(keys) - 1).bit_length() if len(hits) else 0)):
        depths = found + (1 << bit)  # the last key stands for any beyond it
        rows = directory.take((places.take(depths, mode="clip") & masks) + bases) + offsets.take(depths, mode="clip")
        slots = entries.take(rows, axis=0).ravel()
        slots |= ignored
        passed = slots == wanted.take(depths, mode="clip").repeat(BUCKET_SLOTS)
        np.putmask(found, passed.view(np.uint64), depths)  # a bucket's 8 answers are read as one

    ends = (found + 1).reshape(3, -1) * (first & _SOUGHT != 0)
    blocks, on_device, middle = np.minimum(ends, np.minimum(ends[0], len(keys)))
    stored = np.where(on_device == blocks, middle, blocks) * (first & _STORED != 0)
    return [blocks, np.maximum(on_device, middle), on_device, stored]
