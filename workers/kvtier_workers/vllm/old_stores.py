"""Disk tiers from the release in which a worker's blocks had 32 tokens, each rank stored its own copy of MLA, and
sliding windows were stored as full attention.

Such a tier keeps all that, so that its blocks still hit. A marker in its folders tells it from a newer one. Another
release of vLLM cannot read those blocks anyway, so the marker names the one that it holds for.
"""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

import msgspec

from kvtier.disk_process.layout import data_files
from kvtier.runtime.datadir import make_folder, write_whole
from kvtier_workers.service.tiers.stored_layout import last_share_bytes
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm.drafts import draft_with_kv

log = logging.getLogger(__name__)

OLD_BLOCK_SIZE = 32

_MARKER = "vllm.json"
_ANY_VERSION = "*"


class _Marker(msgspec.Struct):
    old_layout_for: str | None


def has_old_layout(settings: WorkerSettings, vllm_version: str) -> bool:
    """Call it before the tiers start, for it marks their folders."""
    folders = _folders(settings)
    marker = _find(settings, vllm_version)
    _write(marker, [folder for folder in folders if not _read(folder)])
    return marker.old_layout_for in (vllm_version, _ANY_VERSION)


def lay_out_alike(first: WorkerSettings, others: list[WorkerSettings]) -> None:
    """Before a worker's replicas start. Only the first has the old tier, and they must agree to exchange blocks."""
    marker = _find(first, _ANY_VERSION)
    _write(marker, [folder for one in others for folder in _folders(one) if _read(folder) != marker])


def was_refused(config: Any) -> bool:
    """By that release. No old tier has blocks of such a set-up, so it gets the newer layout."""
    has_stages = config.parallel_config.pipeline_parallel_size > 1
    return bool(has_stages or config.model_config.is_hybrid or draft_with_kv(config))


def keep_whole_windows(config: Any, settings: WorkerSettings, vllm_version: str) -> None:
    """Turn vLLM's hybrid manager off, as it was then, for a model of which an old tier may have blocks."""
    model, scheduling = config.model_config, config.scheduler_config
    has_windows = model.get_sliding_window() or model.attention_chunk_size
    if not has_windows or model.use_mla or was_refused(config) or scheduling.disable_hybrid_kv_cache_manager:
        return
    if has_old_layout(settings, vllm_version):
        scheduling.disable_hybrid_kv_cache_manager = True
        log.warning("keeping windows as full attention, as in the disk tier; empty that, and vLLM's pool holds more")


def _folders(settings: WorkerSettings) -> list[Path]:
    return [] if settings.disk_cache and not settings.disk_cache.amount else list(settings.disk_folders)


def _find(settings: WorkerSettings, vllm_version: str) -> _Marker:
    """A damaged marker is taken for a new tier's, as most are. Our own engine leaves none, but it saves its share."""
    folders = _folders(settings)
    # Blocks are looked for first, since another replica may be marking and filling the folders now.
    is_old = any(data_files(folder) and not os.path.lexists(folder / _MARKER) for folder in folders)
    is_old = is_old and not last_share_bytes(settings.data_dir)
    return next(filter(None, map(_read, folders)), None) or _Marker(vllm_version if is_old else None)


def _read(folder: Path) -> _Marker | None:
    try:
        return msgspec.json.decode((folder / _MARKER).read_bytes(), type=_Marker)
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _write(marker: _Marker, folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):  # the tiers say what is wrong with it
            make_folder(folder)
            write_whole(folder / _MARKER, msgspec.json.encode(marker) + b"\n")
