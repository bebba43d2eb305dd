"""The data folder: its lock, its secrets, and files that appear whole or not at all."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.core.text import decode, read_bytes

_LOCK_WAIT_S = 1.0  # the processes of a killed owner need a moment to go
_MIN_SECRET_CHARS = 16
_DISK_SECRET = re.compile(r"(?![#\"'])[!-~]{32,}")
_MAX_DISK_SECRETS = 16
_MAX_KEY_FILE_BYTES = 1 << 16


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable. Syncing a file does not sync its name."""
    try:
        fd = os.open(folder, os.O_RDONLY)
    except PermissionError:  # one may be allowed to write in a folder, but not to list it
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no such call
            raise
    finally:
        os.close(fd)


def make_folder(folder: Path) -> None:
    """A private folder, with its parents, that outlasts a power cut."""
    missing = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    for made in missing:
        sync_folder(made.parent)


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        make_folder(folder)
        yield
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"cannot write to the data folder {folder}: {reason}; choose another --data-dir") from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Own the folder. The lock lasts while any process keeps the descriptor that this yields."""
    with _writing_in(folder):
        tempfile.TemporaryFile(dir=folder).close()
        fd = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not take_lock(fd, _LOCK_WAIT_S):
            raise SetupError(
                f"the data folder {folder} is in use by another kvtier; stop it or choose another --data-dir"
            )
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def locked_beside(path: Path, busy: Exception, wait_s: float, poll_s: float = 0.05) -> Iterator[None]:
    """For a file that each writer replaces, so that the lock cannot be on it. It raises `busy` after `wait_s`."""
    with path.with_name(f".{path.name}.lock").open("ab") as lock:
        if not take_lock(lock.fileno(), wait_s, poll_s):
            raise busy
        yield


def take_lock(fd: int, wait_s: float, poll_s: float = 0.05) -> bool:
    """Whether the file's exclusive lock was had in time. `flock` has no timeout, so this polls."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(poll_s)


@contextlib.contextmanager
def _draft(path: Path, data: bytes) -> Iterator[Path]:
    fd, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(fd)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    with _draft(path, data) as draft:
        draft.replace(path)
    sync_folder(path.parent)


def remove_file(path: Path) -> None:
    """A power cut does not bring it back."""
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
        sync_folder(path.parent)


def secret_file(data_dir: Path, name: str) -> Path:
    """The path of a secret in the data folder, made on first use. Of two processes that race, both get the first."""
    path = data_dir / "secrets" / name
    with _writing_in(data_dir):
        if not path.exists():
            make_folder(path.parent)
            with _draft(path, secrets.token_hex(32).encode() + b"\n") as draft, contextlib.suppress(FileExistsError):
                os.link(draft, path)
            sync_folder(path.parent)
    return path


def read_secret(path: Path) -> str:
    data, secret = read_bytes(path, "secret"), ""
    with contextlib.suppress(SetupError):  # the advice for random bytes is that below
        secret = decode(data, "the secret").strip()
    if len(secret) < _MIN_SECRET_CHARS or not (secret.isascii() and secret.isprintable()):
        raise SetupError(
            f"the secret {path} must be one line of at least {_MIN_SECRET_CHARS} ASCII characters; "
            "make one with `openssl rand -hex 32`"
        )
    return secret


def read_disk_secrets(path: Path) -> list[str]:
    """The lines of a key file. A stolen drive can be attacked offline, so they must be longer than other secrets."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read the disk key file {path}: {error.strerror}") from None
    advice = "make a key with `openssl rand -hex 32`"
    try:
        lines = [line.strip() for line in decode(data, "the key file").splitlines()]
    except SetupError:
        raise SetupError(f"the disk key file {path} is not text; {advice}") from None
    for number, line in enumerate(lines, 1):
        if line and not _DISK_SECRET.fullmatch(line):
            raise SetupError(
                f"line {number} of the disk key file {path} must be a key of at least 32 ASCII characters, "
                f"with no space, quotation mark or comment; {advice}"
            )
    if not (found := list(dict.fromkeys(filter(None, lines)))):
        raise SetupError(f"the disk key file {path} is empty; {advice}")
    if len(found) > _MAX_DISK_SECRETS or len(data) > _MAX_KEY_FILE_BYTES:
        limits = f"{_MAX_DISK_SECRETS} keys and {_MAX_KEY_FILE_BYTES:,} bytes"
        raise SetupError(f"the disk key file {path} is over the limit of {limits}; remove the keys that are out of use")
    return found
