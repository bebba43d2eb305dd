"""One folder of the disk tier: a lock, a format marker, and numbered environments."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.core.incidents import Incident
from kvtier.disk_process.messages import Trouble
from kvtier.format.record import FORMAT
from kvtier.runtime.datadir import write_whole


def claim_folder(folder: Path, report: Callable[[Trouble], None]) -> None:
    """Own the folder until this process ends. It need not be writable: its blocks can still be served."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"cannot use {folder} for the disk tier: {reason}") from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"the disk folder {folder} is in use by another worker, or is named twice") from None
    marker = folder / "format.json"
    try:
        found = int(json.loads(marker.read_bytes())["format"])
    except FileNotFoundError:
        found = 0
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        report(Trouble(Incident.ENVIRONMENT_DAMAGED, f"{marker} is damaged, and is written again"))
        found = 0
    if found > FORMAT:
        raise SetupError(
            f"the disk tier in {folder} has format {found}, and this kvtier reads format {FORMAT}; "
            "upgrade kvtier or choose another folder"
        )
    if found != FORMAT:
        with contextlib.suppress(OSError):  # its environments will say that they cannot be written
            write_whole(marker, json.dumps({"format": FORMAT}).encode() + b"\n")
