"""One LMDB environment. One thread changes it; any may read, in transactions so short that they pin no freed page.

`blocks` maps a name, which is namespace + key, to a record. `index` maps it to a row, so that a start reads no record.
With a key, both are under the name's *stored name*: see `keyring`.
"""

import contextlib
import errno
import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import lmdb
from msgspec.structs import replace

from kvtier.disk_process import lmdb_pages
from kvtier.disk_process.data_file import DataFile
from kvtier.disk_process.eraser import Eraser
from kvtier.disk_process.gate import Gate
from kvtier.disk_process.keyring import Keyring, KeyUse, write_row
from kvtier.disk_process.layout import DATA_FILE, DELETE_RESERVE_BYTES, DRAFT_FILE
from kvtier.disk_process.messages import Retain
from kvtier.disk_process.record_io import Found
from kvtier.disk_process.reserve import SpareFile
from kvtier.format import encrypted
from kvtier.format.index_row import Stored
from kvtier.format.record import RecordError
from kvtier.runtime.datadir import make_folder, remove_file, sync_folder

_MIN_MAP_BYTES = 1 << 17
_READERS = 64
_KEYS = b"keys"
_LARGE_BYTES = 1 << 18  # for smaller records, reading the trees' new pages again would cost more than `uncache` saves
_LOCK_FILE_BYTES = 8192
KNOWN_VERSION: dict[str, Any] = {"lib_version": 0}
_NO_WRITING = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_DAMAGE = (lmdb.MapFullError, lmdb.DiskError, lmdb.ReadonlyError, lmdb.LockError, lmdb.MemoryError)

_T = TypeVar("_T")


def is_damage(error: Exception) -> bool:
    """Whether LMDB objects to the file's content. Its base class stands for the system's errors."""
    return isinstance(error, lmdb.Error) and type(error) not in (lmdb.Error, *_NOT_DAMAGE)


class Environment:
    def __init__(self, folder: Path, file_bytes: int, key: encrypted.DiskKey | None = None) -> None:
        self.folder = folder
        self.unwritable: str | None = None  # why it was opened for reading only
        self.keyring = Keyring(key)
        self.older_records = 0  # that `scan` found under an older key
        self._path = folder / DATA_FILE
        self._map_bytes = max(file_bytes - DELETE_RESERVE_BYTES, _MIN_MAP_BYTES)
        self._limit_bytes = self._map_bytes  # lower while the file may not grow
        self._spare = SpareFile(folder)
        self._env: Any = None
        self._gate = Gate()

    def open(self, *, readahead: bool = False) -> None:
        """Read-ahead is off where we read the records ourselves: it would only fetch those around a tree's page."""
        self._prepare()
        self._map(readahead=readahead)
        self._eraser = Eraser(self._path, self._page_bytes)
        if not self.unwritable:
            self.keep_spare()

    def _map(self, *, readahead: bool = False, read_only: bool = False) -> None:
        exists = self._path.exists()
        if exists and not self._path.stat().st_size:  # LMDB would take it for a new one
            raise lmdb.InvalidError("its file is truncated")
        writable = not (self.unwritable or read_only)
        try:
            self._env = lmdb.open(
                str(self.folder),
                map_size=self._map_bytes,
                max_dbs=2,
                max_readers=_READERS,
                mode=0o700,
                readahead=readahead or (exists and not lmdb_pages.is_known(self._path)),
                readonly=not writable,
                lock=writable,
                **({} if exists else KNOWN_VERSION),
            )
        except lmdb.MemoryError:
            mmap.mmap(-1, self._map_bytes, mmap.MAP_PRIVATE, prot=0).close()  # raises if the limit is the system's
            raise lmdb.InvalidError("it claims more pages than can be mapped") from None
        self._file = DataFile(self._path)
        self._page_bytes = self._env.stat()["psize"]
        self.is_erasable = lmdb_pages.is_known(self._path)
        self._check_file()
        self._blocks, self._index = (self._env.open_db(name, create=writable) for name in (b"blocks", b"index"))

    def keep_spare(self) -> bool:
        """Says whether it holds the room that the budget allows for deletes: in the spare, or in the file itself."""
        if self._used_bytes() > self._map_bytes:
            self._spare.give_up()
            return True
        if not self._spare.is_kept:
            self._spare.keep()
        return self._spare.is_kept

    def _prepare(self) -> None:
        """Reset the lock file, with real bytes: LMDB maps it, and a hole on a full disk would mean SIGBUS."""
        try:
            make_folder(self.folder)
            with os.fdopen(os.open(self.folder / "lock.mdb", os.O_RDWR | os.O_CREAT, 0o600), "wb") as lock:
                lock.write(bytes(_LOCK_FILE_BYTES))
            (self.folder / DRAFT_FILE).unlink(missing_ok=True)
            if self._path.exists():
                self._path.open("r+b").close()
        except OSError as error:
            if error.errno not in _NO_WRITING or not self._path.exists():
                raise
            self.unwritable = error.strerror

    def empty(self) -> None:
        """Start again with no file. Keeping the old one would break the budget."""
        with self._gate.alone():
            self.close()
            remove_file(self._path)
            self.open()
        self.older_records = 0
        self.drop_older_keys()

    def peek(self) -> KeyUse:
        """Before it is opened, and without changing any file."""
        try:
            self._path.stat()
            self._map(read_only=True)
            return self.key_use()
        except (lmdb.Error, OSError) as error:  # opening it will report that
            return KeyUse(has_records=not isinstance(error, FileNotFoundError))
        finally:
            self.close()

    def key_use(self) -> KeyUse:
        with self._env.begin() as transaction:
            cursor = transaction.cursor(self._index)
            first_id = encrypted.key_id_in(cursor.key()) if cursor.set_range(encrypted.NAME_MAGIC) else None
            return KeyUse(transaction.get(_KEYS), first_id, transaction.stat(self._index)["entries"] > 0)

    def save_keyring(self) -> None:
        if (entry := self.keyring.entry) and entry != self.key_use().entry:
            self._amend([entry], lambda transaction, entry: transaction.put(_KEYS, entry))

    def drop_older_keys(self) -> None:
        self.keyring = Keyring(self.keyring.current, vouches=self.keyring.vouches)
        self.save_keyring()

    def scan(self, on_damaged: Callable[[int], None]) -> Iterator[Stored]:
        """Every record whose row is intact. The others are counted and deleted."""
        damaged, keyring = [], self.keyring
        with self._env.begin() as transaction:
            if self.is_erasable:
                tree = lmdb_pages.Tree.parse(transaction.get(b"index", b""))
                lmdb_pages.Pages(self._file.fd, self._page_bytes).prefetch_tree(tree)
            unseen = self._count(transaction)
            for name, row in transaction.cursor(self._index):
                if (unseen := unseen - 1) < 0:
                    break
                try:
                    yield keyring.read_row(name, row)
                    if keyring.older:
                        self.older_records += keyring.key_of(name) is not keyring.current
                except RecordError:
                    damaged.append(name)
        if unseen:
            raise lmdb.CorruptedError("its index has lost or gained rows")
        if damaged and not self.unwritable:
            self._amend(damaged, self._delete)
            with self._env.begin() as transaction:
                self._count(transaction)
        if damaged:
            on_damaged(len(damaged))

    def _count(self, transaction: Any) -> int:
        records, rows = (transaction.stat(database)["entries"] for database in (self._blocks, self._index))
        if records != rows:
            raise lmdb.CorruptedError(f"it has {records} records and {rows} rows")
        return int(rows)

    def find(self, name: bytes) -> Found:
        names = self.keyring.stored_names(name)
        with self._gate.shared(), self._env.begin(db=self._blocks, buffers=True) as transaction:
            cursor = transaction.cursor()
            for key, stored_name in names:
                if cursor.set_key(stored_name):
                    extent = self.is_erasable and lmdb_pages.extent_of(cursor.key(), self._page_bytes)
                    return Found(key, stored_name, (self._file, extent) if extent else bytes(cursor.value()))
        raise RecordError("it is missing")

    def under_older_keys(self, prefix: bytes, most_bytes: int) -> list[Stored]:
        """Some of the records whose stored names lack the current key's prefix. Unreadable rows are deleted."""
        found, damaged = [], []
        with self._env.begin(db=self._index) as transaction:
            cursor = transaction.cursor()
            more = cursor.first()
            while more and most_bytes > 0:
                if prefix <= (name := cursor.key()) < (past := prefix + b"\xff" * 64):
                    more = cursor.set_range(past) and cursor.key() > name  # a damaged tree must not loop
                    continue
                try:
                    found.append(stored := self.keyring.read_row(name, cursor.value()))
                    most_bytes -= max(stored.size_bytes, self._page_bytes)
                except RecordError:
                    damaged.append(name)
                more = cursor.next()
        if damaged:
            self._amend(damaged, self._delete)
        return found

    def put(self, records: Callable[[], Iterable[tuple[Stored, memoryview]]]) -> list[Stored]:
        """Commit them all or none. Each record's bytes are copied before the next is asked for."""
        try:
            return self._put(records())
        except lmdb.MapFullError:
            self._age_free_pages()
            return self._put(records())

    def _put(self, records: Iterable[tuple[Stored, memoryview]]) -> list[Stored]:
        done = []
        with self._writing() as transaction:
            if (entry := self.keyring.entry) and entry != transaction.get(_KEYS):  # it could not be saved at the start
                transaction.put(_KEYS, entry)
            for stored, record in records:
                (key, name), *older = self.keyring.stored_names(stored.namespace + stored.block.key)
                transaction.put(name, record, db=self._blocks)
                transaction.put(name, write_row(key, name, stored), db=self._index)
                for _, older_name in older:
                    self._delete(transaction, older_name)
                done.append(stored)
        if self._limit_bytes == self._map_bytes:
            self.keep_spare()
        if any(stored.size_bytes >= _LARGE_BYTES for stored in done):
            self._file.uncache()
        return done

    def delete(self, names: Sequence[bytes]) -> None:
        self._amend([stored for name in names for _, stored in self.keyring.stored_names(name)], self._delete)

    def retain(self, namespace: bytes, retains: Sequence[Retain]) -> None:
        self._amend(retains, partial(self._retain, namespace))

    def _amend(self, items: Sequence[_T], apply: Callable[[Any, _T], None]) -> None:
        """Changes that add no record must work in a full file too, so they may use the reserve."""

        def commit(some: Sequence[_T]) -> None:
            with self._at_full_length(), self._writing() as transaction:
                for item in some:
                    apply(transaction, item)

        try:
            commit(items)
        except lmdb.MapFullError:
            if half := len(items) // 2:
                self._amend(items[:half], apply)
                self._amend(items[half:], apply)
                return
            self._spare.give_up()
            with self._limited_to(max(self._limit_bytes, self._used_bytes()) + DELETE_RESERVE_BYTES):
                commit(items)

    def erase(self) -> Iterator[bool]:
        """Rid the file of all that was deleted. See `Eraser.steps`."""
        if not self.is_erasable:
            raise OSError(errno.ENOTSUP, "its file is not in the format of LMDB 0.9, so nothing in it can be erased")
        if not self._path.exists():
            raise lmdb.InvalidError("its file was deleted")
        # LMDB reuses its page buffers without clearing them, so a later commit would write deleted bytes again.
        with self._gate.alone():
            self.close()
            self._map()
        with self._env.begin() as transaction:
            self._count(transaction)  # a record without a row could never be deleted
        yield from self._eraser.steps()
        self.keep_spare()

    def without_growing(self) -> contextlib.AbstractContextManager[None]:
        """A `put` within this uses only the file's free pages, or finds it full. Deletes take the least they can."""
        return self._limited_to(self._used_bytes())

    @contextlib.contextmanager
    def _limited_to(self, limit_bytes: int) -> Iterator[None]:
        before_bytes = self._limit_bytes
        self._resize(limit_bytes)
        try:
            yield
        finally:
            self._resize(before_bytes)

    def _resize(self, map_bytes: int) -> None:
        with self._gate.alone():
            self._env.set_mapsize(map_bytes)
        self._limit_bytes = map_bytes

    def _delete(self, transaction: Any, name: bytes) -> None:
        transaction.delete(name, db=self._blocks)
        transaction.delete(name, db=self._index)

    def _retain(self, namespace: bytes, transaction: Any, retain: Retain) -> None:
        for key, name in self.keyring.stored_names(namespace + retain.key):
            with contextlib.suppress(RecordError):  # it is not here, or will be deleted at the next start
                stored = self.keyring.read_row(name, transaction.get(name, b"", db=self._index))
                stored = replace(stored, retention_ends_at=retain.ends_at, retain_for_s=retain.ttl_s)
                transaction.put(name, write_row(key, name, stored), db=self._index)

    def _age_free_pages(self) -> None:
        """Pages that the last commit freed become usable only after another commit."""
        with self._writing() as transaction:
            transaction.put(b"tick", b"")

    @property
    def oversized(self) -> bool:
        return self._path.stat().st_size > self._map_bytes + DELETE_RESERVE_BYTES

    def shrink(self) -> None:
        """After the budget was lowered: LMDB never returns pages, so copy what is left to a new file."""
        draft = self.folder / DRAFT_FILE
        self._reopen(readahead=True)
        try:
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as copy:
                self._env.copyfd(copy.fileno(), compact=True)
                os.fsync(copy.fileno())
            draft.replace(self._path)
            sync_folder(self.folder)
        finally:
            self._reopen(readahead=False)

    def _reopen(self, *, readahead: bool) -> None:
        with self._gate.alone():
            self.close()
            self.open(readahead=readahead)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def close(self) -> None:
        if self._env:
            self._env.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        self._check_file()
        try:
            with self._env.begin(write=True) as transaction:
                yield transaction
        except lmdb.Error as error:
            if not isinstance(error, lmdb.MapFullError):  # which comes before any page is written
                self._eraser.forget()
            raise
        self._eraser.note_commit(self._file.fd)
        # LMDB does not write last pages that a commit took and freed again. Such a file would pass for truncated.
        if os.fstat(self._file.fd).st_size < (used_bytes := self._used_bytes()):
            os.truncate(self._path, used_bytes)

    @contextlib.contextmanager
    def _at_full_length(self) -> Iterator[None]:
        """Deletes free such last pages, and a kill can come before the file is extended. A hole takes no room."""
        self._check_file()
        with contextlib.suppress(OSError):
            os.truncate(self._path, self._env.info()["map_size"])
        try:
            yield
        finally:
            if os.fstat(self._file.fd).st_size > (used_bytes := self._used_bytes()):
                os.truncate(self._path, used_bytes)

    def _check_file(self) -> None:
        """Touching a page past the end of a truncated file raises no error: it kills the process with SIGBUS."""
        status = os.fstat(self._file.fd)
        if not status.st_nlink:
            raise lmdb.InvalidError("its file was deleted")
        if not status.st_size or status.st_size < self._used_bytes():
            raise lmdb.InvalidError("its file is truncated")

    def _used_bytes(self) -> int:
        return int((self._env.info()["last_pgno"] + 1) * self._page_bytes)
