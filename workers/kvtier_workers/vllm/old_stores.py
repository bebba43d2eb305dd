"""Disk tiers from the release in which a worker's blocks had 32 tokens, and each rank stored its own copy of MLA.

Such a tier keeps both, so that its blocks still hit. A marker in its folders tells it from a newer one. Another
release of vLLM cannot read those blocks anyway, so the marker names the one that it holds for.
"""

import contextlib
from pathlib import Path

import msgspec

from kvtier.disk_process.layout import data_files
from kvtier.runtime.datadir import make_folder, write_whole
from kvtier_workers.settings import WorkerSettings

OLD_BLOCK_SIZE = 32

_MARKER = "vllm.json"


class _Marker(msgspec.Struct):
    old_layout_for: str | None


def has_old_layout(settings: WorkerSettings, vllm_version: str) -> bool:
    """Call it before the tiers start, for it marks their folders."""
    if settings.disk_cache and not settings.disk_cache.amount:
        return False
    folders = settings.disk_folders
    has_blocks = any(map(data_files, folders))  # first, since another replica may be marking and filling them now
    markers = {folder: _read(folder) for folder in folders}
    marker = next(filter(None, markers.values()), None) or _Marker(vllm_version if has_blocks else None)
    for folder in folders:
        if markers[folder] is None:
            with contextlib.suppress(OSError):  # the tiers say what is wrong with it
                make_folder(folder)
                write_whole(folder / _MARKER, msgspec.json.encode(marker) + b"\n")
    return marker.old_layout_for == vllm_version


def _read(folder: Path) -> _Marker | None:
    try:
        return msgspec.json.decode((folder / _MARKER).read_bytes(), type=_Marker)
    except (OSError, msgspec.DecodeError):
        return None
