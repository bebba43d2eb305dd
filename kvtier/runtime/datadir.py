"""The data folder: its lock, its secrets, and files that appear whole or not at all."""

import contextlib
import fcntl
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.core.text import decode, read_bytes

_LOCK_WAIT_S = 1.0  # the processes of a killed owner need a moment to go
_MIN_SECRET_CHARS = 16


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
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


def secret_file(data_dir: Path, name: str) -> Path:
    """The path of a secret in the data folder, made on first use. Of two processes that race, both get the first."""
    path = data_dir / "secrets" / name
    with _writing_in(data_dir):
        if not path.exists():
            path.parent.mkdir(exist_ok=True, mode=0o700)
            with _draft(path, secrets.token_hex(32).encode() + b"\n") as draft, contextlib.suppress(FileExistsError):
                os.link(draft, path)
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
