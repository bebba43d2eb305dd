"""Copies an environment from the file format of LMDB 1.0 to that of 0.9, the only one that can be erased."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lmdb

from kvtier.core.errors import SetupError
from kvtier.core.units import MIB
from kvtier.disk_process.environment import KNOWN_VERSION, is_damage
from kvtier.disk_process.layout import DATA_FILE, DRAFT_FILE
from kvtier.runtime.datadir import sync_folder

_COMMIT_BYTES = 8 * MIB


def convert(folder: Path, on_progress: Callable[[], None]) -> None:
    """The old file stays as it is until its copy is whole."""
    path, draft = folder / DATA_FILE, folder / DRAFT_FILE
    options: dict[str, Any] = {"subdir": False, "lock": False, "max_dbs": 2}
    try:
        map_bytes = 2 * path.stat().st_size + _COMMIT_BYTES
        with (
            lmdb.open(str(path), readonly=True, **options) as old,
            lmdb.open(str(draft), map_size=map_bytes, mode=0o700, **options, **KNOWN_VERSION) as new,
        ):
            for name in (b"blocks", b"index"):
                _copy(old, new, name, on_progress)
        draft.replace(path)
        sync_folder(folder)
    except (lmdb.Error, OSError) as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if is_damage(error):
            raise
        raise SetupError(
            f"cannot convert {folder} from the file format of LMDB 1.0: {error}; "
            "make room for a copy of its file, or delete the folder to go on without its blocks"
        ) from None


def _copy(old: Any, new: Any, name: bytes, on_progress: Callable[[], None]) -> None:
    source, target = old.open_db(name, create=False), new.open_db(name)
    with old.begin(db=source) as view:
        entries = itertools.islice(view.cursor(), view.stat(source)["entries"])  # a damaged tree must not loop
        while some := list(_some_of(entries)):
            with new.begin(db=target, write=True) as change:
                change.cursor().putmulti(some, append=True)
            on_progress()


def _some_of(entries: Iterator[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
    size_bytes = 0
    while size_bytes < _COMMIT_BYTES and (entry := next(entries, None)):
        size_bytes += len(entry[1])
        yield entry
