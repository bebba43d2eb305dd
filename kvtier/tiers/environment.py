"""One LMDB environment. One thread at a time uses it, so no reader ever keeps freed pages from being reused.

`blocks` maps namespace + key to a record. `index` maps the same to the record's head, so that a start reads no payload.
Retention is kept in that copy alone, so that renewing it rewrites no payload.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import lmdb
from msgspec.structs import replace

from kvtier.keys import Key
from kvtier.tiers import record
from kvtier.tiers.disk_layout import DELETE_RESERVE_BYTES, footprint_bytes
from kvtier.tiers.disk_messages import Retain, Stored
from kvtier.tiers.host_memory import HostSlots

log = logging.getLogger(__name__)

_MIN_MAP_BYTES = 1 << 17

_T = TypeVar("_T")


class Environment:
    def __init__(self, folder: Path, file_bytes: int) -> None:
        self._folder = folder
        self._file = folder / "data.mdb"
        self._map_bytes = max(file_bytes - DELETE_RESERVE_BYTES, _MIN_MAP_BYTES)
        self._env: Any = None

    def open(self) -> list[Stored]:
        """The records that are here. An environment that LMDB finds damaged starts empty."""
        try:
            self._open()
            return list(self._scan())
        except (
            lmdb.InvalidError,
            lmdb.CorruptedError,
            lmdb.PageNotFoundError,
            lmdb.IncompatibleError,
            lmdb.BadTxnError,
        ) as error:
            log.warning("the disk environment %s is damaged, and starts empty: %s", self._folder, error)
            self.close()
            shutil.rmtree(self._folder)
            self._open()
            return []

    def _open(self) -> None:
        self._folder.mkdir(exist_ok=True, mode=0o700)
        # Read-ahead stays on: without it, cold reads of large values are 25 times slower.
        self._env = lmdb.open(
            str(self._folder), map_size=self._map_bytes, max_dbs=2, max_readers=8, mode=0o700, readahead=True
        )
        self._check_length()
        self._blocks = self._env.open_db(b"blocks")
        self._index = self._env.open_db(b"index")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        with self._env.begin(write=True) as transaction:
            yield transaction
        # LMDB does not write last pages that a commit took and freed again. Such a file would pass for truncated.
        if self._file.stat().st_size < (used_bytes := self._used_bytes()):
            os.truncate(self._file, used_bytes)

    def _check_length(self) -> None:
        """Touching a page past the end of a truncated file raises no error: it kills the process with SIGBUS."""
        if self._file.stat().st_size < self._used_bytes():
            raise lmdb.InvalidError("its file is truncated")

    def _used_bytes(self) -> int:
        return int((self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"])

    def _scan(self) -> Iterator[Stored]:
        """Every record whose head is intact. The others are deleted."""
        damaged = []
        with self._env.begin(db=self._index) as transaction:
            for name, head in transaction.cursor():
                try:
                    header, _ = record.read_head(head)
                    if header.namespace + header.key != name:
                        raise record.RecordError("it is under another key")
                except record.RecordError:
                    damaged.append(bytes(name))
                else:
                    size_bytes = footprint_bytes(header.payload_bytes)
                    retention = (header.retain_until_s or 0.0, header.retain_for_s or 0.0)
                    yield Stored(header.block(), header.namespace, size_bytes, *retention)
        if damaged:
            log.warning("dropping %d damaged records of %s", len(damaged), self._folder)
            self.delete(damaged)

    def read(self, namespace: bytes, key: Key, slots: HostSlots, slot: int) -> None:
        with self._env.begin(db=self._blocks, buffers=True) as transaction:
            stored = transaction.get(namespace + key)
            if stored is None:
                raise record.RecordError("it is missing")
            slots.write(slot, record.decode(stored, key, namespace, slots.block_bytes))

    def put(self, records: Sequence[tuple[bytes, bytes, bytes]]) -> None:
        """Commit (name, head, payload) triples, all or none."""
        try:
            self._put(records)
        except lmdb.MapFullError:
            self._age_free_pages()
            self._put(records)

    def _put(self, records: Sequence[tuple[bytes, bytes, bytes]]) -> None:
        with self._writing() as transaction:
            for name, head, payload in records:
                transaction.put(name, head + payload, db=self._blocks)
                transaction.put(name, head, db=self._index)

    def delete(self, names: Sequence[bytes]) -> None:
        self._amend(names, self._delete)

    def retain(self, namespace: bytes, retains: Sequence[Retain]) -> None:
        self._amend(retains, partial(self._retain, namespace))

    def _amend(self, items: Sequence[_T], apply: Callable[[Any, _T], None]) -> None:
        """Changes that add no record must work in a full file too, so they may use the reserve."""

        def commit(some: Sequence[_T]) -> None:
            with self._writing() as transaction:
                for item in some:
                    apply(transaction, item)

        try:
            commit(items)
        except lmdb.MapFullError:
            self._env.set_mapsize(max(self._map_bytes, self._used_bytes()) + DELETE_RESERVE_BYTES)
            try:
                for item in items:
                    commit([item])
            finally:
                self._env.set_mapsize(self._map_bytes)

    def _delete(self, transaction: Any, name: bytes) -> None:
        transaction.delete(name, db=self._blocks)
        transaction.delete(name, db=self._index)

    def _retain(self, namespace: bytes, transaction: Any, retain: Retain) -> None:
        with contextlib.suppress(record.RecordError):  # it has been deleted, or will be when it is read
            header, _ = record.read_head(transaction.get(namespace + retain.key, b"", db=self._index))
            head = record.write_head(replace(header, retain_until_s=retain.until_s, retain_for_s=retain.ttl_s))
            transaction.put(namespace + retain.key, head, db=self._index)

    def _age_free_pages(self) -> None:
        """Pages that the last commit freed become usable only after another commit."""
        with self._writing() as transaction:
            transaction.put(b"tick", b"")

    def shrink(self) -> None:
        """After the budget was lowered: LMDB never returns pages, so copy what is left to a new file."""
        if self._file.stat().st_size <= self._map_bytes + DELETE_RESERVE_BYTES:
            return
        draft = self._folder / "shrinking"
        try:
            with draft.open("wb") as copy:
                self._env.copyfd(copy.fileno(), compact=True)
                os.fsync(copy.fileno())
            draft.chmod(0o600)
            draft.replace(self._file)
        finally:
            draft.unlink(missing_ok=True)
        self._env.close()
        self._open()

    def close(self) -> None:
        if self._env:
            self._env.close()
