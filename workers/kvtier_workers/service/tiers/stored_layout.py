"""How large the disk tier's environments must stay for what they hold. `auto` never goes below that.

Files alone give only an upper bound, which would rise with each restart of a full tier. So the size that they were
written under is kept in the data folder.
"""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from kvtier.disk_process.layout import data_files, share_holding
from kvtier.runtime.datadir import write_whole

_FILE = "disk-layout.json"


def needed_share_bytes(data_dir: Path, folders: Sequence[Path], block_bytes: int) -> int:
    """The part of the budget that each environment needs to open whole. 0 if there is no store."""
    file_bytes = max((file.st_size for folder in folders for file in data_files(folder)), default=0)
    if not file_bytes:
        return 0
    bound_bytes, last_bytes = share_holding(file_bytes, block_bytes), last_share_bytes(data_dir)
    return min(bound_bytes, last_bytes) if last_bytes >= file_bytes else bound_bytes


def save_share(data_dir: Path, share_bytes: int) -> None:
    if share_bytes != last_share_bytes(data_dir):
        try:
            write_whole(data_dir / _FILE, json.dumps({"environment_bytes": share_bytes}).encode() + b"\n")
        except OSError:  # a full disk still serves hits, but an outdated size must not stay
            with contextlib.suppress(OSError):
                (data_dir / _FILE).unlink()


def last_share_bytes(data_dir: Path) -> int:
    try:
        return int(json.loads((data_dir / _FILE).read_bytes())["environment_bytes"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return 0
