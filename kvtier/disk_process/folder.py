"""One folder of the disk tier: a lock, a format marker, and numbered environments."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Annotated

import msgspec

from kvtier.core.errors import SetupError
from kvtier.format import encrypted
from kvtier.runtime.datadir import make_folder, write_whole

_MARKER = "format.json"


class _Marker(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


def claim_folder(folder: Path) -> int:
    """Own the folder until this process ends, and return its format. One that is not writable can still serve hits."""
    try:
        make_folder(folder)
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"cannot use {folder} for the disk tier: {reason}") from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"the disk folder {folder} is in use by another worker, or is named twice") from None
    if (found := _read_format(folder / _MARKER)) > encrypted.FORMAT:
        raise SetupError(
            f"the disk tier in {folder} has format {found}, and this kvtier reads up to format {encrypted.FORMAT}; "
            "upgrade kvtier or choose another folder"
        )
    return found


def mark_folder(folder: Path, number: int) -> None:
    with contextlib.suppress(OSError):  # its environments will say that they cannot be written
        write_whole(folder / _MARKER, json.dumps({"format": number}).encode() + b"\n")


def _read_format(marker: Path) -> int:
    """0 if there is no marker. One that cannot be read may be that of a newer format."""
    try:
        return msgspec.json.decode(marker.read_bytes(), type=_Marker).format
    except FileNotFoundError:
        return 0
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise SetupError(
            f"cannot tell the disk tier's format from {marker}: {reason}. "
            "Restore that file, or delete it if no newer kvtier has used the folder"
        ) from None
