"""Ways to damage a `data.mdb`, in place, as a failing drive or a careless operator would."""

import contextlib
import mmap
import os
from pathlib import Path

_PAGE = mmap.PAGESIZE


def _pages(file):
    """(pages of values, LMDB's own). Each page starts with its number, except those that continue a large value."""
    count = os.fstat(file.fileno()).st_size // _PAGE
    numbered = [int.from_bytes(os.pread(file.fileno(), 8, page * _PAGE), "little") == page for page in range(count)]
    numbered.append(True)
    values = [page for page in range(count) if not numbered[page]]
    return values, [page for page in range(count) if numbered[page] and numbered[page + 1]]


def _flip(file, offset, length, rng):
    old = os.pread(file.fileno(), length, offset)
    os.pwrite(file.fileno(), bytes(byte ^ rng.randrange(1, 256) for byte in old), offset)


def flip_values(file, size, rng):
    """Whole numbers, in many records: an answer would show it if one were served."""
    values, _ = _pages(file)
    for page in rng.sample(values, len(values) // 3):
        _flip(file, page * _PAGE + rng.randrange(_PAGE - 32), 32, rng)


def flip_own_pages(file, size, rng):
    """Many of them are free, so it takes several. A page's header and node offsets are at its start."""
    _, own = _pages(file)
    for page in rng.sample(own, (len(own) + 1) // 2):
        _flip(file, page * _PAGE + rng.randrange(rng.choice([64, _PAGE])), 1, rng)


def zero_range(file, size, rng):
    start = rng.randrange(size)
    os.pwrite(file.fileno(), bytes(rng.randint(1, size - start)), start)


def zero_file(file, size, rng):
    os.pwrite(file.fileno(), bytes(size), 0)


def truncate(file, size, rng):
    file.truncate(rng.choice([0, rng.randrange(size), rng.randrange(size) // _PAGE * _PAGE]))


def delete(file, size, rng):
    Path(file.name).unlink()


DAMAGES = [flip_values, flip_own_pages, zero_range, zero_file, truncate, delete]


def data_files(data_dir):
    """Sizes by path. The worker may replace any of them at any moment."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for path in sorted(data_dir.glob("disk/env-*/data.mdb")):
            sizes[path] = path.stat().st_size
    return sizes


def apply(damage, data_dir, rng):
    """Whether there was a file to damage."""
    if paths := [path for path, size in data_files(data_dir).items() if size]:
        with contextlib.suppress(FileNotFoundError), rng.choice(paths).open("r+b", buffering=0) as file:
            if size := os.fstat(file.fileno()).st_size:
                damage(file, size, rng)
                return True
    return False
