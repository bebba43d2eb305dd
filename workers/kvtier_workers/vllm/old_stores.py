"""Disk tiers from the release in which a worker's blocks had 32 tokens, each rank stored its own copy of MLA, and
sliding windows were stored as full attention.

Such a tier keeps all that, so that its blocks still hit. A marker in its folders tells it from a newer one. Another
release of vLLM cannot read those blocks anyway, so the marker names the one that it holds for.
"""

import contextlib
import logging
from pathlib import Path
from typing import Any

import msgspec

from kvtier.disk_process.layout import data_files
from kvtier.runtime.datadir import make_folder, write_whole
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm.drafts import draft_with_kv

log = logging.getLogger(__name__)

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


def keep_whole_windows(config: Any, settings: WorkerSettings, vllm_version: str) -> None:
    """Turn vLLM's hybrid manager off, as it was then, for a model of which an old tier may have blocks."""
    model, scheduling = config.model_config, config.scheduler_config
    has_windows = model.get_sliding_window() or model.attention_chunk_size
    was_refused = model.is_hybrid or model.use_mla or draft_with_kv(config)
    if not has_windows or was_refused or scheduling.disable_hybrid_kv_cache_manager:
        return
    if has_old_layout(settings, vllm_version):
        scheduling.disable_hybrid_kv_cache_manager = True
        log.warning("keeping windows as full attention, as in the disk tier; empty that, and vLLM's pool holds more")


def _read(folder: Path) -> _Marker | None:
    try:
        return msgspec.json.decode((folder / _MARKER).read_bytes(), type=_Marker)
    except (OSError, msgspec.DecodeError):
        return None
