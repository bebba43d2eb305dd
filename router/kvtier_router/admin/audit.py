"""The audit log: JSON lines in a rotated file, which routers may share, and in the normal log.

Anyone can cause a denial, so denials are rate-limited and never rotate the file: once it is half full, they go to a
file of their own. An entry has only listed fields of a call and its result, so no prompt or key can get in.

Room is allocated past the file's end, so a full disk stops no purge. Denials, warming and pins leave that room alone.
"""

import asyncio
import contextlib
import ctypes
import errno
import fcntl
import json
import logging
import os
import stat
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from kvtier.core.units import MIB
from kvtier.v1 import admin_pb2 as pb

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 16 * MIB
RESERVE_BYTES = MIB
_NOT_URGENT = ("warm", "pin")
_FALLOC_FL_KEEP_SIZE = 1
_OLD_FILES = 4
_DENIALS_BURST = 100
_DENIALS_PER_S = 1.0
_WRITE_S = 10.0
_MAX_CHARS = 256
_MAX_NAMES = 50
_AUDITED_FIELDS = {
    "tenant", "model", "worker", "id", "group", "action", "keep_old_keys", "all", "from_token", "ttl_s", "wait_s",
    "undrain", "prefetch_tier", "mode", "percent", "force",
}  # fmt: skip


AuditEntry = Mapping[str, object]


class AuditLog:
    """Writes entries to `path`, if given, and to the normal log. Raises OSError if the file cannot be opened."""

    def __init__(self, path: Path | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._path = path
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "audit")  # its own, so that a hung disk blocks no shared thread
        self._allowance, self._counted_at = float(_DENIALS_BURST), clock()
        self._skipped = 0
        if path:
            with open(_open(path), "ab") as file:
                _reserve_room(file.fileno())

    async def record(self, entry: AuditEntry) -> None:
        """Raises OSError unless the entry is on the disk."""
        urgent = entry.get("verb") not in _NOT_URGENT or entry.get("outcome") != "started"
        await self._write(entry, partial(_append, old_files=_OLD_FILES, urgent=urgent))

    async def record_denial(self, entry: AuditEntry) -> None:
        now = self._clock()
        self._allowance = min(self._allowance + (now - self._counted_at) * _DENIALS_PER_S, _DENIALS_BURST)
        self._counted_at = now
        if self._allowance < 1:
            self._skipped += 1
            return
        self._allowance -= 1
        with contextlib.suppress(OSError):
            await self._write(entry, _append_denial)

    async def _write(self, entry: AuditEntry, append: Callable[[Path, bytes], None]) -> None:
        fields = dict(entry)
        if self._skipped:
            fields["denials_skipped"], self._skipped = self._skipped, 0
        log.info("audit", extra={"facts": fields})
        if not self._path:
            return
        # ASCII, so that no caller's text can break a line or reach a terminal.
        line = json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **fields})
        writing = asyncio.get_running_loop().run_in_executor(self._thread, append, self._path, f"{line}\n".encode())
        try:
            await asyncio.wait_for(writing, _WRITE_S)
        except OSError as error:
            log.error("cannot write to the audit log %s: %s", self._path, error.strerror or "it took too long")
            raise


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)


def _reserve_room(fd: int) -> bool:
    """Allocate blocks past the file's end. False if the disk is full; a file system that cannot do it gives True."""
    if not (fallocate := getattr(ctypes.CDLL(None, use_errno=True), "fallocate", None)):
        return True
    failed = fallocate(fd, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(os.fstat(fd).st_size), ctypes.c_int64(RESERVE_BYTES))
    return not failed or ctypes.get_errno() not in (errno.ENOSPC, errno.EDQUOT)


def _append_denial(path: Path, line: bytes) -> None:
    if path.exists() and path.stat().st_size >= MAX_FILE_BYTES // 2:
        _append(Path(f"{path.resolve()}.denied"), line, 1, urgent=False)
    else:
        _append(path, line, _OLD_FILES, urgent=False)


def _append(path: Path, line: bytes, old_files: int, *, urgent: bool) -> None:
    """It opens the file each time, because another router or logrotate may have moved it."""
    while True:
        with open(_open(path), "ab") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # such as /dev/stdout
                file.write(line)
                return
            fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            if not (path.exists() and os.path.samestat(status, path.stat())):
                continue
            if not (_reserve_room(file.fileno()) or urgent):
                raise OSError(errno.ENOSPC, "its disk is full, and the room that is left is kept for purges")
            if status.st_size and status.st_size + len(line) > MAX_FILE_BYTES and _rotate(path.resolve(), old_files):
                continue
            if status.st_size and os.pread(file.fileno(), 1, status.st_size - 1) != b"\n":  # a full disk cut it short
                file.write(b"\n")
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
            return


def _rotate(path: Path, old_files: int) -> bool:
    """False if there is no room for a new file. The present one then goes on into its reserve."""
    draft = path.with_name(f".{path.name}.next")
    try:
        with open(_open(draft), "ab") as file:
            if not _reserve_room(file.fileno()):
                return False
        names = [path, *(Path(f"{path}.{number}") for number in range(1, old_files + 1))]
        for number in reversed(range(old_files)):
            with contextlib.suppress(FileNotFoundError):
                names[number].replace(names[number + 1])
        with contextlib.suppress(OSError):  # another router may have made the file already
            path.hardlink_to(draft)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return False
        raise
    finally:
        draft.unlink(missing_ok=True)
    return True


def scope_of(request: Message) -> dict[str, object]:
    scope: dict[str, object] = {}
    for field, value in request.ListFields():
        if isinstance(value, pb.Prompt):
            scope |= scope_of(value) | {field.name: value.WhichOneof("input")}
        elif field.name in _AUDITED_FIELDS:
            scope[field.name] = _json_value(field, value)
    return scope


def _json_value(field: Any, value: object) -> object:
    if field.enum_type and (known := field.enum_type.values_by_number.get(value)):
        return known.name.removeprefix("ACTION_").removeprefix("CACHE_MODE_").lower()
    if isinstance(value, float) and not abs(value) < float("inf"):  # JSON has no such numbers
        return str(value)
    return value[:_MAX_CHARS] if isinstance(value, str) else value


def outcome_of(result: pb.Receipt | pb.WarmResponse) -> dict[str, object]:
    if isinstance(result, pb.WarmResponse):
        return {"outcome": "confirmed", "worker": result.worker, "added_tokens": result.added_tokens}
    outcome: dict[str, object] = {"outcome": "confirmed" if result.confirmed else "unconfirmed"}
    if failed := [item.name for item in (*result.workers, *result.routers) if item.problem]:
        outcome["unconfirmed"] = failed[:_MAX_NAMES]
    if result.HasField("tenants"):
        outcome |= {"tenants_version": result.tenants.version, "written": result.tenants.written}
    return outcome
