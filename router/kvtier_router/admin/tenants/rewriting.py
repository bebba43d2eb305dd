"""Rewrites the tenants file under a lock: read it, edit it, parse the result, and replace the file atomically."""

import base64
import codecs
import contextlib
import errno
import gzip
import os
import stat
import string
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from grpc import StatusCode

from kvtier.core.errors import SetupError, one_line
from kvtier.core.text import encoding_of, read_bytes
from kvtier.runtime.datadir import locked_beside
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier_router.admin.tenants.yaml_text import CannotEdit, YamlText
from kvtier_router.tenancy.tenants_file import (
    GZIP_START,
    ParsedFile,
    TenantsFile,
    inflated,
    parse_tenants_file,
    version_of,
)

_LOCK_WAIT_S = 30.0
_POLL_S = 0.02
_BASE64_DIGITS = f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode()
_NOT_WRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.EBUSY)  # EBUSY: the file is itself a mount point

# Changes the text, given what it means, or raises a Refusal.
Edit = Callable[[TenantsFile, YamlText], None]


@dataclass(frozen=True, slots=True)
class EditResult:
    """What the file meant before and after an edit, and whether it was written."""

    before: TenantsFile
    after: TenantsFile
    change: pb.TenantsChange


def edit_tenants_file(path: Path, edit: Edit, *, may_write: bool, earlier: ParsedFile | None = None) -> EditResult:
    """Blocks. A file that cannot be written is left alone, and the result then has the new text.

    The edit starts from the file on disk. An `earlier` version of it only saves parsing.
    """
    target = Path(os.path.realpath(path))
    try:
        with contextlib.ExitStack() as stack:
            writable = may_write and _meant_for_writing(target)
            writable = writable and _if_writable(lambda: stack.enter_context(_locked(target)))
            try:
                stored = read_bytes(path, "tenants file")
                before = parse_tenants_file(old := inflated(stored, path), path, earlier)
            except SetupError as error:
                raise Refusal(StatusCode.FAILED_PRECONDITION, f"mend the file first: {one_line(error)}") from None
            text = _edited_text(path, before, edit)
            new = _encode_like(old, text)
            try:
                after = parse_tenants_file(new, path, before)
            except SetupError as error:
                raise invalid(f"after this change, {one_line(error)}") from None
            if writable and _if_writable(lambda: _replace(target, stored, _store_like(stored, new))):
                change = pb.TenantsChange(written=True, version=version_of(new))
            else:
                change = pb.TenantsChange(
                    version=version_of(text.encode()), content=text, base_checksum=_checksum(stored)
                )
    except OSError as error:
        message = f"cannot write the tenants file {one_line(path)}: {error.strerror}"
        raise Refusal(StatusCode.UNAVAILABLE, message) from None
    change.file_name, change.base_version = one_line(path.name), before.version
    return EditResult(before.file, after.file, change)


def _edited_text(path: Path, before: ParsedFile, edit: Edit) -> str:
    text = YamlText(before.document)
    try:
        edit(before.file, text)
    except CannotEdit:
        raise Refusal(
            StatusCode.FAILED_PRECONDITION,
            f"this change to {one_line(path)} would touch a YAML anchor or other rare syntax; make it by hand",
        ) from None
    return text.document.text


def _encode_like(old: bytes, text: str) -> bytes:
    if old.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):  # the codec alone would write little-endian
        return f"\ufeff{text}".encode(f"{encoding_of(old)}-be")
    return text.encode(encoding_of(old))


def _store_like(stored: bytes, content: bytes) -> bytes:
    return gzip.compress(content, compresslevel=6, mtime=0) if stored.startswith(GZIP_START) else content


def _checksum(stored: bytes) -> str:
    """One that Kubernetes can check: the Helm chart's admission policy sees a Secret in base64, and has no hash."""
    return " ".join(map(str, map(base64.b64encode(stored).count, _BASE64_DIGITS)))


def _meant_for_writing(target: Path) -> bool:
    """False for a read-only file or a mounted Secret, even if root could replace them.

    Kubernetes mounts a Secret in a folder named `..TIME`, and would undo a write.
    """
    projected = any(part.startswith("..") for part in target.parts)
    return not projected and os.access(target, os.W_OK) and bool(target.stat().st_mode & 0o222)


def _if_writable(write: Callable[[], object]) -> bool:
    try:
        write()
    except OSError as error:
        if error.errno in _NOT_WRITABLE:
            return False
        raise
    return True


def _locked(target: Path) -> contextlib.AbstractContextManager[None]:
    busy = Refusal(StatusCode.ABORTED, "other edits hold the tenants file; try again")
    return locked_beside(target, busy, _LOCK_WAIT_S, _POLL_S)


def _replace(target: Path, old: bytes, new: bytes) -> None:
    status = target.stat()
    fd, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with os.fdopen(fd, "wb") as draft:
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.fchown(fd, *owner)
            os.fchmod(fd, stat.S_IMODE(status.st_mode))
            draft.write(new)
            draft.flush()
            os.fsync(fd)
        if target.read_bytes() != old:  # editors take no lock
            raise Refusal(StatusCode.ABORTED, "someone saved the tenants file during this edit; try again")
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    with contextlib.suppress(OSError):  # else a power cut could bring a removed key back
        os.fsync(folder)
    os.close(folder)
